//! Calls on an owner's volumes.

use super::{Call, Code, Error, EventType, Result, VolumeFiles, VolumeInfo};
use crate::engine::blocking;

pub struct VolumeName {
    /// A later volume of the same name has another.
    pub id: String,
    pub name: String,
}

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

    /// Unlike [`Self::list_volumes`], it measures nothing.
    pub fn volume_names(&self) -> Vec<VolumeName> {
        let records = self.engine().volumes.owned_by(&self.owner).into_iter().map(|it| it.record());
        records.map(|it| VolumeName { id: it.id, name: it.name }).collect()
    }

    pub fn find_volume(&self, id_or_name: &str) -> Result<VolumeName> {
        let names = self.volume_names().into_iter();
        let found = names.filter(|it| it.id == id_or_name || it.name == id_or_name);
        found.max_by_key(|it| it.id == id_or_name).ok_or_else(|| unknown(id_or_name))
    }

    /// `work` may block.
    pub async fn with_volume_files<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&VolumeFiles) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (engine, owner) = (self.engine().clone(), self.owner.clone());
        let volume = engine.volumes.owned_by(&owner).into_iter().find(|it| it.disk.id() == id);
        let volume = volume.ok_or_else(|| unknown(id))?;
        self.set_subject(&volume.record().name);
        blocking(move || work(&VolumeFiles::open(engine, owner, volume)?)).await
    }

    pub async fn remove_volume(&self, name: &str) -> Result<()> {
        self.set_subject(name);
        self.engine().remove_volume(&self.owner, name).await?;
        self.publish(EventType::Volume, "destroy", name);
        Ok(())
    }
}

fn unknown(volume: &str) -> Error {
    Code::NotFound.because(format!("you have no volume {:?}; create it", format!("{volume:.130}")))
}
