//! Makes a guest's picture safe to show: one bad or huge image can break a whole conversation.

use std::io::Cursor;

use image::codecs::jpeg::JpegEncoder;
use image::imageops::FilterType;
use image::{DynamicImage, ImageFormat, ImageReader, ImageResult, Limits};
use tokio_util::sync::CancellationToken;

use crate::engine::{Code, Lease, Owner, Result, blocking};
use crate::util::quota::{FairSemaphore, KeyedSemaphore};

const MAX_FILE_BYTES: usize = 32 << 20;
const MAX_DECODED_BYTES: u64 = 256 << 20;
const MAX_DECODED_SIDE: u32 = 65_535;
/// Models scale anything larger down themselves.
const MAX_SIDE: u32 = 1568;
const MAX_BYTES: usize = 1 << 20;

pub struct Picture {
    pub mime_type: &'static str,
    pub bytes: Vec<u8>,
}

/// Bounds the memory that pictures take, as files and decoded.
pub struct Pictures {
    files: KeyedSemaphore<Owner>,
    decodings: FairSemaphore<Owner>,
}

impl Default for Pictures {
    fn default() -> Self {
        Self { files: KeyedSemaphore::new(8), decodings: FairSemaphore::new(2) }
    }
}

impl Pictures {
    pub async fn read(
        &self,
        owner: &Owner,
        lease: &Lease,
        path: &str,
        cancel: &CancellationToken,
    ) -> Result<Picture> {
        let _slot = self.files.of(owner).acquire_owned().await;
        let bytes = lease.read_whole(path, MAX_FILE_BYTES, cancel).await?;
        let _permit = self.decodings.acquire(owner).await;
        blocking(move || {
            prepare(bytes).map_err(|error| {
                Code::InvalidArgument.because(format!("it is damaged or too large ({error})"))
            })
        })
        .await
    }
}

fn prepare(bytes: Vec<u8>) -> ImageResult<Picture> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    (limits.max_image_width, limits.max_image_height) =
        (Some(MAX_DECODED_SIDE), Some(MAX_DECODED_SIDE));
    let format = image::guess_format(&bytes)?;
    let mut reader = ImageReader::with_format(Cursor::new(&bytes), format);
    reader.limits(limits);
    let mut image = reader.decode()?;
    match image.width().max(image.height()) {
        // A good filter takes many times the picture's own memory, so a quick one goes first.
        side if side > 2 * MAX_SIDE => image = image.thumbnail(2 * MAX_SIDE, 2 * MAX_SIDE),
        side if side <= MAX_SIDE && bytes.len() <= MAX_BYTES && format == ImageFormat::Png => {
            return Ok(Picture { mime_type: format.to_mime_type(), bytes });
        }
        _ => {}
    }
    if image.width().max(image.height()) > MAX_SIDE {
        image = image.resize(MAX_SIDE, MAX_SIDE, FilterType::Triangle);
    }
    encode(&image, format != ImageFormat::Jpeg)
}

fn encode(image: &DynamicImage, try_png: bool) -> ImageResult<Picture> {
    let mut bytes = Vec::new();
    if try_png {
        image.to_rgba8().write_to(&mut Cursor::new(&mut bytes), ImageFormat::Png)?;
        if bytes.len() <= MAX_BYTES {
            return Ok(Picture { mime_type: "image/png", bytes });
        }
    }
    let opaque = image.to_rgb8();
    for quality in [85, 50, 15] {
        bytes.clear();
        JpegEncoder::new_with_quality(&mut bytes, quality).encode_image(&opaque)?;
        if bytes.len() <= MAX_BYTES {
            break;
        }
    }
    Ok(Picture { mime_type: "image/jpeg", bytes })
}
