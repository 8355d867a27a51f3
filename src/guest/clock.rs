//! The one clock by which all jobs are timed.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::util::clock::Clock;

static CLOCK: LazyLock<Mutex<Clock>> = LazyLock::new(Mutex::default);

pub fn now() -> Instant {
    CLOCK.lock().now()
}

pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

pub fn stop() {
    CLOCK.lock().stop();
}

pub fn start() {
    CLOCK.lock().start();
}
