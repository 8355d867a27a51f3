//! Synchronous netlink requests. The kernel queues its answer before `send` returns.

use std::io;

use netlink_packet_core::{
    NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use netlink_sys::Socket;

/// Sends messages, each with its flags, and returns the first answer that is not an
/// acknowledgement.
pub fn exchange<T: NetlinkSerializable + NetlinkDeserializable>(
    socket: &Socket,
    messages: impl IntoIterator<Item = (T, u16)>,
) -> io::Result<Option<T>> {
    let mut bytes = Vec::new();
    for (message, flags) in messages {
        let mut message =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let start = bytes.len();
        bytes.resize(start + message.buffer_len(), 0);
        message.serialize(&mut bytes[start..]);
    }
    socket.send(&bytes, 0)?;
    loop {
        let mut answer = Vec::with_capacity(8 << 10);
        match socket.recv(&mut answer, libc::MSG_DONTWAIT) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        };
        let answer =
            NetlinkMessage::deserialize(&answer).map_err(|it| io::Error::other(it.to_string()));
        match answer?.payload {
            NetlinkPayload::InnerMessage(answer) => return Ok(Some(answer)),
            NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
            _ => {}
        }
    }
}
