//! Calls on images. What the operator makes at the command line is shared, and all else is its
//! owner's.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::{Build, BuildReport, Call, EventType, ImageInfo, Progress, Result};
use crate::engine::{ImageName, ImageTask, Recipe, Transfer, Versions};
use crate::wire::ImageConfig;

pub enum ImageSource {
    /// By its id or name.
    Sandbox(String),
    Dockerfile(Build),
}

impl Call {
    pub fn list_images(&self) -> Result<Vec<ImageInfo>> {
        self.engine().images.list(&self.owner)
    }

    pub fn default_image(&self) -> Option<String> {
        self.engine().images.default_name(&self.owner).ok()
    }

    pub async fn language_versions(&self, image: &ImageInfo) -> Versions {
        image.versions(self.engine(), &self.owner).await
    }

    pub fn count_stored_layers(&self, ids: &[String]) -> Result<usize> {
        self.engine().images.count_stored(&self.owner, ids)
    }

    pub async fn import_image(
        &self,
        name: String,
        tarball: impl Read + Send + 'static,
    ) -> Result<ImageInfo> {
        self.make_image(name, |task| task.import(tarball)).await
    }

    pub async fn commit_image(&self, sandbox: &str, name: String) -> Result<ImageInfo> {
        let sandbox = self.find(sandbox).await?;
        self.make_image(name, move |task| task.commit(&sandbox)).await
    }

    pub async fn build_image(
        &self,
        name: String,
        (build, context): (Build, File),
        log: impl Fn(&[u8]) + Send + 'static,
    ) -> Result<BuildReport> {
        self.make_image(name, move |task| task.build(&build, Some(context), &log)).await
    }

    /// The work goes on after `wait`. Without a source, this waits for work that has begun.
    pub async fn create_image(
        &self,
        name: String,
        source: Option<ImageSource>,
        wait: Duration,
    ) -> Result<Progress> {
        self.set_subject(&name);
        let recipe = match source {
            Some(ImageSource::Sandbox(id)) => Some(Recipe::Sandbox(self.find(&id).await?)),
            Some(ImageSource::Dockerfile(build)) => Some(Recipe::Dockerfile(build)),
            None => None,
        };
        let progress = self.engine().create_image(&self.owner, name, recipe, wait);
        self.cancel.run_until_cancelled(progress).await.ok_or_else(super::Error::cancelled)?
    }

    /// Writes each layer, from the lowest up, to a stream of its own.
    pub async fn save_image<F: Future<Output = Result<UnixStream>>>(
        &self,
        name: &str,
        open: impl Fn() -> F,
    ) -> Result<ImageConfig> {
        self.set_subject(name);
        let (config, layers) = self.engine().images.parts(&self.owner, name).await?;
        for layer in layers {
            let pack = move |transfer: &Transfer| transfer.pack(&layer);
            Transfer::run(self.engine(), &self.owner, open().await?, &self.cancel, pack).await?;
        }
        Ok(config)
    }

    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.set_subject(name);
        self.engine().images.remove(&self.owner, name, self.is_admin()).await?;
        self.publish(EventType::Image, "destroy", name);
        Ok(())
    }

    pub async fn prune_build_cache(&self) -> Result<()> {
        self.engine().images.prune(&self.owner).await
    }

    async fn make_image<T: Send + 'static>(
        &self,
        name: String,
        work: impl FnOnce(&ImageTask) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.set_subject(&name);
        let name = ImageName { name, is_shared: self.is_admin() };
        ImageTask::run(self.engine(), &self.owner, name, &self.cancel, work).await
    }
}
