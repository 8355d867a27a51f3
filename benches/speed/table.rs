//! Timing, and the rows that report it.

use std::time::{Duration, Instant};

use crate::chart::Bar;

/// Agents leave gaps between calls, in which caches go cold and idle cores go to sleep.
pub const GAP: Duration = Duration::from_millis(100);

pub fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let started = Instant::now();
    let _kept_until_later = work();
    started.elapsed()
}

/// What to compare with, and the target for the ratio of the medians.
pub type Baseline<'a> = (&'a str, Option<f64>);

pub struct Table {
    pub bars: Vec<Bar>,
    pub missed: usize,
}

impl Table {
    pub fn begin() -> Self {
        println!("| Work | Median | p99 | Baseline | Median | Ratio | Target |");
        println!("|---|---|---|---|---|---|---|");
        Self { bars: Vec::new(), missed: 0 }
    }

    /// A round gives our time, and each baseline's. A further twentieth of them warms up.
    pub fn measure<const N: usize>(
        &mut self,
        (work, rounds): (&str, usize),
        baselines: [Baseline; N],
        round: impl FnMut() -> (Duration, [Duration; N]),
    ) {
        let all: Vec<_> = std::iter::repeat_with(round).take(rounds + rounds / 20).collect();
        let counted = || all[rounds / 20..].iter();
        let [median, p99] = [0.5, 0.99].map(|at| quantile(counted().map(|round| round.0), at));
        for (index, (name, target)) in baselines.into_iter().enumerate() {
            let theirs = quantile(counted().map(|round| round.1[index]), 0.5);
            let ours = format!("{work} | {} | {}", milliseconds(median), milliseconds(p99));
            let ours = if index == 0 { &ours } else { " | |" };
            let target = self.verdict(median / theirs, target);
            println!(
                "| {ours} | {name} | {} | {:.3} | {target} |",
                milliseconds(theirs),
                median / theirs
            );
            self.bars.extend((index == 0).then(|| Bar { work: work.into(), ours: median, theirs }));
        }
    }

    /// For a figure that is not a median.
    pub fn compare(
        &mut self,
        (work, ours): (&str, f64),
        (name, theirs): (&str, f64),
        unit: &str,
        most: f64,
    ) {
        let target = self.verdict(ours / theirs, Some(most));
        println!(
            "| {work} | {ours:.1} {unit} | | {name} | {theirs:.1} {unit} | {:.3} | {target} |",
            ours / theirs
        );
    }

    fn verdict(&mut self, ratio: f64, target: Option<f64>) -> String {
        let Some(most) = target else { return String::new() };
        self.missed += usize::from(ratio > most);
        format!("{most}{}", if ratio > most { ", missed" } else { "" })
    }
}

pub fn milliseconds(time: f64) -> String {
    format!("{time:.*} ms", if time < 10.0 { 2 } else { usize::from(time < 100.0) })
}

/// In milliseconds.
pub fn quantile(samples: impl Iterator<Item = Duration>, fraction: f64) -> f64 {
    let mut sorted: Vec<_> = samples.collect();
    sorted.sort();
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize].as_secs_f64() * 1000.0
}
