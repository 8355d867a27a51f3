//! An owner's sandboxes at a glance, with what each uses. It asks nothing of their tasks, so it is
//! quick however many there are, and wakes none.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Description, Engine, Filter, LatestJob, Owner, Sandbox, State};
use crate::runtime::Usage;
use crate::store::Record;
use crate::wire::LiveJob;

/// Over a shorter time, a share of the CPU would be mostly noise.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    /// Words that must all match. `KEY=VALUE` is a label, and any other is a part of the id, the
    /// name, the image or a label.
    pub text: String,
    pub state: Option<State>,
    pub sort: Sort,
    pub offset: usize,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    #[default]
    Created,
    Used,
    Name,
    Cpu,
    Memory,
    Disk,
}

pub struct Overview {
    /// Of those that match the text, in each state.
    pub counts: [(State, usize); 3],
    pub matches: usize,
    pub sandboxes: Vec<Glance>,
}

#[derive(Serialize, Deserialize)]
pub struct Glance {
    pub description: Description,
    /// How many it has used since the last look.
    pub cores: f64,
    pub latest_job: Option<LatestJob>,
}

/// Measures the sandboxes that are awake, and remembers their CPU times for the next look.
#[derive(Default)]
pub struct Sampler {
    taken_at: Option<Instant>,
    samples: HashMap<String, Sample>,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    usage: Usage,
    cores: f64,
}

impl Sampler {
    fn update(&mut self, sandboxes: &[Arc<Sandbox>]) {
        let elapsed = self.taken_at.map(|at| at.elapsed());
        if elapsed.is_some_and(|elapsed| elapsed < SAMPLE_INTERVAL) {
            return;
        }
        let sample = |sandbox: &Arc<Sandbox>| {
            let usage = sandbox.meter()?.usage();
            let cores = self.samples.get(&sandbox.id).zip(elapsed).map(|(before, elapsed)| {
                (usage.cpu_seconds - before.usage.cpu_seconds).max(0.0) / elapsed.as_secs_f64()
            });
            Some((sandbox.id.clone(), Sample { usage, cores: cores.unwrap_or(0.0) }))
        };
        self.samples = sandboxes.iter().filter_map(sample).collect();
        self.taken_at = Some(Instant::now());
    }

    fn of(&self, id: &str) -> Sample {
        self.samples.get(id).copied().unwrap_or_default()
    }
}

impl Engine {
    /// Blocks, for as long as it takes to measure those that are awake.
    pub fn overview(
        &self,
        owner: &Owner,
        (search, limit): (&Search, usize),
        sampler: &mut Sampler,
    ) -> Overview {
        let found = self.search(owner, &search.text);
        sampler.update(&found);
        let state_of = |sandbox: &Arc<Sandbox>| sandbox.status().state;
        let key =
            |sandbox: &Arc<Sandbox>| search.sort.key(&sandbox.record(), sampler.of(&sandbox.id));
        Overview::of(found, (search, limit), state_of, key, |sandbox| {
            self.sampled(&sandbox, sampler)
        })
    }

    /// Blocks, as `overview` does.
    pub fn glance_at_awake(&self, owner: &Owner, sampler: &mut Sampler) -> Vec<Glance> {
        let mut awake = self.sandboxes.active();
        awake.retain(|it| it.owner == *owner && !it.ephemeral);
        self.glance_at(&awake, sampler)
    }

    pub fn glance_at(&self, sandboxes: &[Arc<Sandbox>], sampler: &mut Sampler) -> Vec<Glance> {
        sampler.update(sandboxes);
        sandboxes.iter().map(|sandbox| self.sampled(sandbox, sampler)).collect()
    }

    fn sampled(&self, sandbox: &Sandbox, sampler: &Sampler) -> Glance {
        let stored = Glance::of_stored(sandbox.description(Vec::new(), &self.limits));
        let latest_job = stored.latest_job.or_else(|| sandbox.timeline.latest_job());
        Glance { cores: sampler.of(&sandbox.id).cores, latest_job, ..stored }
    }

    /// The ids of all that match, whatever the offset.
    pub fn search_ids(&self, owner: &Owner, search: &Search) -> Vec<String> {
        let found = self.search(owner, &search.text).into_iter();
        let has_state = |it: &Arc<Sandbox>| search.state.is_none_or(|one| one == it.status().state);
        found.filter(has_state).map(|it| it.id.clone()).collect()
    }

    fn search(&self, owner: &Owner, text: &str) -> Vec<Arc<Sandbox>> {
        let mut found = self.sandboxes.matching(owner, &Filter::default());
        for word in text.split_whitespace() {
            let lower = word.to_lowercase();
            found.retain(|sandbox| matches(&sandbox.record(), word, &lower));
        }
        found
    }
}

impl Glance {
    /// The live jobs of a hibernated one are in its checkpoint.
    pub(super) fn of_stored(description: Description) -> Self {
        let describe = |job: &LiveJob| LatestJob {
            summary: format!("{:.200}", job.summary),
            status: job.status,
        };
        Self { latest_job: description.jobs.last().map(describe), description, cores: 0.0 }
    }
}

impl Overview {
    /// Of sandboxes that have all been looked at already.
    pub fn of_glances(mut all: Vec<Glance>, (search, limit): (&Search, usize)) -> Self {
        for word in search.text.split_whitespace() {
            let lower = word.to_lowercase();
            all.retain(|glance| matches(&glance.description.record, word, &lower));
        }
        let key = |Glance { description, cores, .. }: &Glance| {
            let sample = Sample { usage: description.usage.unwrap_or_default(), cores: *cores };
            search.sort.key(&description.record, sample)
        };
        Self::of(all, (search, limit), |glance| glance.description.state, key, |glance| glance)
    }

    fn of<T>(
        mut found: Vec<T>,
        (search, limit): (&Search, usize),
        state_of: impl Fn(&T) -> State,
        key: impl Fn(&T) -> SortKey,
        glance: impl Fn(T) -> Glance,
    ) -> Self {
        let mut counts = [State::Running, State::Paused, State::Hibernated].map(|it| (it, 0));
        found.retain(|sandbox| {
            let state = state_of(sandbox);
            counts.iter_mut().filter(|it| it.0 == state).for_each(|it| it.1 += 1);
            search.state.is_none_or(|wanted| wanted == state)
        });
        found.sort_by_cached_key(key);
        let matches = found.len();
        let sandboxes = found.into_iter().skip(search.offset).take(limit).map(glance).collect();
        Self { counts, matches, sandboxes }
    }
}

type SortKey = (Reverse<u64>, Option<String>, Reverse<jiff::Timestamp>);

impl Sort {
    fn key(self, record: &Record, Sample { usage, cores }: Sample) -> SortKey {
        let saved = record.checkpoint.as_ref().map_or(0, |it| it.disk_bytes);
        let (size, name) = match self {
            Self::Created => (0, None),
            Self::Used => (record.last_used.as_second() as u64, None),
            Self::Name => (record.name.is_some().into(), record.name.clone()),
            // Among the idle, those that are awake come first.
            Self::Cpu => ((cores * 100.0) as u64 + u64::from(usage.memory_bytes > 0), None),
            Self::Memory => (usage.memory_bytes >> 20, None),
            Self::Disk if usage.memory_bytes == 0 => (saved >> 20, None),
            Self::Disk => (usage.disk_bytes >> 20, None),
        };
        (Reverse(size), name, Reverse(record.created_at))
    }
}

fn matches(record: &Record, word: &str, lower: &str) -> bool {
    if let Some((key, value)) = word.split_once('=')
        && let Some(found) = record.metadata.get(key)
    {
        return value.is_empty() || found == value;
    }
    let labels = record.metadata.iter().flat_map(|(key, value)| [key, value]);
    let mut texts =
        [&record.id, &record.config.image].into_iter().chain(&record.name).chain(labels);
    texts.any(|text| text.to_lowercase().contains(lower))
}
