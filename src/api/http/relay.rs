//! Carries a request to the host that it is for, as HTTP/1.1 on a stream between the two. That host
//! checks its credentials. Its Host and Origin have been checked here.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWriteExt, copy, sink, split};

use super::dispatch::Dispatcher;
use super::exchange::Exchange;
use super::names::Host;
use crate::api::Site;
use crate::service::{Protocol, Result, Stream, cut_off};

const BUFFER_BYTES: usize = 256 << 10;

/// Where the request has arrived. Hosts are upgraded one at a time, so a new field needs a default.
#[derive(Serialize, Deserialize)]
struct Arrival {
    host: Host,
    base: String,
    domain: String,
    target: Option<(String, u16)>,
}

pub async fn forward(
    mut stream: Stream,
    site: Site,
    host: Host,
    request: Request,
) -> Result<Response> {
    let Site { base, domain, target, .. } = site;
    stream.outgoing.send(&Protocol::Http).await.map_err(|_| cut_off())?;
    stream.outgoing.send(&Arrival { host, base, domain, target }).await.map_err(|_| cut_off())?;
    let (exchange, response) = Exchange::new(request);
    tokio::spawn(exchange.run(stream));
    response.await.map_err(|_| cut_off())
}

pub async fn serve_relayed(dispatcher: Arc<Dispatcher>, mut stream: Stream) -> io::Result<()> {
    let Arrival { host, base, domain, target } = stream.incoming.receive().await?;
    let site = Site { base, domain, target, allowances: dispatcher.state.allowances.clone() };
    let answer = |request: hyper::Request<_>| {
        let answer = dispatcher.answer_here(site.clone(), &host, request.map(Body::new));
        async { Ok::<_, Infallible>(answer.await) }
    };
    // Closing with a body unread would fail the sender's writes, and it never see the refusal.
    let (lent, ours) = tokio::io::duplex(BUFFER_BYTES);
    let ((mut responses, mut requests), (mut incoming, mut outgoing)) =
        (split(ours), split(stream));
    let inward = async {
        let _ = copy(&mut incoming, &mut requests).await;
        let _ = requests.shutdown().await;
        copy(&mut incoming, &mut sink()).await
    };
    let outward = async move {
        copy(&mut responses, &mut outgoing).await?;
        outgoing.shutdown().await
    };
    let served = http1::Builder::new().serve_connection(TokioIo::new(lent), service_fn(answer));
    let served = async { served.with_upgrades().await.or(Ok(())) };
    tokio::try_join!(served, inward, outward).map(drop)
}
