//! The one clock by which all jobs are timed.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use crate::clock::Clock;
use crate::locked::Locked;

static CLOCK: LazyLock<Mutex<Clock>> = LazyLock::new(Mutex::default);

pub fn now() -> Instant {
    CLOCK.locked().now()
}

pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

pub fn stop() {
    CLOCK.locked().stop();
}

pub fn start() {
    CLOCK.locked().start();
}
