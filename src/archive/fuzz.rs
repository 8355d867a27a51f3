//! What must hold of reading an archive, whatever the bytes.

use std::io::{ErrorKind, Read};

use super::{Frame, Reader};
use crate::chunks::{self, Codec};

const MAX_BYTES: u64 = 1 << 20;

/// No blob outgrows its limit, nothing is left in the folder, and a fault is put down to the input.
pub fn archive(data: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    for archive in [data, &with_hashes(data)] {
        let read = || {
            let mut reader = Reader::new(archive, folder.path(), MAX_BYTES)?;
            for is_skipped in [false, true].into_iter().cycle().take(64) {
                let (blob, mut bytes) = (reader.next_blob(MAX_BYTES)?, Vec::new());
                blob.take(if is_skipped { 1 } else { u64::MAX }).read_to_end(&mut bytes)?;
                assert!(bytes.len() as u64 <= MAX_BYTES);
            }
            reader.finish()
        };
        let is_inputs = |kind| matches!(kind, ErrorKind::InvalidData | ErrorKind::FileTooLarge);
        assert!(read().err().is_none_or(|error| is_inputs(error.kind())));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

/// A fuzzer would never get a hash right. This takes each chunk's data to be uncompressed, and
/// makes a valid archive of it.
fn with_hashes(mut data: &[u8]) -> Vec<u8> {
    let (mut archive, mut codec) = (Vec::new(), Codec::new().unwrap());
    let (mut blob, mut hashes) = (blake3::Hasher::new(), Vec::new());
    let _ = super::read_header(&mut data);
    super::write_header(&mut archive).unwrap();
    while let Ok(frame) = Frame::read(&mut data) {
        let frame = match frame {
            Frame::Chunk(_, plain) => {
                let hash = chunks::hash(&plain);
                hashes.push(hash);
                blob.update(&hash);
                Frame::Chunk(hash, codec.compress(&plain).unwrap_or_default().to_vec())
            }
            Frame::Repeat(number) => {
                blob.update(hashes.get(number as usize).map_or(&[], |hash| &hash[..]));
                frame
            }
            Frame::EndOfBlob(_) => Frame::EndOfBlob(std::mem::take(&mut blob).finalize().into()),
            Frame::End => frame,
        };
        frame.write(&mut archive).unwrap();
    }
    archive
}
