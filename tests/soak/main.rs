//! Many clients of several owners use every tool for a while, amid hogs, crashes and a full disk.
//!
//! `CRYOBOX_TEST_SOAK` sets the minutes, and `CRYOBOX_TEST_SEED` the seed. The time is cut into
//! rounds. Each ends with its clients clearing up, so that what the daemon then holds can be
//! compared. This is a program of its own so that no other test runs beside it.

#[allow(dead_code, unused_imports, reason = "the other tests use the rest")]
#[path = "../support/mod.rs"]
mod support;

mod actions;
mod faults;
mod full_disk;
mod model;
mod owner;
mod stats;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use owner::Owner;
use stats::Stats;
use support::*;
use worker::Worker;

const CLIENTS: usize = 32;
const LONGEST_ROUND: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const DISK_MB: u64 = 6000;
/// The allocator's luck, which does not grow with the calls.
const MEMORY_SLACK_MB: u64 = 16;
/// A little more than the daemon takes to give back the memory that it has freed.
const STILL: Duration = Duration::from_secs(6);
/// For each instance in the pool, which may be fuller after one round than after another.
const DESCRIPTORS_EACH: usize = 12;

/// What the clients of a round share.
struct Shared<'a> {
    daemon: &'a Daemon,
    stats: &'a Stats,
    over: AtomicBool,
}

impl Shared<'_> {
    /// Returns false, at once, if the round is over.
    fn wait(&self, time: Duration) -> bool {
        let until = Instant::now() + time;
        while !self.over.load(Ordering::Relaxed) && Instant::now() < until {
            std::thread::sleep(until.saturating_duration_since(Instant::now()).min(POLL_INTERVAL));
        }
        !self.over.load(Ordering::Relaxed)
    }
}

/// What the daemon holds between rounds.
#[derive(Debug)]
struct Resources {
    memory_mb: u64,
    descriptors: usize,
    pool: usize,
}

#[test]
#[ignore = "slow"]
fn nothing_is_lost_leaked_or_starved_under_a_mix_of_everything() {
    let time = Duration::from_secs(60 * setting("CRYOBOX_TEST_SOAK", 1));
    let rounds = time.div_duration_f64(LONGEST_ROUND).ceil().max(2.0) as u32;
    let config =
        &format!("hibernate_after = 8\nsocket_group = '{}'\n{}", owner::GROUP, Web::CONFIG);
    let daemon = Daemon::with(Setup {
        config,
        warm: true,
        disk_mb: Some(DISK_MB),
        own_images: true,
        ..Setup::default()
    });
    ["base", "python"].into_iter().for_each(|image| daemon.link_image(image));
    daemon.expect_errors();
    let (owners, stats) = (Owner::all(&daemon), Stats::default());
    let mut history: Vec<Resources> = Vec::new();
    for round in 0..rounds {
        let shared = Shared { daemon: &daemon, stats: &stats, over: false.into() };
        run_round(&shared, &owners, round, time / rounds);
        owners.iter().for_each(|owner| owner.clear_up(&daemon));
        history.push(resources(&daemon));
        println!("after round {round}: {:?}", history[round as usize]);
    }
    println!("the daemon's peak: {} MiB", daemon.peak_mb());
    let first = &history[0];
    for later in &history {
        let allowed = first.descriptors + DESCRIPTORS_EACH * later.pool.saturating_sub(first.pool);
        assert!(later.descriptors <= allowed, "{later:?} after {first:?}");
        assert!(later.memory_mb <= first.memory_mb + MEMORY_SLACK_MB, "{later:?} after {first:?}");
    }
    stats.check(&daemon.client());
}

fn run_round(shared: &Shared, owners: &[Owner], round: u32, length: Duration) {
    let seed = setting("CRYOBOX_TEST_SEED", 1) * 1_000_000 + u64::from(round) * 1000;
    std::thread::scope(|scope| {
        let work = |index: usize| {
            let owner = &owners[index % owners.len()];
            scope.spawn(move || Worker::new(shared, owner, index, seed).work())
        };
        let mut threads: Vec<_> = (0..CLIENTS).map(work).collect();
        threads.push(scope.spawn(|| full_disk::work(shared, round, length)));
        // On a slow machine, a round lasts until every action has had its turn.
        let since = Instant::now();
        while !threads.iter().any(|thread| thread.is_finished())
            && (since.elapsed() < length
                || !shared.stats.has_seen_all() && since.elapsed() < length + PATIENCE)
        {
            std::thread::sleep(POLL_INTERVAL);
        }
        shared.over.store(true, Ordering::Relaxed);
    });
}

/// Waits until the pool has been filled.
fn resources(daemon: &Daemon) -> Resources {
    let mut last = (Vec::new(), Instant::now());
    eventually("only the pool is left, and stands still", || {
        let names = daemon.stored("sandboxes");
        if names != last.0
            || !names.iter().all(|it| daemon.sentry(it).is_some_and(host::is_stopped))
        {
            last = (names, Instant::now());
        }
        last.1.elapsed() > STILL
    });
    Resources {
        memory_mb: host::status(daemon.pid(), "RssAnon").parse::<u64>().unwrap() >> 10,
        descriptors: host::descriptors(daemon.pid()),
        pool: last.0.len(),
    }
}
