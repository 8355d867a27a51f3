//! The stream that an export or a backup is: a series of blobs, each made of chunks.
//!
//! It knows nothing of what the blobs mean. `docs/moving.md` describes the format.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod reader;
mod writer;

use std::io::{self, ErrorKind, Read, Write};

use crate::chunks::{self, Hash, damaged};

pub use reader::Reader;
pub use writer::{Output, Writer};

const MAGIC: &[u8] = b"cryobox archive ";
const VERSION: u8 = b'1';

pub enum Frame {
    /// A chunk that has not come before, compressed.
    Chunk(Hash, Vec<u8>),
    /// A chunk again, by the number of those that came before it.
    Repeat(u64),
    /// With the hash of the hashes of the blob's chunks.
    EndOfBlob(Hash),
    End,
}

pub fn write_header(output: &mut impl Write) -> io::Result<()> {
    output.write_all(&[MAGIC, &[VERSION, b'\n']].concat())
}

pub fn read_header(input: &mut impl Read) -> io::Result<()> {
    let mut header = Vec::new();
    input.take(MAGIC.len() as u64 + 2).read_to_end(&mut header)?;
    Err(damaged(match header.strip_prefix(MAGIC) {
        Some([VERSION, b'\n']) => return Ok(()),
        Some([_, _]) => "it is from a newer cryobox; upgrade this one",
        _ if header.starts_with(b"age-encryption") => "it is encrypted; pass its key with --key",
        _ => "it was not made by `cryobox export` or `cryobox backup`",
    }))
}

impl Frame {
    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let parts: &[&[u8]] = match self {
            Self::Chunk(hash, data) => &[b"C", hash, &(data.len() as u32).to_le_bytes(), data],
            Self::Repeat(number) => &[b"R", &number.to_le_bytes()],
            Self::EndOfBlob(hash) => &[b"E", hash],
            Self::End => &[b"Z"],
        };
        parts.iter().try_for_each(|part| output.write_all(part))
    }

    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        Ok(match &array(input)? {
            b"C" => {
                let (hash, length) = (array(input)?, u32::from_le_bytes(array(input)?) as usize);
                if length > chunks::MAX_BYTES {
                    return Err(damaged("a chunk is too large"));
                }
                let mut data = vec![0; length];
                fill(input, &mut data)?;
                Self::Chunk(hash, data)
            }
            b"R" => Self::Repeat(u64::from_le_bytes(array(input)?)),
            b"E" => Self::EndOfBlob(array(input)?),
            b"Z" => Self::End,
            _ => return Err(damaged("it has a frame of no known kind")),
        })
    }
}

fn array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill(input, &mut bytes).map(|()| bytes)
}

fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<()> {
    input.read_exact(buffer).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => damaged("it is cut short"),
        _ => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chunks::Cut;

    fn write(blobs: &[&[u8]]) -> Vec<u8> {
        let mut archive = Vec::new();
        let mut writer = Writer::new(&mut archive).unwrap();
        for blob in blobs {
            writer.blob(Cut::Pages, 1 << 20, |out| out.write_all(blob)).unwrap().unwrap();
        }
        writer.finish().unwrap();
        archive
    }

    fn read(archive: &[u8], count: usize, max_bytes: u64) -> io::Result<Vec<Vec<u8>>> {
        let mut reader = Reader::new(archive, &std::env::temp_dir(), 1 << 20)?;
        let blobs = (0..count).map(|_| reader.read_blob(max_bytes)).collect::<io::Result<_>>()?;
        reader.finish().map(|()| blobs)
    }

    #[test]
    fn a_chunk_is_sent_once_and_a_blob_cannot_outgrow_its_limit() {
        let blobs: [&[u8]; 4] = [&[7; 1 << 20], b"", b"text", &[7; 1 << 19]];
        let archive = write(&blobs);
        assert!(archive.len() < 5000 && read(&archive, 4, 1 << 20).unwrap() == blobs);
        assert_eq!(read(&archive, 4, 999_999).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }

    #[test]
    fn no_cut_and_no_changed_byte_gives_other_data() {
        let blobs: [&[u8]; 4] = [b"one", b"two", b"one", b"two"];
        let archive = write(&blobs);
        for at in 0..archive.len() {
            assert_eq!(read(&archive[..at], 4, 9).unwrap_err().kind(), ErrorKind::InvalidData);
            let mut changed = archive.clone();
            changed[at] ^= 1;
            assert!(read(&changed, 4, 9).ok().is_none_or(|read| read == blobs), "at {at}");
        }
    }
}
