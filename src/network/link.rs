//! The network link, a veth pair, between one instance and its gateway.
//!
//! The link lies wholly inside the network namespace that runsc made, so it needs no clearing up
//! and outlives a daemon. A helper process enters that namespace, which a process with threads
//! cannot do without root, builds the link if it is not there, and sends back its sockets.

use std::io::{self, IoSlice, Read};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::gateway::MAX_CONNECTIONS;
use super::handshake::Handshakes;
use super::syn::PacketSockets;
use super::{Gateway, dns, redirect, relay, veth};
use crate::util::{descriptors, namespace};
use crate::wire::GATEWAY;

const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// With the limit on connections, this bounds what a guest can make the kernel hold.
const SOCKET_BUFFER_BYTES: usize = 1 << 20;

/// Dropping it cuts the instance's connections.
pub struct Link {
    /// Taken by `open`.
    sockets: Option<(tokio::net::TcpListener, tokio::net::UdpSocket, PacketSockets)>,
    closer: DropGuard,
}

impl Link {
    /// For the instance whose kernel is the process `sentry`. That must not have started yet, or
    /// must have had a link before.
    pub async fn build(sentry: Pid) -> Result<Self> {
        let ([tcp, udp], packets) =
            ask_helper(Some(sentry)).await.context("linking the sandbox's network")?;
        let (tcp, udp) = (TcpListener::from(tcp), UdpSocket::from(udp));
        tcp.set_nonblocking(true).and(udp.set_nonblocking(true))?;
        let sockets = Some((tcp.try_into()?, udp.try_into()?, packets));
        Ok(Self { sockets, closer: CancellationToken::new().drop_guard() })
    }

    /// Until this, nothing that the guest sends is answered. `is_new` says that it has never had
    /// an answer from any gateway.
    pub fn open(&mut self, gateway: &Arc<Gateway>, is_new: bool) {
        let Some((tcp, udp, packets)) = self.sockets.take() else { return };
        if !is_new {
            gateway.inherit_answers();
        }
        let closed = self.closer.token();
        let handshakes = Handshakes::new(packets);
        gateway.watch_handshakes(&handshakes);
        let connections = relay::serve(gateway.clone(), handshakes, tcp, closed.clone());
        tokio::spawn(closed.clone().run_until_cancelled_owned(connections));
        tokio::spawn(
            closed.clone().run_until_cancelled_owned(dns::serve_udp(gateway.clone(), udp)),
        );
    }
}

/// Builds a link in a throw-away namespace, to see that it can be done.
pub async fn probe() -> Result<()> {
    ask_helper(None).await.map(drop).context(
        "this host cannot give sandboxes a network; its kernel needs the modules veth, nf_tables, \
         nft_chain_nat and nft_nat, so try `sudo modprobe -a` with those",
    )
}

async fn ask_helper(sentry: Option<Pid>) -> Result<([OwnedFd; 2], PacketSockets)> {
    let ask = move || {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("cryobox").arg("link").args(sentry.map(|pid| pid.to_string())).env_clear();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(OwnedFd::from(theirs));
        // The daemon's reaper waits for it.
        drop(command.spawn()?);
        drop(command);
        ours.set_read_timeout(Some(HELPER_TIMEOUT))?;
        let receive = || descriptors::receive(&ours, &mut [0]).map(|(_, pair)| pair.try_into());
        if let Ok(listening) = receive()?
            && let Ok(packets) = receive()?
        {
            return Ok((listening, PacketSockets::new(packets)?));
        }
        let mut output = String::new();
        let _ = ours.read_to_string(&mut output);
        bail!("{}", output.split_once(": ").map_or("the helper died", |(_, cause)| cause.trim()))
    };
    tokio::task::spawn_blocking(ask).await?
}

/// The body of `cryobox link`, whose stderr takes either the sockets or an error.
pub fn helper(sentry: Option<i32>) -> Result<()> {
    match sentry {
        Some(pid) => namespace::join_network_of(Pid::from_raw(pid))?,
        None => {
            namespace::become_root()?;
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
        }
    }
    // Closing this waits for the kernel to tidy up, which need not hold up the daemon.
    let _netfilter = veth::build()?.map(redirect::install).transpose()?;
    let address = (GATEWAY, redirect::PORT);
    let (tcp, udp) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
    setsockopt(&tcp, sockopt::SndBuf, &SOCKET_BUFFER_BYTES)?;
    setsockopt(&tcp, sockopt::RcvBuf, &SOCKET_BUFFER_BYTES)?;
    rustix::net::listen(&tcp, MAX_CONNECTIONS as i32)?;
    let packets =
        PacketSockets::open(veth::VethPair::find()?, &tcp).context("opening packet sockets")?;
    for pair in [[tcp.as_fd(), udp.as_fd()], packets.each_ref().map(AsFd::as_fd)] {
        descriptors::send(io::stderr(), &[IoSlice::new(b"!")], &pair)?;
    }
    Ok(())
}
