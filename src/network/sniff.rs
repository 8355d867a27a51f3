//! Finds the hosts that a connection names, in a TLS hello or in each of its HTTP requests.
//!
//! Bytes go on to the server while this is undecided, so that a protocol which only looks like one
//! of these never stalls. Those that complete a hello or a request's head wait for the verdict, and
//! a server acts on neither until it has all of it.
//!
//! On a connection to an exposed port, the client to beware of is a browser. There a request's
//! `Origin` counts too, and TLS does not, since a rebound name has no certificate.

use httparse::Status;
use rustls::server::Acceptor;
use url::Url;

const MAX_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 256;
const MAX_METHOD_BYTES: usize = 32;
/// How much is kept of each end of an inbound first line that is too long.
const LINE_END_BYTES: usize = 32;
/// Stands for the host of something that is TLS or HTTP and cannot be read. No rule covers it.
const UNREADABLE: &str = "(a malformed TLS or HTTP request)";

#[derive(Default)]
pub struct Sniffer {
    is_inbound: bool,
    next: Part,
    /// What there is of that part so far.
    seen: Vec<u8>,
    /// How much of a body is to pass before it.
    skip: u64,
}

#[derive(Default)]
enum Part {
    /// A request's first line, or the start of any other protocol.
    #[default]
    Start,
    Hello(Box<Acceptor>),
    /// The lines after a request's first.
    Head,
    ChunkSize,
    Trailer,
    Opaque,
}

/// The hosts that a part names, what follows it, and how many bytes lie between.
type Parsed = (Vec<String>, Part, u64);

impl Sniffer {
    pub fn inbound() -> Self {
        Self { is_inbound: true, ..Self::default() }
    }

    /// Takes the client's next bytes. Returns the hosts whose naming they complete.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Vec<String> {
        let mut hosts = Vec::new();
        while !bytes.is_empty() && !matches!(self.next, Part::Opaque) {
            let skipped = self.skip.min(bytes.len() as u64);
            (bytes, self.skip) = (&bytes[skipped as usize..], self.skip - skipped);
            let end = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1);
            let line;
            (line, bytes) = bytes.split_at(end);
            self.seen.extend_from_slice(line);
            if self.is_inbound && matches!(self.next, Part::Start) && self.seen.len() > MAX_BYTES {
                // A page can make a first line of any length, and so can another protocol.
                self.seen.drain(LINE_END_BYTES..self.seen.len() - LINE_END_BYTES);
            }
            let overflow = (self.seen.len() > MAX_BYTES).then(unreadable);
            if let Some((named, next, skip)) = self.parse(line).or(overflow) {
                hosts.extend(named);
                (self.next, self.skip, self.seen) = (next, skip, Vec::new());
            }
        }
        hosts.dedup();
        hosts
    }

    /// None while the part is incomplete.
    fn parse(&mut self, latest: &[u8]) -> Option<Parsed> {
        let (seen, is_line) = (&self.seen[..], latest.ends_with(b"\n"));
        let opaque = |hosts| (hosts, Part::Opaque, 0);
        match (&mut self.next, seen) {
            (Part::Hello(acceptor), _) => tls(acceptor, latest).map(opaque),
            (Part::Start, _) if self.is_inbound && !may_be_from_browser(seen) => {
                Some(opaque(Vec::new()))
            }
            // Some servers put up with any kind and version of record before a hello.
            (Part::Start, [0x14..=0x17]) => None,
            (Part::Start, [0x14..=0x17, 1..=0x0f, ..]) => {
                let mut acceptor = Box::<Acceptor>::default();
                let hosts = tls(&mut acceptor, seen);
                self.next = Part::Hello(acceptor);
                hosts.map(opaque)
            }
            (Part::Start, _) if !self.is_inbound && !may_be_http(seen) => Some(opaque(Vec::new())),
            _ if !is_line => None,
            // No line is looked at twice, or a guest could make us work for seconds on a few KiB.
            (Part::Start, _) if seen.trim_ascii().is_empty() => Some((Vec::new(), Part::Start, 0)),
            (Part::Start, _) => {
                self.next = Part::Head;
                None
            }
            (Part::Head, [.., b'\n', b'\r', b'\n'] | [.., b'\n', b'\n']) => {
                Some(http(seen, self.is_inbound))
            }
            (Part::ChunkSize, _) => Some(match httparse::parse_chunk_size(seen) {
                Ok(Status::Complete((_, 0))) => (Vec::new(), Part::Trailer, 0),
                Ok(Status::Complete((_, size))) => {
                    (Vec::new(), Part::ChunkSize, size.saturating_add(2))
                }
                _ => unreadable(),
            }),
            (Part::Trailer, b"\r\n" | b"\n") => Some((Vec::new(), Part::Start, 0)),
            (Part::Trailer, _) => Some((Vec::new(), Part::Trailer, 0)),
            _ => None,
        }
    }
}

fn unreadable() -> Parsed {
    (vec![UNREADABLE.into()], Part::Opaque, 0)
}

fn tls(acceptor: &mut Acceptor, mut bytes: &[u8]) -> Option<Vec<String>> {
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            Some(Some(hello)) => {
                return Some(
                    hello.client_hello().server_name().map(String::from).into_iter().collect(),
                );
            }
            Some(None) => {}
            None => return Some(vec![UNREADABLE.into()]),
        }
    }
    None
}

/// Servers forgive much that our parser does not, so a short word and then a line with HTTP's name
/// in it make a request.
fn may_be_http(bytes: &[u8]) -> bool {
    let text = bytes.trim_ascii_start();
    let mut method = text.iter().take_while(|byte| !byte.is_ascii_whitespace());
    let is_word = method.by_ref().take(MAX_METHOD_BYTES).all(u8::is_ascii_graphic);
    let names_http = |line: &[u8]| line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/"));
    is_word
        && method.next().is_none()
        && memchr::memchr(b'\n', text).is_none_or(|end| names_http(&text[..end]))
}

/// A browser's first line is well formed, but a page chooses its method.
fn may_be_from_browser(bytes: &[u8]) -> bool {
    let text = bytes.trim_ascii();
    let has_version = || text.ends_with(b" HTTP/1.1") || text.ends_with(b" HTTP/1.0");
    text.first()
        .is_none_or(|first| first.is_ascii_graphic() && (!bytes.ends_with(b"\n") || has_version()))
}

fn http(head: &[u8], with_origins: bool) -> Parsed {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let Ok(Status::Complete(_)) = request.parse(head) else {
        // HTTP/2 in the clear, as gRPC speaks it, names its host where we do not look.
        let is_next_version = head == b"PRI * HTTP/2.0\r\n\r\n";
        return if is_next_version { (Vec::new(), Part::Opaque, 0) } else { unreadable() };
    };
    let values = |name: &str| -> Vec<String> {
        let named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| String::from_utf8_lossy(header.value).to_lowercase()).collect()
    };
    let target = request.path.unwrap_or_default();
    let in_target = match request.method {
        Some("CONNECT") => Some(host_of(target)),
        _ => (!target.starts_with(['/', '*'])).then(|| host_of_url(target)),
    };
    let mut hosts: Vec<_> =
        values("host").iter().map(|host| host_of(host)).chain(in_target).collect();
    // A page that withholds its referrer has the origin "null", even for its own server.
    if with_origins && values("sec-fetch-site") != ["same-origin"] {
        hosts.extend(values("origin").iter().map(|origin| host_of_url(origin)));
    }
    match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => (hosts, Part::Start, 0),
        ([length], []) if let Ok(length) = length.parse() => (hosts, Part::Start, length),
        ([], [coding]) if coding == "chunked" => (hosts, Part::ChunkSize, 0),
        _ => unreadable(),
    }
}

fn host_of(authority: &str) -> String {
    let is_plain = !authority.contains(['@', '/', '\\', '?', '#', '%']);
    if is_plain { host_of_url(&format!("http://{authority}")) } else { UNREADABLE.into() }
}

fn host_of_url(url: &str) -> String {
    let url = Url::parse(url).ok();
    url.as_ref().and_then(Url::host_str).unwrap_or(UNREADABLE).into()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// The verdict, which must be the same however the bytes are cut, and never come too late.
    fn hosts(bytes: &[u8]) -> Vec<String> {
        let by = |size| {
            let mut sniffer = Sniffer::default();
            bytes.chunks(size).flat_map(|part| sniffer.feed(part)).collect::<Vec<_>>()
        };
        assert!([1, 7].into_iter().all(|size| by(size) == by(bytes.len())), "{bytes:?}");
        by(1)
    }

    #[test]
    fn a_tls_hello_gives_its_server_name() {
        let mut config = crate::util::tls::client_config(rustls::RootCertStore::empty());
        config.max_fragment_size = Some(64);
        for (server, named) in [("a.example", &["a.example"][..]), ("203.0.113.1", &[])] {
            let mut client =
                rustls::ClientConnection::new(Arc::new(config.clone()), server.try_into().unwrap())
                    .unwrap();
            let mut hello = Vec::new();
            while client.write_tls(&mut hello).unwrap() > 0 {}
            assert_eq!(hosts(&hello), named);
        }
        assert_eq!(hosts(b"\x16\x03\x01\x00\x04\x02\x00\x00\x00"), [UNREADABLE]);
        assert_eq!(hosts(b"\x15\x03\x01\x00\x02\x01\x5a"), [UNREADABLE]);
    }

    #[test]
    fn an_http_request_gives_every_host_that_a_server_might_heed() {
        for (request, named) in [
            ("GET / HTTP/1.1\r\nhOST:  A.example:80\r\n\r\n", &["a.example"][..]),
            ("GET / HTTP/1.1\nHost: a\nHost: [::1]:80\n\n", &["a", "[::1]"]),
            ("GET http://b/ HTTP/1.1\r\nHost: a\r\n\r\n", &["a", "b"]),
            ("CONNECT b:443 HTTP/1.1\r\n\r\n", &["b"]),
            ("GET / HTTP/1.0\r\n\r\n", &[]),
            (
                "PUT / HTTP/1.1\nHost: a\nContent-Length: 2\n\n\0\0GET / HTTP/1.1\nHost: b\n\n",
                &["a", "b"],
            ),
            (
                "PUT / HTTP/1.1\nTransfer-Encoding: chunked\n\n1\r\n\0\r\n0\r\nA: b\r\n\r\nGET http://b HTTP/1.1\n\n",
                &["b"],
            ),
            ("PUT / HTTP/1.1\nTransfer-Encoding: chunked\nContent-Length: 2\n\n", &[UNREADABLE]),
            ("X-Y / HTTP/1.1 x\r\n\r\n", &[UNREADABLE]),
            ("GET / HTTP/1.1\r\nHost: b@a\r\n\r\n", &[UNREADABLE]),
            ("GET / HTTP/1.1\r\nHost : b\r\n\r\n", &[UNREADABLE]),
            ("\r\nGET  /  http/1.1\r\nHost: b\r\n\r\n", &[UNREADABLE]),
        ] {
            assert_eq!(hosts(request.as_bytes()), named, "{request:?}");
        }
    }

    #[test]
    fn a_head_beyond_the_limits_is_unreadable() {
        let request =
            |headers: String| hosts(format!("GET / HTTP/1.1\nHost: a\n{headers}\n").as_bytes());
        assert_eq!(request("A: b\n".repeat(MAX_HEADERS - 1)), ["a"]);
        assert_eq!(request("A: b\n".repeat(MAX_HEADERS)), [UNREADABLE]);
        assert_eq!(request(format!("A: {}\n", "b".repeat(MAX_BYTES))), [UNREADABLE]);
        let (start, record) = (b"\x16\x03\x01\x00\x04\x01\x00\xff\xff", b"\x16\x03\x01\x00\x01\n");
        assert_eq!(hosts(&[&start[..], &record.repeat(MAX_BYTES / 6)].concat()), [UNREADABLE]);
    }

    #[test]
    fn blank_lines_are_not_kept_and_hide_nothing() {
        let mut sniffer = Sniffer::default();
        assert_eq!((sniffer.feed(&[b'\n'; MAX_BYTES]).len(), sniffer.seen.len()), (0, 0));
        assert_eq!(sniffer.feed(b"GET / HTTP/1.1\nHost: a\n\n"), ["a"]);
    }

    #[test]
    fn no_first_line_hides_a_browsers_request_and_none_makes_another_protocol_one() {
        let long = "a".repeat(3 * MAX_BYTES);
        for (start, named) in [
            (format!("GET /{long} HTTP/1.1\r\nHost: a\r\n\r\n"), &["a"][..]),
            (format!("{long:.99} / HTTP/1.1\r\nHost: a\r\n\r\n"), &["a"]),
            (format!("{long} / HTTP/1.1\r\nHost: a\r\n\r\n"), &["a"]),
            (format!("GET / HTTP/1.1\r\nA: {long}\r\nHost: a\r\n\r\n"), &[UNREADABLE]),
            (format!("SET key {long}\r\n\r\n"), &[]),
            ("SET protocol HTTP/1.1 EX 9\r\n\r\n".into(), &[]),
            ("\x16\x03\x01\x00\x04\x02\x00\x00\x00".into(), &[]),
        ] {
            for size in [1000, start.len()] {
                let mut sniffer = Sniffer::inbound();
                let hosts = start.as_bytes().chunks(size).flat_map(|part| sniffer.feed(part));
                assert_eq!(hosts.collect::<Vec<_>>(), named, "{start:.40}");
            }
        }
    }

    #[test]
    fn other_protocols_name_no_host() {
        for start in [
            "SSH-2.0-OpenSSH_9.2 Debian\r\n",
            "EHLO a\r\n",
            "*1\r\n$4\r\n",
            "\0\0\0\x08",
            "PRI * HTTP/2.0\r\n\r\n",
        ] {
            assert_eq!(hosts(start.as_bytes()), [""; 0], "{start:?}");
        }
        assert_eq!(hosts(&[b'x'; 100_000]), [""; 0]);
    }
}
