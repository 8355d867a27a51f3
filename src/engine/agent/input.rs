//! Interactive input to a piped job.

use std::time::Duration;

use crate::engine::{Lease, Result};
use crate::wire::{AgentRequest, TerminalSize};

const STDIN_WAIT: Duration = Duration::from_secs(60);

pub enum Input {
    /// An empty vector closes stdin.
    Bytes(Vec<u8>),
    TerminalSize(TerminalSize),
}

impl Lease {
    /// Returns when the job can accept more input.
    pub async fn send_input(&self, job: &str, input: Input) -> Result<()> {
        let mut bytes = match input {
            Input::TerminalSize(size) => {
                return self.channel.ask(&AgentRequest::Resize { job: job.into(), size }).await;
            }
            Input::Bytes(bytes) => bytes,
        };
        let (close, wait_ms) = (bytes.is_empty(), STDIN_WAIT.as_millis() as u64);
        let request = AgentRequest::WriteStdin { job: job.into(), close, wait_ms };
        while !self.channel.send(&request, &bytes, STDIN_WAIT).await?.answer::<bool>().await?.0 {
            bytes.clear();
        }
        Ok(())
    }
}
