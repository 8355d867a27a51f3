//! Checks that a daemon has left nothing on the host, and no error in its log.

use std::path::PathBuf;

use super::{Daemon, eventually, host};

impl Daemon {
    /// Waits until nothing of any sandbox is on the host, zombies included, but its checkpoint.
    #[track_caller]
    pub fn check_clean(&self) {
        let daemon = self.pid().to_string();
        eventually("no sandbox has left a trace", || {
            self.traces().is_empty()
                && self.unclaimed(self.checkpoints()).is_empty()
                && self.unclaimed(self.subvolumes()).is_empty()
                && host::loop_devices(&self.state).iter().all(|file| file.contains("pool.btrfs"))
                && !host::pids().any(|pid| host::status(pid, "PPid") == daemon)
        });
    }

    pub fn traces(&self) -> Vec<String> {
        host::traces(&self.state, &self.cgroup_name())
    }

    /// Those of these checkpoints that neither a live sandbox nor a snapshot has a claim to.
    fn unclaimed(&self, mut stored: Vec<String>) -> Vec<String> {
        stored.retain(|id| {
            let records = rusqlite::Connection::open(self.state.join("private/records.db"));
            let claims = "SELECT count(*) FROM (
                SELECT record FROM sandboxes WHERE ended_at IS NULL UNION SELECT record FROM snapshots
            ) WHERE record ->> '$.checkpoint.id' = ?";
            let volumes = "SELECT count(*) FROM volumes WHERE id = ?";
            let query = if id.starts_with("vol-") { volumes } else { claims };
            records.unwrap().query_row(query, [id], |row| row.get::<_, i64>(0)).unwrap() == 0
        });
        stored
    }

    pub(super) fn check_log(&self, errors_expected: bool) {
        let log = self.log();
        let is_bad =
            |line: &&str| line.contains("panicked") || !errors_expected && line.contains("ERROR");
        assert_eq!(log.lines().filter(is_bad).collect::<Vec<_>>(), [""; 0]);
    }

    /// For a daemon that has stopped.
    pub(super) fn check_nothing_is_left(&self) {
        assert_eq!(self.traces(), [""; 0]);
        assert_eq!(self.unclaimed(self.checkpoints()), [""; 0]);
        assert_eq!(self.unused_packs(), [""; 0]);
        assert_eq!(host::cgroups(&self.cgroup_name()), Vec::<PathBuf>::new());
        assert_eq!(host::mounts(&self.state), [""; 0]);
        eventually("no loop device is left", || host::loop_devices(&self.state).is_empty());
        assert_eq!(self.unclaimed(self.subvolumes_at_rest()), [""; 0]);
        for file in ["cryobox.sock", "control.sock", "daemon.pid"] {
            assert!(!self.state.join(file).exists(), "{file} is left");
        }
    }
}
