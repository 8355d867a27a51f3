//! Keeps web pages of other sites away from exposed ports.
//!
//! A browser lets any page send requests to loopback, and lets it read the answers if the page's
//! own name has been rebound there. The first gives a foreign `Origin`, and the second a foreign
//! `Host`.

use std::net::IpAddr;
use std::time::Duration;

use tokio::io::{self, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Rule;
use super::rule::normal_name;

const REFUSAL: &str = "cryobox refused this request: it is malformed, or its Host or Origin is not \
    this machine's loopback. Use localhost or 127.0.0.1. The operator can list the name of a \
    reverse proxy in network.expose_hosts.\n";
const LINGER: Duration = Duration::from_secs(2);

/// Any port will do, since a forward over SSH changes it, and one exposed port may call another.
pub fn is_trusted(host: &str, listed: &[Rule]) -> bool {
    if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
        return address.to_canonical().is_loopback()
            || listed.iter().any(|rule| rule.covers_address(address));
    }
    normal_name(host).is_some_and(|name| {
        name.rsplit('.').next() == Some("localhost")
            || listed.iter().any(|rule| rule.covers_name(&name))
    })
}

pub async fn refuse(mut client: TcpStream) {
    let response = format!(
        "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{REFUSAL}",
        REFUSAL.len()
    );
    let answer = async {
        client.write_all(response.as_bytes()).await?;
        client.shutdown().await?;
        // Closing with a body unread would reset the connection, and could lose the response.
        io::copy(&mut client, &mut io::sink()).await
    };
    let _ = tokio::time::timeout(LINGER, answer).await;
}
