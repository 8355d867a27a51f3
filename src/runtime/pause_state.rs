//! Whether an instance is paused, recorded in a file for the next daemon.
//!
//! gVisor counts pauses, crashes on a resume that has none to undo, and does not tell its count.
//! The file has one byte, and is never synced: whatever loses it ends the instance too.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum PauseState {
    Running = b'r',
    PausedBySocket = b's',
    /// runsc's state file knows of this pause, so only runsc may undo it.
    PausedByRunsc = b'p',
    /// A pause or resume was under way.
    Unknown = b'?',
}

pub struct PauseStateFile {
    file: File,
    pause_state: PauseState,
}

impl PauseStateFile {
    /// For an instance that has just finished booting. An instance without this file never
    /// finished.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut state_file = Self { file: File::create(path)?, pause_state: PauseState::Unknown };
        state_file.set(PauseState::Running).map(|()| state_file)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, mut byte) = (File::options().read(true).write(true).open(path)?, [0]);
        file.read_at(&mut byte, 0)?;
        let known = [PauseState::Running, PauseState::PausedBySocket, PauseState::PausedByRunsc];
        let pause_state = known.into_iter().find(|&pause_state| [pause_state as u8] == byte);
        Ok(Self { file, pause_state: pause_state.unwrap_or(PauseState::Unknown) })
    }

    pub fn get(&self) -> PauseState {
        self.pause_state
    }

    pub fn set(&mut self, pause_state: PauseState) -> io::Result<()> {
        self.pause_state = pause_state;
        // A copy-on-write file system that is full refuses even this. An empty file means Unknown.
        self.file.write_all_at(&[pause_state as u8], 0).or_else(|_| self.file.set_len(0))
    }
}
