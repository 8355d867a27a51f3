//! Messages over a unix socket, each with at most one descriptor.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::api;
use crate::service::Error;
use crate::util::quota::{ByteBudget, ByteReservation};
use crate::util::{descriptors, json_limits};
use crate::wire::message;

const READ_BYTES: usize = 1 << 20;

pub struct Connection {
    pub socket: UnixStream,
    sending: Mutex<()>,
}

pub struct Received<T> {
    pub message: T,
    pub body: Vec<u8>,
    pub file: Option<File>,
    pub reservation: ByteReservation,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, sending: Mutex::default() }
    }

    pub async fn send(
        &self,
        head: &impl Serialize,
        body: &[u8],
        mut file: Option<&File>,
    ) -> io::Result<()> {
        let message = message::encode(head, body);
        let _one_at_a_time = self.sending.lock().await;
        let length = (message.len() as u64).to_le_bytes();
        let mut slices = &mut [IoSlice::new(&length), IoSlice::new(&message)][..];
        while !slices.is_empty() {
            let files = file.map(AsFd::as_fd);
            let send = || descriptors::send(&self.socket, slices, files.as_slice());
            let count = self.socket.async_io(Interest::WRITABLE, send).await?;
            IoSlice::advance_slices(&mut slices, count);
            file = None;
        }
        Ok(())
    }

    /// Not safe to cancel and call again.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<Received<T>> {
        self.receive_within(None).await
    }

    /// With a `budget`, the message is also checked against it and the JSON limits. If it is
    /// refused, the `io::Error` wraps an [`Error`].
    pub(super) async fn receive_within<T: DeserializeOwned>(
        &self,
        budget: Option<&ByteBudget>,
    ) -> io::Result<Received<T>> {
        let (mut length, mut file) = ([0; 8], None);
        self.fill(&mut length, &mut file).await?;
        let length = u64::from_le_bytes(length) as usize;
        api::check_length(length).map_err(refuse)?;
        let reservation = budget.map(|budget| budget.take(length)).transpose().map_err(refuse)?;
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let filled = bytes.len();
            bytes.resize(length.min(filled + READ_BYTES), 0);
            self.fill(&mut bytes[filled..], &mut file).await?;
        }
        if budget.is_some() {
            json_limits::check(message::head(&bytes).unwrap_or_default()).map_err(refuse)?;
        }
        let (message, body) = message::decode(bytes)
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        Ok(Received { message, body, file, reservation: reservation.unwrap_or_default() })
    }

    async fn fill(&self, mut buffer: &mut [u8], file: &mut Option<File>) -> io::Result<()> {
        while !buffer.is_empty() {
            let read = || descriptors::receive(&self.socket, buffer);
            let (count, mut files) = self.socket.async_io(Interest::READABLE, read).await?;
            if count == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            *file = files.pop().map(File::from).or(file.take());
            buffer = &mut buffer[count..];
        }
        Ok(())
    }
}

/// The message sent to a client whose connection is refused.
pub fn refusal(error: &Error) -> Vec<u8> {
    let message = message::encode(&super::Event::Done(Err(error.clone())), &[]);
    [&(message.len() as u64).to_le_bytes(), &message[..]].concat()
}

fn refuse(cause: impl Into<Error>) -> io::Error {
    io::Error::other(cause.into())
}
