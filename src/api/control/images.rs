//! The control requests on images that send more than a result.

use std::fs::File;

use tokio::sync::mpsc;

use super::Event;
use super::session::Session;
use crate::service::{Build, BuildReport, Call, Result};

impl Session<'_> {
    pub async fn build(
        &self,
        call: &Call,
        name: String,
        build: Build,
        context: File,
    ) -> Result<BuildReport> {
        let (sender, mut chunks) = mpsc::channel::<Vec<u8>>(4);
        let log = move |bytes: &[u8]| drop(sender.blocking_send(bytes.into()));
        let pass_on = async move {
            while let Some(chunk) = chunks.recv().await
                && self.send(Event::Stderr, &chunk).await.is_ok()
            {}
        };
        let pass_on = self.cancel.run_until_cancelled(pass_on);
        tokio::join!(call.build_image(name, (build, context), log), pass_on).0
    }
}
