//! Carries a control connection to the host that has its sandbox. There it is served over a socket
//! like any other. A descriptor cannot cross, so its content does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::net::UnixStream;

use super::{Connection, ControlRequest, Event, Received};
use crate::service::{
    Destination, Error, Incoming, Outgoing, Owner, Protocol, Result, Service, Stream, cut_off,
};
use crate::util::quota::ByteBudget;

/// A message of the connection's. Its body is that message's.
#[derive(Serialize, Deserialize)]
struct Frame<T> {
    message: T,
    /// That of a file, on the way to the daemon, or of an archive, on the way back.
    has_content: bool,
}

/// None if any host can answer.
pub(super) fn destination(owner: &Owner, request: &ControlRequest) -> Option<Destination> {
    match request {
        ControlRequest::Run(_) => Some(Destination::Anywhere),
        ControlRequest::Exec(super::Exec { sandbox, .. })
        | ControlRequest::CopyIn { sandbox, .. }
        | ControlRequest::CopyOut { sandbox, .. }
        | ControlRequest::Changes { sandbox, .. }
        | ControlRequest::Applied { sandbox, .. }
        | ControlRequest::CommitImage { sandbox, .. }
        | ControlRequest::Timeline { sandbox, .. }
        | ControlRequest::Export(sandbox) => {
            Some(Destination::Sandbox(owner.clone(), sandbox.clone()))
        }
        _ => None,
    }
}

/// Returns the result that the other host has sent. `file` is a regular one.
pub(super) async fn forward(
    Stream { mut incoming, mut outgoing }: Stream,
    client: &Connection,
    owner: &Owner,
    (request, file): (ControlRequest, Option<File>),
) -> Result<Value> {
    let requests = async {
        outgoing.send(&Protocol::Control).await?;
        outgoing.send(owner).await?;
        outgoing.send(&Frame { message: request, has_content: file.is_some() }).await?;
        if let Some(file) = file {
            outgoing.send_content(tokio::fs::File::from(file)).await?;
        }
        let budget = ByteBudget::of_mib(16);
        while let Ok(Received::<Value> { message, body, .. }) =
            client.receive_within(Some(&budget)).await
        {
            outgoing.send_with(&Frame { message, has_content: false }, &body).await?;
        }
        io::Result::Ok(())
    };
    let requests = async {
        match requests.await {
            // That host has stopped reading, and its result says why.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::future::pending().await,
            _ => Err(super::session::gone()),
        }
    };
    tokio::select! {
        result = pass_events(&mut incoming, client) => result.map_err(|_| cut_off())?,
        gone = requests => gone,
    }
}

async fn pass_events(incoming: &mut Incoming, client: &Connection) -> io::Result<Result<Value>> {
    loop {
        match incoming.receive_with().await? {
            (Frame { message: Event::Done(result), .. }, _) => return Ok(result),
            (Frame { message, has_content: false }, body) => {
                client.send(&message, &body, None).await?
            }
            (Frame { message, .. }, _) => {
                let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
                client.send(&message, &[], Some(&File::from(OwnedFd::from(theirs)))).await?;
                ours.set_nonblocking(true)?;
                incoming.receive_content(UnixStream::from_std(ours)?).await?;
            }
        }
    }
}

/// Serves a connection that another host passes on. It ends if that host is lost.
pub async fn serve_relayed(
    service: Arc<Service>,
    Stream { mut incoming, mut outgoing }: Stream,
) -> io::Result<()> {
    let (owner, (ours, theirs)) = (incoming.receive::<Owner>().await?, UnixStream::pair()?);
    tokio::spawn(super::session::serve_here(theirs, service.clone(), owner));
    let daemon = Connection::new(ours);
    let refusal = tokio::select! {
        ended = return_events(&daemon, &mut outgoing) => return ended,
        ended = pass_requests(&service, &mut incoming, &daemon) => ended?,
    };
    outgoing.send(&Frame { message: Event::Done(Err(refusal)), has_content: false }).await
}

/// Gives the error for a file that cannot be stored, which comes before the daemon has the request.
async fn pass_requests(
    service: &Service,
    incoming: &mut Incoming,
    daemon: &Connection,
) -> io::Result<Error> {
    loop {
        let (Frame::<Value> { message, has_content }, body) = incoming.receive_with().await?;
        let file = match has_content {
            true => match service.receive_file(incoming).await {
                Ok(file) => Some(file),
                Err(error) => return Ok(error),
            },
            false => None,
        };
        // If the daemon has hung up, its result is still to be passed on.
        let _ = daemon.send(&message, &body, file.as_ref()).await;
    }
}

async fn return_events(daemon: &Connection, outgoing: &mut Outgoing) -> io::Result<()> {
    loop {
        let Received::<Value> { message, body, file, .. } = daemon.receive().await?;
        outgoing.send_with(&Frame { message, has_content: file.is_some() }, &body).await?;
        if let Some(archive) = file {
            let archive = std::os::unix::net::UnixStream::from(OwnedFd::from(archive));
            archive.set_nonblocking(true)?;
            outgoing.send_content(UnixStream::from_std(archive)?).await?;
        }
    }
}
