//! A sandbox, as results show it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::network::{Exposed, Network};
use super::outcome::RunStatus;
use crate::service::{self, Description, EndReason, MountSource};

#[derive(Serialize, JsonSchema)]
pub struct Sandbox {
    /// What the other tools take.
    sandbox_id: String,
    /// The name that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_name: Option<String>,
    /// Any call resumes a paused sandbox, or wakes a hibernated one, with its state intact.
    state: State,
    /// The image that it started from.
    image: String,
    /// The snapshot that it is a copy of, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    from_snapshot: Option<String>,
    /// Whom its calls act as, unless they give a user.
    user: String,
    /// The workdir that it was given, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    workdir: Option<String>,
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
    network: Network,
    /// With "allowlist": the hosts that it may reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    allow_hosts: Vec<String>,
    /// The hosts that it may not reach.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    deny_hosts: Vec<String>,
    /// The ports that exposePort forwards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ports: Vec<Exposed>,
    /// Its host folders and volumes. Snapshots do not hold what is in them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<Mount>,
    /// The secrets that it may use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    secrets: Vec<String>,
    /// Its labels.
    metadata: BTreeMap<String, String>,
    /// In unix seconds.
    created_at: i64,
    /// When it ends, or ended, in unix seconds. Absent if it lasts until it is killed.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<i64>,
    /// Runs in progress, and runs that left a process behind.
    jobs: Vec<Job>,
    /// When it was last saved to disk, in unix seconds. A crash may lose what came after.
    #[serde(skip_serializing_if = "Option::is_none")]
    saved_at: Option<i64>,
    /// In a cluster: the host that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    /// In a cluster: if its host is lost, it goes back to this time, in unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    uploaded_at: Option<i64>,
    /// Present after a crash: the sandbox is as it was at this time, in unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    rolled_back_to: Option<i64>,
    /// Why it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    end_reason: Option<Reason>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Paused,
    Hibernated,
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
    /// Its command or code on one line, without the middle if long.
    summary: String,
    /// Other than running if only processes that it left behind remain.
    status: RunStatus,
    /// In unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<i64>,
}

#[derive(Serialize, JsonSchema)]
struct Mount {
    /// Where it is in the sandbox.
    path: String,
    /// For a host folder: where it is on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    host_path: Option<String>,
    /// For a volume: its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    volume: Option<String>,
    /// Whether all writes to it fail.
    read_only: bool,
    /// Up to 20 of the paths in it that are read-only, since the host would run what is in them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    protected: Vec<String>,
}

impl From<service::Mount> for Mount {
    fn from(
        service::Mount { path, source, read_only, protected, protected_later, .. }: service::Mount,
    ) -> Self {
        let (host_path, volume) = match source {
            MountSource::Host(path) => (Some(path.display().to_string()), None),
            MountSource::Volume(name) => (None, Some(name)),
            MountSource::Detached => (None, None),
        };
        let protected = protected.iter().chain(&protected_later).take(20);
        let protected = protected.map(|path| path.display().to_string()).collect();
        Self { path, host_path, volume, read_only, protected }
    }
}

impl From<Description> for Sandbox {
    fn from(Description { record, state, jobs, usage, expires_at }: Description) -> Self {
        let ending = record.ending.as_ref();
        let holding = record.holding.filter(|_| ending.is_none()).unwrap_or_default();
        Self {
            host: Some(holding.host).filter(|name| !name.is_empty()),
            uploaded_at: holding.uploaded_at.map(|time| time.as_second()),
            expires_at: expires_at.map(|time| time.as_second()),
            end_reason: ending.map(|ending| match ending.reason {
                EndReason::Killed => Reason::Killed,
                EndReason::Expired => Reason::Expired,
                EndReason::Crashed => Reason::Crashed,
            }),
            state: match state {
                service::State::Running => State::Running,
                service::State::Paused => State::Paused,
                service::State::Hibernated => State::Hibernated,
                service::State::Ended => State::Ended,
            },
            jobs: jobs
                .into_iter()
                .map(|job| Job {
                    job_id: job.id,
                    summary: job.summary,
                    status: job.status.into(),
                    started_at: job.started_at,
                })
                .collect(),
            saved_at: record.checkpoint.map(|checkpoint| checkpoint.at.as_second()),
            rolled_back_to: record.rollback.and_then(|it| Some(it.files_to()?.as_second())),
            sandbox_id: record.id,
            sandbox_name: record.name,
            from_snapshot: record.from_snapshot,
            image: record.config.image,
            user: record.config.identity.user.unwrap_or("root".into()),
            workdir: record.config.identity.workdir,
            languages: record.config.languages,
            cpus: record.config.cpus,
            memory_mb: record.config.memory_mb,
            disk_mb: record.config.disk_mb,
            memory_used_mb: usage.map_or(0, |usage| usage.memory_bytes >> 20),
            disk_used_mb: usage.map_or(0, |usage| usage.disk_bytes >> 20),
            cpu_seconds: usage.map(|usage| (usage.cpu_seconds * 100.0).round() / 100.0),
            network: record.config.network.into(),
            allow_hosts: record.config.allow_hosts,
            deny_hosts: record.config.deny_hosts,
            ports: record
                .ports
                .into_iter()
                .map(|(port, host)| Exposed::new(port, Some(host)))
                .collect(),
            mounts: record.config.mounts.into_iter().map(Mount::from).collect(),
            secrets: record.config.secrets,
            metadata: record.metadata,
            created_at: record.created_at.as_second(),
        }
    }
}
