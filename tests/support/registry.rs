//! A real OCI registry, on loopback.

use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use super::{Daemon, eventually, installed};

pub struct Server(Child);

impl Server {
    pub fn start(command: &mut Command, port: u16) -> Self {
        let child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let server = Self(child.unwrap());
        eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    }

    /// On port 5000.
    pub fn registry(daemon: &Daemon) -> Self {
        let file = daemon.scratch().join("registry.yml");
        let storage = json!({"filesystem": {"rootdirectory": daemon.scratch().join("registry")}});
        let config =
            json!({"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:5000"}});
        fs::write(&file, config.to_string()).unwrap();
        Self::start(
            Command::new(installed("debs/bin/docker-registry")).arg("serve").arg(file),
            5000,
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}
