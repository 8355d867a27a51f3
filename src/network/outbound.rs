//! Whether a guest's last bytes are still on their way out.
//!
//! A program may send and exit before its gateway has read a byte. A pause just then would hold
//! the bytes up, and the end of the sandbox would lose them.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A guest that has more to send does so within this.
const QUIET_PERIOD: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(5);

/// How many writes are under way, and when the last one ended.
#[derive(Default)]
pub struct OutboundActivity(Mutex<(usize, Option<Instant>)>);

pub struct Sending<'a>(&'a OutboundActivity);

impl OutboundActivity {
    pub fn begin(&self) -> Sending<'_> {
        self.0.lock().0 += 1;
        Sending(self)
    }

    pub fn is_active(&self) -> bool {
        let (count, last) = *self.0.lock();
        count > 0 || last.is_some_and(|last| last.elapsed() < QUIET_PERIOD)
    }

    pub async fn ended(&self) {
        let since = Instant::now();
        while self.is_active() && since.elapsed() < TIMEOUT {
            tokio::time::sleep(QUIET_PERIOD / 5).await;
        }
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        *state = (state.0 - 1, Some(Instant::now()));
    }
}
