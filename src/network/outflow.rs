//! Whether a guest's last bytes are still on their way out.
//!
//! A program may send and exit before its gateway has read a byte. A pause just then would hold
//! the bytes up, and the end of the sandbox would lose them.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::locked::Locked;

/// A guest that has more to send does so within this.
const LULL: Duration = Duration::from_millis(50);
const LIMIT: Duration = Duration::from_secs(5);

/// How many writes are under way, and when the last one ended.
#[derive(Default)]
pub struct Outflow(Mutex<(usize, Option<Instant>)>);

pub struct Sending<'a>(&'a Outflow);

impl Outflow {
    pub fn begin(&self) -> Sending<'_> {
        self.0.locked().0 += 1;
        Sending(self)
    }

    pub fn is_active(&self) -> bool {
        let (count, last) = *self.0.locked();
        count > 0 || last.is_some_and(|last| last.elapsed() < LULL)
    }

    pub async fn ended(&self) {
        let since = Instant::now();
        while self.is_active() && since.elapsed() < LIMIT {
            tokio::time::sleep(LULL / 5).await;
        }
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.locked();
        *state = (state.0 - 1, Some(Instant::now()));
    }
}
