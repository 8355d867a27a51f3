//! Reads a guest's SYN packets off its link, and answers each by releasing or refusing it.
//!
//! A filter on the listener drops every SYN that the guest sends, and a packet socket gets a copy.
//! To release one is to send it again from a hardware address that the filter lets through. The
//! filter goes with the listener, so without a daemon the kernel refuses connections by itself.
//! NFQUEUE would need modules that some kernels lack, while gVisor needs packet sockets anyway.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::{SocketAddrV4, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};

use etherparse::{Ethernet2Header, Ipv4Header, PacketBuilder, TcpHeader};
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET,
    BPF_W,
};
use nix::errno::Errno;
use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::veth::VethPair;

/// The source of a SYN that has been released.
const RELEASED: [u8; 6] = [2, 0, 0, 0, 0, 3];
const MAX_FRAME_BYTES: usize = Ethernet2Header::LEN + Ipv4Header::MAX_LEN + TcpHeader::MAX_LEN;
/// For a burst of as many SYNs as a sandbox may have connections.
const QUEUE_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Syn {
    ethernet: Ethernet2Header,
    ip: Ipv4Header,
    tcp: TcpHeader,
}

impl Syn {
    fn parse(frame: &[u8]) -> Option<Self> {
        let (ethernet, rest) = Ethernet2Header::from_slice(frame).ok()?;
        let (ip, rest) = Ipv4Header::from_slice(rest).ok()?;
        let (tcp, _) = TcpHeader::from_slice(rest).ok()?;
        (!ip.is_fragmenting_payload()).then_some(Self { ethernet, ip, tcp })
    }

    pub fn source_port(&self) -> u16 {
        self.tcp.source_port
    }

    pub fn destination(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.ip.destination.into(), self.tcp.destination_port)
    }

    /// A retransmission has the same one, and a new attempt has another.
    pub fn sequence(&self) -> u32 {
        self.tcp.sequence_number
    }
}

/// A packet socket on each end of a link.
pub struct PacketSockets(Option<(AsyncFd<Socket>, Socket)>);

impl PacketSockets {
    /// Opens the sockets for [`PacketSockets::new`], in the link's namespace.
    pub fn open(ends: VethPair, listener: &TcpListener) -> io::Result<[Socket; 2]> {
        // With no protocol, a socket receives nothing until it is bound.
        let open = || Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None);
        let (gateway_end, guest_end) = (open()?, open()?);
        gateway_end.attach_filter(&filter(MAX_FRAME_BYTES as u32, 0))?;
        gateway_end.set_recv_buffer_size(QUEUE_BYTES)?;
        // A kernel may forbid filters on TCP sockets. Connections are then accepted before their
        // SYN is seen.
        let is_filtered = SockRef::from(listener).attach_filter(&filter(0, u32::MAX)).is_ok();
        gateway_end
            .bind(&address(ends.gateway, if is_filtered { libc::ETH_P_IP as u16 } else { 0 }))?;
        guest_end.bind(&address(ends.guest, 0))?;
        hide_from_other_sockets(&guest_end)?;
        Ok([gateway_end, guest_end])
    }

    pub fn new([gateway_end, guest_end]: [OwnedFd; 2]) -> io::Result<Self> {
        // SAFETY: a `Socket` owns its descriptor, which stays open and the same.
        let gateway_end =
            unsafe { AsyncFd::register_with_interest(gateway_end.into(), Interest::READABLE) }?;
        Ok(Self(Some((gateway_end, guest_end.into()))))
    }

    pub async fn readable(&self) -> io::Result<()> {
        self.sockets().0.async_io(Interest::READABLE, peek).await
    }

    pub fn has_unread(&self) -> bool {
        peek(self.sockets().0.get_ref()).is_ok()
    }

    /// None if there is no packet, or it is malformed.
    pub fn read(&self) -> Option<Syn> {
        let mut frame = [0; MAX_FRAME_BYTES];
        let length = self.sockets().0.get_ref().read(&mut frame).ok()?;
        Syn::parse(&frame[..length])
    }

    /// Lets the kernel complete the handshake. The frame is built anew, since the guest leaves its
    /// checksum to the interface.
    pub fn release(&self, Syn { ethernet, ip, tcp }: &Syn) {
        let packet = PacketBuilder::ethernet2(RELEASED, ethernet.destination)
            .ipv4(ip.source, ip.destination, ip.time_to_live)
            .tcp_header(tcp.clone());
        send(&self.sockets().1, packet);
    }

    /// Answers as a closed port does.
    pub fn refuse(&self, Syn { ethernet, ip, tcp }: &Syn) {
        let packet = PacketBuilder::ethernet2(ethernet.destination, ethernet.source)
            .ipv4(ip.destination, ip.source, u8::MAX)
            .tcp(tcp.destination_port, tcp.source_port, 0, 0)
            .rst()
            .ack(tcp.sequence_number.wrapping_add(1));
        send(self.sockets().0.get_ref(), packet);
        // Conntrack would otherwise keep the guest's port taken for two minutes.
        let packet = PacketBuilder::ethernet2(RELEASED, ethernet.destination)
            .ipv4(ip.source, ip.destination, u8::MAX)
            .tcp(tcp.source_port, tcp.destination_port, tcp.sequence_number.wrapping_add(1), 0)
            .rst();
        send(&self.sockets().1, packet);
    }

    fn sockets(&self) -> &(AsyncFd<Socket>, Socket) {
        self.0.as_ref().expect("taken only by drop")
    }
}

impl Drop for PacketSockets {
    /// Closing a packet socket waits for an RCU grace period, which takes milliseconds.
    fn drop(&mut self) {
        let sockets =
            self.0.take().map(|(gateway_end, guest_end)| (gateway_end.into_inner(), guest_end));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(sockets));
        }
    }
}

fn peek(socket: &Socket) -> io::Result<()> {
    socket.peek(&mut [MaybeUninit::uninit()]).map(drop)
}

/// If it is lost, the guest sends its SYN again.
fn send(socket: &Socket, packet: etherparse::PacketBuilderStep<TcpHeader>) {
    let mut frame = Vec::with_capacity(MAX_FRAME_BYTES);
    if packet.write(&mut frame, &[]).is_ok() {
        let _ = socket.send(&frame);
    }
}

/// A BPF program that keeps `of_syn` bytes of a SYN that has not been released, and `of_other`
/// bytes of any other packet. Sockets of different kinds see a packet from different starts, so it
/// goes by headers.
fn filter(of_syn: u32, of_other: u32) -> [SockFilter; 10] {
    const SYN: u32 = 0x02;
    const ACK: u32 = 0x10;
    let step = |code: u32, value: u32| SockFilter::new(code as u16, 0, 0, value);
    let skip = |value: u32, if_equal, if_not| {
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, if_equal, if_not, value)
    };
    let (ethernet, ip) = (libc::SKF_LL_OFF as u32, libc::SKF_NET_OFF as u32);
    let [_, _, released @ ..] = RELEASED;
    [
        // The length of the IP header, and beyond that TCP's flags.
        step(BPF_LDX | BPF_B | BPF_MSH, ip),
        step(BPF_LD | BPF_B | BPF_IND, ip + 13),
        step(BPF_ALU | BPF_AND, SYN | ACK),
        skip(SYN, 0, 5),
        // The protocol.
        step(BPF_LD | BPF_B | BPF_ABS, ip + 9),
        skip(libc::IPPROTO_TCP as u32, 0, 3),
        // The end of the source's hardware address.
        step(BPF_LD | BPF_W | BPF_ABS, ethernet + 8),
        skip(u32::from_be_bytes(released), 1, 0),
        step(BPF_RET, of_syn),
        step(BPF_RET, of_other),
    ]
}

fn address(interface: u32, protocol: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: this is one of the system's types of address, and all zeros are a valid one.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    (address.sll_ifindex, address.sll_protocol) = (interface as i32, protocol.to_be());
    // SAFETY: the family and the length are those of what the storage holds.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) }
}

/// gVisor reads the guest's end with a packet socket too, and would be shown what we send there.
fn hide_from_other_sockets(socket: &Socket) -> io::Result<()> {
    let (level, name, on) = (libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, 1_i32);
    let (value, length) = ((&raw const on).cast(), size_of_val(&on) as u32);
    // SAFETY: the pointer and the length are those of `on`, which outlives the call.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) })?;
    Ok(())
}
