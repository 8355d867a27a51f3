//! A daemon's disk pool, as btrfs's own tools see it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, statfs};

use super::{Daemon, stdout_of};

impl Daemon {
    pub fn pool_file(&self) -> PathBuf {
        self.state.join("private/disks/pool.btrfs")
    }

    /// The pool's top folder, if the daemon has it mounted.
    pub fn pool(&self) -> Option<PathBuf> {
        let open = fs::read_dir(format!("/proc/{}/fd", self.pid())).ok()?.flatten();
        open.map(|entry| entry.path()).find(|path| {
            fs::read_link(path).is_ok_and(|target| target.as_os_str() == "/")
                && statfs(path).is_ok_and(|it| it.filesystem_type() == BTRFS_SUPER_MAGIC)
        })
    }

    pub fn subvolumes(&self) -> Vec<String> {
        let entries = self.pool().into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    /// The same for a pool that is not mounted.
    pub fn subvolumes_at_rest(&self) -> Vec<String> {
        if !self.pool_file().exists() {
            return Vec::new();
        }
        let dump = ["inspect-internal", "dump-tree", "-t", "root"];
        let tree = stdout_of(Command::new("btrfs").args(dump).arg(self.pool_file()));
        let references = tree.lines().filter(|line| line.contains("root ref key"));
        references.map(|line| line.rsplit(' ').next().unwrap().into()).collect()
    }

    /// The limit on an instance's subvolume, in bytes.
    pub fn quota_of(&self, instance: &str) -> Option<u64> {
        let mut show = Command::new("btrfs");
        show.args(["qgroup", "show", "-ef", "--raw"]).arg(self.pool()?.join(instance));
        let table = String::from_utf8(show.output().unwrap().stdout).unwrap();
        let biased =
            table.lines().find(|line| line.starts_with("0/"))?.split_whitespace().nth(3)?;
        biased.parse::<u64>().ok()?.checked_sub(1 << 60)
    }

    /// The bytes that the pool's files and metadata take, once all of them are written.
    pub fn pool_used(&self) -> u64 {
        let pool = fs::File::open(self.pool().unwrap()).unwrap();
        nix::unistd::syncfs(&pool).unwrap();
        let space = nix::sys::statvfs::fstatvfs(&pool).unwrap();
        (space.blocks() - space.blocks_free()) * space.fragment_size()
    }
}
