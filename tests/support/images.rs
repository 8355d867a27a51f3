//! Images for a daemon that has a store of its own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use super::{Daemon, installed, shared_root, shell, stdout_of};

impl Daemon {
    /// Gives it one of the images that scripts/test.sh has imported, with no copy.
    pub fn link_image(&self, name: &str) {
        let (store, root) = (self.state.join("private/images"), shared_root(name));
        let (folder, id) = root.parent().map(|it| (it, it.file_name().unwrap())).unwrap();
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
