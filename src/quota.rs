//! Shares of the daemon, so that what one party takes is never all that there is.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use crate::locked::Locked;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The bytes of one owner's requests in progress and unread answers.
pub const MAX_MESSAGES_MIB: usize = 512;

/// A semaphore for each party.
pub struct Quotas<Party> {
    each: usize,
    known: Mutex<HashMap<Party, Arc<Semaphore>>>,
}

impl<Party: Clone + Eq + Hash> Quotas<Party> {
    pub fn new(each: usize) -> Self {
        Self { each, known: Mutex::default() }
    }

    pub fn of(&self, party: &Party) -> Arc<Semaphore> {
        let mut known = self.known.locked();
        known.entry(party.clone()).or_insert_with(|| Semaphore::new(self.each).into()).clone()
    }
}

/// Turns at something that only a few may do at once. No party has more in the line than can be
/// served at once, so its backlog does not stand in front of the others.
pub struct Turns<Party> {
    own: Quotas<Party>,
    shared: Arc<Semaphore>,
}

/// The turn lasts until this is dropped.
pub struct Turn {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl<Party: Clone + Eq + Hash> Turns<Party> {
    pub fn new(at_once: usize) -> Self {
        Self { own: Quotas::new(at_once), shared: Semaphore::new(at_once).into() }
    }

    pub async fn take(&self, party: &Party) -> Turn {
        let own = self.own.of(party).acquire_owned().await.ok();
        Turn { _permits: [self.shared.clone().acquire_owned().await.ok(), own] }
    }

    pub fn are_idle(&self) -> bool {
        self.shared.available_permits() == self.own.each
    }
}

/// One party's room for messages, which is counted in whole KiB. So a short one always fits, and a
/// party that has used up its room can still be told so.
#[derive(Clone)]
pub struct Room(Arc<Semaphore>);

/// The room that one message takes, until this is dropped.
#[derive(Default)]
pub struct Space(Option<OwnedSemaphorePermit>);

#[derive(Debug, thiserror::Error)]
#[error("your requests in progress and unread answers may hold {MAX_MESSAGES_MIB} MiB in all")]
pub struct NoRoom;

impl Default for Room {
    fn default() -> Self {
        Self::of_mib(MAX_MESSAGES_MIB)
    }
}

impl Room {
    pub fn of_mib(size: usize) -> Self {
        Self(Semaphore::new(size << 10).into())
    }

    pub fn take(&self, bytes: usize) -> Result<Space, NoRoom> {
        let mut space = Space::default();
        self.widen(&mut space, bytes).map(|()| space)
    }

    /// Makes `space` hold `bytes` in all.
    pub fn widen(&self, Space(held): &mut Space, bytes: usize) -> Result<(), NoRoom> {
        let more = (bytes >> 10).saturating_sub(held.as_ref().map_or(0, |it| it.num_permits()));
        let more = self.0.clone().try_acquire_many_owned(more as u32).or(Err(NoRoom))?;
        match held {
            Some(held) => held.merge(more),
            None => *held = Some(more),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn one_partys_backlog_does_not_stand_before_another() {
        let turns = Turns::new(1);
        let first = turns.take(&"hog").await;
        let mut line: Vec<_> = [&"hog", &"hog", &"other"].map(|it| turns.take(it).boxed()).into();
        assert!(line.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        drop(first);
        let served: Vec<_> = line.iter_mut().map(|waiter| waiter.now_or_never()).collect();
        assert_eq!(served.iter().position(Option::is_some), Some(2));
    }
}
