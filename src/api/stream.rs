//! A response that is written as things happen.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use tokio::sync::mpsc;

/// Sending waits for the client, so a stream holds little memory however slowly it is read.
pub struct Sender(mpsc::Sender<io::Result<Bytes>>);

/// The client has hung up.
pub struct Gone;

/// `filler` is sent after each silence of its length, so that no proxy gives up on the stream.
pub fn open(filler: Option<(Duration, Bytes)>) -> (Sender, Body) {
    let (sender, parts) = mpsc::channel(1);
    let next = move |mut parts: mpsc::Receiver<_>| {
        let (silence, filler) = filler.clone().unwrap_or((Duration::MAX, Bytes::new()));
        async move {
            let part =
                tokio::time::timeout(silence, parts.recv()).await.unwrap_or(Some(Ok(filler)));
            Some((part?, parts))
        }
    };
    (Sender(sender), Body::from_stream(futures_util::stream::unfold(parts, next)))
}

impl Sender {
    pub async fn send(&self, bytes: impl Into<Bytes>) -> Result<(), Gone> {
        self.0.send(Ok(bytes.into())).await.map_err(|_| Gone)
    }

    /// Breaks the connection, so that what was sent cannot pass for the whole.
    pub async fn abort(&self) {
        let _ = self.0.send(Err(io::ErrorKind::ConnectionAborted.into())).await;
    }

    pub async fn unless_gone<T>(&self, work: impl Future<Output = T>) -> Result<T, Gone> {
        tokio::select! {
            result = work => Ok(result),
            () = self.0.closed() => Err(Gone),
        }
    }
}

/// Joins the parts of a stream of JSON lines.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    /// A guest wrote them, so a line may be of any length, or no JSON at all. Both are dropped.
    const MAX_BYTES: usize = 32 << 20;

    pub fn feed<T: serde::de::DeserializeOwned>(&mut self, bytes: &[u8]) -> Vec<T> {
        let end = memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1);
        let mut whole = if end > 0 { std::mem::take(&mut self.0) } else { Vec::new() };
        whole.extend_from_slice(&bytes[..end]);
        if self.0.len() < Self::MAX_BYTES {
            self.0.extend_from_slice(&bytes[end..]);
        }
        let lines = whole.split(|&byte| byte == b'\n');
        lines.filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }
}
