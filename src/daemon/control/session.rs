//! The daemon's side of one control connection.

use std::fs::File;
use std::io::ErrorKind;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::{Event, Link, Received, Remark, Request};
use crate::engine::{Code, Engine, Error, Input, Owner, Reader, Result};
use crate::mcp::tools::{self, Caller, LocalFiles, LocalSource, tidings};
use crate::quota::Room;

type Opened = Result<(LocalSource, File)>;

pub async fn serve(
    stream: UnixStream,
    room: Room,
    engine: Arc<Engine>,
    owner: Owner,
    stop: CancellationToken,
) {
    let link = Link::new(stream);
    let result = match link.receive_within(Some(&room)).await {
        Ok(Received { message, file, space: _space, .. }) => {
            let (opened, answers) = mpsc::channel(1);
            let (typed, input) = mpsc::channel(1);
            let session = Session {
                link: &link,
                engine,
                owner,
                stop,
                cancel: CancellationToken::new(),
                opened: Mutex::new(answers),
                input: Mutex::new(input),
            };
            let ends_with_connection = !matches!(message, Request::Call { .. });
            tokio::select! {
                biased;
                result = AssertUnwindSafe(session.carry_out(message, file)).catch_unwind() => {
                    result.unwrap_or_else(|_| Err(Error::internal("the call panicked")))
                }
                never = session.listen(opened, typed, ends_with_connection) => match never {},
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
    let _ = link.send(&Event::Done(result), &[], None).await;
}

pub(super) struct Session<'a> {
    pub link: &'a Link,
    pub engine: Arc<Engine>,
    pub owner: Owner,
    stop: CancellationToken,
    pub cancel: CancellationToken,
    pub input: Mutex<mpsc::Receiver<Input>>,
    opened: Mutex<mpsc::Receiver<Opened>>,
}

impl Session<'_> {
    async fn listen(
        &self,
        opened: mpsc::Sender<Opened>,
        typed: mpsc::Sender<Input>,
        ends_with_connection: bool,
    ) -> std::convert::Infallible {
        // Its own, so that the user's other calls cannot cut this one off.
        let room = Room::of_mib(1);
        while let Ok(Received { message, file, body, .. }) =
            self.link.receive_within(Some(&room)).await
        {
            match message {
                Remark::Input => drop(typed.try_send(Input::Bytes(body))),
                Remark::Resize(size) => drop(typed.try_send(Input::Size(size))),
                Remark::Cancel => self.cancel.cancel(),
                Remark::Opened(source) => {
                    drop(opened.try_send(source.and_then(|source| Ok((source, regular(file)?)))))
                }
            }
        }
        drop(opened);
        if ends_with_connection {
            self.cancel.cancel();
        }
        std::future::pending().await
    }

    async fn carry_out(&self, request: Request, file: Option<File>) -> Result<Value> {
        let Some((action, sandbox, subject)) = audited_as(&request) else {
            return self.dispatch(request, file).await;
        };
        let mut deed = self.engine.begin(&self.owner, action, sandbox);
        deed.subject = subject.map(String::from);
        let (is_prune, sandbox) = (action == "prune", sandbox.map(String::from));
        let mut result = self.dispatch(request, file).await;
        let status = result.as_ref().ok().and_then(|value| value["status"].as_str());
        let pruned = result.iter().filter(|_| is_prune).flat_map(Value::as_array).flatten();
        let pruned: Vec<_> = pruned.filter_map(|pruned| pruned["id"].as_str()).collect();
        self.engine.conclude(deed, &result, status, &pruned);
        if let Some(sandbox) = sandbox {
            let reader =
                if self.cancel.is_cancelled() { Reader::Doubtful } else { Reader::Terminal };
            let news = self.engine.tidings(&self.owner, &sandbox, reader);
            match &mut result {
                Ok(value) => tidings::tell(value, None, &news),
                Err(error) => tidings::explain(error, &news),
            }
        }
        result
    }

    async fn dispatch(&self, request: Request, file: Option<File>) -> Result<Value> {
        let (engine, owner, cancel) = (&self.engine, &self.owner, &self.cancel);
        let admin = |what| self.check_admin(what).map(|()| engine);
        match request {
            Request::Call { tool, arguments } => {
                let caller = Caller { engine, owner, cancel, files: Some(self), publish: None };
                json(tools::find(&tool)?.call(arguments, &caller).await?)
            }
            Request::Run(run) => json(self.run(run).await?),
            Request::Exec(exec) => json(self.exec(exec).await?),
            Request::CopyIn { sandbox, path, name, source } => {
                json(self.copy_in(&sandbox, (path, name), source, regular(file)?).await?)
            }
            Request::Prune(prune) if prune.all_owners => {
                json(admin("prune what others own")?.prune(owner, prune).await?)
            }
            Request::Prune(prune) => json(engine.prune(owner, prune).await?),
            Request::CopyOut { sandbox, path } => json(self.copy_out(&sandbox, path).await?),
            Request::Examine => json(engine.examine(owner).await),
            Request::ListImages => json(engine.list_images()?),
            Request::CheckAdmin => json(self.check_admin("import images")?),
            Request::ImportImage { name } => {
                json(admin("import images")?.import_image(name, file.ok_or_else(no_file)?).await?)
            }
            Request::RemoveImage { name } => {
                json(admin("remove images")?.remove_image(&name).await?)
            }
            Request::CreateToken { name, replace } => {
                json(admin("make tokens")?.create_token(name, replace).await?)
            }
            Request::ListTokens => json(admin("list tokens")?.list_tokens().await),
            Request::RemoveToken { name, kill } => {
                json(admin("revoke tokens")?.remove_token(name, kill).await?)
            }
            Request::Stop => {
                self.check_admin("stop the daemon")?;
                self.stop.cancel();
                json(engine.close().await?)
            }
        }
    }

    fn check_admin(&self, action: &str) -> Result<()> {
        if [0, nix::unistd::geteuid().as_raw()].map(Owner::Uid).contains(&self.owner) {
            return Ok(());
        }
        Err(Code::Forbidden
            .because(format!("only root and the daemon's own user may {action}; use sudo")))
    }
}

/// The action, its sandbox, and its other subject. A tool's call sees to its own entry.
fn audited_as(request: &Request) -> Option<(&'static str, Option<&str>, Option<&str>)> {
    Some(match request {
        Request::Run(_) => ("run", None, None),
        Request::Exec(exec) => ("exec", Some(&exec.sandbox), None),
        Request::CopyIn { sandbox, .. } => ("cp in", Some(sandbox), None),
        Request::CopyOut { sandbox, .. } => ("cp out", Some(sandbox), None),
        Request::ImportImage { name } => ("image import", None, Some(name)),
        Request::RemoveImage { name } => ("image rm", None, Some(name)),
        Request::CreateToken { name, .. } => ("token create", None, Some(name)),
        Request::RemoveToken { name, .. } => ("token rm", None, Some(name)),
        Request::Stop => ("stop", None, None),
        Request::Prune(prune) if !prune.dry_run => ("prune", None, None),
        Request::Call { .. }
        | Request::Prune(_)
        | Request::Examine
        | Request::CheckAdmin
        | Request::ListImages
        | Request::ListTokens => return None,
    })
}

impl LocalFiles for Session<'_> {
    fn open(&self, url: String, include_ignored: bool) -> BoxFuture<'_, Opened> {
        Box::pin(async move {
            let mut answers = self.opened.lock().await;
            self.link
                .send(&Event::Open { url, include_ignored }, &[], None)
                .await
                .map_err(|_| gone())?;
            answers.recv().await.ok_or_else(gone)?
        })
    }
}

/// Reading anything else could hold one of the daemon's threads for ever.
fn regular(file: Option<File>) -> Result<File> {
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
