//! A clock that stands still while a sandbox is saved, so that days on the disk count against
//! nobody's timeout.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Clock {
    stopped_at: Option<Instant>,
    lag: Duration,
}

impl Clock {
    pub fn now(&self) -> Instant {
        self.stopped_at.unwrap_or_else(Instant::now) - self.lag
    }

    pub fn stop(&mut self) {
        self.stopped_at.get_or_insert_with(Instant::now);
    }

    pub fn start(&mut self) {
        self.lag += self.stopped_at.take().map(|since| since.elapsed()).unwrap_or_default();
    }
}
