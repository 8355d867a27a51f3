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
        let mut found = self.search(owner, &search.text);
        let mut counts = [State::Running, State::Paused, State::Hibernated].map(|it| (it, 0));
        sampler.update(&found);
        found.retain(|sandbox| {
            let state = sandbox.status().state;
            counts.iter_mut().filter(|it| it.0 == state).for_each(|it| it.1 += 1);
            search.state.is_none_or(|wanted| wanted == state)
        });
        found.sort_by_cached_key(|sandbox| {
            let (record, Sample { usage, cores }) = (sandbox.record(), sampler.of(&sandbox.id));
            let saved = record.checkpoint.as_ref().map_or(0, |it| it.disk_bytes);
            let (size, name) = match search.sort {
                Sort::Created => (0, None),
                Sort::Used => (record.last_used.as_second() as u64, None),
                Sort::Name => (record.name.is_some().into(), record.name.clone()),
                // Among the idle, those that are awake come first.
                Sort::Cpu => ((cores * 100.0) as u64 + u64::from(usage.memory_bytes > 0), None),
                Sort::Memory => (usage.memory_bytes >> 20, None),
                Sort::Disk if usage.memory_bytes == 0 => (saved >> 20, None),
                Sort::Disk => (usage.disk_bytes >> 20, None),
            };
            (Reverse(size), name, Reverse(record.created_at))
        });
        let shown = found.iter().skip(search.offset).take(limit);
        let sandboxes = shown.map(|sandbox| self.sampled(sandbox, sampler)).collect();
        Overview { counts, matches: found.len(), sandboxes }
    }

    pub fn glance(&self, sandbox: &Arc<Sandbox>, sampler: &mut Sampler) -> Glance {
        sampler.update(std::slice::from_ref(sandbox));
        self.sampled(sandbox, sampler)
    }

    fn sampled(&self, sandbox: &Sandbox, sampler: &Sampler) -> Glance {
        let description = sandbox.description(Vec::new(), &self.limits);
        // The live jobs of a hibernated one are in its checkpoint.
        let saved = description
            .jobs
            .last()
            .map(|job| LatestJob { summary: format!("{:.200}", job.summary), status: job.status });
        let latest_job = saved.or_else(|| sandbox.timeline.latest_job());
        Glance { description, cores: sampler.of(&sandbox.id).cores, latest_job }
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
