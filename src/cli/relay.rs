//! `cryobox mcp`: an MCP server on stdio that has the daemon carry out its calls.
//!
//! It speaks MCP itself rather than passing bytes along. So the handshake succeeds on a host that
//! is not ready, where the tools can then give the remedy, and a client never notices that the
//! daemon was restarted between two calls.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::net::unix::pipe;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use crate::api::control::{Result, Shares};
use crate::api::mcp::tools::{Answer, Object, ToolEntry};
use crate::api::mcp::{self, Backend};
use crate::util::quota::ByteBudget;

/// How long the last messages of a client that has gone, such as a cancellation, have to reach the
/// daemon.
const EXIT_GRACE: Duration = Duration::from_secs(1);

struct Relay {
    client: Client,
    shares: Shares,
}

impl Backend for Relay {
    fn shares(&self) -> Shares {
        self.shares.clone()
    }
    async fn call(
        &self,
        tool: &'static ToolEntry,
        arguments: Object,
        cancel: CancellationToken,
    ) -> Result<Answer> {
        self.client.call(&tool.definition.name, arguments, &self.shares, &cancel).await
    }
}

pub async fn serve(client: Client, shares: Shares, plain: bool) {
    let input =
        pollable(io::stdin()).and_then(|fd| pipe::Receiver::from_owned_fd_unchecked(fd).ok());
    let output =
        pollable(io::stdout()).and_then(|fd| pipe::Sender::from_owned_fd_unchecked(fd).ok());
    let input = input.map_or_else(|| Either::Left(tokio::io::stdin()), Either::Right);
    let output = output.map_or_else(|| Either::Left(tokio::io::stdout()), Either::Right);
    tokio::select! {
        () = mcp::serve(Relay { client, shares }, plain, ByteBudget::default(), input, output) => {}
        () = client_gone() => {}
    }
}

/// The end of stdin does not tell, since a client may close that and still wait for its answers.
/// It has gone when nothing can read stdout.
async fn client_gone() {
    let hang_up = || {
        let stdout = io::stdout();
        // With no events asked for, this returns only for a hang-up or an error.
        let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
        while poll(&mut watched, PollTimeout::NONE) == Err(Errno::EINTR) {}
    };
    let _ = tokio::task::spawn_blocking(hang_up).await;
    tokio::time::sleep(EXIT_GRACE).await;
}

/// Tokio's own stdio hands every read and write to another thread, which would be a large part of
/// a short call's time. Clients give us pipes or sockets, and those can be polled instead.
fn pollable(stream: impl AsFd) -> Option<OwnedFd> {
    let file = File::from(stream.as_fd().try_clone_to_owned().ok()?);
    let kind = file.metadata().ok()?.file_type();
    ((kind.is_fifo() || kind.is_socket())
        && fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).is_ok())
    .then(|| file.into())
}
