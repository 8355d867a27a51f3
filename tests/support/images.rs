//! The images that daemons share, and those for a daemon that has a store of its own.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use super::daemon::SHARED_IMAGES;
use super::{Daemon, installed, shared_root, shell, stdout_of};

/// Makes `store` the daemon's, with the shared layers and names. Whatever is added to a store goes
/// through its `staging`, which is not shared, so that its time tells on this daemon alone.
pub(super) fn share_images(store: &Path, state: &Path) {
    fs::create_dir_all(store.join("staging")).unwrap();
    File::open(store.join("staging")).unwrap().set_modified(UNIX_EPOCH).unwrap();
    for part in ["roots", "names"] {
        symlink(Path::new(SHARED_IMAGES).join(part), store.join(part)).unwrap();
    }
    symlink(store, state.join("private/images")).unwrap();
}

impl Daemon {
    /// A daemon that starts removes every layer with no name, even one that another is using.
    pub(super) fn check_shared_images_are_unchanged(&self) {
        let Ok(store) = fs::read_link(self.state.join("private/images")) else { return };
        assert!(
            store.join("staging").metadata().unwrap().modified().unwrap() == UNIX_EPOCH,
            "this test has added to the shared images; give it `own_images` and `link_image`"
        );
    }

    /// Gives it one of the images that scripts/test.sh has imported, with no copy.
    pub fn link_image(&self, name: &str) {
        let (store, root) = (self.state.join("private/images"), shared_root(name));
        let (folder, id) = root.parent().map(|it| (it, it.file_name().unwrap())).unwrap();
        // It may not have started yet.
        for part in ["roots", "names"] {
            fs::create_dir_all(store.join(part)).unwrap();
        }
        symlink(folder, store.join("roots").join(id)).unwrap();
        symlink(id, store.join("names").join(name)).unwrap();
    }

    /// Builds the image `busybox`, which has the users root and dev.
    pub fn build_busybox(&self) {
        shell(&format!(
            "cd {:?}; mkdir -p bin etc root home/dev; cp {:?} bin
            for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
            printf 'root:x:0:0::/root:/bin/sh\ndev:x:7:8::/home/dev:/bin/sh\n' >etc/passwd
            printf 'root:x:0:\ndev:x:8:\nstaff:x:50:dev\n' >etc/group",
            self.context(),
            installed("debs/bin/busybox"),
        ));
        stdout_of(&mut self.build("busybox", "FROM scratch\nCOPY . /"));
        fs::remove_dir_all(self.context()).unwrap();
    }

    /// The folder that `build` builds.
    pub fn context(&self) -> PathBuf {
        let folder = self.scratch().join("context");
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    pub fn build(&self, name: &str, dockerfile: impl AsRef<[u8]>) -> Command {
        let file = self.scratch().join(format!("{}.Dockerfile", name.replace('/', "-")));
        fs::write(&file, dockerfile).unwrap();
        let mut command = self.command(&["image", "build", "-t", name, "-f"]);
        command.arg(file).arg(self.context());
        command
    }
}
