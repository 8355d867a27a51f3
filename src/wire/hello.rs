//! What a guest agent says of itself when a session opens.
//!
//! A checkpoint keeps its guest agent for ever, and a guest agent ignores fields that it does not
//! know. So whatever is added to the protocol gets a [`Feature`], unless ignoring it is harmless,
//! and the daemon refuses a request whose feature the guest agent has not listed.

use serde::{Deserialize, Serialize};

use super::{AgentRequest, Source, Target};

/// Rises only if the frames or `Hello` itself change.
pub const VERSION: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    #[serde(default)]
    pub features: Vec<Feature>,
}

/// Something that not every released guest agent can do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    Reseed,
    FileMemory,
    /// Reports have their `signal` set.
    ExitSignal,
    Identity,
    Mounts,
    Trust,
    /// It keeps a baseline of uploaded folders, and lists what has changed of them.
    ProjectChanges,
    /// Logs with several readers, labelled commands, contexts, file operations and watchers.
    Programmatic,
    /// Jobs can be observed, and a report can come as soon as there is output.
    Observe,
    /// A feature of a later cryobox, whose checkpoint this daemon has been given.
    #[serde(other)]
    Unknown,
}

impl Hello {
    /// What this program's guest agent sends.
    pub fn ours() -> Self {
        use Feature::*;
        let features = vec![
            Reseed,
            FileMemory,
            ExitSignal,
            Identity,
            Mounts,
            Trust,
            ProjectChanges,
            Programmatic,
            Observe,
        ];
        Self { version: VERSION, features }
    }
}

impl Feature {
    /// Completes "its guest agent cannot".
    pub fn ability(self) -> &'static str {
        match self {
            Self::Reseed => "reseed random numbers",
            Self::FileMemory => "measure the memory that files take",
            Self::ExitSignal => "report the signal that ended a job",
            Self::Identity => "act as another user or in another workdir",
            Self::Mounts => "have mounts or volumes",
            Self::Trust => "have secrets",
            Self::ProjectChanges => "tell what has changed of an upload",
            Self::Programmatic => "serve E2B's calls",
            Self::Observe => "wait for a job's output",
            Self::Unknown => "do this",
        }
    }
}

impl AgentRequest {
    /// What a guest agent must have listed to be sent this.
    pub fn required_feature(&self) -> Option<Feature> {
        match self {
            Self::Reseed => Some(Feature::Reseed),
            Self::FileMemory => Some(Feature::FileMemory),
            Self::Trust { .. } => Some(Feature::Trust),
            Self::Mount { .. } => Some(Feature::Mounts),
            Self::Get { source: Source::Changes(_) }
            | Self::Put { target: Target::Baseline { .. }, .. } => Some(Feature::ProjectChanges),
            Self::Observe(_) => Some(Feature::Observe),
            Self::Run { view, .. } | Self::Read { view, .. } if view.until_output => {
                Some(Feature::Observe)
            }
            Self::Run { job, .. } if job.work.is_programmatic() => Some(Feature::Programmatic),
            Self::Detach { .. }
            | Self::Privileged(_)
            | Self::Processes
            | Self::Contexts
            | Self::CloseContext { .. }
            | Self::Operate { .. }
            | Self::Watch(_)
            | Self::Unwatch { .. } => Some(Feature::Programmatic),
            Self::As(_, request) => request.required_feature().or(Some(Feature::Identity)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored checkpoints hold guest agents that know these names, and no others.
    const RELEASED: &str = "hello configure run read drain control cancel jobs free_memory \
        read_lines edit list put push get pull abandon freeze thaw hasten activity furnish tunnel \
        warm feed resize";

    #[test]
    fn requests_keep_the_names_that_released_guest_agents_know() {
        // The error lists every request's name.
        let names = serde_json::from_str::<AgentRequest>(r#"{"?": null}"#).unwrap_err().to_string();
        for name in RELEASED.split(' ') {
            assert!(names.contains(&format!("`{name}`")), "{name} is not in: {names}");
        }
    }
}
