//! Adds up what a subvolume holds, from btrfs's own tree. That is far quicker than walking its
//! folders, takes no path that a guest has chosen, and includes deleted files that are still open.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use linux_raw_sys::btrfs::{
    BTRFS_EXTENT_DATA_KEY, BTRFS_FILE_EXTENT_INLINE, btrfs_file_extent_item,
    btrfs_ioctl_search_header, btrfs_ioctl_search_key,
};
use linux_raw_sys::ioctl::BTRFS_IOC_TREE_SEARCH_V2;
use nix::errno::Errno;

const BUFFER_BYTES: usize = 128 << 10;
/// What an item takes in a leaf beside its own bytes.
const ITEM_HEADER_BYTES: u64 = 25;

/// The kernel's `btrfs_ioctl_search_args_v2`, with its buffer.
#[repr(C)]
struct Search {
    key: btrfs_ioctl_search_key,
    buffer_bytes: u64,
    buffer: [u8; BUFFER_BYTES],
}

/// Returns the bytes of data and metadata, and those of the data that is from `generation` or
/// later.
pub fn count(subvolume: &File, generation: u64) -> io::Result<(u64, u64)> {
    let (mut data, mut newest, mut metadata) = (0, 0, 0);
    // A file can refer to one extent many times, and holds all of it however little it uses.
    let (mut inode, mut seen) = (0, HashSet::new());
    for_each_item(subvolume, |header, item| {
        metadata += u64::from(header.len) + ITEM_HEADER_BYTES;
        let extent =
            (header.type_ == BTRFS_EXTENT_DATA_KEY).then(|| read::<btrfs_file_extent_item>(item));
        let Some(extent) = extent.flatten().filter(|it| it.type_ != BTRFS_FILE_EXTENT_INLINE as u8)
        else {
            return;
        };
        if std::mem::replace(&mut inode, header.objectid) != header.objectid {
            seen = HashSet::new();
        }
        let bytes =
            if seen.insert(extent.disk_bytenr) { u64::from_le(extent.disk_num_bytes) } else { 0 };
        data += bytes;
        newest += if u64::from_le(extent.generation) >= generation { bytes } else { 0 };
    })?;
    // Leaves are about two thirds full.
    Ok((data + metadata / 2 * 3, newest))
}

fn for_each_item(
    subvolume: &File,
    mut visit: impl FnMut(&btrfs_ioctl_search_header, &[u8]),
) -> io::Result<()> {
    // SAFETY: the structure is plain numbers.
    let mut search: Box<Search> = unsafe { Box::new_zeroed().assume_init() };
    let key = &mut search.key;
    (key.max_objectid, key.max_type, key.max_offset, key.max_transid) =
        (u64::MAX, 255, u64::MAX, u64::MAX);
    loop {
        (search.key.nr_items, search.buffer_bytes) = (u32::MAX, BUFFER_BYTES as u64);
        // SAFETY: the kernel writes the key, and at most `buffer_bytes` after that field.
        Errno::result(unsafe {
            libc::ioctl(subvolume.as_raw_fd(), BTRFS_IOC_TREE_SEARCH_V2 as _, &raw mut *search)
        })?;
        let (mut rest, mut last) = (&search.buffer[..], None);
        for _ in 0..search.key.nr_items {
            let header = read::<btrfs_ioctl_search_header>(rest).ok_or(Errno::EOVERFLOW)?;
            let item;
            (item, rest) = rest[size_of_val(&header)..]
                .split_at_checked(header.len as usize)
                .ok_or(Errno::EOVERFLOW)?;
            visit(&header, item);
            last = Some(header);
        }
        let Some(last) = last else { return Ok(()) };
        let (offset, carry) = last.offset.overflowing_add(1);
        let key = &mut search.key;
        (key.min_objectid, key.min_type, key.min_offset) =
            (last.objectid, last.type_ + u32::from(carry), offset);
    }
}

/// `T` must be one of the kernel's structures of plain numbers.
fn read<T: Copy>(bytes: &[u8]) -> Option<T> {
    // SAFETY: there are enough bytes, and any of their values is valid for such a structure.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}
