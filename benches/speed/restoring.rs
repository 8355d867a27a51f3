//! The baseline for waking and copying: runsc alone, on a checkpoint like ours.

use std::fs;

use serde_json::{Value, json};

use crate::plain::Plain;
use crate::support::{Daemon, check, has_current_runsc};

pub struct Checkpoint(Daemon);

impl Checkpoint {
    /// Of a sandbox that has run this cell.
    pub fn after(code: Option<&str>) -> Self {
        // Plain runsc can restore only a checkpoint that has its files in it.
        let daemon = Daemon::on_storage("overlay", "autosave = false");
        let sandbox = daemon.sandbox();
        code.iter().for_each(|code| check(&sandbox.python(code), json!({"status": "ok"})));
        sandbox.hibernate();
        drop(sandbox);
        Self(daemon)
    }

    /// With its own spec, in a cgroup, and with no network.
    pub fn restore(&self) -> Plain {
        let name = &self.0.stored("checkpoints")[0];
        let folder = self.0.state.join("private/checkpoints").join(name);
        let mut spec: Value =
            serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
        spec["linux"]["cgroupsPath"] = format!("baseline-{}", rand::random::<u64>()).into();
        static IS_CURRENT: std::sync::LazyLock<bool> = std::sync::LazyLock::new(has_current_runsc);
        let flags: &[&str] = match *IS_CURRENT {
            true => &["--network=none", "--oci-seccomp", "--allow-suid"],
            false => &["--network=none", "--oci-seccomp", "--net-disconnect-ok"],
        };
        Plain::create(&spec, flags).restored(&folder)
    }

    pub fn restore_and_run(&self) -> Plain {
        self.restore().exec(&["/usr/bin/python3", "-c", "1"])
    }
}
