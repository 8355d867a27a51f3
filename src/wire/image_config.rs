//! What an image says of how its programs are run. It lies in the image's root, where both the
//! daemon and the guest agent read it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Account, Envs, HOME, PATH};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    pub envs: Envs,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
    /// The fields of OCI's configuration that are only passed on, such as `Labels`.
    pub other: Map<String, Value>,
    /// It behaves as under Docker. Any other image has cryobox's own home for root, and that home's
    /// programs first on its path: one from a plain tarball, or one that is stored without this.
    pub is_oci: bool,
    /// It is the root of one step of a build, whose programs get none of a sandbox's own variables.
    pub is_build_step: bool,
}

impl ImageConfig {
    pub const FILE: &str = "/.cryobox-image.json";

    /// Where programs are looked for.
    pub fn path(&self) -> String {
        match self.envs.get("PATH") {
            Some(path) if self.is_oci => path.clone(),
            Some(path) => format!("{HOME}/.local/bin:{path}"),
            None => PATH.into(),
        }
    }

    /// Where code starts, and what relative paths and `~` mean.
    pub fn workdir(&self) -> &str {
        self.workdir.as_deref().unwrap_or(HOME)
    }

    pub fn home_of<'a>(&'a self, account: &'a Account) -> &'a str {
        let own = if account.uid == 0 && !self.is_oci { HOME } else { &account.home };
        self.envs.get("HOME").map_or(own, String::as_str)
    }

    /// Where a file of the operator's goes.
    pub fn provisioned(&self, root: &Account, path: &str) -> PathBuf {
        Account::resolve(if self.is_oci { self.home_of(root) } else { self.workdir() }, path)
    }

    /// The image's own command, if it has one.
    pub fn command(&self) -> Vec<String> {
        [&self.entrypoint[..], &self.cmd].concat()
    }
}
