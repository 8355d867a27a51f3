//! Joins a connection from the host to a server on the guest's loopback, which no packet from
//! outside can reach.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::thread;

use nix::sys::socket::{setsockopt, sockopt};

use super::Result;
use crate::wire::{GATEWAY, GUEST, RefusalKind, TUNNEL_PORT, TUNNEL_TIMEOUT};

/// The server's end and the gateway's.
pub fn open(port: u16, token: u64) -> Result<[TcpStream; 2]> {
    let connect =
        |address: IpAddr, port| TcpStream::connect_timeout(&(address, port).into(), TUNNEL_TIMEOUT);
    let addresses = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), GUEST.into()];
    let server = addresses.into_iter().find_map(|address| connect(address, port).ok());
    let server = server.ok_or_else(|| RefusalKind::NotFound.because("nothing listens there"))?;
    let gateway = connect(GATEWAY.into(), TUNNEL_PORT)
        .and_then(|mut gateway| gateway.write_all(&token.to_be_bytes()).map(|()| gateway))
        .map_err(|error| super::refuse("reach the gateway", error))?;
    Ok([server, gateway])
}

/// Returns when both directions have ended.
pub fn carry([server, gateway]: &[TcpStream; 2]) {
    thread::scope(|scope| {
        if thread::Builder::new().spawn_scoped(scope, || pump(server, gateway)).is_ok() {
            pump(gateway, server);
        }
    });
}

fn pump(from: &TcpStream, mut to: &TcpStream) {
    let _ = to.set_nodelay(true);
    if io::copy(&mut io::BufReader::with_capacity(64 << 10, from), &mut to).is_ok() {
        let _ = to.shutdown(Shutdown::Write);
        return;
    }
    // A reset is passed on as one, once the other direction has been woken and has let go.
    for stream in [from, to] {
        let _ = setsockopt(stream, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
        let _ = stream.shutdown(Shutdown::Read);
    }
}
