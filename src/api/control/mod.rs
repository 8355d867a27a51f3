//! The control socket, over which cryobox's own commands reach the daemon.
//!
//! It does what MCP cannot: pass open files, so that the daemon never opens a path that a caller
//! names, and stream output byte for byte. A connection carries one [`ControlRequest`], and then
//! [`Event`]s until `Done`. A `cryobox mcp` may outlive the daemon that it started with, so `Call`
//! and its events must stay as a released one expects them.

mod activity;
mod archives;
mod connection;
mod images;
mod relay;
mod session;
mod streams;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::mcp::tools::Object;
use crate::wire::{Command, Envs, TerminalSize};

pub use crate::api::mcp::tools::LocalSource;
pub use crate::service::{
    Access, MAX_SECRET_BYTES, NewSecret, SecretInfo, Share, Shares, VolumeInfo,
};
pub use crate::service::{
    Build, BuildReport, Check, Code, Error, HttpAccess, ImageInfo, ImportOptions, Prune, Pruned,
    Result, TokenInfo, TransferReport,
};
pub use crate::service::{
    ConsoleLink, DrainReport, Entry, HostInfo, HostState, JobEntry, StreamItem,
};
pub use activity::Usage;
pub use connection::{Connection, Received, refusal};
pub use relay::serve_relayed;
pub use session::serve;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    /// Gives an `Answer`. The call goes on if the connection closes.
    Call {
        tool: String,
        arguments: Object,
    },
    /// Sends the output as it comes, and gives a `Report`. Closing the connection ends the run.
    Run(RunOnce),
    /// Gives a list of `ImageInfo`.
    ListImages,
    /// Comes with the tarball's descriptor, and gives an `ImageInfo`.
    ImportImage {
        name: String,
    },
    RemoveImage {
        name: String,
    },
    /// Gives how many of the layers with these ids, from the lowest up, an import can do without.
    CountLayers(Vec<String>),
    /// Comes with the descriptor of the context's tarball. Sends the log as stderr, and gives a
    /// `BuildReport`.
    BuildImage {
        name: String,
        build: Build,
    },
    /// Gives an `ImageInfo`.
    CommitImage {
        sandbox: String,
        name: String,
    },
    /// Sends an `Archive` with each layer's tarball, from the lowest up, and gives an
    /// `ImageConfig`.
    SaveImage {
        name: String,
    },
    PruneBuildCache,
    /// Gives a list of `Check`.
    #[serde(rename = "examine")]
    Doctor,
    /// Gives a `Check`.
    Verify,
    Stop,
    /// Like `Run`, and takes input.
    Exec(Exec),
    /// Comes with the file's descriptor, and gives `notes`.
    CopyIn {
        sandbox: String,
        path: String,
        /// If `path` is an existing folder, a copied folder goes inside it under this name.
        name: Option<String>,
        source: LocalSource,
    },
    /// Sends the file, or a folder's zip, as stdout, and gives an `Exported`.
    CopyOut {
        sandbox: String,
        path: String,
    },
    /// Sends what has changed in an uploaded folder as stdout, and gives an `Exported`.
    Changes {
        sandbox: String,
        path: String,
    },
    /// Comes with the descriptor of a `Baseline`.
    Applied {
        sandbox: String,
        path: String,
    },
    /// These give a `VolumeInfo`, a list of them, and nothing.
    CreateVolume {
        name: String,
        size_mb: Option<u64>,
    },
    ListVolumes,
    RemoveVolume {
        name: String,
    },
    /// These give a `SecretInfo`, a list of them, and nothing.
    SetSecret(NewSecret),
    ListSecrets,
    RemoveSecret {
        name: String,
    },
    /// These send `Archive`, and give a `TransferReport`. The first names a sandbox or a snapshot.
    Export(String),
    Backup,
    Import(ImportOptions),
    /// Gives a list of `Pruned`.
    Prune(Prune),
    /// These give a `TokenInfo`, or a list of them.
    CreateToken {
        name: String,
        replace: bool,
    },
    ListTokens,
    RemoveToken {
        name: String,
        kill: bool,
    },
    /// Gives a list of `HostInfo`.
    ListHosts,
    /// Gives a `DrainReport`. Without a name, it is this host.
    DrainHost(Option<String>),
    /// Turns HTTP on, and gives an `HttpAccess`.
    HttpAccess,
    /// The same, and gives a `ConsoleLink`.
    ConsoleLink,
    /// Sends an `Item` for each entry, then `CaughtUp`, and with `follow` each change.
    Timeline {
        sandbox: String,
        follow: bool,
    },
    /// Sends `CaughtUp`, and then an `Item` for each event.
    Events,
    /// Sends `Usage` every second.
    Top {
        sandboxes: Vec<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Exec {
    pub sandbox: String,
    pub command: Command,
    pub envs: Envs,
    #[serde(default)]
    pub user: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RunOnce {
    pub code: String,
    pub language: Option<String>,
    pub image: Option<String>,
    pub timeout: Option<std::time::Duration>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// Asks for a `file://` URL, to be answered with [`ClientMessage::Opened`].
    Open {
        url: String,
        include_ignored: bool,
    },
    /// Asks what may be done with a host folder. [`ClientMessage::Answer`] has a `Grant`.
    Grant(PathBuf),
    /// Asks what is at a shared path. [`ClientMessage::Answer`] has a `Listing`.
    List {
        path: PathBuf,
        depth: u32,
        limit: usize,
    },
    /// Comes with the socket from which to read the archive, or to which to write it.
    Archive,
    /// The body is output.
    Stdout,
    Stderr,
    /// The last `Input` or `Resize` has been passed on, and the next may come.
    Taken,
    Item(StreamItem),
    /// Whatever follows is new.
    CaughtUp,
    Usage(Vec<Usage>),
    Done(Result<Value>),
}

/// What a client may say while its request is in progress.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientMessage {
    Cancel,
    /// Comes with a descriptor, unless it is an error.
    Opened(Result<LocalSource>),
    Answer(Result<Value>),
    /// The body is written to stdin. An empty body closes stdin.
    Input,
    Resize(TerminalSize),
}
