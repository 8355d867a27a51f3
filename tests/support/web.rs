//! A caller with a token, who uses curl.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use super::{Daemon, stdout_of, text};

/// Each test has a loopback of its own.
pub const URL: &str = "http://127.0.0.1:8750";

#[derive(Clone)]
pub struct Web {
    pub token: String,
}

/// The status, and the headers and body.
#[track_caller]
pub fn curl(arguments: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["-sSi", "-m", "120", "--noproxy", "*", "--path-as-is", "-H", "Expect:"])
        .args(arguments);
    let response = stdout_of(&mut curl);
    (response[9..12].parse().unwrap(), response)
}

impl Web {
    pub const CONFIG: &str = "[http]\nlisten = '127.0.0.1:8750'\n";
    pub const POST: [&str; 4] = [
        "-H",
        "Content-Type: application/json",
        "-H",
        "Accept: application/json, text/event-stream",
    ];

    pub fn new(daemon: &Daemon, name: &str) -> Self {
        Self { token: stdout_of(&mut daemon.command(&["token", "create", name])).trim().into() }
    }

    #[track_caller]
    pub fn curl(&self, route: &str, more: &[&str]) -> (u16, String) {
        curl(&[&["--oauth2-bearer", &self.token, &format!("{URL}{route}")], more].concat())
    }

    /// Sends a request's head and then `body`, and leaves the rest to the caller.
    pub fn begin(&self, request: &str, length: usize, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&URL["http://".len()..]).unwrap();
        let [_, kind, _, accept] = Self::POST;
        let head = format!(
            "{request} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n{kind}\r\n{accept}\r\n\
             Content-Length: {length}\r\n\r\n{body}",
            self.token
        );
        stream
            .write_all(head.as_bytes())
            .and(stream.set_read_timeout(Some(super::PATIENCE)))
            .unwrap();
        stream
    }

    pub fn request(tool: &str, arguments: Value) -> String {
        let params = json!({"name": tool, "arguments": arguments});
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string()
    }

    /// The structured result, or the error's text.
    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Result<Value, String> {
        let request = Self::request(tool, arguments);
        let (status, response) = self.curl("/mcp", &[&Self::POST[..], &["-d", &request]].concat());
        assert_eq!(status, 200, "{response}");
        let mut reply: Value =
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        match reply["result"]["structuredContent"].take() {
            Value::Null => Err(text(&reply["result"]["content"][0]["text"]).into()),
            result => Ok(result),
        }
    }
}
