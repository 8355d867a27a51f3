//! Chooses hosts. Each host does so by itself, from the others' last heartbeats and from what it
//! has sent them since.

use std::sync::atomic::Ordering;

use super::Member;
use super::hosts::{Load, Profile, tag};
use crate::engine::MIN_FREE_MB;

/// Costs are in sandboxes that are awake for each core. So a host that lacks the image or snapshot
/// is chosen once those that have it are this much busier.
const FETCH_COST: f64 = 2.0;
/// Each call to a sandbox on another host takes a hop more.
const HOP_COST: f64 = 1.0;
/// For a host whose memory is all in use.
const MEMORY_COST: f64 = 4.0;

#[derive(Clone, Default)]
pub(super) struct Needs {
    /// The image's digest, or the snapshot's id.
    pub source: String,
    pub memory_mb: u64,
}

/// The smaller, the better.
#[derive(PartialEq, PartialOrd)]
struct Rank {
    is_draining: bool,
    is_silent: bool,
    is_full: bool,
    cost: f64,
}

fn rank((profile, load): (&Profile, &Load), needs: &Needs, has_source: bool) -> Rank {
    let used = 1.0 - load.free_memory_mb as f64 / profile.memory_mb.max(1) as f64;
    Rank {
        is_draining: load.is_draining,
        is_silent: false,
        is_full: load.free_memory_mb < needs.memory_mb + MIN_FREE_MB
            || load.free_disk_mb < MIN_FREE_MB,
        cost: load.awake as f64 / profile.cpus.max(1) as f64
            + used * MEMORY_COST
            + if has_source { 0.0 } else { FETCH_COST },
    }
}

impl Member {
    /// Every live host, the best first.
    pub(super) fn candidates(&self, needs: &Needs) -> Vec<String> {
        self.ranked(needs, 0).into_iter().map(|(_, id)| id).collect()
    }

    /// Whether a host other than this one takes new sandboxes, and has room for such a one.
    pub(super) fn has_room_elsewhere(&self, needs: &Needs) -> bool {
        let is_fit = |rank: &Rank| !rank.is_draining && !rank.is_silent && !rank.is_full;
        self.ranked(needs, 0).iter().any(|(rank, id)| *id != self.host_id && is_fit(rank))
    }

    /// How many of `count` new sandboxes each host is to get.
    pub(super) fn spread(
        &self,
        needs: &Needs,
        count: usize,
        shunned: &[String],
    ) -> Vec<(String, usize)> {
        let mut shares = Vec::<(String, usize)>::new();
        for _ in 0..count {
            let own = shares.iter().find(|it| it.0 == self.host_id).map_or(0, |it| it.1);
            let mut ranked = self.ranked(needs, own).into_iter();
            let Some((_, id)) =
                ranked.find(|(rank, id)| !rank.is_draining && !shunned.contains(id))
            else {
                break;
            };
            self.note_placed(&id, needs);
            match shares.iter_mut().find(|it| it.0 == id) {
                Some(share) => share.1 += 1,
                None => shares.push((id, 1)),
            }
        }
        shares
    }

    /// It counts until that host's next heartbeat is read.
    pub(super) fn note_placed(&self, host: &str, needs: &Needs) {
        if let Some(host) = self.view.write().hosts.get_mut(host) {
            host.load.awake += 1;
            host.load.free_memory_mb = host.load.free_memory_mb.saturating_sub(needs.memory_mb);
            if !host.load.cached.contains(&tag(&needs.source)) {
                host.load.cached.push(tag(&needs.source));
            }
        }
    }

    /// `planned` more are about to start on this host.
    fn ranked(&self, needs: &Needs, planned: usize) -> Vec<(Rank, String)> {
        let Ok(engine) = self.engine() else { return Vec::new() };
        let is_here = engine.snapshots.table.lock().contains_key(&needs.source)
            || self.image_uses.lock().contains_key(&needs.source);
        let view = self.view.read();
        let (profile, measured) = &view.own;
        let own = Load {
            is_draining: self.is_draining.load(Ordering::SeqCst),
            awake: engine.sandboxes.count_active() + planned,
            free_memory_mb: measured
                .free_memory_mb
                .saturating_sub(planned as u64 * needs.memory_mb),
            free_disk_mb: measured.free_disk_mb,
            ..Load::default()
        };
        let mut ranked = vec![(rank((profile, &own), needs, is_here), self.host_id.clone())];
        for host in view.hosts.values().filter(|it| it.is_live && it.id != self.host_id) {
            let has_source = host.load.cached.contains(&tag(&needs.source));
            let mut rank = rank((&host.profile, &host.load), needs, has_source);
            rank.cost += HOP_COST;
            rank.is_silent =
                view.silent.get(&host.id).is_some_and(|at| at.elapsed() < self.lease.length / 2);
            ranked.push((rank, host.id.clone()));
        }
        ranked.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(std::cmp::Ordering::Equal));
        ranked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_comes_first_and_a_cached_source_outweighs_only_so_much_load() {
        let mut profile = Profile::default();
        (profile.cpus, profile.memory_mb) = (4, 16_000);
        let of = |awake, free_memory_mb, has_source| {
            let mut load = Load::default();
            (load.awake, load.free_memory_mb, load.free_disk_mb) = (awake, free_memory_mb, 9000);
            rank((&profile, &load), &Needs { memory_mb: 1000, ..Needs::default() }, has_source)
        };
        assert!(of(7, 8000, true) < of(0, 8000, false) && of(0, 8000, false) < of(9, 8000, true));
        assert!(of(500, 1300, false) < of(0, 1200, true));
        assert!(of(1, 15_000, true) < of(0, 2000, true));
    }
}
