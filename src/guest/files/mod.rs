//! File tools. They act inside the guest, so the host never resolves a path that a guest controls.
//!
//! Each request or transfer runs on a thread of its own, and never holds up the event loop.

mod archive;
mod edit;
mod entries;
mod get;
mod list;
mod memory;
mod project;
mod put;
mod read;
mod transfer;
mod watchers;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::caller::Caller;
use super::channel::{Outbox, ReplyTo};
use super::workers::Workers;
use super::{Result, environment};
use crate::wire::{
    AgentRequest, Edit, FileOperation, HOME, RefusalKind, RequestId, Source, Target,
};
use transfer::{DownloadWriter, TransferStep, UploadReader};

pub use watchers::Watchers;

type Transfers = Arc<Mutex<HashMap<RequestId, Sender<TransferStep>>>>;

pub struct Files {
    outbox: Outbox,
    workers: Workers,
    transfers: Transfers,
    booted: SystemTime,
}

impl Files {
    pub fn new(outbox: Outbox, workers: Workers) -> Self {
        Self { outbox, workers, transfers: Transfers::default(), booted: SystemTime::now() }
    }

    /// Takes any request about files.
    pub fn serve(
        &self,
        reply_to: ReplyTo,
        request: AgentRequest,
        body: Vec<u8>,
        caller: Caller,
    ) -> Result<()> {
        match request {
            AgentRequest::ReadLines(range) => {
                self.answer(reply_to, caller, move || read::lines(&range))
            }
            AgentRequest::Edit(edit) => self.answer(reply_to, caller, move || edit::apply(&edit)),
            AgentRequest::List { path, depth, limit } => {
                self.answer(reply_to, caller, move || list::list(&path, depth, limit))
            }
            AgentRequest::Operate { path, operation } => {
                let outbox = self.outbox.clone();
                self.workers.spawn(reply_to, move || {
                    let found =
                        caller.serve(|| entries::apply(&environment::resolve(&path), operation));
                    let lines = found.iter().flatten().filter_map(|it| serde_json::to_vec(it).ok());
                    let body = lines.collect::<Vec<_>>().join(&b'\n');
                    outbox.answer_with(reply_to, found.map(drop), &body)
                })
            }
            AgentRequest::FileMemory => {
                let booted = self.booted;
                self.answer(reply_to, caller, move || Ok(memory::estimate(booted)))
            }
            AgentRequest::Put { target, more } => {
                self.put(TransferStep { reply_to, body, more }, caller, target)
            }
            AgentRequest::Push { transfer, more } => {
                self.advance(reply_to, transfer, body, more)?
            }
            AgentRequest::Get { source } => self.get(reply_to, caller, source),
            AgentRequest::Pull { transfer } => self.advance(reply_to, transfer, body, true)?,
            AgentRequest::Abandon { request } => {
                self.transfers.lock().remove(&request);
                self.outbox.answer(reply_to, Ok(()));
            }
            _ => return Err(RefusalKind::Fault.because("the request is not about files")),
        }
        Ok(())
    }

    fn put(&self, first: TransferStep, caller: Caller, target: Target) {
        let outbox = self.outbox.clone();
        self.start_transfer(first, move |first, steps| {
            let mut upload = UploadReader::new(outbox, first, steps);
            let stored = caller.serve(|| put::store(target, &mut upload));
            upload.finish(stored);
        });
    }

    fn get(&self, reply_to: ReplyTo, caller: Caller, source: Source) {
        let (outbox, booted) = (self.outbox.clone(), self.booted);
        self.start_transfer(
            TransferStep { reply_to, body: Vec::new(), more: true },
            move |first, steps| {
                let mut download = DownloadWriter::new(outbox, first.reply_to, steps);
                let exported = caller.serve(|| get::export(source, booted, &mut download));
                download.finish(exported);
            },
        );
    }

    /// Hands a transfer its next request.
    fn advance(
        &self,
        reply_to: ReplyTo,
        transfer: RequestId,
        body: Vec<u8>,
        more: bool,
    ) -> Result<()> {
        let sent = self
            .transfers
            .lock()
            .get(&transfer)
            .map(|steps| steps.send(TransferStep { reply_to, body, more }));
        sent.and_then(Result::ok)
            .ok_or_else(|| RefusalKind::Fault.because("the transfer has ended"))
    }

    pub fn abandon_all(&self) {
        self.transfers.lock().clear();
    }

    fn start_transfer(
        &self,
        first: TransferStep,
        work: impl FnOnce(TransferStep, mpsc::Receiver<TransferStep>) + Send + 'static,
    ) {
        let (reply_to, transfers) = (first.reply_to, self.transfers.clone());
        let (sender, steps) = mpsc::channel();
        transfers.lock().insert(reply_to.id, sender);
        self.workers.spawn(reply_to, move || {
            work(first, steps);
            transfers.lock().remove(&reply_to.id);
        });
    }

    fn answer<T: serde::Serialize>(
        &self,
        reply_to: ReplyTo,
        caller: Caller,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) {
        let outbox = self.outbox.clone();
        self.workers.spawn(reply_to, move || outbox.answer(reply_to, caller.serve(work)));
    }
}

/// Whether the request writes anywhere but where users keep their own files.
pub fn may_change_programs(request: &AgentRequest) -> bool {
    let is_users = |path: &PathBuf| {
        !path.iter().any(|name| name == "..")
            && [HOME, "/tmp"].iter().any(|it| path.starts_with(it))
    };
    !written_paths(request).iter().all(is_users)
}

pub fn written_paths(request: &AgentRequest) -> Vec<PathBuf> {
    use FileOperation::{MakeFolder, Move, Remove};
    match request {
        AgentRequest::Put {
            target: Target::File { path, .. } | Target::Folder { path }, ..
        }
        | AgentRequest::Edit(Edit { path, .. })
        | AgentRequest::Operate { path, operation: MakeFolder | Remove } => {
            vec![environment::resolve(path)]
        }
        AgentRequest::Operate { path, operation: Move { to } } => {
            vec![environment::resolve(path), environment::resolve(to)]
        }
        _ => Vec::new(),
    }
}
