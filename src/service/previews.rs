//! Previews: who may reach a sandbox's port through the HTTP listener, and the links that let them.
//!
//! A link holds a *pass*, `SIGNER.EXPIRES.SIGNATURE`. The signer is the token that asked for it, or
//! with an empty name the daemon. The signature covers the port's place on the host, so closing the
//! port revokes it.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use ring::hmac;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::{Bearer, Call, Caller, Code, Error, NoticeReader, Record, Result, Service};
use crate::engine::{Engine, PortConnection, Sandbox, blocking};

/// The query parameter of a link.
pub const PASS_PARAMETER: &str = "cryobox_pass";
pub const PASS_SECONDS: i64 = 24 * 3600;

/// What a request to a preview has to show.
#[derive(Default)]
pub struct Credentials {
    pub bearers: Vec<Bearer>,
    pub passes: Vec<String>,
}

pub enum PreviewRefusal {
    /// The caller learns nothing, not even whether there is such a sandbox.
    Denied,
    NoSandbox,
    PortClosed,
    Failed(Error),
}

/// A port that a caller has been admitted to.
pub struct Preview {
    sandbox: Arc<Sandbox>,
    port: u16,
    /// The pass that has admitted them, if one has.
    pub pass: Option<String>,
    bearer: Option<Bearer>,
}

impl Preview {
    /// The Host header that its owner wants the server to see.
    pub fn request_host(&self) -> Option<String> {
        let host = self.sandbox.record().config.request_host.clone();
        host.map(|host| host.replace("${PORT}", &self.port.to_string()))
    }
}

/// The daemon's own key, which is made when it is first needed.
pub(super) struct LinkKey {
    path: PathBuf,
    key: OnceCell<hmac::Key>,
}

impl LinkKey {
    /// The hosts of a cluster all have the same.
    pub fn new(path: PathBuf, engine: &Engine) -> Self {
        let shared = engine.cluster().map(|cluster| cluster.derive_key("preview links"));
        Self {
            path,
            key: OnceCell::new_with(shared.map(|it| hmac::Key::new(hmac::HMAC_SHA256, &it))),
        }
    }

    async fn get(&self) -> Result<&hmac::Key> {
        let path = self.path.clone();
        self.key.get_or_try_init(|| blocking(move || Ok(read_or_create(&path)?))).await
    }
}

fn read_or_create(path: &Path) -> anyhow::Result<hmac::Key> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let bytes = rand::random::<[u8; 32]>();
            let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            draft.write_all(&bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(path)?;
            bytes.into()
        }
        bytes => bytes?,
    };
    anyhow::ensure!(bytes.len() == 32, "the key in {path:?} is damaged; remove that file");
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

/// None unless the port is exposed.
fn signed_text(record: &Record, port: u16, expires: i64) -> Option<String> {
    let host_port = record.ports.get(&port)?;
    Some(format!("preview {} {} {port} {host_port} {expires}", record.owner, record.id))
}

impl Call {
    /// A link to an exposed port, which a browser can open. None while HTTP is off.
    pub async fn preview_link(&self, id_or_name: &str, port: u16) -> Result<Option<String>> {
        let Some(address) = self.service.listener.address() else { return Ok(None) };
        let sandbox = self.find(id_or_name).await?;
        let expires = Timestamp::now().as_second() + PASS_SECONDS;
        let text = signed_text(&sandbox.record(), port, expires);
        let Some(text) = text else { return Ok(None) };
        let (signer, signature) = match &self.bearer {
            Some(bearer) => (&*bearer.name, bearer.sign(&text)),
            None => {
                ("", hex::encode(hmac::sign(self.service.link_key.get().await?, text.as_bytes())))
            }
        };
        Ok(Some(format!(
            "{}://{port}-{}.{}/?{PASS_PARAMETER}={signer}.{expires}.{signature}",
            address.scheme, sandbox.id, address.domain
        )))
    }
}

impl Service {
    /// Wakes nothing.
    pub async fn admit_to_preview(
        &self,
        id: &str,
        port: u16,
        credentials: Credentials,
    ) -> Result<Preview, PreviewRefusal> {
        let has_token = !credentials.bearers.is_empty();
        if let Some(sandbox) = self.engine.sandboxes.of_any_owner(id) {
            let record = sandbox.record().clone();
            if let Some((pass, bearer)) = self.check_credentials(&record, port, credentials).await {
                return Ok(Preview { sandbox, port, pass, bearer });
            }
        }
        // Anyone could see a public sandbox while it lived, so anyone may hear of its end.
        match has_token || self.engine.sandboxes.was_public(id).await {
            true => Err(PreviewRefusal::NoSandbox),
            false => Err(PreviewRefusal::Denied),
        }
    }

    /// None unless they open the port. Otherwise, the pass and the token that do.
    pub async fn check_credentials(
        &self,
        record: &Record,
        port: u16,
        Credentials { bearers, passes }: Credentials,
    ) -> Option<(Option<String>, Option<Bearer>)> {
        let bearer = bearers.into_iter().find(|it| it.owner().to_string() == record.owner);
        let mut pass = None;
        for given in passes {
            if self.honours(&given, record, port).await == Some(true) {
                pass = Some(given);
                break;
            }
        }
        (bearer.is_some() || pass.is_some() || record.config.public_traffic)
            .then_some((pass, bearer))
    }

    /// Wakes the sandbox. The call is its owner's, and takes none of their notices.
    pub async fn open_preview(
        self: &Arc<Self>,
        Preview { sandbox, port, bearer, .. }: Preview,
    ) -> Result<PortConnection, PreviewRefusal> {
        let (owner, is_owner) = (sandbox.owner.clone(), bearer.is_some());
        let is_held = {
            let record = sandbox.record();
            record.suspension.is_some() && !record.expiry.resumes_by_itself
        };
        // Any page that polls would otherwise undo a pause.
        if is_held {
            return Err(PreviewRefusal::NoSandbox);
        }
        let (reader, cancel) = (NoticeReader::Unconfirmed, CancellationToken::new());
        let connect = |call: Call| async move {
            call.add_affected([&sandbox.id]);
            call.set_subject(&port.to_string());
            sandbox.connect_preview(port).await
        };
        let reply = self.call(Caller { owner, bearer, reader, cancel }, "preview", connect).await;
        reply.map(|reply| reply.value).map_err(|error| match error.code {
            Code::NotFound => PreviewRefusal::PortClosed,
            Code::Ended => PreviewRefusal::NoSandbox,
            _ if is_owner => PreviewRefusal::Failed(error),
            code => {
                PreviewRefusal::Failed(code.because(
                    "the sandbox cannot take the request; its owner's next result says why",
                ))
            }
        })
    }

    async fn honours(&self, pass: &str, record: &Record, port: u16) -> Option<bool> {
        let mut parts = pass.rsplitn(3, '.');
        let (signature, expires, signer) = (parts.next()?, parts.next()?, parts.next()?);
        let expires = expires.parse().ok().filter(|&it| it > Timestamp::now().as_second())?;
        let text = signed_text(record, port, expires)?;
        if signer.is_empty() {
            let (key, tag) = (self.link_key.get().await.ok()?, hex::decode(signature).ok()?);
            return Some(hmac::verify(key, text.as_bytes(), &tag).is_ok());
        }
        Some(
            self.verify_signature(signer, &text, signature).await?.owner().to_string()
                == record.owner,
        )
    }
}
