//! Copies an image from a registry into an OCI layout. This runs with the user's own credentials
//! and proxy settings, and the daemon then imports the layout like any other.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use docker_credential::DockerCredential;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{MultiProgress, ProgressBar};
use oci_client::client::{Client, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Reference, RegistryOperation};
use oci_spec::image::{Descriptor, MediaType};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::progress;
use crate::image::layout::{self, Document};

const TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_DELAYS_MS: [u64; 4] = [200, 1000, 3000, 8000];
const PARALLEL_FETCHES: usize = 3;

#[derive(clap::Args)]
pub struct Source {
    /// The image, such as alpine:3 or registry.example.com/team/tools:1
    #[arg(value_name = "REF")]
    pub reference: String,
    /// Log in as this user, with a password from stdin [default: as `docker login` has saved]
    #[arg(long, short)]
    username: Option<String>,
    /// Read the password from stdin
    #[arg(long, requires = "username")]
    password_stdin: bool,
    /// Use HTTP without TLS, as is done anyway for a registry on loopback
    #[arg(long)]
    plain_http: bool,
}

struct Registry {
    client: Client,
    auth: RegistryAuth,
    image: Reference,
}

pub async fn pull(source: &Source, folder: &Path) -> Result<()> {
    let registry = Registry::open(source)?;
    fs::create_dir_all(folder.join("blobs/sha256"))?;
    let mut image = registry.image.clone();
    for _ in 0..layout::MAX_NESTING {
        let ask = async || {
            registry.log_in().await?;
            registry.client.pull_manifest_raw(&image, &registry.auth, layout::DOCUMENTS).await
        };
        let (bytes, digest) = with_retries(ask).await?;
        let (config, mut blobs) = match Document::parse(&bytes)? {
            Document::Manifest { config, layers } => (config, layers),
            Document::Index { manifests } => {
                image = image.clone_with_digest(layout::choose(&manifests)?.digest().to_string());
                continue;
            }
        };
        layout::check_manifest(&config, &blobs)?;
        let digest: oci_spec::image::Digest = digest.parse()?;
        let manifest = Descriptor::new(MediaType::ImageManifest, bytes.len() as u64, digest);
        fs::write(folder.join(layout::path_of(&manifest)?), bytes)?;
        fs::write(folder.join(layout::MARKER), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
        fs::write(
            folder.join(layout::INDEX),
            json!({"schemaVersion": 2, "manifests": [manifest]}).to_string(),
        )?;
        blobs.push(*config);
        blobs.sort_by_key(|blob| blob.digest().to_string());
        blobs.dedup_by_key(|blob| blob.digest().to_string());
        let bars = MultiProgress::new();
        let fetches = blobs.iter().map(|blob| registry.fetch(blob, folder, &bars));
        return stream::iter(fetches).buffer_unordered(PARALLEL_FETCHES).try_collect().await;
    }
    bail!("the registry's indexes lead to no image")
}

impl Registry {
    fn open(source: &Source) -> Result<Self> {
        let image: Reference = source.reference.parse().map_err(|error| {
            anyhow!("that names no image ({error}); write [REGISTRY/]NAME[:TAG], in lower case")
        })?;
        let host = image.resolve_registry();
        let is_local = ["localhost", "127.0.0.1"].contains(&host.split(':').next().unwrap_or(host));
        crate::util::tls::install_provider();
        let config = ClientConfig {
            protocol: if is_local || source.plain_http {
                ClientProtocol::Http
            } else {
                ClientProtocol::Https
            },
            connect_timeout: Some(TIMEOUT),
            read_timeout: Some(TIMEOUT),
            user_agent: concat!("cryobox/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        let auth = match &source.username {
            Some(user) => {
                ensure!(source.password_stdin, "--username needs --password-stdin");
                let password = std::io::read_to_string(std::io::stdin())?;
                RegistryAuth::Basic(user.clone(), password.trim_end_matches(['\r', '\n']).into())
            }
            None => saved_login(host).unwrap_or(RegistryAuth::Anonymous),
        };
        Ok(Self { client: config.try_into()?, auth, image })
    }

    /// Left to itself, the client would go on without a token, and hide why it got none.
    async fn log_in(&self) -> Result<(), Failure> {
        self.client.auth(&self.image, &self.auth, RegistryOperation::Pull).await.map(drop)
    }

    async fn fetch(&self, blob: &Descriptor, folder: &Path, bars: &MultiProgress) -> Result<()> {
        let (path, digest) = (folder.join(layout::path_of(blob)?), blob.digest().to_string());
        let bar = bars.add(progress::bar(&blob.digest().digest()[..12], Some(blob.size())));
        let fetched = with_retries(async || self.copy(&digest, &path, &bar).await).await;
        bar.finish_and_clear();
        fetched.with_context(|| format!("cannot get the blob {digest}"))
    }

    /// The stream ends in an error if what came does not match the digest.
    async fn copy(&self, digest: &str, path: &Path, bar: &ProgressBar) -> Result<(), Failure> {
        let mut parts = self.client.pull_blob_stream(&self.image, digest).await?;
        let mut file = tokio::fs::File::create(path).await?;
        bar.set_position(0);
        while let Some(part) = parts.try_next().await? {
            bar.inc(part.len() as u64);
            if Some(bar.position()) > bar.length() {
                return Err(Failure::SpecViolationError(
                    "it is longer than its manifest says".into(),
                ));
            }
            file.write_all(&part).await?;
        }
        Ok(file.flush().await?)
    }
}

/// Docker keeps the login for its own registry under a URL.
fn saved_login(host: &str) -> Option<RegistryAuth> {
    let ask = |key: &str| docker_credential::get_credential(key);
    let saved = ask(host).or_else(|_| ask(&format!("https://{host}/v1/")));
    match saved.or_else(|_| docker_credential::get_podman_credential(host)).ok()? {
        DockerCredential::UsernamePassword(user, password) => {
            Some(RegistryAuth::Basic(user, password))
        }
        DockerCredential::IdentityToken(_) => {
            super::warn(
                "the saved login is an identity token, which cannot be used; pass --username",
            );
            None
        }
    }
}

async fn with_retries<T>(attempt: impl AsyncFn() -> Result<T, Failure>) -> Result<T> {
    let mut pauses = RETRY_DELAYS_MS.into_iter();
    loop {
        let failure = match attempt().await {
            Ok(result) => return Ok(result),
            Err(failure) => failure,
        };
        match (remedy(&failure), pauses.next()) {
            (None, Some(pause)) => tokio::time::sleep(Duration::from_millis(pause)).await,
            (remedy, _) => {
                let cause = format!("{:#}", anyhow::Error::from(failure));
                let remedy =
                    remedy.unwrap_or("check the registry's name and the network, and try again");
                bail!("{:.600}; {remedy}", super::printable(&cause))
            }
        }
    }
}

/// None if it is worth trying again.
fn remedy(failure: &Failure) -> Option<&'static str> {
    let check = "check the name and the tag, and if the image is private pass --username";
    match failure {
        Failure::IoError(error) if error.kind() == std::io::ErrorKind::StorageFull => {
            Some("free some space, or set TMPDIR")
        }
        Failure::RegistryError { envelope, .. } => envelope
            .errors
            .iter()
            .all(|it| it.code != OciErrorCode::Toomanyrequests)
            .then_some(check),
        Failure::ServerError { code, .. } => (*code < 500 && *code != 429).then_some(check),
        Failure::RequestError(_) | Failure::IoError(_) | Failure::DigestError(_) => None,
        _ => Some(check),
    }
}
