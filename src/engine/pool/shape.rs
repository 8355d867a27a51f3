//! What the pool holds for one kind of sandbox.

use tokio::time::Instant;

use super::Settings;
use super::demand::Demand;
use crate::engine::Owner;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::runtime::CheckpointFiles;
use crate::store::SandboxConfig;
use crate::wire::{NetworkMode, Note};

/// With less, an interpreter that nobody asked for would take too much of the user's memory.
const MIN_MEMORY_FOR_PYTHON_MB: u64 = 1024;
/// How many are ready of a shape that has had no burst, unless the operator has set a number.
const USUAL_SIZE: usize = 2;

/// What a ready sandbox has in it.
#[derive(Clone, PartialEq)]
pub enum Content {
    /// Its image, and where that fits, a Python with the large libraries imported.
    Libraries,
    /// The same without the libraries, which is less than half as much to restore.
    Interpreter,
    /// A copy of the snapshot with this id.
    Snapshot(String),
}

pub struct Ready {
    /// It is paused.
    pub live: Box<LiveInstance>,
    /// What reseeding a copy had to report.
    pub notes: Vec<Note>,
}

pub struct Shape {
    pub id: u64,
    /// None until somebody uses it.
    pub owner: Option<Owner>,
    pub boot_spec: BootSpec,
    pub content: Content,
    pub is_default: bool,
    pub demand: Demand,
    pub wanted_at: Instant,
    pub template: Option<CheckpointFiles>,
    /// The last two times that one of its templates could not be restored.
    pub rejections: [Option<Instant>; 2],
    /// After a failure, it is not stocked before this.
    pub retry_at: Instant,
    pub ready: Vec<Ready>,
    /// What one ready sandbox takes of the budget.
    pub bytes_each: u64,
}

impl Shape {
    pub fn new(boot_spec: &BootSpec, content: &Content) -> Self {
        let now = Instant::now();
        Self {
            id: rand::random(),
            owner: None,
            // These are one sandbox's own, and must go when that does.
            boot_spec: boot_spec.without_envs(),
            content: content.clone(),
            is_default: false,
            demand: Demand::new(now),
            wanted_at: now,
            template: None,
            rejections: [None; 2],
            retry_at: now,
            ready: Vec::new(),
            bytes_each: boot_spec.restored_bytes(),
        }
    }

    /// Whether the two agree in all that is fixed at boot, and this may serve the owner. Without
    /// `owner`, anybody's matches.
    pub fn matches(&self, boot_spec: &BootSpec, content: &Content, owner: Option<&Owner>) -> bool {
        let fixed = |config: &SandboxConfig| SandboxConfig {
            network: NetworkMode::None,
            allow_hosts: Vec::new(),
            deny_hosts: Vec::new(),
            image: String::new(),
            identity: Default::default(),
            mounts: Vec::new(),
            secrets: Vec::new(),
            injected_headers: Vec::new(),
            public_traffic: false,
            request_host: None,
            ..config.clone()
        };
        let is_open = owner.is_none() || self.owner.as_ref().is_none_or(|it| Some(it) == owner);
        is_open
            && self.content == *content
            && fixed(&self.boot_spec.config) == fixed(&boot_spec.config)
    }

    pub fn snapshot(&self) -> Option<&str> {
        match &self.content {
            Content::Snapshot(id) => Some(id),
            Content::Libraries | Content::Interpreter => None,
        }
    }

    pub fn is_in_demand(&self) -> bool {
        match self.content {
            Content::Snapshot(_) => self.demand.is_lasting(),
            _ => self.is_default || self.demand.is_repeated(),
        }
    }

    /// How many ready sandboxes it has whatever the budget.
    pub fn least(&self, settings: Settings) -> usize {
        if self.content == Content::Libraries { settings.size.unwrap_or(USUAL_SIZE) } else { 0 }
    }

    /// How many it has if the budget allows.
    pub fn most(&self, settings: Settings) -> usize {
        let peak = self.demand.peak(Instant::now());
        match (&self.content, settings.size) {
            (Content::Interpreter, None) => peak,
            (Content::Interpreter, Some(_)) => 0,
            (_, size) => size.unwrap_or(peak.max(USUAL_SIZE)),
        }
    }
}

pub fn starts_python(BootSpec { config, checkpoint, .. }: &BootSpec) -> bool {
    let is_large = config.memory_mb >= MIN_MEMORY_FOR_PYTHON_MB && config.cpus >= 1.0;
    checkpoint.is_none() && is_large && config.languages.iter().any(|it| it == "python")
}
