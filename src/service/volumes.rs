//! Calls on an owner's volumes.

use super::{Call, Code, Error, EventType, Owner, Result, VolumeFiles, VolumeInfo};
use crate::engine::blocking;

pub struct VolumeName {
    /// A later volume of the same name has another.
    pub id: String,
    pub name: String,
}

impl Call {
    pub async fn create_volume(&self, name: &str, size_mb: Option<u64>) -> Result<VolumeInfo> {
        self.set_subject(name);
        if let Some(cluster) = self.engine().cluster() {
            return cluster.create_volume(&self.owner, name, size_mb).await;
        }
        let volume = self.engine().create_volume(&self.owner, name, size_mb).await?;
        self.engine().describe_volume(volume).await
    }

    pub async fn list_volumes(&self) -> Result<Vec<VolumeInfo>> {
        match self.engine().cluster() {
            Some(cluster) => Ok(cluster.list_volumes(&self.owner).await),
            None => self.engine().list_volumes_here(&self.owner).await,
        }
    }

    /// Unlike [`Self::list_volumes`], it measures nothing.
    pub fn volume_names(&self) -> Vec<VolumeName> {
        self.volumes_of(&self.owner)
    }

    pub(super) fn volumes_of(&self, owner: &Owner) -> Vec<VolumeName> {
        let records = match self.engine().cluster() {
            Some(cluster) => cluster.volume_records(owner),
            None => self.engine().volumes.owned_by(owner).iter().map(|it| it.record()).collect(),
        };
        records.into_iter().map(|it| VolumeName { id: it.id, name: it.name }).collect()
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
        self.remove_volume_of(&self.owner, name).await?;
        self.publish(EventType::Volume, "destroy", name);
        Ok(())
    }

    pub(super) async fn remove_volume_of(&self, owner: &Owner, name: &str) -> Result<()> {
        match self.engine().cluster() {
            Some(cluster) => cluster.remove_volume(owner, name).await,
            None => self.engine().remove_volume(owner, name).await,
        }
    }
}

fn unknown(volume: &str) -> Error {
    Code::NotFound.because(format!("you have no volume {:?}; create it", format!("{volume:.130}")))
}
