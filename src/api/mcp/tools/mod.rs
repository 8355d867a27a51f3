//! The tool table. A tool is a type: its fields are its arguments, and their comments are the
//! descriptions that models read.

mod argument_warnings;
mod call;
mod download;
mod images;
mod jobs;
mod list_files;
mod local_files;
mod network;
mod outcome;
mod pictures;
mod relay;
mod runs;
mod sandbox;
mod sandboxes;
mod snapshots;
mod text_files;
mod upload;

use std::sync::LazyLock;

use futures_util::future::BoxFuture;
use rmcp::model::{Tool as Definition, ToolAnnotations};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{arguments, schema};
use crate::service::{Code, Result};
use crate::util::json_limits;
use call::{ToolCall, worded};
use pictures::EncodedPicture;

pub use super::schema::Object;
pub use call::ToolClient;
pub use local_files::{LocalFiles, LocalSource, local_path};
pub use relay::serve_relayed;
pub use runs::language_named;

pub fn all() -> &'static [ToolEntry] {
    static TABLE: LazyLock<Vec<ToolEntry>> = LazyLock::new(|| {
        vec![
            ToolEntry::of::<sandboxes::CreateSandbox>(),
            ToolEntry::of::<runs::RunCode>(),
            ToolEntry::of::<runs::RunCommand>(),
            ToolEntry::of::<runs::DirectRunCode>(),
            ToolEntry::of::<sandboxes::ListSandboxes>(),
            ToolEntry::of::<sandboxes::KillSandbox>(),
            ToolEntry::of::<list_files::ListSandboxFiles>(),
            ToolEntry::of::<upload::WriteSandboxFiles>(),
            ToolEntry::of::<download::DownloadSandboxFiles>(),
            ToolEntry::of::<jobs::ReadJob>(),
            ToolEntry::of::<jobs::ControlJob>(),
            ToolEntry::of::<text_files::ReadSandboxFile>(),
            ToolEntry::of::<text_files::EditSandboxFile>(),
            ToolEntry::of::<images::ListImages>(),
            ToolEntry::of::<sandboxes::UpdateSandbox>(),
            ToolEntry::of::<snapshots::CreateSnapshot>(),
            ToolEntry::of::<snapshots::RestoreSnapshot>(),
            ToolEntry::of::<snapshots::ListSnapshots>(),
            ToolEntry::of::<snapshots::UpdateSnapshot>(),
            ToolEntry::of::<snapshots::DeleteSnapshot>(),
            ToolEntry::of::<network::ExposePort>(),
            ToolEntry::of::<images::CreateImage>(),
        ]
    });
    &TABLE
}

pub fn find(name: &str) -> Result<&'static ToolEntry> {
    all().iter().find(|tool| tool.definition.name == name).ok_or_else(|| {
        let names = || all().iter().map(|tool| &*tool.definition.name);
        let remedy = match arguments::nearest(name, names()) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("the tools are: {}", names().collect::<Vec<_>>().join(", ")),
        };
        Code::NotFound.because(format!("there is no tool {:?}; {remedy}", format!("{name:.100}")))
    })
}

/// A tool's result.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub value: Value,
    pub pictures: Vec<EncodedPicture>,
    pub links: Vec<ResourceLink>,
}

#[derive(Serialize, Deserialize)]
pub struct ResourceLink {
    pub uri: String,
    pub name: String,
    pub size: u64,
}

/// What a call may do. Every annotation is set from this, since the protocol's defaults assume the
/// worst.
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

    fn run(self, call: &ToolCall) -> impl Future<Output = Result<Self::Output>> + Send;

    fn links(_: &Self::Output) -> Vec<ResourceLink> {
        Vec::new()
    }

    fn pictures(_: Self::Output) -> Vec<EncodedPicture> {
        Vec::new()
    }
}

pub struct ToolEntry {
    pub definition: Definition,
    run: for<'a> fn(Value, &'a ToolCall<'a>) -> BoxFuture<'a, Result<Answer>>,
    /// Parses the arguments as a call would, without running the tool.
    #[cfg(any(test, fuzzing))]
    pub(super) parse: fn(Value) -> serde_json::Result<()>,
}

impl ToolEntry {
    fn of<T: Tool>() -> Self {
        let annotations = ToolAnnotations::with_title(T::TITLE)
            .read_only(T::EFFECT == Effect::Reads)
            .destructive(matches!(T::EFFECT, Effect::Replaces | Effect::Changes))
            .idempotent(matches!(T::EFFECT, Effect::Reads | Effect::Replaces))
            .open_world(T::OPEN_WORLD);
        let (input, mut output) = (schema::of_input::<T>(), schema::of_output::<T::Output>());
        call::declare_notices(&input, &mut output);
        let definition = Definition::new(T::NAME, T::DESCRIPTION, input)
            .with_title(T::TITLE)
            .with_raw_output_schema(output.into())
            .with_annotations(annotations);
        Self {
            definition,
            run: |arguments, call| Box::pin(call::run::<T>(arguments, call)),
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
            Self::One(path) => json_limits::check(path.as_bytes())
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
