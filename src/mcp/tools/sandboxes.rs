//! Tools that make, list and end sandboxes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::outcome::RunStatus;
use super::{Caller, Effect, Tool};
use crate::engine::{self, Code, Description, Filter, NewSandbox, Result};
use crate::store::EndReason;
use crate::wire::Envs;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    None,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CreateSandbox {
    /// Seconds until the sandbox is destroyed with its files, whatever it is doing. Default: it
    /// ends 24 hours after its last use.
    #[schemars(range(min = 0))]
    max_alive_time: Option<f64>,
    /// Environment variables for everything that runs in the sandbox. Their values are never shown
    /// again.
    envs: Envs,
    /// Labels of your own, to find or kill the sandbox by later.
    metadata: BTreeMap<String, String>,
    /// A name that works wherever a sandbox_id does. It need not be unique.
    sandbox_name: Option<String>,
    /// If a live sandbox has this sandbox_name, return it unchanged instead of making another.
    reuse: bool,
    /// The root file system, which decides the languages: "full" has them all; others are "python",
    /// "node", "r", "java", "go", "rust" and "base". listImages shows which are installed. Default:
    /// "full", or else "python".
    image: Option<String>,
    /// CPU limit, in cores. Default 2.
    #[schemars(range(min = 0.1))]
    cpus: Option<f64>,
    /// Memory limit, in MiB. Default 2048.
    #[schemars(range(min = 128))]
    memory_mb: Option<u64>,
    /// Space for the files that the sandbox writes, in MiB. Default 10240.
    #[schemars(range(min = 16))]
    disk_mb: Option<u64>,
    /// Network access. With "none", only the sandbox's own localhost is reachable.
    #[serde(rename = "network")]
    _network: Option<Network>,
}

#[derive(Serialize, JsonSchema)]
pub struct Created {
    #[serde(flatten)]
    sandbox: Sandbox,
    /// False if reuse found an existing sandbox.
    created: bool,
}

impl Tool for CreateSandbox {
    const NAME: &str = "createSandbox";
    const TITLE: &str = "Create a sandbox";
    const DESCRIPTION: &str = "\
        Create an isolated Linux sandbox whose files, variables and processes last between \
        calls. Use it once at the start of work that has several steps, then pass its sandbox_id \
        to runCode, runCommand and the file tools; for one snippet, use directRunCode instead. \
        Code runs as root in /home/user, with no network. The sandbox pauses by itself when idle \
        and any call resumes it. Returns the sandbox, with its sandbox_id, languages and expiry.";
    const EFFECT: Effect = Effect::Adds;
    type Output = Created;

    async fn call(self, caller: &Caller<'_>) -> Result<Created> {
        let new = NewSandbox {
            name: self.sandbox_name,
            reuse: self.reuse,
            metadata: self.metadata,
            envs: self.envs,
            max_alive_time: self.max_alive_time,
            image: self.image,
            language: None,
            cpus: self.cpus,
            memory_mb: self.memory_mb,
            disk_mb: self.disk_mb,
        };
        let (sandbox, created) = caller.engine.create(caller.owner, new, caller.cancel).await?;
        Ok(Created { sandbox: sandbox.into(), created })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListSandboxes {
    /// Show only this sandbox, even if it has ended.
    sandbox_id: Option<String>,
    /// Show only sandboxes with this name.
    sandbox_name: Option<String>,
    /// Show only sandboxes that have all of these labels.
    metadata: BTreeMap<String, String>,
    /// The next_cursor of the previous page.
    cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Listed {
    /// Up to 50 sandboxes.
    sandboxes: Vec<Sandbox>,
    /// Present if there are more; pass it as cursor.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

impl Tool for ListSandboxes {
    const NAME: &str = "listSandboxes";
    const TITLE: &str = "List sandboxes";
    const DESCRIPTION: &str = "\
        List your live sandboxes, without waking any. Use it to find a sandbox from an earlier \
        conversation, to see which jobs are still running, or, with sandbox_id, to learn why one \
        ended. It does not show files; use listSandboxFiles for that. Returns each sandbox's id, \
        name, state, limits, expiry and live jobs, a page at a time.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Listed;

    async fn call(self, caller: &Caller<'_>) -> Result<Listed> {
        let filter = Filter { name: self.sandbox_name, metadata: self.metadata };
        let page = caller
            .engine
            .list(caller.owner, self.sandbox_id.as_deref(), filter, self.cursor.as_deref())
            .await?;
        Ok(Listed {
            sandboxes: page.sandboxes.into_iter().map(Sandbox::from).collect(),
            next_cursor: page.next_cursor,
        })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KillSandbox {
    /// The id or name of the sandbox to destroy.
    sandbox_id: Option<String>,
    /// Instead of sandbox_id: destroy every sandbox of yours that has all of these labels.
    metadata: BTreeMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Killed {
    /// The ids of the sandboxes that were destroyed.
    killed: Vec<String>,
}

impl Tool for KillSandbox {
    const NAME: &str = "killSandbox";
    const TITLE: &str = "Destroy a sandbox";
    const DESCRIPTION: &str = "\
        Destroy a sandbox for good, with its files, variables and processes. Use it when the \
        work is over and you have saved what you need with downloadSandboxFiles. To stop just \
        one running command or cell, use controlJob instead. Give either sandbox_id or metadata. \
        Returns the ids destroyed.";
    const EFFECT: Effect = Effect::Replaces;
    type Output = Killed;

    async fn call(self, caller: &Caller<'_>) -> Result<Killed> {
        let killed = match (self.sandbox_id, self.metadata) {
            (Some(id), metadata) if metadata.is_empty() => {
                caller.engine.kill(caller.owner, &id).await?
            }
            (None, metadata) if !metadata.is_empty() => {
                caller.engine.kill_matching(caller.owner, &Filter { name: None, metadata }).await
            }
            _ => {
                return Err(Code::InvalidArgument
                    .because("give either sandbox_id or a non-empty metadata, and not both"));
            }
        };
        Ok(Killed { killed })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Sandbox {
    /// What the other tools take.
    sandbox_id: String,
    /// The name that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_name: Option<String>,
    /// Any call resumes a paused sandbox.
    state: State,
    /// The image that it started from.
    image: String,
    /// What runCode can run in it.
    languages: Vec<String>,
    /// CPU limit, in cores.
    cpus: f64,
    /// Memory limit, in MiB.
    memory_mb: u64,
    /// Disk limit, in MiB.
    disk_mb: u64,
    /// The memory that it uses now, in MiB.
    memory_used_mb: u64,
    /// The disk that it uses now, in MiB.
    disk_used_mb: u64,
    /// The CPU time that it has used, unless it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_seconds: Option<f64>,
    /// Its network access.
    network: String,
    /// Its labels.
    metadata: BTreeMap<String, String>,
    /// In unix seconds.
    created_at: i64,
    /// When it ends, or ended, in unix seconds. Without max_alive_time, each use puts this off.
    expires_at: i64,
    /// Runs in progress, and runs that left a process behind.
    jobs: Vec<Job>,
    /// Why it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    end_reason: Option<Reason>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Paused,
    Ended,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Reason {
    Killed,
    Expired,
    Crashed,
}

#[derive(Serialize, JsonSchema)]
struct Job {
    /// What readJob and controlJob take.
    job_id: String,
    /// The start of its command or code.
    summary: String,
    /// Other than running if only processes that it left behind remain.
    status: RunStatus,
}

impl From<Description> for Sandbox {
    fn from(Description { record, state, jobs, usage }: Description) -> Self {
        let ending = record.ending.as_ref();
        Self {
            expires_at: ending.map_or(engine::expires_at(&record), |ending| ending.at).as_second(),
            end_reason: ending.map(|ending| match ending.reason {
                EndReason::Killed => Reason::Killed,
                EndReason::Expired => Reason::Expired,
                EndReason::Crashed => Reason::Crashed,
            }),
            state: match state {
                engine::State::Running => State::Running,
                engine::State::Paused => State::Paused,
                engine::State::Ended => State::Ended,
            },
            jobs: jobs
                .into_iter()
                .map(|job| Job { job_id: job.id, summary: job.summary, status: job.status.into() })
                .collect(),
            sandbox_id: record.id,
            sandbox_name: record.name,
            image: record.image,
            languages: record.languages,
            cpus: record.cpus,
            memory_mb: record.memory_mb,
            disk_mb: record.disk_mb,
            memory_used_mb: usage.map_or(0, |usage| usage.memory_bytes >> 20),
            disk_used_mb: usage.map_or(0, |usage| usage.disk_bytes >> 20),
            cpu_seconds: usage.map(|usage| (usage.cpu_seconds * 100.0).round() / 100.0),
            network: record.network,
            metadata: record.metadata,
            created_at: record.created_at.as_second(),
        }
    }
}
