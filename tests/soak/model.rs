//! What a sandbox may hold, going only by what its results have said.

use std::collections::BTreeSet;

/// A number in a variable, or in a file. Each write is of a number that is new.
#[derive(Clone, Debug)]
pub struct Place {
    /// One that was acknowledged, and any later ones whose calls failed and may have been done.
    now: BTreeSet<u64>,
    /// What a checkpoint may hold that is no older than the last one that was acknowledged.
    since_saved: BTreeSet<u64>,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub variable: Place,
    pub file: Place,

    /// A result has said that files may be damaged.
    pub is_damaged: bool,
}

impl Place {
    pub fn may_hold(&mut self, number: u64) {
        self.now.insert(number);
        self.since_saved.insert(number);
    }

    pub fn holds(&mut self, number: u64) {
        self.now.clear();
        self.may_hold(number);
    }

    pub fn allows(&self, found: &str) -> bool {
        found.parse().is_ok_and(|number| self.now.contains(&number))
    }
}

impl Model {
    pub fn new() -> Self {
        let place = Place { now: [0].into(), since_saved: [0].into() };
        Self { variable: place.clone(), file: place, is_damaged: false }
    }

    pub fn save(&mut self) {
        for place in [&mut self.variable, &mut self.file] {
            place.since_saved = place.now.clone();
        }
    }

    pub fn roll_back(&mut self, keeps_files: bool) {
        for place in
            [&mut self.variable].into_iter().chain((!keeps_files).then_some(&mut self.file))
        {
            place.now = place.since_saved.clone();
        }
    }
}
