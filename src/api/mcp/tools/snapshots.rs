//! Tools that make, use and remove snapshots.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandbox::Sandbox;
use super::{Effect, Tool, ToolCall};
use crate::service::{NO_LIFETIME, NewSnapshot, Result, SnapshotInfo};

#[derive(Serialize, JsonSchema)]
pub struct Snapshot {
    /// What from_snapshot, restoreSnapshot and deleteSnapshot take.
    snapshot_id: String,
    /// The name that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// The sandbox that it was taken of.
    sandbox_id: String,
    /// The image that its copies have.
    image: String,
    /// The bytes of memory and files that it holds.
    size: u64,
    /// In unix seconds.
    created_at: i64,
    /// When it is deleted, in unix seconds. Absent if it lasts until deleteSnapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<i64>,
}

impl From<SnapshotInfo> for Snapshot {
    fn from(SnapshotInfo { record, expires_at }: SnapshotInfo) -> Self {
        Self {
            snapshot_id: record.id,
            name: record.name,
            sandbox_id: record.sandbox,
            size: record.checkpoint.stored_bytes(&record.config),
            image: record.config.image,
            created_at: record.created_at.as_second(),
            expires_at: expires_at.map(|time| time.as_second()),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct CreateSnapshot {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// A name that works wherever a snapshot_id does. It must be unique.
    name: Option<String>,
    /// If a snapshot already has this name, delete that one.
    #[serde(default)]
    replace: bool,
    /// Seconds until the snapshot is deleted. Default: it lasts until deleteSnapshot.
    #[schemars(range(min = NO_LIFETIME))]
    max_alive_time: Option<f64>,
}

impl Tool for CreateSnapshot {
    const NAME: &str = "createSnapshot";
    const TITLE: &str = "Take a snapshot of a sandbox";
    const DESCRIPTION: &str = "\
        Save a sandbox's files, variables and processes as a snapshot, and leave the sandbox \
        usable. Use it before a risky step, to go back with restoreSnapshot, or after a slow \
        set-up, to start copies with createSandbox's from_snapshot. It is not needed to keep a \
        sandbox between calls. Returns the snapshot_id and size.";
    const EFFECT: Effect = Effect::Changes;
    type Output = Snapshot;

    async fn run(self, call: &ToolCall<'_>) -> Result<Snapshot> {
        let Self { sandbox_id, name, replace, max_alive_time } = self;
        let new = NewSnapshot { name, replace, max_alive_time };
        Ok(call.create_snapshot(&sandbox_id, new).await?.into())
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct RestoreSnapshot {
    /// The id or name of the sandbox to roll back.
    sandbox_id: String,
    /// The snapshot's id or name.
    snapshot_id: String,
}

impl Tool for RestoreSnapshot {
    const NAME: &str = "restoreSnapshot";
    const TITLE: &str = "Roll a sandbox back to a snapshot";
    const DESCRIPTION: &str = "\
        Put a sandbox's files, variables and processes back as they are in a snapshot, and lose \
        all that has changed since. Use it to undo a step that went wrong; to keep the present \
        state too, use createSandbox with from_snapshot instead. The sandbox keeps its id, name \
        and expiry, and the snapshot can be used again. Returns the sandbox.";
    const EFFECT: Effect = Effect::Replaces;
    type Output = Sandbox;

    async fn run(self, call: &ToolCall<'_>) -> Result<Sandbox> {
        Ok(call.restore_snapshot(&self.sandbox_id, &self.snapshot_id).await?.into())
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct ListSnapshots {
    /// The next_cursor of the previous page.
    cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Listed {
    /// Up to 50 snapshots.
    snapshots: Vec<Snapshot>,
    /// Present if there are more; pass it as cursor.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

impl Tool for ListSnapshots {
    const NAME: &str = "listSnapshots";
    const TITLE: &str = "List snapshots";
    const DESCRIPTION: &str = "\
        List the snapshots that you took with createSnapshot and that have not expired. Use it to \
        find one to restore, copy or delete. For live sandboxes, use listSandboxes instead. \
        Returns each snapshot's id, name, source, size and expiry, a page at a time.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Listed;

    async fn run(self, call: &ToolCall<'_>) -> Result<Listed> {
        let page = call.list_snapshots(self.cursor.as_deref()).await?;
        let snapshots = page.items.into_iter().map(Snapshot::from).collect();
        Ok(Listed { snapshots, next_cursor: page.next_cursor })
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct UpdateSnapshot {
    /// The snapshot's id or name.
    snapshot_id: String,
    /// Seconds from now until the snapshot is deleted, or -1 to keep it until deleteSnapshot.
    #[schemars(range(min = NO_LIFETIME))]
    max_alive_time: f64,
}

impl Tool for UpdateSnapshot {
    const NAME: &str = "updateSnapshot";
    const TITLE: &str = "Change a snapshot's lifetime";
    const DESCRIPTION: &str = "\
        Set or remove the time at which a snapshot is deleted. Use it to keep a snapshot that was \
        given a max_alive_time, or to let one go later. What it holds never changes; to save a \
        newer state, use createSnapshot with replace instead. Returns the snapshot.";
    const EFFECT: Effect = Effect::Changes;
    type Output = Snapshot;

    async fn run(self, call: &ToolCall<'_>) -> Result<Snapshot> {
        Ok(call.set_snapshot_lifetime(&self.snapshot_id, self.max_alive_time).await?.into())
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct DeleteSnapshot {
    /// The snapshot's id or name.
    snapshot_id: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Deleted {
    /// The id of the snapshot that was deleted.
    deleted: String,
}

impl Tool for DeleteSnapshot {
    const NAME: &str = "deleteSnapshot";
    const TITLE: &str = "Delete a snapshot";
    const DESCRIPTION: &str = "\
        Delete a snapshot for good. Use it to free disk space once you need no \
        more copies of it. Sandboxes that were made from it are not harmed; to end one of those, \
        use killSandbox instead. Returns the id deleted.";
    const EFFECT: Effect = Effect::Replaces;
    type Output = Deleted;

    async fn run(self, call: &ToolCall<'_>) -> Result<Deleted> {
        Ok(Deleted { deleted: call.delete_snapshot(&self.snapshot_id).await? })
    }
}
