//! What has happened so far, over all clients.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde_json::json;

use crate::support::*;
use crate::{actions, faults};

#[derive(Default)]
pub struct Stats {
    counts: Mutex<BTreeMap<String, u64>>,
    /// Of each owner's calls.
    times: Mutex<BTreeMap<&'static str, Vec<Duration>>>,
    /// When the disk began to fill, in unix seconds, and how.
    pub fillings: Mutex<BTreeMap<i64, &'static str>>,
    /// Each owner's latest sandbox or snapshot, for the others to try.
    pub latest: Mutex<BTreeMap<(&'static str, &'static str), String>>,
}

impl Stats {
    pub fn count(&self, what: &str) {
        *self.counts.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    pub fn time(&self, owner: &'static str, took: Duration) {
        self.times.lock().unwrap().entry(owner).or_default().push(took);
    }

    pub fn has_seen_all(&self) -> bool {
        let mut all = actions::ALL.iter().chain(faults::COMMON).chain(faults::HOGS);
        all.all(|(name, _)| self.counts.lock().unwrap().contains_key(&format!("action {name}")))
    }

    fn report(&self) -> String {
        let counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        let mut text: String =
            counts.iter().map(|(what, count)| format!("{count:7} {what}\n")).collect();
        for (owner, times) in &mut *self.times.lock().unwrap_or_else(PoisonError::into_inner) {
            times.sort();
            let [median, p99, most] = [50, 99, 100].map(|at| times[(times.len() - 1) * at / 100]);
            let calls = times.len();
            text += &format!(
                "{calls:7} calls by {owner}: median {median:.0?}, p99 {p99:.1?}, at most {most:.1?}\n"
            );
        }
        text
    }

    /// Every tool has worked, and no owner has had less than a quarter of an even share.
    pub fn check(&self, client: &Client) {
        assert!(self.has_seen_all());
        for tool in client.request("tools/list", json!({}))["result"]["tools"].as_array().unwrap() {
            let name = format!("tool {}", text(&tool["name"]));
            assert!(self.counts.lock().unwrap().contains_key(&name), "{name} never worked");
        }
        let times = self.times.lock().unwrap();
        let even = times.values().map(Vec::len).sum::<usize>() / times.len();
        times
            .iter()
            .for_each(|(owner, calls)| assert!(calls.len() > even / 4, "{owner} was starved"));
    }
}

impl Drop for Stats {
    fn drop(&mut self) {
        print!("{}", self.report());
    }
}
