//! How many ready sandboxes the callers of one shape have lately wanted at once.

use std::time::Duration;

use tokio::time::Instant;

/// Demand is forgotten after this long.
pub const LIFETIME: Duration = Duration::from_secs(600);
/// Requests with no longer gap between them are one burst.
const BURST_GAP: Duration = Duration::from_secs(2);
/// Requests that come within this time of the first may be all that there will ever be, as when a
/// snapshot is taken to be copied once.
const SAME_MOMENT: Duration = Duration::from_millis(250);

pub struct Demand {
    first_at: Instant,
    last_at: Instant,
    requests: usize,
    /// The requests of the latest burst so far.
    burst: usize,
    /// The largest burst that has outrun the pool, and when one near that size was last seen.
    peak: (usize, Instant),
}

impl Demand {
    pub fn new(now: Instant) -> Self {
        Self { first_at: now, last_at: now, requests: 0, burst: 0, peak: (0, now) }
    }

    /// `is_met` says that a sandbox was ready.
    pub fn record(&mut self, is_met: bool, now: Instant) {
        self.burst = if now - self.last_at > BURST_GAP { 1 } else { self.burst + 1 };
        (self.last_at, self.requests) = (now, self.requests + 1);
        let peak = self.peak(now);
        if 2 * self.burst >= peak {
            self.peak = (if is_met { peak } else { peak.max(self.burst) }, now);
        }
    }

    pub fn peak(&self, now: Instant) -> usize {
        if now - self.peak.1 > LIFETIME { 0 } else { self.peak.0 }
    }

    pub fn is_repeated(&self) -> bool {
        self.requests > 1
    }

    pub fn is_lasting(&self) -> bool {
        self.last_at - self.first_at > SAME_MOMENT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_follows_the_bursts_that_outrun_the_pool() {
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        let mut demand = Demand::new(start);
        let mut burst = |minutes: u32, size: usize, ready: usize| {
            let now = start + minute * minutes;
            (0..size).for_each(|request| demand.record(request < ready, now));
            (demand.peak(now), demand.is_lasting())
        };
        assert_eq!(burst(0, 20, 2), (20, false));
        assert_eq!(burst(1, 50, 50), (20, true), "the pool kept up");
        assert_eq!(burst(9, 12, 20).0, 20);
        assert_eq!(burst(18, 1, 20).0, 20);
        assert_eq!(burst(20, 1, 20).0, 0, "single requests keep no large pool");
    }
}
