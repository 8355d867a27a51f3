//! Figures for Prometheus. They are about the whole daemon, and name no owner.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::engine::{Error, Result, Totals};

type Labels = Vec<(&'static str, String)>;

/// How many of each action's latest calls are kept, for their percentiles.
const RECENT_CALLS: usize = 200;
/// These last for as long as somebody looks, so their times say nothing.
const STREAMS: [&str; 5] = ["console.terminal", "console.watch", "events", "logs", "top"];

/// Of one action: how many calls it has had, and how long the latest took.
#[derive(Serialize)]
pub struct CallTimes {
    action: String,
    count: u64,
    median_ms: f64,
    p95_ms: f64,
    max_ms: f64,
}

pub struct Metrics {
    recent: Mutex<BTreeMap<String, (u64, VecDeque<Duration>)>>,
    calls: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = Family::new_with_constructor(
            (|| Histogram::new(exponential_buckets(0.001, 4.0, 9))) as _,
        );
        Self { recent: Mutex::default(), calls: Family::default(), seconds }
    }

    pub fn count_call(&self, action: &str, outcome: &str, took: Duration) {
        let mut labels = vec![("action", action.into())];
        self.seconds.get_or_create(&labels).observe(took.as_secs_f64());
        labels.push(("outcome", outcome.into()));
        self.calls.get_or_create(&labels).inc();
        if !STREAMS.contains(&action) {
            let mut recent = self.recent.lock();
            let (count, times) = recent.entry(action.into()).or_default();
            times.drain(..(times.len() + 1).saturating_sub(RECENT_CALLS));
            times.push_back(took);
            *count += 1;
        }
    }

    pub fn call_times(&self) -> Vec<CallTimes> {
        let summarize = |(action, (count, times)): (String, (u64, VecDeque<Duration>))| {
            let mut times = Vec::from(times);
            times.sort();
            let [median_ms, p95_ms, max_ms] = [50, 95, 100].map(|percent| {
                times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
            });
            CallTimes { action, count, median_ms, p95_ms, max_ms }
        };
        let recent = self.recent.lock().clone();
        recent.into_iter().map(summarize).collect()
    }
    /// In the OpenMetrics text format.
    pub fn encode(&self, totals: Totals) -> Result<String> {
        let states = Family::<Labels, Gauge>::default();
        for (state, count) in totals.sandboxes {
            let labels = vec![("state", format!("{state:?}").to_lowercase())];
            states.get_or_create(&labels).set(count as i64);
        }
        let mut registry = Registry::with_prefix("cryobox");
        registry.register("calls", "Calls that have ended", self.calls.clone());
        registry.register("call_seconds", "How long calls took", self.seconds.clone());
        registry.register("sandboxes", "Live sandboxes", states);
        for (name, help, value) in [
            ("memory_bytes", "Memory that sandboxes use", totals.memory_bytes),
            ("disk_free_bytes", "Room left for checkpoints", totals.disk_free_bytes),
            ("snapshots", "Snapshots", totals.snapshots as u64),
            ("pool_ready", "Sandboxes that are kept ready", totals.pool_ready as u64),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Error::internal)?;
        Ok(text)
    }
}
