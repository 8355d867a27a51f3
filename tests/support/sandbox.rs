//! Short forms for calls to one sandbox.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Client, check, eventually, merged, text};

pub struct Sandbox {
    pub client: Client,
    pub id: String,
}

impl Sandbox {
    #[track_caller]
    pub fn create(client: Client, arguments: Value) -> Self {
        let id = text(&client.call("createSandbox", arguments)["sandbox_id"]).into();
        Self { client, id }
    }

    pub fn start(&self, tool: &str, arguments: Value) -> u64 {
        self.client.start(tool, self.arguments(arguments))
    }

    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        self.client.call(tool, self.arguments(arguments))
    }

    #[track_caller]
    pub fn refused(&self, tool: &str, arguments: Value, code: &str) -> String {
        self.client.refused(tool, self.arguments(arguments), code)
    }

    #[track_caller]
    pub fn command(&self, cmd: &str) -> Value {
        self.call("runCommand", json!({"cmd": cmd}))
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn output(&self, cmd: &str) -> String {
        let run = self.command(cmd);
        check(&run, json!({"status": "ok"}));
        text(&run["stdout"]).into()
    }

    #[track_caller]
    pub fn cell(&self, language: &str, code: &str) -> Value {
        self.call("runCode", json!({"language": language, "code": code}))
    }

    #[track_caller]
    pub fn python(&self, code: &str) -> Value {
        self.cell("python", code)
    }

    #[track_caller]
    pub fn bash(&self, code: &str) -> Value {
        self.cell("bash", code)
    }

    #[track_caller]
    pub fn write(&self, path: &str, content: &str) {
        self.call(
            "writeSandboxFiles",
            json!({"file_list": [{"save_path": path, "content": content}]}),
        );
    }

    /// Calls `readJob` or `controlJob` on the job of a run.
    #[track_caller]
    pub fn on_job(&self, tool: &str, run: &Value, arguments: Value) -> Value {
        self.call(tool, merged(json!({"job_id": run["job_id"]}), arguments))
    }

    /// The structured result, and the pictures that follow it.
    pub fn pictures(&self, tool: &str, arguments: Value) -> (Value, Vec<image::DynamicImage>) {
        let mut result = self.client.reply(self.start(tool, arguments))["result"].take();
        let blocks =
            result["content"].as_array().unwrap().iter().filter(|block| block["type"] == "image");
        let decode = |block: &Value| {
            assert!(["image/png", "image/jpeg"].contains(&text(&block["mimeType"])));
            let format = image::ImageFormat::from_mime_type(text(&block["mimeType"])).unwrap();
            let picture = image::load_from_memory_with_format(
                &BASE64_STANDARD.decode(text(&block["data"])).unwrap(),
                format,
            )
            .unwrap();
            assert!(picture.width().max(picture.height()) <= 1568);
            picture
        };
        let pictures = blocks.map(decode).collect();
        (result["structuredContent"].take(), pictures)
    }

    #[track_caller]
    pub fn describe(&self) -> Value {
        self.call("listSandboxes", json!({}))["sandboxes"][0].take()
    }

    #[track_caller]
    pub fn hibernate(&self) {
        let updated = self.call("updateSandbox", json!({"hibernate": true}));
        check(&updated, json!({"state": "hibernated"}));
    }

    /// Returns the snapshot's id.
    #[track_caller]
    pub fn snapshot(&self) -> Value {
        self.call("createSnapshot", json!({}))["snapshot_id"].take()
    }

    #[track_caller]
    pub fn await_state(&self, state: &str) {
        eventually(&format!("the sandbox is {state}"), || self.describe()["state"] == state);
    }

    /// Waits, without a call to it, for a save that begins after this second.
    #[track_caller]
    pub fn await_save(&self) {
        let now = jiff::Timestamp::now().as_second();
        let deadline = std::time::Instant::now() + super::PATIENCE;
        while self.describe()["saved_at"].as_i64().is_none_or(|at| at <= now) {
            assert!(std::time::Instant::now() < deadline, "the sandbox is never saved");
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }

    #[track_caller]
    pub fn await_file(&self, path: &str) {
        let found = || {
            self.call("listSandboxFiles", json!({"path": path}))["paths"][0]["path_type"]
                != "not_exists"
        };
        eventually(&format!("{path} exists"), found);
    }

    fn arguments(&self, arguments: Value) -> Value {
        merged(json!({"sandbox_id": self.id}), arguments)
    }
}
