//! Between OCI's configuration of an image and ours.

use std::path::Path;

use oci_spec::image::{Arch, Os};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Result;
use super::layout::{foreign, invalid};
use crate::wire::ImageConfig;

#[derive(Deserialize)]
struct Document {
    os: Option<Os>,
    architecture: Option<Arch>,
    config: Option<Execution>,
}

/// Any field may be null.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

pub fn from_oci(bytes: &[u8]) -> Result<ImageConfig> {
    let Document { os, architecture, config } =
        serde_json::from_slice(bytes).map_err(|_| invalid("has an unreadable configuration"))?;
    if os.is_some_and(|it| it != Os::Linux) || architecture.is_some_and(|it| it != Arch::default())
    {
        return Err(foreign());
    }
    let Execution { env, working_dir, user, entrypoint, cmd, shell, mut other } =
        config.unwrap_or_default();
    other.retain(|_, value| !value.is_null());
    let pairs = env.iter().flatten().filter(|pair| !pair.contains('\0'));
    let pairs = pairs.filter_map(|pair| pair.split_once('='));
    Ok(ImageConfig {
        envs: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
        workdir: Some(Path::new("/").join(working_dir.unwrap_or_default()).display().to_string()),
        user: user.filter(|user| !user.is_empty()),
        entrypoint: entrypoint.unwrap_or_default(),
        cmd: cmd.unwrap_or_default(),
        shell: shell.unwrap_or_default(),
        other,
        is_oci: true,
        is_build_step: false,
    })
}

/// `diff_ids` are the digests of the layers' plain tarballs.
pub fn to_oci(config: &ImageConfig, diff_ids: &[String]) -> Value {
    let mut envs = config.envs.clone();
    envs.insert("PATH".into(), config.path());
    let envs: Vec<_> = envs.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let mut execution = Value::Object(config.other.clone());
    (execution["Env"], execution["WorkingDir"]) = (json!(envs), json!(config.workdir()));
    let lists =
        [("Entrypoint", &config.entrypoint), ("Cmd", &config.cmd), ("Shell", &config.shell)];
    for (field, words) in lists.into_iter().filter(|(_, words)| !words.is_empty()) {
        execution[field] = json!(words);
    }
    if let Some(user) = &config.user {
        execution["User"] = json!(user);
    }
    json!({
        "architecture": Arch::default(),
        "os": Os::Linux,
        "config": execution,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    })
}
