//! Carries a guest's TCP connections.
//!
//! The kernel has accepted a connection before we hear of it, so a refusal is a reset. So is any
//! end but an orderly one, the daemon's death included: a guest never takes half a reply for all.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::gateway::Pass;
use super::sniff::Sniffer;
use super::{Gateway, Tunnel, dns};
use crate::wire::{GATEWAY, TUNNEL_PORT};

/// Held only from a read until the write that follows, so an idle connection has none.
const BUFFER_BYTES: usize = 128 << 10;
/// The kernel's buffers grow to megabytes, and are no sandbox's memory. So only a few connections
/// of each get those.
const CROWD: usize = 32;
const CROWDED_BUFFER_BYTES: u32 = 128 << 10;
const LAST_WORDS: Duration = Duration::from_millis(100);
const DIAL_LIMIT: Duration = Duration::from_secs(30);
const TOKEN_LIMIT: Duration = Duration::from_secs(10);
/// After this long in silence, the kernel asks whether the other end is still there.
const KEEPALIVE_SECONDS: u32 = 600;

/// Every connection is cut when `closed` says so.
pub async fn serve(gateway: Arc<Gateway>, listener: TcpListener, closed: CancellationToken) {
    loop {
        let Ok((guest, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        prepare(&guest);
        if let Some(pass) = gateway.admit(closed.child_token()) {
            tokio::spawn(attend(gateway.clone(), guest, pass));
        }
    }
}

async fn attend(gateway: Arc<Gateway>, mut guest: TcpStream, pass: Pass) {
    let cut = pass.cut.clone();
    let Ok(to) = getsockopt(&guest, sockopt::OriginalDst) else { return };
    let to = (Ipv4Addr::from_bits(u32::from_be(to.sin_addr.s_addr)), u16::from_be(to.sin_port));
    match to {
        (GATEWAY, TUNNEL_PORT) => {
            if let Some(Ok(Ok(token))) =
                cut.run_until_cancelled(timeout(TOKEN_LIMIT, guest.read_u64())).await
            {
                return gateway.hand_over(token, Tunnel { stream: guest, pass });
            }
        }
        (GATEWAY, dns::PORT) => {
            cut.run_until_cancelled(dns::serve_tcp(&gateway, &mut guest)).await;
        }
        _ => drop(cut.run_until_cancelled(dial_out(&gateway, &mut guest, to.into(), &pass)).await),
    }
    // In this order, so that whoever waits for the pass knows that the guest has been told.
    drop(guest);
    drop(pass);
}

async fn dial_out(gateway: &Gateway, guest: &mut TcpStream, to: SocketAddr, pass: &Pass) {
    let dialling = gateway.outflow.begin();
    let Some(label) = pass.aim(to).await else { return };
    let dialled = timeout(DIAL_LIMIT, dial(to, gateway.connection_count() > CROWD)).await;
    let mut server = match dialled.unwrap_or(Err(ErrorKind::TimedOut.into())) {
        Ok(server) => server,
        Err(error) => {
            return gateway
                .note(format!("the host could not connect to {label}: {}", error.kind()));
        }
    };
    drop(dialling);
    prepare(&server);
    let mut sniffer = Sniffer::default();
    let inspect = |bytes: &[u8]| {
        let hosts = sniffer.feed(bytes);
        (hosts.is_empty() || pass.claim(hosts)).then(|| gateway.outflow.begin())
    };
    splice(guest, &mut server, inspect).await;
}

async fn dial(to: SocketAddr, is_crowded: bool) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    if is_crowded {
        socket.set_recv_buffer_size(CROWDED_BUFFER_BYTES)?;
        socket.set_send_buffer_size(CROWDED_BUFFER_BYTES)?;
    }
    socket.connect(to).await
}

impl Tunnel {
    /// Returns when the connection is over.
    pub async fn carry(mut self, mut client: TcpStream) {
        prepare(&client);
        let cut = self.pass.cut.clone();
        cut.run_until_cancelled(splice(&mut self.stream, &mut client, |_| Some(()))).await;
    }
}

/// `inspect` sees what the guest sends, and may end the connection instead. What it returns is
/// kept until those bytes are on their way.
async fn splice<T>(
    guest: &mut TcpStream,
    other: &mut TcpStream,
    inspect: impl FnMut(&[u8]) -> Option<T>,
) {
    let is_orderly = {
        let ((from_guest, to_guest), (from_other, to_other)) = (guest.split(), other.split());
        let up = pin!(pump(&from_guest, to_other, inspect));
        let down = pin!(pump(&from_other, to_guest, |_| Some(())));
        match select(up, down).await {
            Either::Left((first, rest)) => finish(first, &from_guest, rest).await,
            Either::Right((first, rest)) => finish(first, &from_other, rest).await,
        }
    };
    if is_orderly {
        [guest, other].into_iter().for_each(|stream| reset_on_close(stream, false));
    }
}

/// One direction, which came from `source`, has ended. Returns whether both end in order.
async fn finish(
    first: io::Result<()>,
    source: &ReadHalf<'_>,
    rest: impl Future<Output = io::Result<()>>,
) -> bool {
    match first {
        Ok(()) => tokio::select! {
            result = rest => result.is_ok(),
            _ = source.ready(Interest::ERROR) => false,
        },
        Err(error) if error.kind() == ErrorKind::PermissionDenied => false,
        // A server may say why it refuses an upload and hang up. That must arrive before the reset.
        Err(_) => {
            let _ = tokio::join!(timeout(LAST_WORDS, rest), sleep(LAST_WORDS));
            false
        }
    }
}

async fn pump<T>(
    from: &ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut inspect: impl FnMut(&[u8]) -> Option<T>,
) -> io::Result<()> {
    loop {
        from.readable().await?;
        let mut bytes = Vec::with_capacity(BUFFER_BYTES);
        match from.try_read_buf(&mut bytes) {
            Ok(0) => return to.shutdown().await,
            Ok(_) => {
                let _passing = inspect(&bytes).ok_or(ErrorKind::PermissionDenied)?;
                to.write_all(&bytes).await?;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}

fn prepare(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(stream, sockopt::KeepAlive, &true);
    let _ = setsockopt(stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS);
    reset_on_close(stream, true);
}

fn reset_on_close(stream: &TcpStream, reset: bool) {
    let _ =
        setsockopt(stream, sockopt::Linger, &libc::linger { l_onoff: reset.into(), l_linger: 0 });
}
