//! Tools that make, list, change and end sandboxes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::network::Network;
use super::sandbox::Sandbox;
use super::{Effect, Tool, ToolCall, worded};
use crate::service::{
    Code, Creation, Filter, MAX_COUNT, MIN_RESOURCES, MountSource, NO_LIFETIME, NetworkRequest,
    NewMount, NewSandbox, Result, Update,
};
use crate::wire::{Envs, Identity, MAX_MOUNTS};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CreateSandbox {
    /// Seconds until the sandbox is destroyed with its files, whatever it is doing. Default: it
    /// lasts until it is killed.
    #[schemars(range(min = NO_LIFETIME))]
    max_alive_time: Option<f64>,
    /// Environment variables for everything that runs in the sandbox. Their values are never shown
    /// again.
    envs: Envs,
    /// Labels of your own, to find or kill the sandbox by later.
    metadata: BTreeMap<String, String>,
    /// A name that works wherever a sandbox_id does. It need not be unique.
    sandbox_name: Option<String>,
    /// If a live sandbox has this sandbox_name, return it unchanged instead of making another.
    reuse: bool,
    /// The root file system, which decides the languages: "full" has them all; others are "python",
    /// "node", "r", "java", "go", "rust" and "base". listImages shows which are installed. Default:
    /// "full", or else "python".
    image: Option<String>,
    /// The id or name of a snapshot. The sandbox starts as an independent copy of it, with its
    /// files, variables, processes, envs and limits. It draws its own random numbers, unless the
    /// code set a seed.
    from_snapshot: Option<String>,
    /// Make this many alike, all or none.
    #[schemars(range(min = 1, max = MAX_COUNT))]
    count: Option<usize>,
    /// Whom its calls act as: a name or an id, with an optional :group. Default: the image's USER,
    /// or else root. cryobox's images also have "user".
    user: Option<String>,
    /// Where code starts, and what relative paths and ~ mean. Default: the image's WORKDIR, which
    /// is /home/user in cryobox's images.
    workdir: Option<String>,
    /// Start the image's ENTRYPOINT and CMD as a background job.
    run_image_command: bool,
    /// CPU limit, in cores. Default 2.
    #[schemars(range(min = MIN_RESOURCES.cpus))]
    cpus: Option<f64>,
    /// Memory limit, in MiB. Default 2048.
    #[schemars(range(min = MIN_RESOURCES.memory_mb))]
    memory_mb: Option<u64>,
    /// Space for the files that the sandbox writes, in MiB. Default 10240.
    #[schemars(range(min = MIN_RESOURCES.disk_mb))]
    disk_mb: Option<u64>,
    /// "public", the default, reaches the internet and no private address. "allowlist" reaches only
    /// allow_hosts, and "none" nothing.
    network: Option<Network>,
    /// The only hosts to reach: names, *.wildcards, addresses or CIDR ranges, each with an optional
    /// :port. Implies "allowlist".
    allow_hosts: Option<Vec<String>>,
    /// Hosts not to reach, written in the same way. These win over the rest.
    deny_hosts: Option<Vec<String>>,
    /// Folders that the user shares of the host, each as HOST_PATH:SANDBOX_PATH, with :ro after it
    /// for read-only. Edits show on both sides at once.
    mounts: Vec<String>,
    /// Maps a path in the sandbox to a volume's name, with :ro after it for read-only. A volume is
    /// made on first use, outlives its sandboxes, and can be in several at once.
    volumes: BTreeMap<String, String>,
    /// Names of secrets that the user has set. Each becomes a variable with a placeholder, which
    /// turns into the value in the headers of requests to that secret's hosts.
    secrets: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Created {
    #[serde(flatten)]
    sandbox: Sandbox,
    /// False if reuse found an existing sandbox.
    created: bool,
    /// With count: the ids of all. The other fields are the first one's.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_ids: Option<Vec<String>>,
    /// With run_image_command: what readJob and controlJob take.
    #[serde(skip_serializing_if = "Option::is_none")]
    job_id: Option<String>,
    /// Things that you should know, such as limits that this host cannot enforce.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

impl Tool for CreateSandbox {
    const NAME: &str = "createSandbox";
    const TITLE: &str = "Create a sandbox";
    const DESCRIPTION: &str = "\
        Create an isolated Linux sandbox whose files, variables and processes last between \
        calls. Use it once at the start of work that has several steps, then pass its sandbox_id \
        to runCode, runCommand and the file tools; for one snippet, use directRunCode instead. \
        By default, code runs as root in /home/user, with internet access. An idle sandbox pauses \
        and then hibernates by itself, and any call wakes it as it was. It lasts until killSandbox. \
        Returns the \
        sandbox, with its sandbox_id and languages.";
    const EFFECT: Effect = Effect::Adds;
    type Output = Created;

    async fn run(self, call: &ToolCall<'_>) -> Result<Created> {
        let (mut mounts, mut narrowed) = (Vec::new(), Vec::new());
        for text in self.mounts.iter().take(MAX_MOUNTS + 1) {
            let mount = mounts.push_mut(NewMount::of_folder(text)?);
            if let MountSource::Host(path) = mount.source.clone() {
                narrowed.extend(mount.limit_to(call.client.files.grant(path).await?)?);
            }
        }
        mounts
            .extend(self.volumes.into_iter().map(|(path, name)| NewMount::of_volume(path, &name)));
        let new = NewSandbox {
            mounts,
            secrets: self.secrets,
            name: self.sandbox_name,
            reuse: self.reuse,
            metadata: self.metadata,
            envs: self.envs,
            max_alive_time: self.max_alive_time,
            image: self.image,
            identity: Identity { user: self.user, workdir: self.workdir },
            from_snapshot: self.from_snapshot,
            access: NetworkRequest {
                network: self.network.map(Into::into),
                allow_hosts: self.allow_hosts,
                deny_hosts: self.deny_hosts,
            },
            cpus: self.cpus,
            memory_mb: self.memory_mb,
            disk_mb: self.disk_mb,
            ..NewSandbox::default()
        };
        let mut all = match self.count {
            Some(count) => call.create_many(new, count, self.run_image_command).await?,
            None => vec![call.create(new, self.run_image_command).await?],
        };
        let sandbox_ids =
            self.count.map(|_| all.iter().map(|it| it.sandbox.record.id.clone()).collect());
        for note in all.iter_mut().flat_map(|it| it.notes.drain(..)) {
            if narrowed.iter().all(|known| known.text != note.text) {
                narrowed.push(note);
            }
        }
        let Creation { sandbox, created, job, .. } = all.swap_remove(0);
        let notes = worded(narrowed);
        Ok(Created { sandbox: sandbox.into(), created, sandbox_ids, job_id: job, notes })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListSandboxes {
    /// Show only this sandbox, even if it has ended.
    sandbox_id: Option<String>,
    /// Show only sandboxes with this name.
    sandbox_name: Option<String>,
    /// Show only sandboxes that have all of these labels.
    metadata: BTreeMap<String, String>,
    /// The next_cursor of the previous page.
    cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Listed {
    /// Up to 50 sandboxes.
    sandboxes: Vec<Sandbox>,
    /// Present if there are more; pass it as cursor.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

impl Tool for ListSandboxes {
    const NAME: &str = "listSandboxes";
    const TITLE: &str = "List sandboxes";
    const DESCRIPTION: &str = "\
        List your live sandboxes, without waking any. Use it to find a sandbox from an earlier \
        conversation, to see which jobs are still running, or, with sandbox_id, to learn why one \
        ended. It does not show files; use listSandboxFiles for that. Returns each sandbox's id, \
        name, state, limits, expiry and live jobs, a page at a time.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Listed;

    async fn run(self, call: &ToolCall<'_>) -> Result<Listed> {
        let filter = Filter { name: self.sandbox_name, metadata: self.metadata };
        let page = call.list(self.sandbox_id.as_deref(), filter, self.cursor.as_deref()).await?;
        Ok(Listed {
            sandboxes: page.items.into_iter().map(Sandbox::from).collect(),
            next_cursor: page.next_cursor,
        })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct UpdateSandbox {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// Seconds from now until the sandbox is destroyed, or -1 to keep it until it is killed.
    #[schemars(range(min = NO_LIFETIME))]
    max_alive_time: Option<f64>,
    /// Labels to add or change. The others stay.
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    /// Environment variables to add or change, for what runs from now on. The others stay.
    #[serde(default)]
    envs: Envs,
    /// The new CPU limit, in cores.
    #[schemars(range(min = MIN_RESOURCES.cpus))]
    cpus: Option<f64>,
    /// The new memory limit, in MiB.
    #[schemars(range(min = MIN_RESOURCES.memory_mb))]
    memory_mb: Option<u64>,
    /// The new disk limit, in MiB. It can only be raised.
    #[schemars(range(min = MIN_RESOURCES.disk_mb))]
    disk_mb: Option<u64>,
    /// The new network access, as for createSandbox. Connections that it forbids are cut.
    network: Option<Network>,
    /// The new list of hosts, as for createSandbox. It replaces the old one.
    allow_hosts: Option<Vec<String>>,
    /// The new list of hosts not to reach. It replaces the old one.
    deny_hosts: Option<Vec<String>>,
    /// Save the sandbox to disk now and free its memory. Its jobs wait until a call wakes it.
    #[serde(default)]
    hibernate: bool,
    /// Boot it anew, on the host's current gVisor. Its files and envs stay; variables and processes
    /// are lost.
    #[serde(default)]
    restart: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Updated {
    #[serde(flatten)]
    sandbox: Sandbox,
    /// Things that you should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

impl Tool for UpdateSandbox {
    const NAME: &str = "updateSandbox";
    const TITLE: &str = "Change a sandbox's limits or lifetime";
    const DESCRIPTION: &str = "\
        Change a sandbox's lifetime, labels, envs, CPUs, memory, disk or network, or hibernate it, \
        keeping its files, variables and processes; or restart it on its files. Use it when a run \
        gave out_of_memory, the disk is full, a host was blocked, or the sandbox is about to \
        expire. What you leave out stays as it is. To keep a state that you can return to, use \
        createSnapshot instead. Returns the sandbox.";
    const EFFECT: Effect = Effect::Changes;
    type Output = Updated;

    async fn run(self, call: &ToolCall<'_>) -> Result<Updated> {
        let Self {
            sandbox_id,
            max_alive_time,
            metadata,
            cpus,
            memory_mb,
            disk_mb,
            hibernate,
            restart,
            ..
        } = self;
        let access = NetworkRequest {
            network: self.network.map(Into::into),
            allow_hosts: self.allow_hosts,
            deny_hosts: self.deny_hosts,
        };
        let update = Update {
            max_alive_time,
            metadata,
            envs: self.envs,
            access,
            cpus,
            memory_mb,
            disk_mb,
            hibernate,
            restart,
            ..Update::default()
        };
        let (sandbox, notes) = call.update(&sandbox_id, update).await?;
        Ok(Updated { sandbox: sandbox.into(), notes: worded(notes) })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KillSandbox {
    /// The id or name of the sandbox to destroy.
    sandbox_id: Option<String>,
    /// Instead of sandbox_id: destroy every sandbox of yours that has all of these labels.
    metadata: BTreeMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Killed {
    /// The ids of the sandboxes that were destroyed.
    killed: Vec<String>,
}

impl Tool for KillSandbox {
    const NAME: &str = "killSandbox";
    const TITLE: &str = "Destroy a sandbox";
    const DESCRIPTION: &str = "\
        Destroy a sandbox for good, with its files, variables and processes. Use it when the \
        work is over and you have saved what you need with downloadSandboxFiles. To stop just \
        one running command or cell, use controlJob instead. Give either sandbox_id or metadata. \
        Returns the ids destroyed.";
    const EFFECT: Effect = Effect::Replaces;
    type Output = Killed;

    async fn run(self, call: &ToolCall<'_>) -> Result<Killed> {
        const CAUSE: &str = "killSandbox was called";
        let killed = match (self.sandbox_id, self.metadata) {
            (Some(id), metadata) if metadata.is_empty() => call.kill(&id, CAUSE).await?,
            (None, metadata) if !metadata.is_empty() => {
                call.kill_matching(&Filter { name: None, metadata }, CAUSE).await?
            }
            _ => {
                return Err(Code::InvalidArgument
                    .because("give either sandbox_id or a non-empty metadata, and not both"));
            }
        };
        Ok(Killed { killed })
    }
}
