//! One request to another server, on a connection of its own, with its answer and whatever follows
//! an upgrade.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version, header};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

use super::guard::text;

const MAX_HEAD_BYTES: usize = 64 << 10;
/// These are about one connection, and so are not passed on.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub struct Exchange {
    pub request: Request,
    client: Option<OnUpgrade>,
    answer: oneshot::Sender<hyper::Result<Response>>,
}

impl Exchange {
    /// Also returns the response, which comes once the exchange is run.
    pub fn new(mut request: Request) -> (Self, impl Future<Output = anyhow::Result<Response>>) {
        let client = request.extensions_mut().remove::<OnUpgrade>();
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        strip_hop_by_hop(headers, client.is_some());
        headers.entry(header::CONNECTION).or_insert(HeaderValue::from_static("close"));
        let (answer, answered) = oneshot::channel();
        let response = async {
            let mut response: Response =
                answered.await.map_err(|_| anyhow::anyhow!("the connection was cut"))??;
            *response.version_mut() = Version::HTTP_11;
            let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
            strip_hop_by_hop(response.headers_mut(), is_upgrade);
            Ok(response)
        };
        (Self { request, client, answer }, response)
    }

    /// Returns once the body, or what follows an upgrade, has been carried.
    pub async fn run(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Option<()> {
        let Self { request, client, mut answer } = self;
        let mut builder = http1::Builder::new();
        builder.title_case_headers(true).max_buf_size(MAX_HEAD_BYTES);
        let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await.ok()?;
        let exchange = async move {
            let mut response = tokio::select! {
                response = sender.send_request(request) => response,
                () = answer.closed() => return None,
            };
            let server =
                response.as_mut().ok().and_then(|it| it.extensions_mut().remove::<OnUpgrade>());
            answer.send(response.map(|response| response.map(Body::new))).ok()?;
            let (client, server) = client.zip(server)?;
            let (client, server) = tokio::try_join!(client, server).ok()?;
            let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
            tokio::io::copy_bidirectional(&mut client, &mut server).await.ok()
        };
        tokio::join!(connection.with_upgrades(), exchange).0.ok()
    }
}

fn strip_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.get(header::UPGRADE).filter(|_| is_upgrade).cloned();
    let listed = text(headers, header::CONNECTION).unwrap_or_default().to_owned();
    // With both, the length is not that of the body.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in listed.split(',').map(str::trim).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}
