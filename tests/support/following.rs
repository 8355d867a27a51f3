//! A command that goes on printing.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};

use super::{Daemon, PATIENCE};

/// A command whose lines are read as they come.
pub struct Following(pub Child, pub Receiver<String>);

impl Following {
    pub fn start(daemon: &Daemon, arguments: &[&str]) -> Self {
        let mut child = daemon.command(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, receiver)) =
            (BufReader::new(child.stdout.take().unwrap()).lines(), channel());
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|it| sender.send(it)));
        Self(child, receiver)
    }

    /// The lines up to the first that has `part`.
    #[track_caller]
    pub fn until(&self, part: &str) -> String {
        let mut lines = String::new();
        while !lines.contains(part) {
            let line = self.1.recv_timeout(PATIENCE / 2);
            lines += &(line.unwrap_or_else(|_| panic!("no {part:?} in {lines:?}")) + "\n");
        }
        lines
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}
