//! The nftables rules, in an instance's own namespace, that redirect all traffic to the gateway.
//!
//! Nothing depends on them for safety: the namespace has no way out. In nft's words they are:
//!
//! ```text
//! chain raw { iif eth0 drop }       # what is meant for the guest reaches the kernel too
//! chain nat { iif gateway meta l4proto tcp dnat to GATEWAY:PORT
//!             iif gateway udp dport 53     dnat to GATEWAY:PORT
//!             iif gateway meta l4proto udp dnat to GATEWAY:9 }   # closed, so refused at once
//! ```

use anyhow::{Context, Result};
use netlink_packet_core::{DefaultNla, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::*;
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::veth::VethPair;
use super::{dns, netlink};
use crate::wire::GATEWAY;

/// Where the gateway listens, by TCP and by UDP.
pub const PORT: u16 = 15001;
const CLOSED_PORT: u16 = 9;
const TABLE: &str = "cryobox";

pub fn install(ends: VethPair) -> Result<Socket> {
    let from = |index: u32| is(MetaKey::Iif, &index.to_ne_bytes());
    let by = |protocol: i32| [from(ends.gateway), is(MetaKey::L4Proto, &[protocol as u8])].concat();
    let drop = vec![VerdictAttribute::Code(Verdict::Other(libc::NF_DROP as u32))];
    let table = TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] };
    let changes = [
        NfTablesMessage::NewTable(table),
        chain("raw", "filter", libc::NF_IP_PRI_RAW),
        rule("raw", [from(ends.guest), vec![set(Register::Verdict, DataAttribute::Verdict(drop))]]),
        chain("nat", "nat", libc::NF_IP_PRI_NAT_DST),
        rule("nat", [by(libc::IPPROTO_TCP), dnat_to(PORT)]),
        rule("nat", [by(libc::IPPROTO_UDP), has_port(dns::PORT), dnat_to(PORT)]),
        rule("nat", [by(libc::IPPROTO_UDP), dnat_to(CLOSED_PORT)]),
    ];
    let change = |change| {
        let header = NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0);
        (NetfilterMessage::new(header, change), NLM_F_CREATE | NLM_F_APPEND)
    };
    let bound = |control| {
        let header = NetfilterHeader::new(
            NetfilterProtoFamily::Unspec,
            0,
            libc::NFNL_SUBSYS_NFTABLES as u16,
        );
        [(NetfilterMessage::new(header, control), 0)]
    };
    let batch = bound(ControlMessage::BatchBegin)
        .into_iter()
        .chain(changes.map(change))
        .chain(bound(ControlMessage::BatchEnd));
    let socket = Socket::new(NETLINK_NETFILTER).context("reaching nftables")?;
    netlink::exchange(&socket, batch).context("setting up nftables")?;
    Ok(socket)
}

fn chain(name: &str, kind: &str, priority: i32) -> NfTablesMessage {
    let hook =
        vec![Hook::Number(InetHookNumber::PreRouting.into()), Hook::Priority(priority as u32)];
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(name.into()),
        ChainAttribute::Type(kind.into()),
        ChainAttribute::Hook(hook),
    ];
    NfTablesMessage::NewChain(ChainMessage { attributes })
}

fn rule<const N: usize>(chain: &str, parts: [Vec<Expressions>; N]) -> NfTablesMessage {
    let attributes = vec![
        RuleAttribute::Table(TABLE.into()),
        RuleAttribute::Chain(chain.into()),
        RuleAttribute::Expressions(parts.into_iter().flatten().map(Into::into).collect()),
    ];
    NfTablesMessage::NewRule(RuleMessage { attributes })
}

fn is(key: MetaKey, value: &[u8]) -> Vec<Expressions> {
    vec![
        Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)]),
        equals(value),
    ]
}

fn has_port(port: u16) -> Vec<Expressions> {
    // The register, the header, the offset and the length.
    let fields = [libc::NFT_REG_1, libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2];
    vec![numeric("payload", (1..).zip(fields)), equals(&port.to_be_bytes())]
}

fn dnat_to(port: u16) -> Vec<Expressions> {
    // The kind, the family, and the registers of the address and the port.
    let fields = [
        (1, libc::NFT_NAT_DNAT),
        (2, libc::NFPROTO_IPV4),
        (3, libc::NFT_REG_1),
        (5, libc::NFT_REG_2),
    ];
    vec![
        set(Register::Reg1, DataAttribute::Value(GATEWAY.octets().into())),
        set(Register::Reg2, DataAttribute::Value(port.to_be_bytes().into())),
        numeric("nat", fields),
    ]
}

fn equals(value: &[u8]) -> Expressions {
    let value = Cmp::Data(DataAttribute::Value(value.into()));
    Expressions::Cmp(vec![Cmp::SourceRegister(Register::Reg1), Cmp::Op(Operator::Equal), value])
}

fn set(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)])
}

/// An expression whose attributes are all numbers, by the kernel's numbers for them.
fn numeric(name: &str, fields: impl IntoIterator<Item = (u16, i32)>) -> Expressions {
    let attribute = |(kind, value): (u16, i32)| DefaultNla::new(kind, value.to_be_bytes().into());
    Expressions::Other {
        expression_type: name.into(),
        attributes: fields.into_iter().map(attribute).collect(),
    }
}
