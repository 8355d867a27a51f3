//! Carries a guest's TCP connections.
//!
//! A connection that is denied, or that the far end does not take, is refused. Once it is set up,
//! any end but an orderly one is a reset, the daemon's death included: a guest never mistakes a
//! truncated reply for a whole one.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::gateway::ConnectionGuard;
use super::handshake::{Handshake, Handshakes};
use super::proxy::{HTTP_PORT, Proxy};
use super::secrets::intercept;
use super::sniff::Sniffer;
use super::{Gateway, Tunnel, dns, origin};
use crate::wire::{GATEWAY, TUNNEL_PORT, TUNNEL_TIMEOUT};

/// Held only from a read until the write that follows, so an idle connection has none.
const BUFFER_BYTES: usize = 128 << 10;
/// The kernel's buffers grow to megabytes, and count against no sandbox's memory limit. So only
/// this many connections of each sandbox get large ones.
const MAX_LARGE_BUFFERS: usize = 32;
const SMALL_BUFFER_BYTES: u32 = 128 << 10;
const RESET_DELAY: Duration = Duration::from_millis(100);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_POLL: Duration = Duration::from_millis(250);
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);

/// After this long in silence, the kernel asks whether the other end is still there.
const KEEPALIVE_SECONDS: u32 = 600;

/// Every connection is cut when `closed` is cancelled.
pub async fn serve(
    gateway: Arc<Gateway>,
    handshakes: Arc<Handshakes>,
    listener: TcpListener,
    closed: CancellationToken,
) {
    loop {
        let handshake = tokio::select! {
            handshake = handshakes.next() => Some(handshake),
            unannounced = accept(&listener, &handshakes) => unannounced,
        };
        if let Some(handshake) = handshake
            && let Some(guard) = gateway.admit(closed.child_token())
        {
            tokio::spawn(serve_connection(handshake, guard));
        }
    }
}

/// Returns a handshake only for a connection that had none.
async fn accept(listener: &TcpListener, handshakes: &Arc<Handshakes>) -> Option<Handshake> {
    let Ok((guest, from)) = listener.accept().await else {
        sleep(Duration::from_millis(100)).await;
        return None;
    };
    // It has inherited the listener's filter, which would be run on each of its packets.
    let _ = SockRef::from(&guest).detach_filter();
    prepare(&guest);
    let to = getsockopt(&guest, sockopt::OriginalDst).ok()?;
    let address = Ipv4Addr::from_bits(u32::from_be(to.sin_addr.s_addr));
    handshakes.match_connection(
        guest,
        from.port(),
        SocketAddrV4::new(address, u16::from_be(to.sin_port)),
    )
}

/// The guard is dropped after the guest's socket, so a task that waits for it knows that the guest
/// has been sent the close.
async fn serve_connection(handshake: Handshake, guard: ConnectionGuard) {
    let (gateway, to) = (guard.gateway.clone(), handshake.destination);
    let tunnel = guard.cut.run_until_cancelled(async {
        gateway.wait_for_holds().await;
        match (*to.ip(), to.port()) {
            (GATEWAY, TUNNEL_PORT) => return read_token(handshake.complete().await?).await,
            (GATEWAY, dns::PORT) => {
                dns::serve_tcp(&gateway, &mut handshake.complete().await?).await
            }
            _ => dial_out(handshake, &guard).await,
        };
        None
    });
    if let Some((token, stream)) = tunnel.await.flatten() {
        gateway.deliver_tunnel(token, Tunnel { stream, guard });
    }
}

async fn read_token(mut guest: TcpStream) -> Option<(u64, TcpStream)> {
    Some((timeout(TUNNEL_TIMEOUT, guest.read_u64()).await.ok()?.ok()?, guest))
}

/// The note is recorded before the connection is refused, so that a job which exits at once still
/// reports it.
async fn dial_out(handshake: Handshake, guard: &ConnectionGuard) -> Option<()> {
    let (gateway, to) = (&guard.gateway, handshake.destination.into());
    let route = guard.authorize(to).await?;
    let proxy = gateway.network.proxy_for(to, &route.names);
    let route = if proxy.is_some() { guard.narrow_to_name(route)? } else { route };
    let is_forwarded = to.port() == HTTP_PORT && !gateway.has_plain_secret(&route);
    let small_buffers = gateway.connection_count() > MAX_LARGE_BUFFERS;
    let dialled = timeout(DIAL_TIMEOUT, async {
        let Some(proxy) = proxy else { return dial(to, small_buffers).await };
        let stream = dial_proxy(proxy, small_buffers).await.map_err(|error| {
            io::Error::other(format!("the operator's proxy cannot be reached ({})", error.kind()))
        })?;
        if is_forwarded { Ok(stream) } else { proxy.tunnel(stream, &route.authority()).await }
    });
    let note = |error| route.note_failure(gateway, &error);
    let mut server = dialled.await.unwrap_or(Err(ErrorKind::TimedOut.into())).map_err(note).ok()?;
    gateway.report_contact(&route.authority(), None);
    prepare(&server);
    // The guest may send and exit before its connection has been accepted.
    drop(gateway.outbound.begin());
    let mut guest = handshake.complete().await?;
    drop(gateway.outbound.begin());
    if let Some(proxy) = proxy.filter(|_| is_forwarded) {
        proxy.forward((&mut guest, server), &route, guard).await.ok()?;
        flush(&guest).await;
        reset_on_close(&guest, false);
        return Some(());
    }
    let (read, target) = intercept::identify(gateway, &route, (&mut guest, &server)).await.ok()?;
    if let Some(target) = target {
        // A second descriptor keeps the connection open until it is known how it should end.
        let kept = SockRef::from(&guest).try_clone().ok()?;
        Box::pin(intercept::serve(guard, (&route, target), (read, guest), server)).await.ok()?;
        let guest = TcpStream::from_std(kept.into()).ok()?;
        flush(&guest).await;
        reset_on_close(&guest, false);
        return Some(());
    }
    let mut sniffer = Sniffer::default();
    let mut inspect = |bytes: &[u8]| {
        let hosts = sniffer.feed(bytes);
        (hosts.is_empty() || guard.check_claim(hosts)).then(|| gateway.outbound.begin())
    };
    drop((inspect(&read)?, server.write_all(&read).await));
    splice(guard, &mut guest, &mut server, inspect, |_| Some(())).await;
    Some(())
}

async fn dial_proxy(proxy: &Proxy, small_buffers: bool) -> io::Result<TcpStream> {
    let mut dialled = Err(ErrorKind::NotFound.into());
    for address in proxy.addresses().await? {
        dialled = dial(address, small_buffers).await;
        if dialled.is_ok() {
            break;
        }
    }
    dialled
}

async fn dial(to: SocketAddr, small_buffers: bool) -> io::Result<TcpStream> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if small_buffers {
        socket.set_recv_buffer_size(SMALL_BUFFER_BYTES)?;
        socket.set_send_buffer_size(SMALL_BUFFER_BYTES)?;
    }
    socket.connect(to).await
}

impl Tunnel {
    /// Returns when the connection is over.
    pub async fn carry(mut self, mut client: TcpStream) {
        prepare(&client);
        let listed = &self.guard.gateway.network.settings.expose_hosts;
        let (mut sniffer, mut is_trusted) = (Sniffer::inbound(), true);
        let inspect = |bytes: &[u8]| {
            is_trusted = sniffer.feed(bytes).iter().all(|host| origin::is_trusted(host, listed));
            is_trusted.then_some(())
        };
        let carrying = splice(&self.guard, &mut self.stream, &mut client, |_| Some(()), inspect);
        self.guard.cut.run_until_cancelled(carrying).await;
        drop(self);
        if !is_trusted {
            reset_on_close(&client, false);
            origin::refuse(client).await;
        }
    }

    /// For a client in the daemon itself. The end is orderly only if the guest closes its side too.
    pub async fn lend<F: Future>(mut self, work: impl FnOnce(TcpStream) -> F) -> Option<()> {
        let lent =
            TcpStream::from_std(SockRef::from(&self.stream).try_clone().ok()?.into()).ok()?;
        let used = async {
            work(lent).await;
            let _ = self.stream.shutdown().await;
            timeout(CLOSE_TIMEOUT, self.stream.read(&mut [0])).await.ok()?.ok()
        };
        let unread = self.guard.cut.run_until_cancelled(used).await??;
        reset_on_close(&self.stream, unread > 0);
        Some(())
    }
}

/// `outbound` sees what the guest sends and `inbound` what it is sent, and either may end the
/// connection instead. What they return is kept until those bytes are on their way.
async fn splice<T>(
    guard: &ConnectionGuard,
    guest: &mut TcpStream,
    other: &mut TcpStream,
    mut outbound: impl FnMut(&[u8]) -> Option<T>,
    inbound: impl FnMut(&[u8]) -> Option<()>,
) {
    let is_orderly = {
        let ((from_guest, to_guest), (from_other, to_other)) = (guest.split(), other.split());
        let up = pin!(pump(&from_guest, to_other, |bytes| {
            guard.touch();
            outbound(bytes)
        }));
        let down = pin!(async {
            pump(&from_other, to_guest, inbound).await?;
            flush(from_guest.as_ref()).await;
            guard.half_close();
            Ok(())
        });
        match select(up, down).await {
            Either::Left((first, rest)) => finish(first, &from_guest, rest).await,
            Either::Right((first, rest)) => finish(first, &from_other, rest).await,
        }
    };
    if is_orderly {
        [guest, other].into_iter().for_each(|stream| reset_on_close(stream, false));
    }
}

/// Waits until the kernel has sent what it was given, which a slow reader holds up.
async fn flush(stream: &TcpStream) {
    let has_unsent = || {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int, and `bytes` outlives the call.
        unsafe { libc::ioctl(stream.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut bytes) };
        // The FIN counts as one.
        bytes > 1
    };
    while has_unsent() && stream.peer_addr().is_ok() {
        sleep(FLUSH_POLL).await;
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
            let _ = tokio::join!(timeout(RESET_DELAY, rest), sleep(RESET_DELAY));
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
