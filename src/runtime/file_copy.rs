//! Copies what a guest has changed of its image out of it, or into another guest of that image.

use std::fs::File;
use std::io::{PipeReader, PipeWriter, pipe};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::runsc::{self, Runsc};
use super::{Instance, RuntimeBinaries, agent};

const MAX_ERROR_BYTES: u64 = 8 << 10;
/// An archive may be on its way over a slow network.
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

impl Instance {
    /// The command line that runs one of the commands of the guest agent in `binaries`.
    pub fn command_of(&self, binaries: &RuntimeBinaries, verb: &str) -> Result<Vec<String>> {
        agent::command_beside(&self.runsc.binaries.agent, &binaries.agent, verb)
    }

    /// This stops the guest's processes for good. Both instances must be running. Returns a note
    /// on what the target cannot hold.
    pub async fn copy_files_to(&self, target: &Self) -> Result<Option<String>> {
        let ((from_target, to_source), (from_source, to_target)) = (pipe()?, pipe()?);
        let binaries = &target.runsc.binaries;
        // A sparse file is read in full, however little it holds.
        let limit = runsc::transfer_timeout(self.meter.disk.used_bytes() + (1 << 30));
        let (exported, imported) = tokio::join!(
            self.runsc.run_helper(binaries, "export-files", (from_target, to_target), limit),
            target.runsc.run_helper(binaries, "import-files", (from_source, to_source), limit),
        );
        // When one fails, so does the other.
        match (exported, imported) {
            (Err(first), Err(second)) => Err(anyhow!("{second:#}; {first:#}")),
            (exported, imported) => exported.and(imported),
        }
    }

    pub fn file_exporter(&self) -> FileExporter {
        FileExporter(self.runsc.clone())
    }

    /// Returns a note on what this guest cannot hold.
    pub async fn apply_files(&self, changes: PipeReader) -> Result<Option<String>> {
        let (runsc, pipes) = (&self.runsc, (changes, pipe()?.1));
        runsc.run_helper(&runsc.binaries, "apply-files", pipes, ARCHIVE_TIMEOUT).await
    }
}

#[derive(Clone)]
pub struct FileExporter(Arc<Runsc>);

impl FileExporter {
    /// Asks for listings of the image, and writes the changes. The instance must be running, and
    /// this stops its processes for good.
    pub async fn run(
        &self,
        binaries: &RuntimeBinaries,
        pipes: (PipeReader, PipeWriter),
    ) -> Result<()> {
        self.0.run_helper(binaries, "export-files", pipes, ARCHIVE_TIMEOUT).await.map(drop)
    }
}

impl Runsc {
    async fn run_helper(
        &self,
        binaries: &RuntimeBinaries,
        verb: &str,
        (stdin, stdout): (PipeReader, PipeWriter),
        limit: Duration,
    ) -> Result<Option<String>> {
        let mut errors = File::from(memfd_create(
            "errors",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        errors.set_len(MAX_ERROR_BYTES)?;
        fcntl(&errors, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
        let streams = [stdin.into(), stdout.into(), errors.try_clone()?.into()];
        let command = agent::command_beside(&self.binaries.agent, &binaries.agent, verb)?;
        let ran = self.exec(command, streams, limit).await;
        // The guest's paths are in this.
        let said = runsc::tail(&mut errors, MAX_ERROR_BYTES)?.replace(char::is_control, " ");
        let said = match said.trim().trim_start_matches("cryobox: ") {
            "" => None,
            said => Some(format!("{said:.1000}")),
        };
        match ran {
            Ok(()) => Ok(said),
            Err(error) => Err(said.map_or(error, |said| anyhow!(said))),
        }
    }
}
