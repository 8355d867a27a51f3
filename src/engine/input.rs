//! A person's input to a piped job.

use std::time::Duration;

use super::{Lease, Result};
use crate::wire::{Request, Size};

const FEED_WAIT: Duration = Duration::from_secs(60);

pub enum Input {
    /// None at all close stdin.
    Bytes(Vec<u8>),
    Size(Size),
}

impl Lease {
    /// Returns when the job has room for more.
    pub async fn give(&self, job: &str, input: Input) -> Result<()> {
        let mut bytes = match input {
            Input::Size(size) => {
                return self.channel.ask(&Request::Resize { job: job.into(), size }).await;
            }
            Input::Bytes(bytes) => bytes,
        };
        let (close, wait_ms) = (bytes.is_empty(), FEED_WAIT.as_millis() as u64);
        let request = Request::Feed { job: job.into(), close, wait_ms };
        while !self.channel.send(&request, &bytes, FEED_WAIT).await?.answer::<bool>().await?.0 {
            bytes.clear();
        }
        Ok(())
    }

    /// Ends a job whose person has gone.
    pub async fn hang_up(&self, job: String) {
        let _ = self.channel.ask::<()>(&Request::Cancel { job, request: 0 }).await;
    }
}
