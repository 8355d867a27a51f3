//! Unpacks a tar stream, plain or compressed, into a draft. It keeps to limits, and notices a stream
//! that is cut short.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::draft::{Content, Draft};
use super::whiteout::Whiteouts;
use super::{Error, Result};
use crate::file_changes::Attributes;

/// The `tar` crate holds a long name or an extended header in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// Twice what `xz -9` needs.
const MAX_XZ_MEMORY: u64 = 130 << 20;
const BUFFER_BYTES: usize = 256 << 10;
pub(super) const XATTR_PREFIX: &str = "SCHILY.xattr.";

/// What a tarball is, which decides what its entries mean.
#[derive(Clone, Copy)]
pub enum Tarball<'a> {
    /// A whole root file system.
    Root,
    /// A layer of an OCI image, which has whiteouts.
    Layer,
    /// Files to add in this folder, each with its attributes changed so.
    Files(&'a Path, &'a dyn Fn(&mut Attributes)),
}

/// Returns the SHA-256 of the stream as it came.
pub fn unpack(input: impl Read, kind: Tarball, draft: &mut Draft) -> Result<String> {
    let mut input =
        BufReader::with_capacity(BUFFER_BYTES, Hashed { inner: input, hasher: Sha256::new() });
    unpack_tar(BufReader::with_capacity(BUFFER_BYTES, decompress(&mut input)?), kind, draft)?;
    Ok(hex::encode(input.into_inner().hasher.finalize()))
}

pub fn is_tarball(input: impl Read) -> bool {
    let mut header = tar::Header::new_old();
    let read = decompress(BufReader::new(input)).map(|mut it| it.read_exact(header.as_mut_bytes()));
    let given = header.cksum().ok();
    header.set_cksum();
    matches!(read, Ok(Ok(()))) && given == header.cksum().ok()
}

fn decompress<'a>(mut input: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(match input.fill_buf().map_err(unreadable)? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(input)),
        // The second is a frame that holds no data, with which zstd may start.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED);
            Box::new(XzDecoder::new_stream(input, stream.map_err(io::Error::other)?))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Box::new(MultiBzDecoder::new(input)),
        [b'P', b'K', 3, 4, ..] => {
            return Err(Error::Invalid("the file is in zip format; give a tar file".into()));
        }
        _ => Box::new(input),
    })
}

fn unpack_tar(input: impl Read, kind: Tarball, draft: &mut Draft) -> Result<()> {
    let (allowance, ended) = (Cell::new(MAX_HEADER_BYTES), Cell::new(false));
    let mut archive =
        tar::Archive::new(Metered { inner: input, allowance: &allowance, ended: &ended });
    let damaged = |error| if ended.get() { truncated() } else { unreadable(error) };
    let (is_layer, mut whiteouts) = (matches!(kind, Tarball::Layer), Whiteouts::default());
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = match entry {
            // Some tools leave out a layer's last padding.
            Err(_) if ended.get() && is_layer => break,
            entry => entry.map_err(damaged)?,
        };
        if entry.size() > draft.max_bytes - draft.size {
            return Err(Error::NoRoom);
        }
        allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        unpack_entry(&mut entry, kind, &mut whiteouts, draft)?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // A whole archive ends with a block of zeros, which is read before the end of the stream.
    // A layer need not, and has its digest to show that it is whole.
    if ended.get() && !is_layer {
        return Err(truncated());
    }
    if draft.entries == 0 && matches!(kind, Tarball::Root) {
        return Err(Error::Invalid(
            "the tarball is empty; give one that holds a root file system".into(),
        ));
    }
    // Reading to the end checks gzip's checksum, and completes the digest.
    allowance.set(draft.max_bytes.max(MAX_HEADER_BYTES));
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(unreadable)
}

fn unpack_entry(
    entry: &mut tar::Entry<impl Read>,
    kind: Tarball,
    whiteouts: &mut Whiteouts,
    draft: &mut Draft,
) -> Result<()> {
    let place = |path: &Path| {
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(Error::Invalid(format!(
                "the tarball's entry {path:?} climbs with '..'; rebuild it without"
            )));
        }
        let folder = if let Tarball::Files(folder, _) = kind { folder } else { Path::new("/") };
        Ok(folder.join(path.strip_prefix("/").unwrap_or(path)))
    };
    let path = place(&entry.path().map_err(unreadable)?)?;
    let link = entry.link_name().map_err(unreadable)?.unwrap_or_default().into_owned();
    if matches!(kind, Tarball::Layer) && whiteouts.apply(&path, draft)? {
        return Ok(());
    }
    let read_attributes = |entry: &mut _| {
        let mut attributes = attributes(entry).map_err(unreadable)?;
        if let Tarball::Files(_, adjust) = kind {
            adjust(&mut attributes);
        }
        Ok::<_, Error>(attributes)
    };
    let none = &Attributes::default();
    match entry.header().entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let (attributes, size) = (read_attributes(entry)?, entry.size());
            draft.put(&path, Content::File(size, &mut |file| copy(entry, file)), &attributes)
        }
        // Files that are added to `/` must not replace its `lib`, if that is a link to a folder.
        EntryType::Directory if matches!(kind, Tarball::Files(..)) => {
            let real = draft.view.find(&path).ok().flatten().filter(|node| node.meta.is_dir());
            draft.put(&real.map_or(path, |it| it.path), Content::Folder, &read_attributes(entry)?)
        }
        EntryType::Directory => draft.put(&path, Content::Folder, &read_attributes(entry)?),
        EntryType::Symlink => draft.put(&path, Content::Symlink(&link), &read_attributes(entry)?),
        EntryType::Link => draft.put(&path, Content::HardLink(&place(&link)?), none),
        // A device or a FIFO in an image would be the host's. It still takes an older file away.
        EntryType::Char | EntryType::Block | EntryType::Fifo => {
            draft.put(&path, Content::Removed, none)
        }
        _ => {
            draft.count(entry.size())?;
            io::copy(entry, &mut io::sink()).map(drop).map_err(unreadable)
        }
    }
}

/// Some writers leave the owner and time blank.
fn attributes(entry: &mut tar::Entry<impl Read>) -> io::Result<Attributes> {
    let extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
    let xattrs = extensions.filter_map(|extension| {
        let name = extension.key_bytes().strip_prefix(XATTR_PREFIX.as_bytes())?;
        Some((OsStr::from_bytes(name).into(), extension.value_bytes().to_vec()))
    });
    let (xattrs, header) = (xattrs.collect(), entry.header());
    let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).map_err(io::Error::other);
    let (owner, mtime) = ((id(header.uid())?, id(header.gid())?), header.mtime().unwrap_or(0));
    Ok(Attributes { mode: header.mode()?, owner, mtime: (mtime as i64, 0), xattrs })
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
