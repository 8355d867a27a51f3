//! A timeline's entries, hosts and pictures, and their bounds.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::entry::{Contact, Entry};

const MAX_ENTRIES: usize = 1000;
pub const MAX_TEXT_BYTES: usize = 2 << 20;
const MAX_HOSTS: usize = 200;
pub const MAX_PICTURE_BYTES: usize = 1 << 20;
const MAX_PICTURES: usize = 50;
const MAX_PICTURES_BYTES: u64 = 4 << 20;

/// A timeline as a caller sees it, oldest first.
#[derive(Serialize, Deserialize)]
pub struct History {
    pub entries: Vec<Entry>,
    pub hosts: Vec<Contact>,
    /// Each name is a job's id, a dot and a number.
    pub pictures: Vec<String>,
}

/// All of a timeline, or the part that has yet to be written.
#[derive(Clone, Default)]
pub struct Contents {
    entries: BTreeMap<u64, Entry>,
    bytes: usize,
    pub hosts: Vec<Contact>,
    /// Only those that have no file yet.
    pub pictures: Vec<(String, Arc<[u8]>)>,
}

impl Contents {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// In place of any earlier state of it. The oldest that are not live make room.
    pub fn add_entry(&mut self, entry: Entry) {
        let size = |entry: &Entry| if entry.is_live() { 0 } else { entry.size() };
        self.bytes += size(&entry);
        self.bytes -= self.entries.insert(entry.id, entry).as_ref().map_or(0, size);
        while self.entries.len() > MAX_ENTRIES || self.bytes > MAX_TEXT_BYTES {
            let oldest = self.entries().find(|it| !it.is_live()).or(self.entries().next());
            let oldest = oldest.map(|it| it.id);
            self.bytes -= oldest.and_then(|id| self.entries.remove(&id)).as_ref().map_or(0, size);
        }
    }

    /// Adds to the host's count. Returns whether it is new here, or has another verdict.
    pub fn add_contact(&mut self, mut contact: Contact) -> bool {
        let known = self.hosts.iter().position(|it| it.host == contact.host);
        let known = known.map(|at| self.hosts.remove(at)).filter(|it| it.denial == contact.denial);
        contact.count += known.as_ref().map_or(0, |it| it.count);
        self.hosts.push(contact);
        self.hosts.drain(..self.hosts.len().saturating_sub(MAX_HOSTS));
        known.is_none()
    }

    pub fn has_room_for_hosts(&self) -> bool {
        self.hosts.len() < MAX_HOSTS
    }

    pub fn add_picture(&mut self, name: String, bytes: Arc<[u8]>) {
        self.pictures.retain(|(other, _)| *other != name);
        self.pictures.push((name, bytes));
        let sizes: Vec<_> = self.pictures.iter().map(|it| it.1.len() as u64).collect();
        self.pictures.drain(..excess_pictures(&sizes));
    }

    pub fn merge(&mut self, later: Self) {
        later.entries.into_values().for_each(|entry| self.add_entry(entry));
        for contact in later.hosts {
            self.add_contact(contact);
        }
        later.pictures.into_iter().for_each(|(name, bytes)| self.add_picture(name, bytes));
    }

    /// `pictures` are those that have files.
    pub fn into_history(self, mut pictures: Vec<String>) -> History {
        pictures.retain(|name| self.pictures.iter().all(|it| it.0 != *name));
        pictures.extend(self.pictures.into_iter().map(|it| it.0));
        History { entries: self.entries.into_values().collect(), hosts: self.hosts, pictures }
    }
}

/// How many of the pictures with these sizes must go, from the oldest on.
pub fn excess_pictures(sizes: &[u64]) -> usize {
    let totals = sizes.iter().rev().scan(0, |total, size| {
        *total += size;
        Some(*total)
    });
    sizes.len() - totals.take(MAX_PICTURES).take_while(|&sum| sum <= MAX_PICTURES_BYTES).count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::timeline::JobEntry;

    #[test]
    fn the_oldest_entries_go_first_and_a_live_one_last() {
        let entry = |id, is_live, code: &str| Entry {
            id,
            action: "run".into(),
            detail: String::new(),
            job: Some(JobEntry { is_live, code: code.into(), ..JobEntry::default() }),
        };
        for (code, most) in [(String::new(), MAX_ENTRIES), ("x".repeat(100_000), 21)] {
            let mut contents = Contents::default();
            (0..2000).for_each(|id| contents.add_entry(entry(id, id == 0, &code)));
            let ids: Vec<_> = contents.entries().map(|it| it.id).collect();
            assert_eq!((ids.len(), ids[0], ids[1]), (most, 0, 2001 - most as u64));
        }
    }

    #[test]
    fn pictures_are_bounded_by_count_and_by_size() {
        assert_eq!(excess_pictures(&[1; 60]), 10);
        assert_eq!(excess_pictures(&[1 << 20; 6]), 2);
    }
}
