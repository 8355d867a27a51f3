//! What is remembered of builds. It is in memory: only what a build has made outlives the daemon.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::service::{self, BuildEvent, BuildPhase, Code, Launch, Owner, TemplateFiles};

/// These two are for each owner.
const MAX_UNFINISHED: usize = 256;
const MAX_FINISHED: usize = 100;
/// For the uploads between asking for a build and starting it.
pub const WAITING_LIMIT: SignedDuration = SignedDuration::from_hours(6);
const MAX_LOG_LINES: usize = 10_000;
const MAX_LOG_BYTES: usize = 1 << 20;
const MAX_LINE_BYTES: usize = 4096;
const TAIL_LINES: usize = 10;

/// Each owner's, from the oldest on.
#[derive(Default)]
pub struct Builds(Mutex<HashMap<Owner, Vec<Arc<Build>>>>);

pub struct Build {
    pub template: String,
    pub tags: Vec<String>,
    pub launch: Launch,
    pub state: Mutex<BuildState>,
}

#[derive(Default)]
pub struct BuildState {
    pub status: Status,
    pub phase: BuildPhase,
    pub finished_at: Option<Timestamp>,
    /// By their hashes. The cache might let them go before the build starts.
    pub files: HashMap<String, TemplateFiles>,
    pub log: Vec<Line>,
    log_bytes: usize,
    unended_line: Vec<u8>,
    /// The last lines of this phase, even if the log is full.
    tail: VecDeque<String>,
}

#[derive(Clone, Default, PartialEq)]
pub enum Status {
    #[default]
    Waiting,
    Building,
    Ready,
    Failed(String),
}

pub struct Line {
    pub at: Timestamp,
    pub phase: BuildPhase,
    pub is_error: bool,
    pub text: String,
}

impl Builds {
    pub fn add(&self, owner: Owner, build: Build) -> service::Result<()> {
        let mut table = self.0.lock();
        let builds = table.entry(owner).or_default();
        builds.retain(|it| !it.is_abandoned());
        let mut finished = builds.iter().filter(|it| it.is_finished()).count();
        if builds.len() - finished >= MAX_UNFINISHED {
            let most = format!("you have {MAX_UNFINISHED} unfinished builds; wait for one");
            return Err(Code::Unavailable.because(most));
        }
        builds.retain(|it| {
            let is_surplus = finished > MAX_FINISHED && it.is_finished();
            finished -= usize::from(is_surplus);
            !is_surplus
        });
        builds.push(build.into());
        Ok(())
    }

    pub fn all_of(&self, owner: &Owner) -> Vec<Arc<Build>> {
        self.0.lock().get(owner).cloned().unwrap_or_default()
    }

    pub fn of(&self, owner: &Owner, template: &str) -> Vec<Arc<Build>> {
        let table = self.0.lock();
        table
            .get(owner)
            .into_iter()
            .flatten()
            .filter(|it| it.template == template)
            .cloned()
            .collect()
    }

    pub fn get(&self, owner: &Owner, template: &str, id: &str) -> Option<Arc<Build>> {
        self.of(owner, template).into_iter().find(|it| it.launch.build == id)
    }
}

impl Build {
    fn is_finished(&self) -> bool {
        self.state.lock().finished_at.is_some()
    }

    fn is_abandoned(&self) -> bool {
        self.state.lock().status == Status::Waiting
            && self.launch.created_at.duration_until(Timestamp::now()) > WAITING_LIMIT
    }
}

impl BuildState {
    pub fn observe(&mut self, event: BuildEvent) {
        match event {
            BuildEvent::Begins(phase) => {
                self.end_line();
                (self.phase, self.tail) = (phase, VecDeque::new());
            }
            BuildEvent::Output(bytes) => {
                for part in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
                    let room = MAX_LINE_BYTES - self.unended_line.len();
                    self.unended_line.extend(part.iter().take(room));
                    if part.ends_with(b"\n") || part.ends_with(b"\r") {
                        self.end_line();
                    }
                }
            }
        }
    }

    /// The SDKs show only a failure's cause, so that gets the last of the output.
    pub fn finish(&mut self, failure: Option<String>) {
        self.end_line();
        self.status = match failure {
            None => Status::Ready,
            Some(cause) => {
                self.add(cause.clone(), true);
                Status::Failed(self.tail.drain(..).fold(cause, |all, line| all + "\n  " + &line))
            }
        };
        (self.finished_at, self.files) = (Some(Timestamp::now()), HashMap::new());
    }

    fn end_line(&mut self) {
        let bytes = std::mem::take(&mut self.unended_line);
        let text = String::from_utf8_lossy(bytes.trim_ascii_end()).into_owned();
        if text.is_empty() {
            return;
        }
        self.tail.push_back(text.clone());
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
        if !self.is_full() {
            self.add(text, false);
            if self.is_full() {
                self.add("the log is full, so the rest of the output is left out".into(), false);
            }
        }
    }

    fn is_full(&self) -> bool {
        self.log.len() >= MAX_LOG_LINES || self.log_bytes >= MAX_LOG_BYTES
    }

    fn add(&mut self, text: String, is_error: bool) {
        self.log_bytes += text.len();
        self.log.push(Line { at: Timestamp::now(), phase: self.phase, is_error, text });
    }
}

impl Status {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Failed(_) => "error",
        }
    }
}
