//! The daemon's side of one control connection.

use std::fs::File;
use std::io::ErrorKind;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::{ClientMessage, Connection, ControlRequest, Event, Received, relay};
use crate::api::mcp::tools::{self, LocalFiles, LocalSource, ToolClient};
use crate::api::{Wording, notices};
use crate::service::{
    Call, Caller, Check, Code, Error, Grant, Input, NoticeReader, Owner, Reply, Result, Route,
    Service, Upload, UploadKind,
};
use crate::util::quota::ByteBudget;
use crate::wire::{Listing, Source};

/// What a client says to a question about its files.
type Answer = (Result<Value>, Option<File>);

pub async fn serve(
    stream: UnixStream,
    budget: ByteBudget,
    service: Arc<Service>,
    owner: Owner,
    stop: CancellationToken,
) {
    serve_request(stream, budget, service, owner, Some(stop)).await
}

/// For a connection that another host has passed on.
pub(super) async fn serve_here(stream: UnixStream, service: Arc<Service>, owner: Owner) {
    serve_request(stream, ByteBudget::default(), service, owner, None).await
}

/// Only a user of this host has `stop`, and only their requests are routed.
async fn serve_request(
    stream: UnixStream,
    budget: ByteBudget,
    service: Arc<Service>,
    owner: Owner,
    stop: Option<CancellationToken>,
) {
    let connection = Connection::new(stream);
    let result = match connection.receive_within(Some(&budget)).await {
        Ok(Received { message, file, reservation: _reservation, .. }) => {
            let route = match relay::destination(&owner, &message).filter(|_| stop.is_some()) {
                Some(destination) => service.route(destination).await,
                None => Ok(Route::Here),
            };
            match route {
                Ok(Route::There(stream)) => {
                    let request = (message, regular_file(file).ok());
                    Box::pin(relay::forward(stream, &connection, &owner, request)).await
                }
                Ok(_) => {
                    Session::serve(
                        &connection,
                        service,
                        owner,
                        stop.unwrap_or_default(),
                        (message, file),
                    )
                    .await
                }
                Err(error) => Err(error),
            }
        }
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            Err(Code::InvalidArgument.because(format!(
                "the daemon cannot read the request ({error}); if it is an older \
             version, run `cryobox stop`"
            )))
        }
        Err(error) => match error.downcast::<Error>() {
            Ok(refusal) => Err(refusal),
            Err(_) => return,
        },
    };
    let result = result.map_err(|error| Wording::Commands.error(error));
    let _ = connection.send(&Event::Done(result), &[], None).await;
}

pub(super) struct Session<'a> {
    pub connection: &'a Connection,
    service: Arc<Service>,
    owner: Owner,
    stop: CancellationToken,
    pub cancel: CancellationToken,
    pub input: Mutex<mpsc::Receiver<Input>>,
    opened: Mutex<mpsc::Receiver<Answer>>,
}

impl Session<'_> {
    async fn serve(
        connection: &Connection,
        service: Arc<Service>,
        owner: Owner,
        stop: CancellationToken,
        (request, file): (ControlRequest, Option<File>),
    ) -> Result<Value> {
        let (opened, answers) = mpsc::channel(1);
        let (input_sender, input) = mpsc::channel(1);
        let session = Session {
            connection,
            service,
            owner,
            stop,
            cancel: CancellationToken::new(),
            opened: Mutex::new(answers),
            input: Mutex::new(input),
        };
        let ends_with_connection = !matches!(request, ControlRequest::Call { .. });
        tokio::select! {
            biased;
            result = AssertUnwindSafe(session.handle(request, file)).catch_unwind() => {
                result.unwrap_or_else(|_| Err(Error::internal("the call panicked")))
            }
            never = session.listen(opened, input_sender, ends_with_connection) => match never {},
        }
    }

    async fn listen(
        &self,
        opened: mpsc::Sender<Answer>,
        input_sender: mpsc::Sender<Input>,
        ends_with_connection: bool,
    ) -> std::convert::Infallible {
        // A separate budget, so that the user's other calls cannot exhaust it and cut this one off.
        let budget = ByteBudget::of_mib(16);
        while let Ok(Received { message, file, body, .. }) =
            self.connection.receive_within(Some(&budget)).await
        {
            match message {
                ClientMessage::Input => drop(input_sender.try_send(Input::Bytes(body))),
                ClientMessage::Resize(size) => {
                    drop(input_sender.try_send(Input::TerminalSize(size)))
                }
                ClientMessage::Cancel => self.cancel.cancel(),
                ClientMessage::Opened(source) => {
                    drop(opened.try_send((source.and_then(json), file)))
                }
                ClientMessage::Answer(answer) => drop(opened.try_send((answer, None))),
            }
        }
        drop(opened);
        if ends_with_connection {
            self.cancel.cancel();
        }
        std::future::pending().await
    }

    async fn handle(&self, request: ControlRequest, file: Option<File>) -> Result<Value> {
        let (Self { service, owner, .. }, cancel) = (self, self.cancel.clone());
        if let ControlRequest::Call { tool, arguments } = request {
            let client = ToolClient { service, owner, bearer: None, files: self, base_url: None };
            return json(tools::find(&tool)?.call(arguments, &client, cancel).await?);
        }
        let caller =
            Caller { owner: owner.clone(), bearer: None, reader: NoticeReader::Terminal, cancel };
        let reply = service.call(caller, action(&request), |call| async move {
            self.dispatch(&call, request, file).await
        });
        let Reply { mut value, notices } = reply.await?;
        notices::add(&mut value, notices, Wording::Commands);
        Ok(value)
    }

    async fn dispatch(
        &self,
        call: &Call,
        request: ControlRequest,
        file: Option<File>,
    ) -> Result<Value> {
        match request {
            ControlRequest::Call { .. } => Err(Error::internal("a tool makes its own call")),
            ControlRequest::Run(run) => json(self.run(call, run).await?),
            ControlRequest::Exec(exec) => json(self.exec(call, exec).await?),
            ControlRequest::CopyIn { sandbox, path, name, source } => {
                json(self.copy_in(call, &sandbox, (path, name), source, regular_file(file)?).await?)
            }
            ControlRequest::CopyOut { sandbox, path } => {
                json(self.copy_out(call, &sandbox, Source::Path(path)).await?)
            }
            ControlRequest::Changes { sandbox, path } => {
                json(self.copy_out(call, &sandbox, Source::Changes(path)).await?)
            }
            ControlRequest::Applied { sandbox, path } => {
                let upload =
                    Upload { kind: UploadKind::Baseline, data: Box::new(regular_file(file)?) };
                json(call.enter(&sandbox).await?.upload(path, upload, &self.cancel).await?.0)
            }
            ControlRequest::CreateVolume { name, size_mb } => {
                json(call.create_volume(&name, size_mb).await?)
            }
            ControlRequest::ListVolumes => json(call.list_volumes().await?),
            ControlRequest::RemoveVolume { name } => json(call.remove_volume(&name).await?),
            ControlRequest::SetSecret(new) => json(call.set_secret(new).await?),
            ControlRequest::ListSecrets => json(call.list_secrets()),
            ControlRequest::RemoveSecret { name } => json(call.remove_secret(name).await?),
            ControlRequest::Export(subject) => {
                json(self.transfer(|it| call.export(&subject, it)).await?)
            }
            ControlRequest::Backup => json(self.transfer(|it| call.back_up(it)).await?),
            ControlRequest::Import(options) => {
                json(self.transfer(|it| call.import(options, it)).await?)
            }
            ControlRequest::Verify => json(call.verify().await?),
            ControlRequest::Prune(prune) => json(call.prune(prune).await?),
            ControlRequest::Doctor => {
                let worded = |check: Check| Check {
                    finding: check.finding.map_err(|note| Wording::Commands.note(note).into()),
                    ..check
                };
                json(call.doctor().await.into_iter().map(worded).collect::<Vec<_>>())
            }
            ControlRequest::ListImages => json(call.list_images()?),
            ControlRequest::CountLayers(ids) => json(call.count_stored_layers(&ids)?),
            ControlRequest::BuildImage { name, build } => {
                json(self.build(call, name, build, regular_file(file)?).await?)
            }
            ControlRequest::CommitImage { sandbox, name } => {
                json(call.commit_image(&sandbox, name).await?)
            }
            ControlRequest::SaveImage { name } => {
                json(call.save_image(&name, || self.open_archive()).await?)
            }
            ControlRequest::PruneBuildCache => json(call.prune_build_cache().await?),
            ControlRequest::ImportImage { name } => {
                json(call.import_image(name, file.ok_or_else(no_file)?).await?)
            }
            ControlRequest::RemoveImage { name } => json(call.remove_image(&name).await?),
            ControlRequest::CreateToken { name, replace } => {
                json(call.create_token(name, replace).await?)
            }
            ControlRequest::ListTokens => json(call.list_tokens().await?),
            ControlRequest::RemoveToken { name, kill } => {
                json(call.remove_token(name, kill).await?)
            }
            ControlRequest::ListHosts => json(call.list_hosts().await?),
            ControlRequest::DrainHost(host) => json(call.drain_host(host.as_deref()).await?),
            ControlRequest::HttpAccess => json(call.http_access().await?),
            ControlRequest::Timeline { sandbox, follow } => {
                json(self.timeline(call, &sandbox, follow).await?)
            }
            ControlRequest::ConsoleLink => json(call.console_link().await?),
            ControlRequest::Events => json(self.events(call).await?),
            ControlRequest::Top { sandboxes } => json(self.top(call, sandboxes).await?),
            ControlRequest::Stop => json(call.stop(|| self.stop.cancel()).await?),
        }
    }
}

/// The request's name in the audit log and the metrics.
fn action(request: &ControlRequest) -> &'static str {
    match request {
        ControlRequest::Call { .. } => "call",
        ControlRequest::Run(_) => "run",
        ControlRequest::Exec(_) => "exec",
        ControlRequest::CopyIn { .. } => "cp in",
        ControlRequest::CopyOut { .. } => "cp out",
        ControlRequest::Prune(prune) if prune.dry_run => "prune --dry-run",
        ControlRequest::Prune(_) => "prune",
        ControlRequest::Changes { .. } => "diff",
        ControlRequest::Applied { .. } => "apply",
        ControlRequest::CreateVolume { .. } => "volume create",
        ControlRequest::ListVolumes => "volume ls",
        ControlRequest::RemoveVolume { .. } => "volume rm",
        ControlRequest::SetSecret(_) => "secret set",
        ControlRequest::ListSecrets => "secret ls",
        ControlRequest::RemoveSecret { .. } => "secret rm",
        ControlRequest::Export(_) => "export",
        ControlRequest::Backup => "backup",
        ControlRequest::Import(options) if options.is_restore => "restore",
        ControlRequest::Import(_) => "import",
        ControlRequest::Doctor => "doctor",
        ControlRequest::Verify => "doctor --verify",
        ControlRequest::ListImages => "image ls",
        ControlRequest::CountLayers(_) => "image pull",
        ControlRequest::BuildImage { .. } => "image build",
        ControlRequest::CommitImage { .. } => "image commit",
        ControlRequest::SaveImage { .. } => "image save",
        ControlRequest::PruneBuildCache => "image prune",
        ControlRequest::ImportImage { .. } => "image import",
        ControlRequest::RemoveImage { .. } => "image rm",
        ControlRequest::CreateToken { .. } => "token create",
        ControlRequest::ListTokens => "token ls",
        ControlRequest::RemoveToken { .. } => "token rm",
        ControlRequest::ListHosts => "host ls",
        ControlRequest::DrainHost(_) => "host drain",
        ControlRequest::HttpAccess => "e2b env",
        ControlRequest::Timeline { .. } => "logs",
        ControlRequest::Events => "events",
        ControlRequest::ConsoleLink => "console",
        ControlRequest::Top { .. } => "top",
        ControlRequest::Stop => "stop",
    }
}

impl Session<'_> {
    async fn ask_client<T: DeserializeOwned>(&self, question: Event) -> Result<(T, Option<File>)> {
        let mut answers = self.opened.lock().await;
        self.send(question, &[]).await?;
        let (answer, file) = answers.recv().await.ok_or_else(gone)?;
        Ok((serde_json::from_value(answer?).map_err(Error::internal)?, file))
    }
}

impl LocalFiles for Session<'_> {
    fn open(
        &self,
        url: String,
        include_ignored: bool,
    ) -> BoxFuture<'_, Result<(LocalSource, File)>> {
        Box::pin(async move {
            let (source, file) = self.ask_client(Event::Open { url, include_ignored }).await?;
            Ok((source, regular_file(file)?))
        })
    }

    fn grant(&self, path: PathBuf) -> BoxFuture<'_, Result<Grant>> {
        Box::pin(async move { Ok(self.ask_client(Event::Grant(path)).await?.0) })
    }

    fn list(&self, path: PathBuf, depth: u32, limit: usize) -> BoxFuture<'_, Result<Listing>> {
        Box::pin(async move { Ok(self.ask_client(Event::List { path, depth, limit }).await?.0) })
    }
}

/// Accepts only a regular file: reading anything else could block a daemon thread for ever.
fn regular_file(file: Option<File>) -> Result<File> {
    file.filter(|file| file.metadata().is_ok_and(|meta| meta.is_file())).ok_or_else(no_file)
}

fn no_file() -> Error {
    Code::InvalidArgument.because("the request came without a readable file")
}

pub fn gone() -> Error {
    Code::Interrupted.because("the client went away")
}

fn json(value: impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(Error::internal)
}
