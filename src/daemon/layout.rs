//! Where the daemon keeps things.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone)]
pub struct Layout {
    /// What must survive a reboot.
    state: PathBuf,
    /// What means nothing after one.
    run: PathBuf,
}

impl Layout {
    /// A folder that the user names holds everything.
    pub fn new(named: Option<&Path>) -> Result<Self> {
        let Some(named) = named else {
            return Ok(Self { state: "/var/lib/cryobox".into(), run: "/run/cryobox".into() });
        };
        let state = std::path::absolute(named)?;
        let layout = Self { run: state.clone(), state };
        ensure!(
            layout.mcp_socket().as_os_str().len() <= MAX_SOCKET_PATH,
            "the state folder {named:?} is too long a path to hold a socket; choose a shorter one"
        );
        ensure!(
            layout.state.to_str().is_some(),
            "the state folder {named:?} is not UTF-8; choose another"
        );
        Ok(layout)
    }

    /// Makes the folders, and checks that nobody else controls them.
    pub fn create(&self) -> Result<()> {
        let folders = [
            (&self.state, 0o755),
            (&self.run, 0o755),
            (&self.private(), 0o700),
            (&self.live(), 0o700),
        ];
        for (folder, mode) in folders {
            DirBuilder::new()
                .recursive(true)
                .mode(mode)
                .create(folder)
                .with_context(|| format!("cannot create {folder:?}"))?;
            let meta = fs::metadata(folder)?;
            let others_rights = if mode == 0o700 { 0o077 } else { 0o022 };
            ensure!(
                meta.uid() == nix::unistd::geteuid().as_raw() && meta.mode() & others_rights == 0,
                "{folder:?} belongs to another user, or is open to others; choose another state \
                 folder, or run `chown root` and `chmod {mode:o}` on it"
            );
        }
        Ok(())
    }

    pub fn mcp_socket(&self) -> PathBuf {
        self.run.join("cryobox.sock")
    }

    pub fn control_socket(&self) -> PathBuf {
        self.run.join("control.sock")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.run.join("daemon.pid")
    }

    /// The stderr of a daemon that was started on demand.
    pub fn log(&self) -> PathBuf {
        self.state.join("daemon.log")
    }

    pub fn downloads(&self) -> PathBuf {
        self.state.join("downloads")
    }

    /// Closed to other users, because images hold setuid programs.
    pub fn private(&self) -> PathBuf {
        self.state.join("private")
    }

    pub fn live(&self) -> PathBuf {
        self.run.join("live")
    }
}
