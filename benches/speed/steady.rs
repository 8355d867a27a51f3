//! A client that calls every two seconds, as autosaves go on.

use std::time::Duration;

use serde_json::json;

use crate::support::{Daemon, check};
use crate::table::{Table, quantile, time};

const CALLS: usize = 150;

pub fn run(table: &mut Table) {
    let daemons = ["", "autosave = false"].map(Daemon::configured);
    let sandboxes = daemons.each_ref().map(Daemon::sandbox);
    sandboxes.iter().for_each(|it| drop(it.python("import pandas, matplotlib.pyplot; n = 0")));
    let call = |index: usize| {
        std::thread::sleep(Duration::from_secs(1));
        time(|| check(&sandboxes[index].python("n += 1"), json!({"status": "ok"})))
    };
    let (saved, unsaved): (Vec<_>, Vec<_>) = (0..CALLS).map(|_| (call(0), call(1))).unzip();
    assert!(sandboxes[0].describe()["saved_at"].is_i64());
    let [saved, unsaved] = [saved, unsaved].map(|times| quantile(times.into_iter(), 0.99));
    table.compare(
        ("The p99 of a cell every two seconds", saved),
        ("With autosave off", unsaved),
        "ms",
        2.0,
    );
}
