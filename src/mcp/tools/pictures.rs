//! Pictures, as they follow a result.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::Caller;
use crate::engine::Lease;

const MAX_SHOWN: usize = 6;

#[derive(Serialize, Deserialize)]
pub struct Image {
    pub mime_type: String,
    pub base64: String,
}

/// The call has done its work, so a picture that cannot be shown is a note and not an error.
pub async fn fetch(
    caller: &Caller<'_>,
    lease: &Lease,
    paths: &[String],
    notes: &mut Vec<String>,
) -> Vec<Image> {
    let mut images = Vec::new();
    for path in paths.iter().take(MAX_SHOWN) {
        match caller.engine.picture(lease, path, caller.cancel).await {
            Ok(picture) => images.push(Image {
                mime_type: picture.mime_type.into(),
                base64: BASE64_STANDARD.encode(picture.bytes),
            }),
            Err(error) => notes.push(format!("{path:?} cannot be shown: {}", error.message)),
        }
    }
    if paths.len() > MAX_SHOWN {
        notes.push(format!(
            "only the first {MAX_SHOWN} pictures are shown; see others with readSandboxFile"
        ));
    }
    images
}
