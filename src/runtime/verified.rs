//! Spares a checkpoint from being hashed again while a restore would read the very same pages.

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::checkpoint::parts;

/// The inode, size and change time of each file in a folder.
#[derive(Clone, PartialEq)]
pub struct Stamps(Vec<(u64, u64, i64, i64)>);

impl Stamps {
    /// None unless every page is in the host's memory, since a disk can damage a file in silence.
    pub fn if_cached(folder: &Path) -> Option<Self> {
        Self::with(folder, is_cached)
    }

    pub fn of(folder: &Path) -> Option<Self> {
        Self::with(folder, |_, _| true)
    }

    fn with(folder: &Path, accepts: fn(&File, &Metadata) -> bool) -> Option<Self> {
        let stamp = |path| {
            let file = File::open(path).ok()?;
            let meta = file.metadata().ok().filter(|meta| accepts(&file, meta))?;
            Some((meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()))
        };
        parts(folder).ok()?.into_iter().map(stamp).collect::<Option<_>>().map(Self)
    }
}

fn is_cached(file: &File, meta: &Metadata) -> bool {
    // SAFETY: the call takes only a number.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (length, null) = (meta.len() as usize, std::ptr::null_mut());
    let mut pages = vec![0; length.div_ceil(page_bytes)];
    // SAFETY: the mapping is never read, and `pages` has the one byte for each of its pages that
    // `mincore` writes.
    unsafe {
        let map = libc::mmap(null, length, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        if map != libc::MAP_FAILED {
            libc::mincore(map, length, pages.as_mut_ptr());
            libc::munmap(map, length);
        }
    }
    pages.iter().all(|page| page & 1 == 1)
}

#[cfg(test)]
mod tests {
    use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

    use super::*;

    #[test]
    fn a_file_counts_only_while_it_is_unchanged_and_in_memory() {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let path = folder.path().join("pages");
        std::fs::write(&path, [1; 9000]).unwrap();
        let before = Stamps::of(folder.path());
        assert!(before.is_some() && Stamps::if_cached(folder.path()) == before);

        let file = File::open(&path).unwrap();
        file.sync_all().unwrap();
        posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        assert!(Stamps::if_cached(folder.path()).is_none());

        std::fs::write(&path, [2; 9001]).unwrap();
        assert!(Stamps::if_cached(folder.path()).is_some_and(|after| Some(after) != before));
    }
}
