//! Calls that make, use and remove snapshots.

use super::{Call, Description, NewSnapshot, Result, SnapshotInfo};
use crate::engine::Page;

impl Call {
    pub async fn create_snapshot(&self, sandbox: &str, new: NewSnapshot) -> Result<SnapshotInfo> {
        let snapshot = self.engine().snapshots.create(&*self.find(sandbox).await?, new).await?;
        self.set_subject(&snapshot.record.id);
        Ok(snapshot)
    }

    pub async fn restore_snapshot(&self, sandbox: &str, snapshot: &str) -> Result<Description> {
        self.set_subject(snapshot);
        self.engine().snapshots.restore(&*self.find(sandbox).await?, snapshot).await
    }

    pub async fn list_snapshots(&self, cursor: Option<&str>) -> Result<Page<SnapshotInfo>> {
        self.engine().snapshots.list(&self.owner, cursor).await
    }

    pub async fn all_snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.engine().snapshots.all(&self.owner).await
    }

    pub async fn set_snapshot_lifetime(
        &self,
        snapshot: &str,
        seconds: f64,
    ) -> Result<SnapshotInfo> {
        self.set_subject(snapshot);
        let snapshot = self.engine().snapshots.set_lifetime(&self.owner, snapshot, seconds).await?;
        self.set_subject(&snapshot.record.id);
        Ok(snapshot)
    }

    /// Returns its id.
    pub async fn delete_snapshot(&self, snapshot: &str) -> Result<String> {
        self.set_subject(snapshot);
        self.engine().snapshots.delete(&self.owner, snapshot).await
    }
}
