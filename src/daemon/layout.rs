//! Where the daemon keeps things.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access, geteuid};

use super::scope::{self, SYSTEM_CONFIG};

const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone)]
pub struct Layout {
    /// What must survive a reboot.
    state: PathBuf,
    /// Sockets and other files that are useless after a reboot.
    run: PathBuf,
    /// Read if it exists and no other is named.
    config: Option<PathBuf>,
}

impl Layout {
    /// A `named` folder holds both state and runtime files. So does an ordinary user's default
    /// folder: their runtime folder is removed at logout, and MCP clients do not say where it is.
    pub fn new(named: Option<&Path>) -> Result<Self> {
        let (state, config) = match named {
            Some(named) => (std::path::absolute(named)?, None),
            None => {
                let (state, run) = ("/var/lib/cryobox".into(), "/run/cryobox".into());
                let system = Self { state, run, config: Some(SYSTEM_CONFIG.into()) };
                if scope::is_system_scope(&system.control_socket()) {
                    return Ok(system);
                }
                let config = scope::xdg("XDG_CONFIG_HOME", ".config")?.join("config.toml");
                (scope::xdg("XDG_STATE_HOME", ".local/state")?, Some(config))
            }
        };
        let (named, layout) = (state.clone(), Self { run: state.clone(), state, config });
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

    /// Whether systemd is responsible for starting the daemon.
    pub fn is_service(&self) -> bool {
        self.run != self.state && scope::has_service()
    }

    /// The user as whom the daemon runs, or would have to.
    pub fn daemon_uid(&self) -> u32 {
        let may_make = || {
            let nearest = self.state.ancestors().find(|folder| folder.exists());
            nearest.is_some_and(|folder| access(folder, AccessFlags::W_OK).is_ok())
        };
        match fs::metadata(&self.state) {
            Ok(folder) => folder.uid(),
            Err(_) if may_make() => geteuid().as_raw(),
            Err(_) => 0,
        }
    }

    pub fn config(&self) -> Option<&Path> {
        self.config.as_deref().filter(|path| path.exists())
    }

    /// Makes the folders, and checks that nobody else controls them.
    pub fn create(&self) -> Result<()> {
        ensure!(
            geteuid().is_root() || self.daemon_uid() != 0,
            "only root can serve {:?}; start the daemon with `sudo cryobox serve`, with \
             socket_group in its configuration set to a group of yours, or choose a folder of your \
             own",
            self.state
        );
        let folders = [
            (&self.state, 0o755),
            (&self.run, 0o755),
            (&self.private(), 0o700),
            (&self.instances_dir(), 0o700),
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
                meta.uid() == geteuid().as_raw() && meta.mode() & others_rights == 0,
                "{folder:?} belongs to another user, or is open to others; choose another state \
                 folder, or run `chown {}` and `chmod {mode:o}` on it",
                geteuid()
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

    pub fn audit_log(&self) -> PathBuf {
        self.state.join("audit.log")
    }

    pub fn downloads(&self) -> PathBuf {
        self.state.join("downloads")
    }

    pub fn link_key(&self) -> PathBuf {
        self.private().join("link.key")
    }

    /// Every user may read what is here.
    pub fn public(&self) -> PathBuf {
        self.state.clone()
    }

    /// Closed to other users, because images hold setuid programs.
    pub fn private(&self) -> PathBuf {
        self.state.join("private")
    }

    pub fn instances_dir(&self) -> PathBuf {
        self.run.join("live")
    }
}
