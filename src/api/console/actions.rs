//! What the page's buttons do. Each is one call.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, Json, Refusal};
use crate::api::Wording;
use crate::service::{
    Call, Check, Code, Lease, MIN_RESOURCES, NetworkRequest, NewSandbox, NewSnapshot, Result,
    Search, Update,
};
use crate::wire::{JobControl, LineRange, NetworkMode, Signal};

const MAX_FOLDER_ENTRIES: usize = 2000;
const MAX_VIEWED_LINES: u64 = 5000;
const MAX_VIEWED_BYTES: usize = 512 << 10;

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Create(Creation),
    /// Gives the ids of all sandboxes that match.
    Search {
        search: Search,
    },
    Hibernate {
        sandbox: String,
    },
    Kill {
        sandbox: String,
    },
    Snapshot {
        sandbox: String,
        name: Option<String>,
    },
    Restore {
        sandbox: String,
        snapshot: String,
    },
    DeleteSnapshot {
        snapshot: String,
    },
    Signal {
        sandbox: String,
        job: String,
        signal: Signal,
    },
    Picture {
        sandbox: String,
        name: String,
    },
    ListFiles {
        sandbox: String,
        path: String,
    },
    ViewFile {
        sandbox: String,
        path: String,
    },
    Expose {
        sandbox: String,
        port: std::num::NonZeroU16,
        open: bool,
    },
    /// Gives a link, if the port is exposed.
    Preview {
        sandbox: String,
        port: u16,
    },
    AllowHost {
        sandbox: String,
        host: String,
    },
    ListImages,
    RemoveImage {
        name: String,
    },
    RemoveVolume {
        name: String,
    },
    RemoveSecret {
        name: String,
    },
    CreateToken {
        name: String,
    },
    RemoveToken {
        name: String,
    },
    Doctor,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Creation {
    name: Option<String>,
    image: Option<String>,
    from_snapshot: Option<String>,
    labels: BTreeMap<String, String>,
    cpus: Option<f64>,
    memory_mb: Option<u64>,
    network: Option<NetworkMode>,
}

pub async fn act(client: Client, Json(action): Json<Action>) -> Result<Json<Value>, Refusal> {
    Ok(Json(client.call(action.name(), async |call| action.run(&call).await).await?))
}

impl Action {
    /// In the audit log and the metrics.
    fn name(&self) -> &'static str {
        match self {
            Self::Create(_) => "console.sandbox.create",
            Self::Search { .. } => "console.sandbox.search",
            Self::Hibernate { .. } => "console.sandbox.hibernate",
            Self::Kill { .. } => "console.sandbox.kill",
            Self::Snapshot { .. } => "console.snapshot.create",
            Self::Restore { .. } => "console.snapshot.restore",
            Self::DeleteSnapshot { .. } => "console.snapshot.delete",
            Self::Signal { .. } => "console.job.signal",
            Self::Picture { .. } => "console.job.picture",
            Self::ListFiles { .. } => "console.file.list",
            Self::ViewFile { .. } => "console.file.view",
            Self::Expose { .. } => "console.port.expose",
            Self::Preview { .. } => "console.port.link",
            Self::AllowHost { .. } => "console.network.allow",
            Self::ListImages => "console.image.list",
            Self::RemoveImage { .. } => "console.image.remove",
            Self::RemoveVolume { .. } => "console.volume.remove",
            Self::RemoveSecret { .. } => "console.secret.remove",
            Self::CreateToken { .. } => "console.token.create",
            Self::RemoveToken { .. } => "console.token.remove",
            Self::Doctor => "console.doctor",
        }
    }

    async fn run(self, call: &Call) -> Result<Value> {
        Ok(match self {
            Self::Create(new) => json!(call.create(new.check()?, false).await?.sandbox.record.id),
            Self::Search { search } => json!(call.search_ids(&search).await?),
            Self::Hibernate { sandbox } => {
                let update = Update { hibernate: true, ..Update::default() };
                json!(call.update(&sandbox, update).await?.0.state)
            }
            Self::Kill { sandbox } => {
                json!(call.kill(&sandbox, "it was killed in the console").await?)
            }
            Self::Snapshot { sandbox, name } => {
                let new = NewSnapshot { name, replace: false, max_alive_time: None };
                json!(call.create_snapshot(&sandbox, new).await?.record.id)
            }
            Self::Restore { sandbox, snapshot } => {
                json!(call.restore_snapshot(&sandbox, &snapshot).await?.record.id)
            }
            Self::DeleteSnapshot { snapshot } => json!(call.delete_snapshot(&snapshot).await?),
            Self::Signal { sandbox, job, signal } => {
                let control = JobControl { stdin: None, close_stdin: false, signal: Some(signal) };
                json!(call.control_job(&call.enter(&sandbox).await?, job, control).await?)
            }
            Self::Picture { sandbox, name } => {
                picture(&call.watch(&sandbox).await?.picture(name).await?)?
            }
            Self::ListFiles { sandbox, path } => {
                json!(call.enter(&sandbox).await?.list_files(path, 1, MAX_FOLDER_ENTRIES).await?)
            }
            Self::ViewFile { sandbox, path } => {
                view(call, &call.enter(&sandbox).await?, path).await?
            }
            Self::Expose { sandbox, port, open } => {
                json!(call.expose(&sandbox, port.get(), open).await?)
            }
            Self::Preview { sandbox, port } => json!(call.preview_link(&sandbox, port).await?),
            Self::AllowHost { sandbox, host } => json!(allow(call, &sandbox, host).await?),
            Self::ListImages => {
                json!({"images": call.list_images()?, "default": call.default_image()})
            }
            Self::RemoveImage { name } => json!(call.remove_image(&name).await?),
            Self::RemoveVolume { name } => json!(call.remove_volume(&name).await?),
            Self::RemoveSecret { name } => json!(call.remove_secret(name).await?),
            Self::CreateToken { name } => json!(call.create_token(name, false).await?),
            Self::RemoveToken { name } => {
                call.require_admin("revoke tokens")?;
                json!(call.remove_token(name, false).await?)
            }
            Self::Doctor => {
                call.require_admin("see the host")?;
                call.doctor().await.into_iter().map(finding).collect()
            }
        })
    }
}

impl Creation {
    fn check(self) -> Result<NewSandbox> {
        let Self { name, image, from_snapshot, labels: metadata, cpus, memory_mb, network } = self;
        let least = MIN_RESOURCES;
        if cpus.is_some_and(|it| it < least.cpus)
            || memory_mb.is_some_and(|it| it < least.memory_mb)
        {
            let (cpus, memory) = (least.cpus, least.memory_mb);
            return Err(Code::InvalidArgument
                .because(format!("give it at least {cpus} CPUs and {memory} MiB of memory")));
        }
        let access = NetworkRequest { network, ..NetworkRequest::default() };
        let new = NewSandbox { name, image, from_snapshot, metadata, ..NewSandbox::default() };
        Ok(NewSandbox { cpus, memory_mb, access, ..new })
    }
}

/// Only as a PNG or a JPEG, in which no script can be.
fn picture(bytes: &[u8]) -> Result<Value> {
    let kind = match bytes {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, ..] => "image/jpeg",
        _ => return Err(Code::InvalidArgument.because("it is neither a PNG nor a JPEG")),
    };
    Ok(json!({"picture": format!("data:{kind};base64,{}", BASE64_STANDARD.encode(bytes))}))
}

async fn view(call: &Call, lease: &Lease, path: String) -> Result<Value> {
    let (limit, max_bytes) = (MAX_VIEWED_LINES, MAX_VIEWED_BYTES);
    match lease.read_lines(LineRange { path: path.clone(), offset: 1, limit, max_bytes }).await? {
        None => picture(&call.picture(lease, &path).await?.bytes),
        Some(lines) => Ok(json!({
            "text": lines.content,
            "has_more": lines.next_offset.is_some(),
            "notes": Wording::Console.notes(lines.notes),
        })),
    }
}

/// Lets the sandbox reach this one host, and no other that it could not before.
async fn allow(call: &Call, sandbox: &str, host: String) -> Result<()> {
    // The guest has chosen the text, and could have made it a wildcard or a range.
    if !host.chars().all(|it| it.is_ascii_alphanumeric() || "-_.:[]".contains(it)) {
        return Err(Code::InvalidArgument.because("that is not the name or address of one host"));
    }
    let config = call.record(sandbox).await?.config;
    let is_denied = config.deny_hosts.contains(&host);
    let access = if is_denied {
        let deny_hosts = config.deny_hosts.into_iter().filter(|it| *it != host).collect();
        NetworkRequest { deny_hosts: Some(deny_hosts), ..NetworkRequest::default() }
    } else if config.network == NetworkMode::Public {
        return Err(Code::Conflict.because(
            "its network is public, and this host is not by itself in deny_hosts; change that \
             list with `cryobox call updateSandbox`",
        ));
    } else {
        let mut hosts = config.allow_hosts;
        hosts.retain(|it| *it != host);
        hosts.push(host);
        NetworkRequest { allow_hosts: Some(hosts), ..NetworkRequest::default() }
    };
    call.update(sandbox, Update { access, ..Update::default() }).await.map(drop)
}

fn finding(Check { subject, finding, warning }: Check) -> Value {
    let (level, text) = match finding {
        Ok(text) => (if warning { "warning" } else { "ok" }, text),
        Err(note) => ("failed", Wording::Commands.note(note)),
    };
    json!({"subject": subject, "level": level, "text": text})
}
