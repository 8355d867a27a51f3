//! The variables that a sandbox was given, kept until a checkpoint has them, so that it can go back
//! to its start. They may be secrets, so they are in a file that is removed once it is not needed,
//! and never in the records.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;

use crate::artifacts::{self, ArtifactRef};
use crate::engine::{Error, Result, blocking};
use crate::wire::Envs;

const FILE: &str = "envs.json";

/// Writes the file, and syncs it in the background.
pub async fn write(artifact: ArtifactRef, envs: &Envs) -> Result<()> {
    let text = serde_json::to_vec(envs).map_err(Error::internal)?;
    blocking(move || {
        let made = DirBuilder::new().mode(0o700).create(&artifact.path);
        made.and_then(|()| fs::write(artifact.path.join(FILE), text)).map_err(Error::internal)?;
        let folder = artifact.path.clone();
        tokio::task::spawn_blocking(move || artifacts::sync(&folder));
        Ok(())
    })
    .await
}

/// None if a power cut came before the file was synced.
pub async fn read(artifact: ArtifactRef) -> Option<Envs> {
    serde_json::from_slice(&tokio::fs::read(artifact.path.join(FILE)).await.ok()?).ok()
}
