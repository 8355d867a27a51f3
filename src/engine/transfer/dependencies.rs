//! Takes the programs and images that this host lacks from an archive.

use std::io::{self, ErrorKind, Read};

use super::contents::{ImageEntry, Program};
use super::{Import, failed, unreadable};
use crate::engine::{Code, Error, HostDisk, MIN_FREE_MB, Result};
use crate::image;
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

    /// Only an image that has a name is everyone's. Any other is unpacked and counted anew.
    pub(super) fn read_image(&mut self, ImageEntry { digest, names }: &ImageEntry) -> Result<()> {
        let images = &self.transfer.engine.storage.images;
        let (image, is_shared) = match images.find_named(digest) {
            Some(image) => (image, true),
            None => (self.unpack_image()?, false),
        };
        for name in names.iter().filter(|_| self.options.is_restore) {
            if images.get(name)?.is_none() {
                images.set_name(name, &image)?;
            }
        }
        self.images.insert(digest.clone(), (image, is_shared));
        Ok(())
    }

    fn unpack_image(&mut self) -> Result<image::Image> {
        let engine = &self.transfer.engine;
        let budget = match self.options.is_restore {
            true => u64::MAX,
            false => engine.capacity.download_allowance(&self.transfer.owner)?,
        };
        let limit = engine.limits.image_mb.saturating_mul(1 << 20);
        let tar = self.archive.next_blob(u64::MAX).map_err(unreadable)?;
        let mut tar = WhileRoom::new(tar, &engine.runtime.disk);
        let added = engine.storage.images.add(&mut tar, limit.min(budget));
        // A fault of the archive or the disk would explain any other.
        match (added, tar.failure) {
            (_, Some(failure)) => Err(unreadable(failure)),
            (Err(image::Error::TooLarge(_)), _) if budget < limit => Err(Code::LimitExceeded
                .because("its image is larger than what is left of your disk budget; free some")),
            (added, _) => {
                added.map_err(|error| Error::from(error).context("its image cannot be used"))
            }
        }
    }
}

/// Stops reading before the host's disk is full, since a small archive can expand to any size.
struct WhileRoom<'a, R> {
    input: R,
    disk: &'a HostDisk,
    failure: Option<io::Error>,
}

impl<'a, R> WhileRoom<'a, R> {
    fn new(input: R, disk: &'a HostDisk) -> Self {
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
