//! Reads an export or a backup, and adds its sandboxes and snapshots.
//!
//! Whoever made the archive chose every byte of it. So nothing is stored under a name from it, and
//! records are built anew from what has been checked.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::contents::{Contents, MAX_JSON_BYTES, State};
use super::{Transfer, TransferReport, unreadable};
use crate::archive::Reader;
use crate::artifacts::ArtifactRef;
use crate::engine::ids::IdKind;
use crate::engine::{Code, MIN_FREE_MB, Result};
use crate::image::Image;
use crate::layers::MAX_LAYERS;
use crate::runtime::programs::ProgramKind;
use crate::store::Token;

/// What an export may have beyond its image and its owner's disk budget, for memory and programs.
const MAX_UNBUDGETED_MB: u64 = 16 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct ImportOptions {
    /// It is a backup, whose ids, owners, tokens and images' names are kept.
    pub is_restore: bool,
    pub files_only: bool,
    /// The hashes of the runscs that may be run although this host lacks them.
    pub allow_runsc: Vec<String>,
    pub name: Option<String>,
    /// Whose it becomes, if not the caller's.
    pub owner: Option<String>,
}

pub struct Import<'a> {
    pub(super) transfer: &'a Transfer,
    pub(super) options: ImportOptions,
    pub(super) archive: Reader<&'a UnixStream>,
    /// These three by the digest that the archive gives them.
    pub(super) programs: HashMap<(ProgramKind, String), ArtifactRef>,
    pub(super) images: HashMap<String, Image>,
    pub(super) layers: HashMap<String, super::dependencies::Received>,
    /// The runscs, each with a kind of storage, on which some of the archive's memory has woken.
    pub(super) proven: Vec<(String, bool)>,
    pub(super) report: TransferReport,
}

impl<'a> Import<'a> {
    /// Blocks. Only for the administrator, unless it is of files alone and not a restore. Returns a
    /// backup's tokens too.
    pub fn run(
        transfer: &'a Transfer,
        options: ImportOptions,
    ) -> Result<(TransferReport, Vec<Token>)> {
        let engine = &transfer.engine;
        transfer.wait(engine.host())?;
        engine.capacity.check_disk_budget(&transfer.owner)?;
        // What is kept of the archive meanwhile must leave room for what is made of it.
        let room_mb = engine.runtime.disk.free_mb()?.saturating_sub(MIN_FREE_MB) / 2;
        let budget_mb =
            engine.limits.owner_disk_mb.filter(|_| !options.is_restore).unwrap_or(u64::MAX);
        let most_mb =
            budget_mb.saturating_add(engine.limits.image_mb).saturating_add(MAX_UNBUDGETED_MB);
        let archive =
            Reader::new(&transfer.stream, engine.runtime.scratch(), room_mb.min(most_mb) << 20);
        let (programs, images, layers, proven, report) = Default::default();
        let mut import = Self {
            transfer,
            options,
            archive: archive.map_err(unreadable)?,
            programs,
            images,
            layers,
            proven,
            report,
        };
        let contents: Contents = import.json()?;
        import.check(&contents)?;
        for program in &contents.programs {
            import.part(program.files.len() as u64, "a program", |it| it.read_program(program))?;
        }
        for image in &contents.images {
            import.part(1, "an image", |it| it.read_image(image))?;
        }
        for volume in &contents.volumes {
            import.part(1, "a volume", |it| it.read_volume(volume))?;
        }
        match import.options.is_restore {
            true => import.restore_states(contents.states),
            false => import.import_state()?,
        }
        let tokens = if import.options.is_restore { contents.tokens } else { Vec::new() };
        Ok((import.report, tokens))
    }

    fn check(&self, contents: &Contents) -> Result<()> {
        let refuse = |message: &str| Err(Code::InvalidArgument.because(message));
        let is_one_stack = contents.images.len() <= MAX_LAYERS
            && contents.images.iter().filter(|it| !it.is_lower).count() == 1
            && contents.images.is_sorted_by(|low, high| high.parent.as_ref() == Some(&low.digest));
        let is_one = contents.states == 1
            && contents.volumes.is_empty()
            && is_one_stack
            && contents.programs.len() <= 2;
        match (contents.is_backup, self.options.is_restore) {
            (true, false) => return refuse("this is a backup; use `cryobox restore`"),
            (false, true) => return refuse("this is an export; use `cryobox import`"),
            (false, false) if !is_one => {
                return refuse("this export has more than one sandbox or image");
            }
            _ => {}
        }
        if contents.arch != std::env::consts::ARCH {
            return Err(Code::Conflict.because(format!(
                "it is from a host with the architecture {:.20}, whose programs do not run here; \
                 import it on such a host",
                contents.arch.escape_debug().to_string()
            )));
        }
        Ok(())
    }

    fn import_state(&mut self) -> Result<()> {
        let (mut state, now): (State, _) = (self.json()?, Timestamp::now());
        if state.ids().len() != 1 {
            return Err(Code::InvalidArgument.because("this export has no sandbox, or several"));
        }
        let (owner, name) = (self.transfer.owner.to_string(), &self.options.name);
        for record in &mut state.sandboxes {
            (record.id, record.owner) = (IdKind::Sandbox.new_id(), owner.clone());
            (record.created_at, record.last_used, record.deadline) = (now, now, None);
            (record.name, record.cpu_seconds) = (name.clone().or(record.name.take()), 0.0);
        }
        for record in &mut state.snapshots {
            (record.id, record.owner) = (IdKind::Snapshot.new_id(), owner.clone());
            (record.created_at, record.last_used, record.expires_at) = (now, now, None);
            record.name = name.clone().or(record.name.take());
        }
        self.add_state(state)
    }

    /// Those that this host has already are left as they are, so a restore can be repeated.
    fn restore_states(&mut self, count: usize) {
        let mut restore_all = || {
            for _ in 0..count {
                let mut state: State = self.json()?;
                self.skip_present(&mut state)?;
                let ids = format!("{:.200}", state.ids().join(", ").escape_debug().to_string());
                self.part(state.blobs(), &ids, |it| match ids.is_empty() {
                    true => Ok(()),
                    false => it.add_state(state),
                })?;
            }
            self.archive.finish().map_err(unreadable)
        };
        if let Err(error) = restore_all() {
            self.report.failures.push(error.context("the rest is not restored").into_note());
        }
    }

    fn add_state(&mut self, state: State) -> Result<()> {
        self.check_records(&state)?;
        let end = self.archive.blobs_begun() + state.blobs();
        let stored = self.store_state(&state)?;
        self.skip_to(end)?;
        if !self.options.is_restore {
            self.archive.finish().map_err(unreadable)?;
        }
        self.add_records(state, &stored)
    }

    /// Has `read` deal with the next `blobs`. In a restore, its failure spoils no other part.
    fn part(
        &mut self,
        blobs: u64,
        what: &str,
        read: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let end = self.archive.blobs_begun() + blobs;
        match read(self) {
            Err(error) if self.options.is_restore => {
                self.report.failures.push(error.context(what).into_note())
            }
            read => read?,
        }
        self.skip_to(end)
    }

    /// Leaves the archive at the end of the blob with this number.
    fn skip_to(&mut self, blob: u64) -> Result<()> {
        while self.archive.blobs_begun() < blob {
            self.archive.next_blob(0).map_err(unreadable)?;
        }
        self.archive.end_blob().map_err(unreadable)
    }

    fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let text = self
            .archive
            .read_blob(MAX_JSON_BYTES[usize::from(self.options.is_restore)])
            .map_err(unreadable)?;
        serde_json::from_slice(&text).map_err(|error| {
            let cause: String = error.to_string().escape_debug().take(200).collect();
            unreadable(crate::chunks::damaged(cause))
        })
    }
}
