//! An API on the test host that wants a token, on the ports 8443 and, without TLS, 8080.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Output, Stdio};

use super::{Daemon, TestHost, eventually, shared_root, source};

pub struct ApiHost(Child);

impl ApiHost {
    pub fn start(host: &TestHost, token: &str) -> Self {
        Self::want(host, token);
        let mut node = Command::new("nsenter");
        node.args(["--net", "--target", &host.pid().to_string()]).stdin(Stdio::piped());
        node.arg(shared_root("full").join("opt/node/bin/node"));
        let child = node.arg(source("tests/hosts/api.mjs")).arg(host.folder.path()).spawn();
        eventually("the API serves", || host.log().contains("api ready"));
        Self(child.unwrap())
    }

    pub fn want(host: &TestHost, token: &str) {
        fs::write(host.folder.path().join("token"), token).unwrap();
    }
}

impl Drop for ApiHost {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Daemon {
    /// `arguments` follow `secret set`.
    pub fn set_secret(&self, arguments: &str, value: impl AsRef<[u8]>) -> Output {
        let mut command = self.command(&["secret", "set"]);
        command.args(arguments.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(value.as_ref()).unwrap();
        child.wait_with_output().unwrap()
    }
}
