//! A sandbox's control socket, over which a pause takes a hundredth of the time of `runsc pause`.
//!
//! The interface is private to gVisor, so every use must have a fallback.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 64 << 10;

pub const PAUSE: &str = "containerManager.Pause";
pub const RESUME: &str = "containerManager.Resume";
pub const COLLECT_GARBAGE: &str = "Usage.Reduce";

#[derive(Deserialize)]
pub struct Response {
    pub success: bool,
    #[serde(default)]
    pub err: String,
}

pub struct ControlSocket(UnixStream);

impl ControlSocket {
    pub async fn connect(candidates: impl IntoIterator<Item = PathBuf>) -> Option<Self> {
        for path in candidates {
            if let Ok(stream) = UnixStream::connect(path).await {
                return Some(Self(stream));
            }
        }
        None
    }

    /// After an error, it is unknown whether the call took effect.
    pub async fn call(&mut self, method: &str) -> Result<Response> {
        let exchange = async {
            let request = format!(r#"{{"method":"{method}","arg":null}}"#);
            self.0.write_all(request.as_bytes()).await?;
            let mut answer = Vec::with_capacity(256);
            loop {
                ensure!(self.0.read_buf(&mut answer).await? > 0, "the socket closed");
                match serde_json::from_slice(&answer) {
                    Err(error) if error.is_eof() && answer.len() < MAX_ANSWER => {}
                    parsed => return Ok(parsed?),
                }
            }
        };
        let answer = tokio::time::timeout(TIMEOUT, exchange).await;
        answer.map_err(Into::into).flatten().with_context(|| format!("calling gVisor's {method}"))
    }
}
