//! What an OCI image says of how its programs are run. It lies in the image's root, where both the
//! daemon and the guest agent read it.

use serde::{Deserialize, Serialize};

use super::{Envs, HOME, PATH};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    pub envs: Envs,
    pub workdir: Option<String>,
}

impl ImageConfig {
    pub const FILE: &str = "/.cryobox-image.json";

    /// Where programs are looked for.
    pub fn path(&self) -> String {
        self.envs.get("PATH").map_or(PATH.into(), |path| format!("{HOME}/.local/bin:{path}"))
    }

    /// Where code starts, and what relative paths and `~` mean.
    pub fn home(&self) -> &str {
        self.workdir.as_deref().unwrap_or(HOME)
    }
}
