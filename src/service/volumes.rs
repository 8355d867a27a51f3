//! Calls on an owner's volumes.

use super::{Call, Result, VolumeInfo};

impl Call {
    pub async fn create_volume(&self, name: &str, size_mb: Option<u64>) -> Result<VolumeInfo> {
        self.set_subject(name);
        let volume = self.engine().create_volume(&self.owner, name, size_mb).await?;
        self.engine().describe_volume(volume).await
    }

    pub async fn list_volumes(&self) -> Result<Vec<VolumeInfo>> {
        let mut described = Vec::new();
        for volume in self.engine().volumes.owned_by(&self.owner) {
            described.push(self.engine().describe_volume(volume).await?);
        }
        Ok(described)
    }

    pub async fn remove_volume(&self, name: &str) -> Result<()> {
        self.set_subject(name);
        self.engine().remove_volume(&self.owner, name).await
    }
}
