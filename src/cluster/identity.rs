//! Which cluster a state folder belongs to, and which host it is there.
//!
//! The first host makes the cluster's key, and puts it in the bucket. So the database alone gives
//! away no secret, and whoever can read the bucket can join.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::archives::Bucket;
use super::database::Database;
use super::key::Key;

const FILE: &str = "cluster.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    #[serde(skip)]
    pub(super) path: PathBuf,
    pub(super) cluster: String,
    pub host: String,
    pub key: String,
    pub has_joined: bool,
}

/// Without the cluster, a host could not know which of its sandboxes now run elsewhere.
pub fn check_never_joined(state: &Path) -> Result<()> {
    let Some(Identity { path, has_joined: true, .. }) = Identity::load(state)? else {
        return Ok(());
    };
    bail!(
        "this state folder belongs to a cluster, and the settings have no [cluster] table; put \
         that back, or to leave the cluster for good, drain this host and remove {path:?}"
    )
}

impl Identity {
    pub fn load(state: &Path) -> Result<Option<Self>> {
        let path = state.join(FILE);
        let text = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.with_context(|| format!("cannot read {path:?}"))?,
        };
        // The error would quote the key.
        let saved: Self = serde_json::from_slice(&text)
            .ok()
            .with_context(|| format!("{path:?} is damaged; remove it to join as a new host"))?;
        Ok(Some(Self { path, ..saved }))
    }

    pub async fn establish(
        state: &Path,
        saved: Option<Self>,
        database: &Database,
        bucket: &Bucket,
    ) -> Result<Self> {
        let mut cluster = read_id(database).await?;
        match saved {
            Some(saved) if Some(&saved.cluster) == cluster.as_ref() => return Ok(saved),
            Some(Self { path, has_joined: true, .. }) => bail!(
                "this host has joined another cluster than the one in cluster.database; correct \
                 that, or remove {path:?} to bring what this host has into this cluster"
            ),
            _ => {}
        }
        if cluster.is_none() {
            let id = hex::encode(rand::random::<[u8; 8]>());
            let stored = bucket.put(&key_name(&id), Key::generate()?.into()).await;
            stored.context("cannot store the cluster's key; check cluster.bucket")?;
            // Of several hosts that start at once, one wins.
            database.execute("UPDATE cluster SET id = $1 WHERE id IS NULL", &[&id]).await?;
            cluster = read_id(database).await?;
        }
        let cluster = cluster.context("the database has lost the cluster's id")?;
        let key = bucket.get(&key_name(&cluster)).await;
        let key = key.context("cannot read the cluster's key; all hosts need the same bucket")?;
        ensure!(!key.is_empty(), "the cluster's key in the bucket is empty");
        let (key, host) = (String::from_utf8(key.into())?, hex::encode(rand::random::<[u8; 6]>()));
        let identity = Self { path: state.join(FILE), cluster, host, key, has_joined: false };
        identity.save().map(|()| identity)
    }

    pub fn save(&self) -> Result<()> {
        let folder = self.path.parent().unwrap_or(&self.path);
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec(self)?)?;
        draft.as_file().sync_all()?;
        draft.persist(&self.path)?;
        Ok(std::fs::File::open(folder)?.sync_all()?)
    }
}

async fn read_id(database: &Database) -> Result<Option<String>> {
    Ok(database.query("SELECT id FROM cluster", &[]).await?.first().and_then(|row| row.get(0)))
}

fn key_name(cluster: &str) -> String {
    format!("keys/{cluster}.pem")
}
