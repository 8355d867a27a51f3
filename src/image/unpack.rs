//! Unpacks a tar stream, plain or in gzip or zstd, into a root. It keeps to limits, and notices a
//! stream that is cut short.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Component, Path};

use flate2::bufread::MultiGzDecoder;
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::root::{Attributes, Root, TooDeep};
use super::whiteout::Whiteouts;
use super::{Error, Result};

const MAX_ENTRIES: u64 = 2_000_000;
/// The `tar` crate holds a long name or an extended header in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 256 << 10;

const OTHER_FORMATS: &[(&[u8], &str)] =
    &[(b"\xfd7zXZ", "xz"), (b"BZh", "bzip2"), (b"PK\x03\x04", "zip")];

pub struct Unpacked {
    /// The SHA-256 of the stream as it came.
    pub digest: String,
    pub size: u64,
}

pub fn unpack(tarball: impl Read, root: &Root, max_bytes: u64) -> Result<Unpacked> {
    decode(tarball, root, max_bytes, None)
}

/// Puts a layer of an OCI image on top of what is there.
pub fn unpack_layer(layer: impl Read, root: &Root, max_bytes: u64) -> Result<Unpacked> {
    decode(layer, root, max_bytes, Some(Whiteouts::default()))
}

fn decode(
    tarball: impl Read,
    root: &Root,
    max_bytes: u64,
    layer: Option<Whiteouts>,
) -> Result<Unpacked> {
    let mut input =
        BufReader::with_capacity(BUFFER_BYTES, Hashed { inner: tarball, hasher: Sha256::new() });
    let start = input.fill_buf().map_err(unreadable)?;
    if let Some((_, format)) = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(Error::Invalid(format!(
            "the file is in {format} format; give a tar, tar.gz or tar.zst file"
        )));
    }
    let plain: Box<dyn Read> = match start {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(&mut input)),
        // The second is a frame that holds no data, with which zstd may start.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(&mut input)?)
        }
        _ => Box::new(&mut input),
    };
    let size = unpack_tar(BufReader::with_capacity(BUFFER_BYTES, plain), root, max_bytes, layer)?;
    Ok(Unpacked { digest: hex::encode(input.into_inner().hasher.finalize()), size })
}

fn unpack_tar(
    input: impl Read,
    root: &Root,
    max_bytes: u64,
    mut layer: Option<Whiteouts>,
) -> Result<u64> {
    let (allowance, ended) = (Cell::new(MAX_HEADER_BYTES), Cell::new(false));
    let mut archive =
        tar::Archive::new(Metered { inner: input, allowance: &allowance, ended: &ended });
    let damaged = |error| if ended.get() { truncated() } else { unreadable(error) };
    root.entry(Path::new("/"))?.set(Attributes { uid: 0, gid: 0, mode: 0o755, mtime: 0 })?;
    let (mut size, mut count) = (0u64, 0);
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = match entry {
            // Some tools leave out a layer's last padding.
            Err(_) if ended.get() && layer.is_some() => break,
            entry => entry.map_err(damaged)?,
        };
        (size, count) = (size.saturating_add(entry.size()), count + 1);
        if size > max_bytes || count > MAX_ENTRIES {
            return Err(Error::TooLarge(format!(
                "the image holds more than limits.image_mb allows, or {MAX_ENTRIES} files in one \
                 layer; make it smaller, or raise that setting"
            )));
        }
        allowance.set(entry.size() + MAX_HEADER_BYTES);
        unpack_entry(&mut entry, root, layer.as_mut())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // A whole archive ends with a block of zeros, which is read before the end of the stream.
    // A layer need not, and has its digest to show that it is whole.
    if ended.get() && layer.is_none() {
        return Err(truncated());
    }
    if count == 0 && layer.is_none() {
        return Err(Error::Invalid(
            "the tarball is empty; give one that holds a root file system".into(),
        ));
    }
    // Reading to the end checks gzip's checksum, and completes the digest.
    allowance.set(max_bytes);
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)?;
    Ok(size)
}

fn unpack_entry(
    entry: &mut tar::Entry<impl Read>,
    root: &Root,
    layer: Option<&mut Whiteouts>,
) -> Result<()> {
    let path = entry.path().map_err(unreadable)?.into_owned();
    let link = entry.link_name().map_err(unreadable)?.unwrap_or_default().into_owned();
    let kind = entry.header().entry_type();
    check_path(&path)?;
    let entry_error = |error: io::Error| match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::Io(error),
        _ if error.get_ref().is_some_and(|it| it.is::<TooDeep>()) => {
            Error::TooLarge(error.to_string())
        }
        _ => Error::Invalid(format!("cannot unpack {path:?}: {error}; rebuild the tarball")),
    };
    if layer.map_or(Ok(false), |layer| layer.apply(&path, root)).map_err(entry_error)? {
        return Ok(());
    }
    let target = || root.entry(&path).map_err(entry_error);
    let target = match kind {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let target = target()?;
            copy(entry, target.create_file().map_err(entry_error)?)?;
            target
        }
        EntryType::Directory => root.create_folder(&path).map_err(entry_error)?,
        EntryType::Symlink => target().and_then(|target| {
            target.create_symlink(&link).map(|()| target).map_err(entry_error)
        })?,
        EntryType::Link => {
            check_path(&link)?;
            return target()?
                .create_hard_link(&root.entry(&link).map_err(entry_error)?)
                .map_err(entry_error);
        }
        // A device or a FIFO in an image would be the host's. It still takes an older file away.
        EntryType::Char | EntryType::Block | EntryType::Fifo => {
            return target()?.remove().map_err(entry_error);
        }
        _ => return io::copy(entry, &mut io::sink()).map(drop).map_err(unreadable),
    };
    target.set(attributes(entry.header()).map_err(unreadable)?).map_err(entry_error)
}

fn check_path(path: &Path) -> Result<()> {
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Error::Invalid(format!(
            "the tarball's entry {path:?} climbs with '..'; rebuild it without"
        )));
    }
    Ok(())
}

/// Some writers leave the owner and time blank.
fn attributes(header: &tar::Header) -> io::Result<Attributes> {
    let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).map_err(io::Error::other);
    let mtime = header.mtime().unwrap_or(0) as i64;
    Ok(Attributes { uid: id(header.uid())?, gid: id(header.gid())?, mode: header.mode()?, mtime })
}

/// Keeps a fault of the tarball apart from one of the disk.
fn copy(entry: &mut tar::Entry<impl Read>, file: impl Write) -> Result<()> {
    let mut left = entry.size();
    let mut file = BufWriter::with_capacity(BUFFER_BYTES.min(left as usize), file);
    let mut buffer = [0; 32 << 10];
    while left > 0 {
        match entry.read(&mut buffer).map_err(unreadable)? {
            0 => return Err(truncated()),
            count => {
                file.write_all(&buffer[..count])?;
                left -= count as u64;
            }
        }
    }
    Ok(file.flush()?)
}

fn truncated() -> Error {
    Error::Invalid(
        "the tarball is truncated, or is not a tar file; build or download it again".into(),
    )
}

fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => truncated(),
        _ => {
            // The message may quote the file's own bytes.
            let cause: String = error.to_string().escape_debug().take(200).collect();
            Error::Invalid(format!(
                "the tarball is damaged, or is not a tar file ({cause}); build or download it again"
            ))
        }
    }
}

struct Hashed<R> {
    inner: R,
    hasher: Sha256,
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

/// Refuses to read beyond an allowance, and records reaching the end.
struct Metered<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
    ended: &'a Cell<bool>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.ended.set(count == 0 && !buffer.is_empty());
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}
