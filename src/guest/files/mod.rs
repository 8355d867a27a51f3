//! File tools. They act inside the guest, so the host never resolves a path that a guest controls.
//!
//! Each request or transfer runs on a thread of its own, and never holds up the event loop.

mod archive;
mod edit;
mod get;
mod list;
mod memory;
mod put;
mod read;
mod transfer;

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::link::{Asker, Outbox};
use super::workers::Workers;
use super::{Result, environment};
use crate::locked::Locked;
use crate::wire::{Edit, HOME, RefusalKind, Request, RequestId, Source, Target};
use transfer::{Download, Step, Upload};

type Transfers = Arc<Mutex<HashMap<RequestId, Sender<Step>>>>;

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
    pub fn serve(&self, asker: Asker, request: Request, body: Vec<u8>) -> Result<()> {
        match request {
            Request::ReadLines { path, offset, limit } => {
                self.answer(asker, move || read::lines(&path, offset, limit))
            }
            Request::Edit(edit) => self.answer(asker, move || edit::apply(&edit)),
            Request::List { path, depth, limit } => {
                self.answer(asker, move || list::list(&path, depth, limit))
            }
            Request::FileMemory => {
                let booted = self.booted;
                self.answer(asker, move || Ok(memory::estimate(booted)))
            }
            Request::Put { target, more } => self.put(asker, target, body, more),
            Request::Push { transfer, more } => self.advance(asker, transfer, body, more)?,
            Request::Get { source } => self.get(asker, source),
            Request::Pull { transfer } => self.advance(asker, transfer, body, true)?,
            Request::Abandon { request } => {
                self.transfers.locked().remove(&request);
                self.outbox.answer(asker, Ok(()));
            }
            _ => return Err(RefusalKind::Fault.because("the request is not about files")),
        }
        Ok(())
    }

    fn put(&self, asker: Asker, target: Target, body: Vec<u8>, more: bool) {
        let outbox = self.outbox.clone();
        self.start_transfer(Step { asker, body, more }, move |first, steps| {
            let mut upload = Upload::new(outbox, first, steps);
            let stored = put::store(target, &mut upload);
            upload.finish(stored);
        });
    }

    fn get(&self, asker: Asker, source: Source) {
        let (outbox, booted) = (self.outbox.clone(), self.booted);
        self.start_transfer(Step { asker, body: Vec::new(), more: true }, move |first, steps| {
            let mut download = Download::new(outbox, first.asker, steps);
            let exported = get::export(source, booted, &mut download);
            download.finish(exported);
        });
    }

    /// Hands a transfer its next request.
    fn advance(&self, asker: Asker, transfer: RequestId, body: Vec<u8>, more: bool) -> Result<()> {
        let sent = self
            .transfers
            .locked()
            .get(&transfer)
            .map(|steps| steps.send(Step { asker, body, more }));
        sent.and_then(Result::ok)
            .ok_or_else(|| RefusalKind::Fault.because("the transfer has ended"))
    }

    pub fn abandon_all(&self) {
        self.transfers.locked().clear();
    }

    fn start_transfer(
        &self,
        first: Step,
        work: impl FnOnce(Step, mpsc::Receiver<Step>) + Send + 'static,
    ) {
        let (asker, transfers) = (first.asker, self.transfers.clone());
        let (sender, steps) = mpsc::channel();
        transfers.locked().insert(asker.id, sender);
        self.workers.spawn(asker, move || {
            work(first, steps);
            transfers.locked().remove(&asker.id);
        });
    }

    fn answer<T: serde::Serialize>(
        &self,
        asker: Asker,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) {
        let outbox = self.outbox.clone();
        self.workers.spawn(asker, move || outbox.answer(asker, work()));
    }
}

/// Whether the request writes anywhere but where users keep their own files.
pub fn may_change_programs(request: &Request) -> bool {
    let (Request::Put { target: Target::File { path, .. } | Target::Folder { path }, .. }
    | Request::Edit(Edit { path, .. })) = request
    else {
        return false;
    };
    let resolved = environment::resolve(path);
    path.contains("..") || ![HOME, "/tmp"].iter().any(|own| resolved.starts_with(own))
}
