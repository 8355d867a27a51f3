//! The peers: other Python packages that drive the same runsc.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::support::{Daemon, shared_root};

pub const GVISOR: &str = "The `gvisor` package";
pub const TEMENOS: &str = "The `temenos` package";

pub struct Peer(Child);

impl Peer {
    pub fn start(package: &str) -> Self {
        let venv = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("venv");
        let mut python = Command::new(venv.join("bin/python"));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/speed/peer.py"));
        python.arg(package).arg(shared_root("python")).env("RUNSC_PATH", Daemon::runsc());
        Self(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// The time to a new sandbox's first result, and that of a later one.
    pub fn round(&mut self) -> [Duration; 2] {
        let mut line = String::new();
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let (first, later) = line.trim().split_once(' ').unwrap();
        [first, later].map(|seconds| Duration::from_secs_f64(seconds.parse().unwrap()))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}
