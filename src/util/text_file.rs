//! Reads a small file that a person has typed or saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

const MAX_BYTES: u64 = 1 << 20;

/// UTF-8, or UTF-16 with a byte order mark, with any system's line ends. Other encodings differ
/// from these only in letters that are harmless in a comment.
pub fn read(path: &Path) -> Result<String> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let decoded = decoder.utf8_passthru(true).strip_bom(true).build(File::open(path)?);
    let mut bytes = Vec::new();
    decoded.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB; name the right file");
    ensure!(!bytes.contains(&0), "it is not UTF-8 text; save it as that");
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}
