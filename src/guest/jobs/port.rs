//! Notices when a job starts to listen on a TCP port.
//!
//! It reads the table of sockets rather than connecting, since a server may take its first
//! connection for a client.

use std::fs;

const LISTENING: &str = "0A";

pub struct PortWatch {
    number: u16,
    /// The sockets that listened there before the job started, which cannot be its own.
    earlier: Vec<String>,
    ready: bool,
}

impl PortWatch {
    pub fn watch(number: u16) -> Self {
        Self { number, earlier: listeners(Some(number)), ready: false }
    }

    pub fn is_ready(&self) -> bool {
        self.ready
    }

    pub fn check(&mut self) {
        self.ready =
            listeners(Some(self.number)).iter().any(|socket| !self.earlier.contains(socket));
    }

    pub fn note(&self) -> Option<String> {
        (!self.ready && !self.earlier.is_empty())
            .then(|| format!("another process was already listening on port {}", self.number))
    }
}

/// The inode of each socket that listens on the port, or on any.
pub fn listeners(port: Option<u16>) -> Vec<String> {
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/1/net/{table}")).unwrap_or_default());
    let suffix = port.map(|port| format!(":{port:04X}")).unwrap_or_default();
    let inode = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTENING, _, _, _, _, _, inode, ..] if local.ends_with(&suffix) => {
            Some(inode.to_owned())
        }
        _ => None,
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(inode).collect()
}
