//! Answers a guest's DNS from the host's resolver. Guests have only IPv4, and get only A records.

use std::net::IpAddr;
use std::sync::Arc;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;

use super::Gateway;
use super::gateway::{TTL, Unresolved};
use super::rule::normal_name;

pub const PORT: u16 = 53;
/// One question needs far less.
const MAX_QUERY_BYTES: usize = 1232;
const MAX_PENDING: usize = 256;

pub async fn serve_udp(gateway: Arc<Gateway>, socket: UdpSocket) {
    let (socket, mut pending) = (Arc::new(socket), JoinSet::new());
    loop {
        let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
        let Ok((_, client)) = socket.recv_buf_from(&mut query).await else { continue };
        while pending.try_join_next().is_some() {}
        if pending.len() >= MAX_PENDING {
            pending.join_next().await;
        }
        let (gateway, socket) = (gateway.clone(), socket.clone());
        pending.spawn(async move {
            socket.send_to(&answer(&gateway, &query).await?, client).await.ok()
        });
    }
}

/// Ends when the guest hangs up or sends an invalid query.
pub async fn serve_tcp(gateway: &Gateway, stream: &mut TcpStream) -> Option<()> {
    loop {
        let length = usize::from(stream.read_u16().await.ok()?);
        let mut query = (length <= MAX_QUERY_BYTES).then(|| vec![0; length])?;
        stream.read_exact(&mut query).await.ok()?;
        let reply = answer(gateway, &query).await?;
        stream.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).await.ok()?;
    }
}

/// None for what is not a query.
async fn answer(gateway: &Gateway, bytes: &[u8]) -> Option<Vec<u8>> {
    let query = Query::read(bytes)?;
    let found = match query.host() {
        Some(name) => gateway.resolve(&name).await,
        None => Ok(Vec::new()),
    };
    if let Err(Unresolved::Denied(note)) = &found {
        gateway.note(note.clone());
    }
    query.reply(found)
}

pub struct Query<'a> {
    id: u16,
    question: Question<'a>,
}

impl<'a> Query<'a> {
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok()?;
        let [question] = &packet.questions[..] else { return None };
        let asks =
            !packet.has_flags(PacketFlag::RESPONSE) && packet.opcode() == OPCODE::StandardQuery;
        asks.then(|| Self { id: packet.id(), question: question.clone() })
    }

    /// The host whose address is wanted, if that is the question.
    pub fn host(&self) -> Option<String> {
        let Question { qname, qtype, .. } = &self.question;
        normal_name(&qname.to_string()).filter(|_| *qtype == QTYPE::TYPE(TYPE::A))
    }

    pub fn reply(self, found: Result<Vec<IpAddr>, Unresolved>) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        match found {
            Ok(addresses) => reply.answers.extend(addresses.into_iter().filter_map(|address| {
                let IpAddr::V4(address) = address else { return None };
                let (name, ttl) = (self.question.qname.clone(), TTL.as_secs() as u32);
                Some(ResourceRecord::new(name, CLASS::IN, ttl, RData::A(address.into())))
            })),
            Err(Unresolved::TryAgain) => *reply.rcode_mut() = RCODE::ServerFailure,
            Err(_) => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(self.question);
        reply.build_bytes_vec_compressed().ok()
    }
}
