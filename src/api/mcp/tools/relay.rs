//! Carries a tool's call to the host that has its sandbox. The caller's files stay on the host that
//! they have reached, so the other asks for them, and sends downloads back.
//!
//! Hosts are upgraded one at a time, so these messages must stay as the release before expects.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::{Answer, LocalFiles, LocalSource, Object, ToolClient, ToolEntry};
use crate::service::{
    Code, Destination, Download, Error, Grant, Incoming, Outgoing, Owner, Protocol, Result,
    Service, Stream, cut_off,
};
use crate::wire::Listing;

#[derive(Serialize, Deserialize)]
struct RelayedCall {
    tool: String,
    arguments: Object,
    owner: Owner,
    /// The token's name.
    bearer: Option<String>,
    base_url: Option<String>,
}

/// From the host that runs the call.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    Open {
        url: String,
        include_ignored: bool,
    },
    /// By its URL or its path.
    OpenDownload(String),
    Grant(PathBuf),
    List {
        path: PathBuf,
        depth: u32,
        limit: usize,
    },
    /// The content follows.
    Download {
        name: String,
    },
    Done(Result<Answer>),
}

/// From the host that the caller has reached.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Cancel,
    /// An answer that a file's content follows.
    Opened(Value),
    Answer(Result<Value>),
}

impl ToolEntry {
    /// None if any host can answer.
    pub(super) fn destination(&self, owner: &Owner, arguments: &Object) -> Option<Destination> {
        // As `arguments::read` would take it.
        let text = |name: &str| match arguments.get(name)? {
            Value::String(text) => Some(text.clone()).filter(|it| !it.is_empty()),
            other => other.is_number().then(|| other.to_string()),
        };
        match (&*self.definition.name, text("sandbox_id")) {
            ("createSandbox" | "listSandboxes" | "killSandbox", _) => None,
            ("directRunCode", _) => Some(Destination::Anywhere),
            (_, Some(sandbox)) => Some(Destination::Sandbox(owner.clone(), sandbox)),
            ("createImage", None) => Some(Destination::ImageBuild(owner.clone(), text("name")?)),
            _ => None,
        }
    }

    pub(super) async fn relay(
        &self,
        Stream { mut incoming, mut outgoing }: Stream,
        arguments: Object,
        client: &ToolClient<'_>,
        cancel: &CancellationToken,
    ) -> Result<Answer> {
        let call = RelayedCall {
            tool: self.definition.name.to_string(),
            arguments,
            owner: client.owner.clone(),
            bearer: client.bearer.map(|bearer| bearer.name.clone()),
            base_url: client.base_url.map(String::from),
        };
        outgoing.send(&Protocol::Tool).await.map_err(|_| cut_off())?;
        outgoing.send(&call).await.map_err(|_| cut_off())?;
        let outgoing = Mutex::new(outgoing);
        let pass_cancel = async {
            cancel.cancelled().await;
            let _ = outgoing.lock().await.send(&Reply::Cancel).await;
            std::future::pending().await
        };
        tokio::select! {
            answer = follow(&mut incoming, &outgoing, client) => answer,
            never = pass_cancel => never,
        }
    }
}

async fn follow(
    incoming: &mut Incoming,
    outgoing: &Mutex<Outgoing>,
    client: &ToolClient<'_>,
) -> Result<Answer> {
    loop {
        let without_file = |answer: Result<Value>| (Reply::Answer(answer), None);
        let (reply, file) = match incoming.receive().await.map_err(|_| cut_off())? {
            Event::Done(result) => return result,
            Event::Grant(path) => without_file(client.files.grant(path).await.and_then(json)),
            Event::List { path, depth, limit } => {
                without_file(client.files.list(path, depth, limit).await.and_then(json))
            }
            Event::Download { name } => {
                let path = client.service.receive_download(client.owner, &name, incoming).await;
                without_file(path.and_then(json))
            }
            Event::Open { url, include_ignored } => {
                match client.files.open(url, include_ignored).await {
                    Ok((source, file)) => (Reply::Opened(json(source)?), Some(file)),
                    Err(error) => without_file(Err(error)),
                }
            }
            Event::OpenDownload(place) => {
                match client.service.open_download(client.owner, &place) {
                    Some((name, file)) => (Reply::Opened(name.into()), Some(file)),
                    None => without_file(Ok(Value::Null)),
                }
            }
        };
        // If that host has stopped reading, its result says why.
        let mut outgoing = outgoing.lock().await;
        let _ = outgoing.send(&reply).await;
        if let Some(file) = file
            && let Err(error) = outgoing.send_content(tokio::fs::File::from(file)).await
            && error.kind() != std::io::ErrorKind::BrokenPipe
        {
            return Err(Code::Interrupted.because(format!("cannot read the file: {error}")));
        }
    }
}

/// Runs a call that another host passes on. It goes on if that host is lost.
pub async fn serve_relayed(
    service: Arc<Service>,
    Stream { mut incoming, outgoing }: Stream,
) -> std::io::Result<()> {
    let call = incoming.receive::<RelayedCall>().await?;
    let ((sender, answers), cancel) = (mpsc::channel(1), CancellationToken::new());
    let entry = Entry { channel: Mutex::new((outgoing, answers)) };
    let run = async {
        let mut bearer = None;
        if let Some(name) = &call.bearer {
            let unknown = || {
                Code::Unavailable
                    .because("the sandbox's host has yet to hear of this token; try again")
            };
            bearer = Some(service.bearer_named(name).await.ok_or_else(unknown)?);
        }
        let client = ToolClient {
            service: &service,
            owner: &call.owner,
            bearer: bearer.as_ref(),
            files: &entry,
            base_url: call.base_url.as_deref(),
        };
        super::find(&call.tool)?.call_here(call.arguments, &client, cancel.clone()).await
    };
    let listen = async {
        listen(&service, &mut incoming, sender, &cancel).await;
        std::future::pending().await
    };
    let result = tokio::select! {
        result = run => result,
        never = listen => never,
    };
    entry.channel.into_inner().0.send(&Event::Done(result)).await
}

type Answered = Result<(Value, Option<File>)>;

async fn listen(
    service: &Service,
    incoming: &mut Incoming,
    answers: mpsc::Sender<Answered>,
    cancel: &CancellationToken,
) {
    while let Ok(reply) = incoming.receive().await {
        match reply {
            Reply::Cancel => cancel.cancel(),
            Reply::Answer(answer) => drop(answers.send(answer.map(|it| (it, None))).await),
            Reply::Opened(source) => match service.receive_file(incoming).await {
                Ok(file) => drop(answers.send(Ok((source, Some(file)))).await),
                Err(error) => return drop(answers.send(Err(error)).await),
            },
        }
    }
}

/// The host that the caller has reached.
struct Entry {
    channel: Mutex<(Outgoing, mpsc::Receiver<Answered>)>,
}

impl Entry {
    async fn ask<T: DeserializeOwned>(
        &self,
        event: Event,
        content: Option<File>,
    ) -> Result<(T, Option<File>)> {
        let gone = || Code::Interrupted.because("the host that the caller had reached went away");
        let (outgoing, answers) = &mut *self.channel.lock().await;
        outgoing.send(&event).await.map_err(|_| gone())?;
        if let Some(file) = content {
            outgoing.send_content(tokio::fs::File::from(file)).await.map_err(|_| gone())?;
        }
        let (answer, file) = answers.recv().await.ok_or_else(gone)??;
        Ok((serde_json::from_value(answer).map_err(Error::internal)?, file))
    }
}

impl LocalFiles for Entry {
    fn open(
        &self,
        url: String,
        include_ignored: bool,
    ) -> BoxFuture<'_, Result<(LocalSource, File)>> {
        Box::pin(async move {
            let (source, file) = self.ask(Event::Open { url, include_ignored }, None).await?;
            Ok((source, file.ok_or_else(|| Error::internal("no file came"))?))
        })
    }

    fn open_download(&self, place: String) -> BoxFuture<'_, Result<Option<(String, File)>>> {
        Box::pin(async move {
            let (name, file) = self.ask::<Option<String>>(Event::OpenDownload(place), None).await?;
            Ok(name.zip(file))
        })
    }

    fn grant(&self, path: PathBuf) -> BoxFuture<'_, Result<Grant>> {
        Box::pin(async move { Ok(self.ask(Event::Grant(path), None).await?.0) })
    }

    fn list(&self, path: PathBuf, depth: u32, limit: usize) -> BoxFuture<'_, Result<Listing>> {
        Box::pin(async move { Ok(self.ask(Event::List { path, depth, limit }, None).await?.0) })
    }

    fn deliver<'a>(&'a self, download: &'a Download) -> BoxFuture<'a, Result<Option<PathBuf>>> {
        Box::pin(async move {
            let name = download.host_path.file_name().unwrap_or_default().display().to_string();
            let file = File::open(&download.host_path).map_err(Error::internal)?;
            Ok(self.ask(Event::Download { name }, Some(file)).await?.0)
        })
    }
}

fn json(value: impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(Error::internal)
}
