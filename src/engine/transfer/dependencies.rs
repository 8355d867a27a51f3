//! Takes the programs and images that this host lacks from an archive.

use std::io::{self, ErrorKind, Read};

use super::contents::{ImageEntry, Program};
use super::{Import, failed, unreadable};
use crate::engine::{Code, Error, HostDisk, MIN_FREE_MB, Owner, Result};
use crate::image::{self, Layer, Room, Tarball};
use crate::runtime::programs::ProgramKind;

const MAX_PROGRAM_FILES: usize = 64;
const MAX_PROGRAM_BYTES: u64 = 512 << 20;

impl Import<'_> {
    pub(super) fn read_program(
        &mut self,
        Program { kind, digest, hash, files }: &Program,
    ) -> Result<()> {
        let runtime = &self.transfer.engine.runtime;
        let mut program = runtime.find_program(*kind, digest);
        if program.is_none() && !self.options.files_only {
            self.check_is_allowed(*kind, hash, files)?;
            let (incoming, mut left) =
                (runtime.receive_program().map_err(failed)?, MAX_PROGRAM_BYTES);
            for name in files.iter().take(MAX_PROGRAM_FILES) {
                let content = self.archive.next_blob(left).map_err(unreadable)?;
                left -= incoming
                    .add(name, &mut WhileRoom::new(content, &runtime.disk))
                    .map_err(unreadable)?;
            }
            program = Some(runtime.install_program(*kind, incoming, hash).map_err(unreadable)?);
        }
        self.programs.extend(program.map(|program| ((*kind, digest.clone()), program)));
        Ok(())
    }

    /// A guest agent runs only in its sandbox, like any of the user's files.
    fn check_is_allowed(&self, kind: ProgramKind, hash: &str, files: &[String]) -> Result<()> {
        if kind == ProgramKind::Agent || self.options.allow_runsc.iter().any(|it| it == hash) {
            return Ok(());
        }
        let hash: String = hash.chars().filter(char::is_ascii_hexdigit).take(64).collect();
        let remedy = match files.is_empty() {
            true => "use --files-only".into(),
            false => format!(
                "use --files-only, or if you trust the archive to run a program on this host, \
                 pass --allow-runsc {hash}"
            ),
        };
        Err(Code::Forbidden
            .because(format!("its memory needs a runsc that this host lacks; {remedy}")))
    }

    /// Only a layer of a shared image is everyone's. Any other is unpacked and counted anew.
    pub(super) fn read_image(&mut self, entry: &ImageEntry) -> Result<()> {
        let store = &self.transfer.engine.storage.images;
        let received = match store.find_shared(&entry.digest)? {
            Some(layer) => Received { shared_bytes: layer.manifest.size, layer },
            None => self.unpack_layer(entry)?,
        };
        let layer =
            self.layers.entry(entry.digest.clone()).insert_entry(received).get().layer.clone();
        if entry.is_lower {
            return Ok(());
        }
        let image = store.load(layer.content)?;
        let own = entry.own_names.iter().map(|(owner, name)| (Some(owner), name));
        let names = entry.names.iter().map(|name| (None, name)).chain(own);
        for (owner, name) in names.filter(|_| self.options.is_restore) {
            let owner = owner.map(|it| it.parse::<Owner>().map(|it| it.to_string())).transpose()?;
            let owner =
                owner.as_deref().map(|it| image::check_name(it).map(|()| it)).transpose()?;
            let cluster = self.transfer.engine.cluster();
            let is_missing = match cluster {
                Some(cluster) => !cluster.has_image(owner, name),
                None => store.get(owner, name)?.is_none_or(|it| it.owner.as_deref() != owner),
            };
            if is_missing {
                store.set_name(owner, name, &image)?;
                if let Some((cluster, named)) = cluster.zip(store.get(owner, name)?) {
                    self.transfer.wait(cluster.share_image(named))?;
                }
            }
        }
        self.images.insert(entry.digest.clone(), image);
        Ok(())
    }

    fn unpack_layer(&mut self, entry: &ImageEntry) -> Result<Received> {
        let (engine, store) = (&self.transfer.engine, &self.transfer.engine.storage.images);
        let below = entry.parent.as_ref().map(|digest| {
            let missing = "a lower layer of its image could not be read from the archive";
            self.layers.get(digest).ok_or_else(|| Code::InvalidArgument.because(missing))
        });
        let (below, budget) = match self.options.is_restore {
            true => (below.transpose()?, u64::MAX),
            false => {
                (below.transpose()?, engine.capacity.download_allowance(&self.transfer.owner)?)
            }
        };
        let (parent, shared_bytes) =
            (below.map(|it| &it.layer), below.map_or(0, |it| it.shared_bytes));
        let (limit, budget) =
            (engine.limits.image_mb.saturating_mul(1 << 20), budget.saturating_add(shared_bytes));
        let mut draft =
            store.draft(parent, Room { image_bytes: limit.min(budget), new_bytes: u64::MAX })?;

        let tar = self.archive.next_blob(u64::MAX).map_err(unreadable)?;
        let mut tar = WhileRoom::new(tar, &engine.runtime.disk);
        let kind = if entry.is_lower || parent.is_some() { Tarball::Layer } else { Tarball::Root };
        let added = image::unpack(&mut tar, kind, &mut draft).and_then(|digest| {
            let id = |digest: &str| image::layer_id(parent.map(Layer::id), digest);
            if entry.is_lower {
                return store.install(draft, &id(&digest));
            }
            let id = id(&format!("image {} {digest}", entry.is_config));
            Ok(store.install_image(draft, &id, entry.is_config)?.layer)
        });
        // A fault of the archive or the disk would explain any other.
        match (added, tar.failure) {
            (_, Some(failure)) => Err(unreadable(failure)),
            (Err(image::Error::NoRoom), _) if budget < limit => Err(Code::LimitExceeded
                .because("its image is larger than what is left of your disk budget; free some")),
            (Err(error), _) => Err(Error::from(error).context("its image cannot be used")),
            (Ok(layer), _) => Ok(Received { layer, shared_bytes }),
        }
    }
}

/// A layer of the archive, as this host has it.
pub struct Received {
    layer: Layer,
    /// How much of it, with those below it, shared images have too.
    pub shared_bytes: u64,
}

/// Stops reading before the host's disk is full, since a small archive can expand to any size.
pub(super) struct WhileRoom<'a, R> {
    input: R,
    disk: &'a HostDisk,
    failure: Option<io::Error>,
}

impl<'a, R> WhileRoom<'a, R> {
    pub fn new(input: R, disk: &'a HostDisk) -> Self {
        Self { input, disk, failure: None }
    }
}

impl<R: Read> Read for WhileRoom<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match self.disk.free_mb().is_ok_and(|free| free < MIN_FREE_MB) {
            true => Err(ErrorKind::StorageFull.into()),
            false => self.input.read(buffer),
        };
        read.inspect_err(|error| {
            self.failure = Some(io::Error::new(error.kind(), error.to_string()))
        })
    }
}
