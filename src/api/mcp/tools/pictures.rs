//! Fetches and encodes the pictures that are attached to a tool's result.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::ToolCall;
use crate::service::Lease;
use crate::wire::Note;

const MAX_SHOWN: usize = 6;

#[derive(Serialize, Deserialize)]
pub struct EncodedPicture {
    pub mime_type: String,
    pub base64: String,
}

/// The call has done its work, so a picture that cannot be shown is a note and not an error. A
/// job's pictures also go into the timeline.
pub async fn fetch(
    call: &ToolCall<'_>,
    (lease, job): (&Lease, Option<&str>),
    paths: &[String],
    notes: &mut Vec<Note>,
) -> Vec<EncodedPicture> {
    let mut images = Vec::new();
    for (number, path) in paths.iter().take(MAX_SHOWN).enumerate() {
        let picture = call.picture(lease, path).await;
        if let (Ok(picture), Some(job)) = (&picture, job) {
            lease.record_picture(job, number, &picture.bytes);
        }
        match picture {
            Ok(picture) => images.push(EncodedPicture {
                mime_type: picture.mime_type.into(),
                base64: BASE64_STANDARD.encode(picture.bytes),
            }),
            Err(error) => {
                notes.push(error.into_note().context(format_args!("{path:?} cannot be shown")))
            }
        }
    }
    if paths.len() > MAX_SHOWN {
        notes.push(
            format!(
                "only the first {MAX_SHOWN} pictures are shown; see others with readSandboxFile"
            )
            .into(),
        );
    }
    images
}
