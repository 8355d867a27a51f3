//! A folder of names, each a link to the id of a layer or an image.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::SystemTime;

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

pub struct Links(pub(super) PathBuf);

impl Links {
    pub fn get(&self, name: &str) -> Option<String> {
        fs::read_link(self.path(name)).ok()?.into_os_string().into_string().ok()
    }

    /// Each name with its id, in order.
    pub fn all(&self) -> io::Result<Vec<(String, String)>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut links = Vec::new();
        for entry in entries {
            let entry = entry?;
            let id = fs::read_link(entry.path())?.to_string_lossy().into_owned();
            links.push((entry.file_name().to_string_lossy().replace('+', "/"), id));
        }
        links.sort();
        Ok(links)
    }

    /// `scratch` is an unused path on the same file system.
    pub fn set(&self, name: &str, id: &str, scratch: PathBuf) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        std::os::unix::fs::symlink(id, &scratch)?;
        fs::rename(scratch, self.path(name))?;
        self.0.ancestors().take(4).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path(name))
    }

    pub fn touch(&self, name: &str) -> io::Result<()> {
        let now = &TimeSpec::UTIME_NOW;
        Ok(utimensat(AT_FDCWD, &self.path(name), now, now, UtimensatFlags::NoFollowSymlink)?)
    }

    pub fn touched_at(&self, name: &str) -> io::Result<SystemTime> {
        self.path(name).symlink_metadata()?.modified()
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = |name: &str| self.0.join(name.replace('/', "+"));
        // As for docker, the tag `latest` is implied.
        let other = name.strip_suffix(":latest").map_or(format!("{name}:latest"), String::from);
        let exists = |path: &PathBuf| path.symlink_metadata().is_ok();
        [path(name), path(&other)].into_iter().find(exists).unwrap_or(path(name))
    }
}
