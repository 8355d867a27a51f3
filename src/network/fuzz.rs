//! What must hold of DNS, sniffing and rules, whatever the bytes.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use simple_dns::Packet;

use super::dns::Query;
use super::policy::PolicyCheck;
use super::rule::normal_name;
use super::sniff::Sniffer;
use super::{Policy, Rule};
use crate::wire::NetworkMode;

/// A query gets a reply that is readable, is its own, and fits in a plain datagram.
pub fn dns(data: &[u8]) {
    let Some(query) = Query::read(data) else { return };
    let host = query.host();
    assert_eq!(host.as_deref().and_then(normal_name), host);
    let count = if host.is_some() { 8 } else { 0 };
    let bytes = query.reply(Ok(vec![Ipv4Addr::new(203, 0, 113, 1).into(); count])).unwrap();
    let reply = Packet::parse(&bytes).unwrap();
    assert_eq!((&reply.id().to_be_bytes()[..], reply.answers.len()), (&data[..2], count));
    assert!(bytes.len() <= 512 && Query::read(&bytes).is_none());
}

/// How the bytes are cut into packets changes no verdict, and no body or trailer hides the request
/// after it.
pub fn sniff(data: &[u8]) {
    let Some((&step, data)) = data.split_first() else { return };
    let hosts = |step: usize| -> BTreeSet<String> {
        let mut sniffer = Sniffer::default();
        data.chunks(step).flat_map(|part| sniffer.feed(part)).collect()
    };
    assert_eq!(hosts(usize::from(step) + 1), hosts(usize::MAX));

    let (start, size) =
        (b"PUT / HTTP/1.1\nTransfer-Encoding: chunked\n\n", format!("{:x}\r\n", data.len() + 1));
    let trailers = "A: b\r\n".repeat(usize::from(step % 3));
    let end = format!(".\r\n0\r\n{trailers}\r\nGET / HTTP/1.1\nHost: a\n\n");
    assert_eq!(
        Sniffer::default().feed(&[start, size.as_bytes(), data, end.as_bytes()].concat()),
        ["a"]
    );
}

/// Takes a rule, and on the next line a host. The rule reads back the same from the records, and
/// opens no private address.
pub fn rules(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (written, host) = text.split_once('\n').unwrap_or((&text, ""));
    let Ok(rule) = written.parse::<Rule>() else { return };
    assert_eq!(rule.to_string().parse().as_ref(), Ok(&rule));
    let ceiling = Policy { mode: NetworkMode::Public, ..Policy::default() };
    let check = PolicyCheck {
        policies: [
            &ceiling,
            &Policy { mode: NetworkMode::Allowlist, rules: vec![rule], denied: Vec::new() },
        ],
        allow_private: &[],
        own_addresses: Some(&[]),
        own_ports: &HashSet::new(),
    };
    let (port, names) = (443, Vec::from_iter(normal_name(host)));
    let public = SocketAddr::from(([93, 0, 0, 1], port));
    if check.check_claim(host, public).is_ok()
        && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
    {
        assert_eq!(check.lookup(&names[0]), Ok(()));
    }
    for private in ["10.0.0.1", "127.0.0.1", "::ffff:192.168.0.1", "::1"] {
        let to = SocketAddr::new(private.parse().unwrap(), port);
        assert!(check.connection(to, &names).is_err());
    }
}
