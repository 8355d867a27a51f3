//! Three hosts, on real PostgreSQL and an S3 server.

mod any_host;
mod chaos;
mod e2b;
mod failures;
mod joining;
mod moving;
mod storage;

use serde_json::{Value, json};

use crate::support::*;

/// Keeps a sum in the sandbox's memory, and nowhere else.
const COUNTER: &str = "echo 0 >/dev/shm/sum";

fn adding(id: &str, more: u64) -> Value {
    let cmd = format!("read -r sum </dev/shm/sum && echo $((sum + {more})) | tee /dev/shm/sum");
    json!({"sandbox_id": id, "cmd": cmd})
}

fn sum_in(run: &Value) -> u64 {
    check(run, json!({"status": "ok"}));
    text(&run["stdout"]).trim().parse().unwrap()
}

impl Cluster {
    /// Gives the id of a new sandbox with a counter.
    fn counter(&self, through: usize, arguments: Value) -> String {
        let id = text(&self.call(through, "createSandbox", arguments)["sandbox_id"]).to_owned();
        self.output(through, &id, COUNTER);
        id
    }

    /// Gives the new sum, and asserts that the sandbox has lost nothing.
    #[track_caller]
    fn add(&self, through: usize, id: &str, more: u64) -> u64 {
        let run = self.call(through, "runCommand", adding(id, more));
        check(&run, json!({"rolled_back_to": null, "state_lost": null}));
        sum_in(&run)
    }

    #[track_caller]
    fn output(&self, through: usize, id: &str, cmd: &str) -> String {
        let run = self.call(through, "runCommand", json!({"sandbox_id": id, "cmd": cmd}));
        check(&run, json!({"status": "ok"}));
        text(&run["stdout"]).into()
    }

    /// Hibernates the sandbox, and waits until the bucket has that.
    fn upload(&self, through: usize, id: &str) {
        self.call(through, "updateSandbox", json!({"sandbox_id": id, "hibernate": true}));
        let query = format!("SELECT state = uploaded_state FROM sandboxes WHERE id = '{id}'");
        eventually("its save is uploaded", || self.database.query(&query) == "t");
    }
}
