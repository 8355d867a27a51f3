//! Which quiet jobs keep a sandbox awake.

use serde_json::json;

use crate::support::*;

#[test]
fn a_job_that_waits_for_a_timer_finishes_and_then_its_server_hibernates() {
    let daemon = Daemon::configured("hibernate_after = 1");
    let server = "python3 -m http.server 8000";
    let jobs = [
        "sleep 5; touch done".into(),
        "python3 -c 'import time; time.sleep(5); open(\"done\", \"w\")'".into(),
        format!("{server} & sleep 6; touch done"),
        "python3 -c 'import os, socket, time\nif not os.fork(): s = socket.create_server((\"\", 80)); time.sleep(99)\ntime.sleep(6); open(\"done\", \"w\")'".into(),
        format!("touch done; sh -c '{server}; true' 2>&1 | tee log | cat"),
    ];
    let sandboxes = jobs.map(|cmd| {
        let sandbox = daemon.sandbox();
        sandbox.call("runCommand", json!({"cmd": cmd, "background": true, "wait": 0}));
        sandbox
    });
    // Counted first, since a call would wake a sandbox and let its timer fire.
    for (sandbox, servers) in sandboxes.iter().zip([0, 0, 1, 1, 1]).rev() {
        sandbox.await_state("hibernated");
        let jobs = sandbox.describe()["jobs"].take();
        assert_eq!(jobs.as_array().unwrap().len(), servers, "{jobs}");
    }
    // What started each server had ended, and so had got past its sleep.
    for sandbox in &sandboxes[2..4] {
        check(&sandbox.describe()["jobs"][0], json!({"status": "ok"}));
    }
    for sandbox in &sandboxes {
        sandbox.output("test -e done");
    }
}
