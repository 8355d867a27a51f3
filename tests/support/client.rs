//! A small MCP client that can have several requests in progress.

use std::cell::{Cell, RefCell};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_json::{Value, json};

use super::{PATIENCE, text};

pub struct Client {
    input: RefCell<BufReader<Box<dyn Read>>>,
    input_fd: OwnedFd,
    output: RefCell<Box<dyn Write>>,
    /// Messages that came while another was awaited.
    pub unclaimed: RefCell<Vec<Value>>,
    last_id: Cell<u64>,
    pub child: Option<Child>,
}

impl Client {
    pub fn stdio(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self::new(child.stdout.take().unwrap(), child.stdin.take().unwrap(), Some(child))
    }

    pub fn socket(stream: UnixStream) -> Self {
        Self::new(stream.try_clone().unwrap(), stream, None)
    }

    fn new(
        input: impl Read + AsFd + 'static,
        output: impl Write + 'static,
        child: Option<Child>,
    ) -> Self {
        Self {
            input_fd: input.as_fd().try_clone_to_owned().unwrap(),
            input: RefCell::new(BufReader::new(Box::new(input))),
            output: RefCell::new(Box::new(output)),
            unclaimed: RefCell::default(),
            last_id: Cell::new(0),
            child,
        }
    }

    pub fn initialized(self) -> Self {
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}});
        assert_eq!(self.request("initialize", hello)["result"]["protocolVersion"], "2025-06-18");
        self.notify("notifications/initialized", json!({}));
        self
    }

    pub fn write_line(&self, line: &str) {
        self.output.borrow_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn notify(&self, method: &str, params: Value) {
        self.write_line(&json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string());
    }

    pub fn send(&self, method: &str, params: Value) -> u64 {
        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        self.write_line(
            &json!({"jsonrpc": "2.0", "method": method, "params": params, "id": id}).to_string(),
        );
        id
    }

    /// Waits for the reply with this id; null for one that has none.
    pub fn reply(&self, id: impl Into<Value>) -> Value {
        let (id, mut unclaimed) = (id.into(), self.unclaimed.borrow_mut());
        loop {
            if let Some(index) = unclaimed
                .iter()
                .position(|message| message["id"] == id && message["method"].is_null())
            {
                return unclaimed.remove(index);
            }
            unclaimed.push(self.next_reply());
        }
    }

    /// Waits for whichever message comes next.
    pub fn next_reply(&self) -> Value {
        let mut input = self.input.borrow_mut();
        if input.buffer().is_empty() {
            let readable = PollFd::new(self.input_fd.as_fd(), PollFlags::POLLIN);
            let ready = poll(&mut [readable], PollTimeout::try_from(PATIENCE).unwrap());
            assert_ne!(ready, Ok(0), "a request got no reply");
        }
        let mut line = String::new();
        assert_ne!(input.read_line(&mut line).unwrap(), 0, "the server hung up");
        assert!(line.len() < 10 << 20, "some clients refuse a message of {} bytes", line.len());
        serde_json::from_str(&line).unwrap()
    }

    pub fn request(&self, method: &str, params: Value) -> Value {
        self.reply(self.send(method, params))
    }

    pub fn start(&self, tool: &str, arguments: Value) -> u64 {
        self.send("tools/call", json!({"name": tool, "arguments": arguments}))
    }

    /// The structured result or the error's text, after checking the shape that all results share.
    #[track_caller]
    pub fn outcome(&self, id: u64) -> Result<Value, String> {
        let mut reply = self.reply(id);
        assert!(reply["error"].is_null(), "{reply}");
        let structured = reply["result"]["structuredContent"].take();
        let first = text(&reply["result"]["content"][0]["text"]);
        if reply["result"]["isError"] == true {
            assert!(structured.is_null(), "an error is text only");
            return Err(first.into());
        }
        assert_eq!(serde_json::from_str::<Value>(first).unwrap(), structured);
        Ok(structured)
    }

    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        self.outcome(self.start(tool, arguments)).unwrap()
    }

    /// Asserts that a call fails with this code, and returns the error's text.
    #[track_caller]
    pub fn refused(&self, tool: &str, arguments: Value, code: &str) -> String {
        let error = self.outcome(self.start(tool, arguments)).unwrap_err();
        assert!(error.starts_with(&format!("{code}: ")), "{error}");
        error
    }

    pub fn cancel(&self, id: u64) {
        self.notify("notifications/cancelled", json!({"requestId": id}));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            child.wait().unwrap();
        }
    }
}
