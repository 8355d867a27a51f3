//! The guest agent's ends of pipes to users' processes. Neither kind ever blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;

const FIRST_READ_BYTES: usize = 8 << 10;

/// A descriptor that the event loop should wake for.
pub type Interest<'a> = (BorrowedFd<'a>, PollFlags);

fn unblock(fd: impl AsFd) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Reads what a process writes. The default one is closed.
#[derive(Default)]
pub struct OutputPipe(Option<PipeReader>);

impl OutputPipe {
    pub fn open() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        unblock(&reader)?;
        Ok((Self(Some(reader)), writer))
    }

    /// For a descriptor that does not block.
    pub fn of(fd: OwnedFd) -> Self {
        Self(Some(fd.into()))
    }

    pub fn interest(&self) -> Option<Interest<'_>> {
        self.0.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::POLLIN))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// Passes on all that the pipe holds now, and stops there even if a flood goes on.
    pub fn drain(&mut self, mut sink: impl FnMut(&[u8])) {
        let Some(pipe) = &mut self.0 else { return };
        // Each system call is slow, and one is mostly enough.
        let mut first = [0; FIRST_READ_BYTES];
        match pipe.read(&mut first) {
            Ok(0) => self.0 = None,
            Ok(FIRST_READ_BYTES) => {
                let waiting = rustix::io::ioctl_fionread(&*pipe).unwrap_or(0);
                let mut bytes = first.to_vec();
                bytes.resize(FIRST_READ_BYTES + waiting as usize, 0);
                let more = pipe.read(&mut bytes[FIRST_READ_BYTES..]).unwrap_or(0);
                sink(&bytes[..FIRST_READ_BYTES + more]);
            }
            Ok(count) => sink(&first[..count]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(_) => self.0 = None,
        }
    }
}

/// Writes to a process as fast as it reads. The default one is closed.
#[derive(Default)]
pub struct InputPipe {
    pipe: Option<PipeWriter>,
    backlog: VecDeque<u8>,
    closing: bool,
}

impl InputPipe {
    pub fn open() -> io::Result<(Self, PipeReader)> {
        let (reader, writer) = io::pipe()?;
        unblock(&writer)?;
        Ok((Self { pipe: Some(writer), ..Self::default() }, reader))
    }

    /// For a descriptor that does not block.
    pub fn of(fd: OwnedFd) -> Self {
        Self { pipe: Some(fd.into()), ..Self::default() }
    }

    pub fn interest(&self) -> Option<Interest<'_>> {
        let pipe = self.pipe.as_ref().filter(|_| !self.backlog.is_empty())?;
        Some((pipe.as_fd(), PollFlags::POLLOUT))
    }

    pub fn is_open(&self) -> bool {
        self.pipe.is_some() && !self.closing
    }

    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.backlog.extend(bytes);
        self.flush();
    }

    /// Closes the pipe once the backlog is written.
    pub fn close(&mut self) {
        self.closing = true;
        self.flush();
    }

    pub fn flush(&mut self) {
        while let Some(pipe) = self.pipe.as_mut().filter(|_| !self.backlog.is_empty()) {
            match pipe.write(self.backlog.as_slices().0) {
                Ok(count) => drop(self.backlog.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.pipe = None,
            }
        }
        self.backlog = VecDeque::new();
        if self.closing {
            self.pipe = None;
        }
    }
}
