//! The listener's certificate: from the operator's files, or from an authority of the daemon's own.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use super::{Folders, Settings};
use crate::service::Service;
use crate::util::authority::Authority;

/// A handshake looks for a new certificate if none has for this long.
const RECHECK: Duration = Duration::from_secs(1);

pub struct Tls {
    source: Source,
    current: Mutex<Current>,
    /// The host's authorities and ours, if ours is in use.
    pub ca_bundle: Option<PathBuf>,
}

enum Source {
    Files { certificate: PathBuf, key: PathBuf },
    Authority { authority: Box<Authority>, domain: String },
}

struct Current {
    config: Arc<ServerConfig>,
    /// Of the last attempt to load one, even if that failed.
    version: blake3::Hash,
    checked: Instant,
}

impl Tls {
    /// None if the settings ask for no TLS. Blocks.
    pub fn open(settings: &Settings, folders: &Folders) -> Result<Option<Arc<Self>>> {
        let files = settings.tls_certificate.clone().zip(settings.tls_key.clone());
        let (source, ca_bundle) = match (files, settings.domain.clone()) {
            (Some((certificate, key)), _) => (Source::Files { certificate, key }, None),
            (None, Some(domain)) => {
                let path = authority_path(folders, &domain);
                let authority = Box::new(Authority::open_for_domain(&path, &domain)?);
                let bundle = publish(&authority, &folders.public).with_context(|| {
                    format!("cannot write certificates in {:?}", folders.public)
                })?;
                (Source::Authority { authority, domain }, Some(bundle))
            }
            (None, None) => return Ok(None),
        };
        let (version, checked) = (source.version(), Instant::now());
        let current = Mutex::new(Current { config: source.load()?.into(), version, checked });
        Ok(Some(Arc::new(Self { source, current, ca_bundle })))
    }

    pub async fn acceptor(self: &Arc<Self>) -> TlsAcceptor {
        let is_due = {
            let checked = &mut self.current.lock().checked;
            (checked.elapsed() > RECHECK).then(|| *checked = Instant::now()).is_some()
        };
        if is_due {
            let this = self.clone();
            let _ = tokio::task::spawn_blocking(move || this.reload()).await;
        }
        self.current.lock().config.clone().into()
    }

    /// A renewal writes two files, so a pair that does not fit leaves the old one in use.
    fn reload(&self) {
        let version = self.source.version();
        if std::mem::replace(&mut self.current.lock().version, version) == version {
            return;
        }
        match self.source.load() {
            Ok(config) => self.current.lock().config = config.into(),
            Err(error) => tracing::warn!("keeping the old certificate: {error:#}"),
        }
    }
}

impl Source {
    /// Changes whenever the certificate should be loaded anew.
    fn version(&self) -> blake3::Hash {
        match self {
            Self::Files { certificate, key } => blake3::hash(
                &[certificate, key].map(|it| fs::read(it).unwrap_or_default()).concat(),
            ),
            Self::Authority { .. } => {
                blake3::hash(&(Timestamp::now().as_second() / 86_400).to_le_bytes())
            }
        }
    }

    fn load(&self) -> Result<ServerConfig> {
        match self {
            Self::Files { certificate, key } => load_files(certificate, key).with_context(|| {
                format!(
                    "cannot serve TLS with {certificate:?} and {key:?}; http.tls_certificate must \
                     name a chain in PEM form, and http.tls_key its key, with no passphrase"
                )
            }),
            Self::Authority { authority, domain } => {
                authority.browser_config(vec![domain.clone(), format!("*.{domain}")])
            }
        }
    }
}

/// Gives every host of a cluster the same authority, so that a client need trust only one.
pub async fn share_authority(
    service: &Service,
    settings: &Settings,
    folders: &Folders,
) -> Result<()> {
    let domain = settings.domain.as_ref().filter(|_| settings.tls_certificate.is_none());
    let Some(domain) = domain else { return Ok(()) };
    let path = authority_path(folders, domain);
    let create = || Authority::open_for_domain(&path, domain).map(drop);
    service.share_file(&format!("the authority of {domain}"), &path, create).await
}

fn authority_path(folders: &Folders, domain: &str) -> PathBuf {
    folders.private.join(format!("https-{domain}.pem"))
}

fn load_files(certificate: &Path, key: &Path) -> Result<ServerConfig> {
    let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<Vec<_>, _>>()?;
    ensure!(!chain.is_empty(), "the first has no certificate");
    crate::util::tls::server_config(chain, PrivateKeyDer::from_pem_file(key)?)
}

/// Writes the authority's certificate where all may read it, and returns the bundle's path.
/// `SSL_CERT_FILE` takes the place of the host's authorities, so the bundle has those too.
fn publish(authority: &Authority, folder: &Path) -> Result<PathBuf> {
    let mut bundle = authority.certificate.clone();
    for root in rustls_native_certs::load_native_certs().certs {
        let lines: Vec<_> = root.chunks(48).map(|line| STANDARD.encode(line)).collect();
        let body = lines.join("\n");
        bundle += &format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
    }
    let write = |name: &str, text: &str| {
        let path = folder.join(name);
        // So that a restart on a full disk needs no room.
        if !fs::read_to_string(&path).is_ok_and(|old| old == text) {
            let mode = Permissions::from_mode(0o644);
            let mut draft = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
            draft.write_all(text.as_bytes())?;
            draft.persist(&path)?;
        }
        anyhow::Ok(path)
    };
    write("ca.pem", &authority.certificate)?;
    write("ca-bundle.pem", &bundle)
}
