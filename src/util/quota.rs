//! Per-key limits, so that no one user or token can exhaust the daemon.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The bytes of one owner's requests in progress and unread answers.
pub const MAX_MESSAGES_MIB: usize = 512;

/// A separate semaphore for each key.
pub struct KeyedSemaphore<Key> {
    each: usize,
    known: Mutex<HashMap<Key, Arc<Semaphore>>>,
}

impl<Key: Clone + Eq + Hash> KeyedSemaphore<Key> {
    pub fn new(each: usize) -> Self {
        Self { each, known: Mutex::default() }
    }

    pub fn of(&self, key: &Key) -> Arc<Semaphore> {
        let mut known = self.known.lock();
        known.entry(key.clone()).or_insert_with(|| Semaphore::new(self.each).into()).clone()
    }
}

/// A semaphore that is fair between keys. No key has more waiters in the shared queue than there
/// are permits, so its backlog does not delay the others for long.
pub struct FairSemaphore<Key> {
    own: KeyedSemaphore<Key>,
    shared: Arc<Semaphore>,
}

/// Releases its permit when dropped.
pub struct FairPermit {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl<Key: Clone + Eq + Hash> FairSemaphore<Key> {
    pub fn new(at_once: usize) -> Self {
        Self { own: KeyedSemaphore::new(at_once), shared: Semaphore::new(at_once).into() }
    }

    pub async fn acquire(&self, key: &Key) -> FairPermit {
        let own = self.own.of(key).acquire_owned().await.ok();
        FairPermit { _permits: [self.shared.clone().acquire_owned().await.ok(), own] }
    }

    pub fn is_idle(&self) -> bool {
        self.shared.available_permits() == self.own.each
    }
}

/// One client's budget for messages in memory. It counts whole KiB, so a short message always fits,
/// and a client that has used up its budget can still be told so.
#[derive(Clone)]
pub struct ByteBudget(Arc<Semaphore>);

/// One message's part of a [`ByteBudget`], released on drop.
#[derive(Default)]
pub struct ByteReservation(Option<OwnedSemaphorePermit>);

#[derive(Debug, thiserror::Error)]
#[error("your requests in progress and unread answers may hold {MAX_MESSAGES_MIB} MiB in all")]
pub struct BudgetExceeded;

impl Default for ByteBudget {
    fn default() -> Self {
        Self::of_mib(MAX_MESSAGES_MIB)
    }
}

impl ByteBudget {
    pub fn of_mib(size: usize) -> Self {
        Self(Semaphore::new(size << 10).into())
    }

    pub fn take(&self, bytes: usize) -> Result<ByteReservation, BudgetExceeded> {
        let mut reservation = ByteReservation::default();
        self.grow(&mut reservation, bytes).map(|()| reservation)
    }

    /// Grows the reservation to `bytes` in all.
    pub fn grow(
        &self,
        ByteReservation(permit): &mut ByteReservation,
        bytes: usize,
    ) -> Result<(), BudgetExceeded> {
        let more = (bytes >> 10).saturating_sub(permit.as_ref().map_or(0, |it| it.num_permits()));
        let more = self.0.clone().try_acquire_many_owned(more as u32).or(Err(BudgetExceeded))?;
        match permit {
            Some(permit) => permit.merge(more),
            None => *permit = Some(more),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn one_keys_backlog_does_not_stand_before_another() {
        let semaphore = FairSemaphore::new(1);
        let first = semaphore.acquire(&"hog").await;
        let mut queue: Vec<_> =
            [&"hog", &"hog", &"other"].map(|it| semaphore.acquire(it).boxed()).into();
        assert!(queue.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        drop(first);
        let served: Vec<_> = queue.iter_mut().map(|waiter| waiter.now_or_never()).collect();
        assert_eq!(served.iter().position(Option::is_some), Some(2));
    }
}
