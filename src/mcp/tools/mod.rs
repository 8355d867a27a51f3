//! The tool table. A tool is a type: its fields are its arguments, and their comments are the
//! descriptions that models read.

mod call;
mod download;
mod images;
mod jobs;
mod list_files;
mod network;
mod outcome;
mod pictures;
mod runs;
mod sandbox;
mod sandboxes;
mod slips;
mod snapshots;
mod text_files;
pub mod tidings;
mod upload;

use std::fs::File;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use futures_util::future::BoxFuture;
use rmcp::model::{Tool as Definition, ToolAnnotations};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

pub use super::schema::Object;
use super::{arguments, schema};
use crate::engine::{self, Code, Engine, Lease, Owner, Result};
use crate::outline;
use crate::wire::View;
use pictures::Image;
pub use runs::language_named;

pub fn all() -> &'static [Entry] {
    static TABLE: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        vec![
            Entry::of::<sandboxes::CreateSandbox>(),
            Entry::of::<runs::RunCode>(),
            Entry::of::<runs::RunCommand>(),
            Entry::of::<runs::DirectRunCode>(),
            Entry::of::<sandboxes::ListSandboxes>(),
            Entry::of::<sandboxes::KillSandbox>(),
            Entry::of::<list_files::ListSandboxFiles>(),
            Entry::of::<upload::WriteSandboxFiles>(),
            Entry::of::<download::DownloadSandboxFiles>(),
            Entry::of::<jobs::ReadJob>(),
            Entry::of::<jobs::ControlJob>(),
            Entry::of::<text_files::ReadSandboxFile>(),
            Entry::of::<text_files::EditSandboxFile>(),
            Entry::of::<images::ListImages>(),
            Entry::of::<sandboxes::UpdateSandbox>(),
            Entry::of::<snapshots::CreateSnapshot>(),
            Entry::of::<snapshots::RestoreSnapshot>(),
            Entry::of::<snapshots::ListSnapshots>(),
            Entry::of::<snapshots::UpdateSnapshot>(),
            Entry::of::<snapshots::DeleteSnapshot>(),
            Entry::of::<network::ExposePort>(),
        ]
    });
    &TABLE
}

pub fn find(name: &str) -> Result<&'static Entry> {
    all().iter().find(|tool| tool.definition.name == name).ok_or_else(|| {
        let names = || all().iter().map(|tool| &*tool.definition.name);
        let remedy = match arguments::nearest(name, names()) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("the tools are: {}", names().collect::<Vec<_>>().join(", ")),
        };
        Code::NotFound.because(format!("there is no tool {:?}; {remedy}", format!("{name:.100}")))
    })
}

/// Who is calling, and what a call can reach.
pub struct Caller<'a> {
    pub engine: &'a Arc<Engine>,
    pub owner: &'a Owner,
    pub cancel: &'a CancellationToken,
    /// Only a client of our own can offer files.
    pub files: Option<&'a dyn LocalFiles>,
    /// Gives a download's URL, for a caller who is not on this host.
    pub publish: Option<&'a (dyn Fn(&engine::Download) -> String + Sync)>,
}

impl Caller<'_> {
    async fn enter(&self, sandbox: &str) -> Result<Lease> {
        self.engine.enter(self.owner, sandbox).await
    }

    /// Takes the time that a wake took out of the view's wait, since the client's own limit has been
    /// running all along. Enough is left for a quick run to end.
    async fn enter_to_wait(&self, sandbox: &str, view: &mut View) -> Result<Lease> {
        const LEAST_MS: u64 = 2000;
        let arrived = Instant::now();
        let lease = self.enter(sandbox).await?;
        let left = view.wait_ms.saturating_sub(arrived.elapsed().as_millis() as u64);
        view.wait_ms = left.max(view.wait_ms.min(LEAST_MS));
        Ok(lease)
    }
}

/// Opens `file://` URLs in the caller's process, with the caller's rights.
pub trait LocalFiles: Sync {
    fn open(
        &self,
        url: String,
        include_ignored: bool,
    ) -> BoxFuture<'_, Result<(LocalSource, File)>>;
}

/// What an opened `file://` URL holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LocalSource {
    File {
        name: String,
        executable: bool,
    },
    /// As a tar file.
    Folder {
        ignored: u64,
        special: u64,
    },
}

/// A tool's result.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub value: Value,
    pub pictures: Vec<Image>,
    pub links: Vec<Link>,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub uri: String,
    pub name: String,
    pub size: u64,
}

/// What a call may do. Every hint is set from this, since the protocol's defaults are the worst.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// Makes something new each time, and harms nothing that exists.
    Adds,
    /// Replaces or removes something, and doing it twice is the same as once.
    Replaces,
    /// May change earlier work, and again if it is repeated.
    Changes,
}

trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const TITLE: &str;
    const DESCRIPTION: &str;
    const EFFECT: Effect;
    /// Whether it can reach the internet.
    const OPEN_WORLD: bool = false;
    type Output: Serialize + JsonSchema;

    fn call(self, caller: &Caller) -> impl Future<Output = Result<Self::Output>> + Send;

    fn links(_: &Self::Output) -> Vec<Link> {
        Vec::new()
    }

    fn pictures(_: Self::Output) -> Vec<Image> {
        Vec::new()
    }
}

pub struct Entry {
    pub definition: Definition,
    run: for<'a> fn(Value, &'a Caller<'a>) -> BoxFuture<'a, Result<Answer>>,
    /// Goes as far as a call does before it acts.
    #[cfg(any(test, fuzzing))]
    pub(super) parse: fn(Value) -> serde_json::Result<()>,
}

impl Entry {
    fn of<T: Tool>() -> Self {
        let annotations = ToolAnnotations::with_title(T::TITLE)
            .read_only(T::EFFECT == Effect::Reads)
            .destructive(matches!(T::EFFECT, Effect::Replaces | Effect::Changes))
            .idempotent(matches!(T::EFFECT, Effect::Reads | Effect::Replaces))
            .open_world(T::OPEN_WORLD);
        let (input, mut output) = (schema::of_input::<T>(), schema::of_output::<T::Output>());
        if tidings::concerns(&input) {
            tidings::declare(&mut output);
        }
        let definition = Definition::new(T::NAME, T::DESCRIPTION, input)
            .with_title(T::TITLE)
            .with_raw_output_schema(output.into())
            .with_annotations(annotations);
        Self {
            definition,
            run: |arguments, caller| Box::pin(call::run::<T>(arguments, caller)),
            #[cfg(any(test, fuzzing))]
            parse: |arguments| serde_json::from_value::<T>(arguments).map(drop),
        }
    }
}

/// An argument that is declared as one path, and also takes a list of them.
#[derive(Deserialize)]
#[serde(untagged)]
enum Paths {
    One(String),
    Many(Vec<String>),
}

impl Paths {
    const MAX: usize = 100;

    fn into_list(self) -> Result<Vec<String>> {
        let paths = match self {
            Self::Many(paths) => paths,
            // The declared type leaves a model no way to send a list but as text.
            Self::One(path) => outline::check(path.as_bytes())
                .ok()
                .and_then(|()| serde_json::from_str(&path).ok())
                .filter(|list: &Vec<_>| !list.is_empty())
                .unwrap_or(vec![path]),
        };
        check_count("path", paths.len(), Self::MAX)?;
        Ok(paths)
    }
}

fn check_count(argument: &str, count: usize, limit: usize) -> Result<()> {
    match count {
        0 => Err(Code::InvalidArgument
            .because(format!("{argument} is an empty list; give at least one entry"))),
        _ if count > limit => Err(Code::LimitExceeded.because(format!(
            "{argument} has {count} entries, and the limit is {limit}; split the call"
        ))),
        _ => Ok(()),
    }
}

fn is_false(value: &bool) -> bool {
    !value
}
