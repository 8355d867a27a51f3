//! When a sandbox or a snapshot ends by itself, which it does only if its owner or the operator has
//! set a limit.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::engine::capacity::limits::at_most;
use crate::engine::{Code, Limits, Result};

/// The `max_alive_time` that stands for no limit. Zero cannot, since models send it as filler.
pub const NO_LIFETIME: f64 = -1.0;

impl Limits {
    /// What a caller's `max_alive_time` means.
    pub(in crate::engine) fn lifetime(&self, seconds: Option<f64>) -> Result<Option<Duration>> {
        match seconds {
            None | Some(NO_LIFETIME) => Ok(None),
            Some(seconds) if seconds < 0.0 => Err(Code::InvalidArgument.because(format!(
                "max_alive_time is {seconds}; give a number of seconds, or -1 for no limit"
            ))),
            Some(seconds) => {
                let seconds = at_most("max_alive_time", seconds, self.max_alive_time)?;
                Ok(Some(Duration::from_secs_f64(seconds)))
            }
        }
    }

    /// A deadline is all that counts, where there is one. Idleness is measured on a clock that
    /// starts with the daemon and stands still while the host sleeps, so downtime is never part of
    /// it.
    pub(in crate::engine) fn expiry(
        &self,
        deadline: Option<Timestamp>,
        idle_since: Instant,
    ) -> Option<Timestamp> {
        deadline.or_else(|| {
            Some(
                Timestamp::now() + Duration::from_secs_f64(self.max_idle_time?)
                    - idle_since.elapsed(),
            )
        })
    }
}
