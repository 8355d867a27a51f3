//! Reaches a registry with the user's own login and proxy settings.

use std::time::Duration;

use anyhow::{Result, ensure};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::future::BoxFuture;
use reqwest::{Request, Response};

use crate::image::registry::{self, Http, Repository};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Docker keeps the login for its own registry under this, and other tokens under longer keys.
const HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Default, clap::Args)]
pub struct Access {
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

struct Direct {
    downloads: reqwest::Client,
    /// No answer comes for as long as a body is being sent.
    uploads: reqwest::Client,
}

impl Http for Direct {
    fn send(&self, request: Request) -> BoxFuture<'_, registry::Result<Response>> {
        let client = if request.body().is_some() { &self.uploads } else { &self.downloads };
        Box::pin(async move { Ok(client.execute(request).await?) })
    }
}

impl Access {
    pub fn open(&self, reference: &str) -> Result<Repository> {
        let image = registry::parse(reference)?;
        let login = match &self.username {
            Some(user) => {
                ensure!(self.password_stdin, "--username needs --password-stdin");
                let password = std::io::read_to_string(std::io::stdin())?;
                Some((user.clone(), password.trim_end_matches(['\r', '\n']).into()))
            }
            None => saved_login(image.resolve_registry(), docker_credential::get_credential),
        };
        crate::util::tls::install_provider();
        let builder = || {
            let agent = concat!("cryobox/", env!("CARGO_PKG_VERSION"));
            reqwest::Client::builder().connect_timeout(TIMEOUT).user_agent(agent)
        };
        let downloads = builder().read_timeout(TIMEOUT).build()?;
        let http = Direct { downloads, uploads: builder().build()? };
        Ok(Repository::new(http, image, login, self.plain_http)?)
    }
}

fn saved_login(
    host: &str,
    dockers: impl Fn(&str) -> Result<DockerCredential, CredentialRetrievalError>,
) -> Option<(String, String)> {
    let saved = dockers(if host == "index.docker.io" { HUB_KEY } else { host });
    match saved.or_else(|_| docker_credential::get_podman_credential(host)).ok()? {
        DockerCredential::UsernamePassword(user, password) => Some((user, password)),
        DockerCredential::IdentityToken(_) => {
            let text =
                "the saved login is an identity token, which cannot be used; pass --username";
            crate::cli::warn(text);
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    #[test]
    fn of_the_three_entries_of_a_browser_login_the_hub_gets_the_password() {
        let entry =
            |secret| serde_json::json!({"auth": BASE64_STANDARD.encode(format!("me:{secret}"))});
        let config = serde_json::json!({"auths": {
            format!("{HUB_KEY}access-token"): entry("access"),
            HUB_KEY: entry("password"),
            format!("{HUB_KEY}refresh-token"): entry("refresh"),
        }})
        .to_string();
        let read =
            |key: &str| docker_credential::get_credential_from_reader(config.as_bytes(), key);
        let image = registry::parse("alpine:3").unwrap();
        for _ in 0..50 {
            let login = saved_login(image.resolve_registry(), read);
            assert_eq!(login, Some(("me".into(), "password".into())));
        }
    }
}
