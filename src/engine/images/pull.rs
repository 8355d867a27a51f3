//! Pulls an image for a caller who cannot do so themselves. It has no login but the caller's, and
//! reaches only what a sandbox could.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use reqwest::{Request, Response};

use super::{ImageInfo, ImageName, ImageTask};
use crate::engine::{NetworkRequest, Result};
use crate::image::registry::{self, Failure, Http, Repository};
use crate::image::{self, layout};
use crate::layers::View;
use crate::network::{self, Gateway};

struct UnderPolicy(Arc<Gateway>);

impl Http for UnderPolicy {
    fn send(&self, request: Request) -> BoxFuture<'_, registry::Result<Response>> {
        Box::pin(async move {
            let response = self.0.get(request.url().clone(), request.headers().clone()).await;
            response.map_err(|failure| match failure {
                network::Failure::Denied(note) => Failure::Denied(note.text),
                network::Failure::NotFound(_) => Failure::Refused("there is no such host".into()),
                other => Failure::Passing(other.to_string()),
            })
        })
    }
}

impl ImageTask {
    /// The image becomes the owner's own, under its reference.
    pub(super) fn pull(
        &self,
        reference: &str,
        login: Option<(String, String)>,
    ) -> Result<ImageInfo> {
        let http = UnderPolicy(self.gateway(&NetworkRequest::default())?);
        let repository = Repository::new(http, registry::parse(reference)?, login, false)?;
        let remote = self.until_cancelled(async { Ok(repository.resolve().await?) })?;
        let stored =
            self.engine.images.count_stored(&self.owner, &layout::layer_ids(&remote.layers))?;
        let (room, folder) = (self.room()?, self.store().scratch()?);
        if remote.bytes_to_download(stored) > room.image_bytes.min(room.new_bytes) {
            return Err(image::Error::NoRoom.into());
        }
        let download = repository.download(&remote, stored, folder.path(), &|_| {});
        self.until_cancelled(async { Ok(download.await?) })?;
        let layout = View { layers: vec![folder.path().into()] };
        let image = self.store().add_layout(&layout, &self.owner.to_string(), self.room()?)?;
        self.name(&ImageName { name: reference.into(), is_shared: false }, image)
    }

    pub(super) fn gateway(&self, access: &NetworkRequest) -> Result<Arc<Gateway>> {
        let network = &self.engine.network;
        let policy = access.apply(network.settings.default_policy(), network.settings.ceiling)?;
        Ok(Gateway::new(network.clone(), self.owner.to_string(), policy))
    }
}
