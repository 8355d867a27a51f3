//! Binds the host's folders and volumes to the paths that the user has asked for.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use nix::mount::{MsFlags, mount};

use super::{Result, environment, refuse};
use crate::wire::MOUNTS_DIR;

/// How many of the slots are bound.
#[derive(Default)]
pub struct Mounts(usize);

impl Mounts {
    /// Returns whether one has covered the folder in which prestarted processes wait.
    pub fn bind(&mut self, paths: &[String]) -> Result<bool> {
        let (none, mut covers_workdir) = (None::<&str>, false);
        for (slot, path) in paths.iter().enumerate().skip(self.0) {
            let source = Path::new(MOUNTS_DIR).join(slot.to_string());
            fs::create_dir_all(path)
                .and_then(|()| Ok(mount(Some(&source), &**path, none, MsFlags::MS_BIND, none)?))
                .map_err(|error| refuse(format_args!("mount on {path:?}"), error))?;
            covers_workdir |= environment::workdir().starts_with(path);
            self.0 = slot + 1;
        }
        Ok(covers_workdir)
    }
}

/// Whether the entry is in a mount, and so no part of the sandbox's own disk.
pub fn is_mounted(meta: &Metadata) -> bool {
    static DEVICE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let slot = fs::metadata(Path::new(MOUNTS_DIR).join("0"));
        slot.ok().map(|meta| meta.dev())
    });
    *DEVICE == Some(meta.dev())
}
