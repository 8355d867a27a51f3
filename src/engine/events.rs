//! The one stream of events, which `cryobox events`, `logs` and the console all read.
//!
//! It keeps nothing: an event goes to those of its owner's subscribers who are there. Publishing
//! never waits, and a subscriber who falls behind is told so.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::timeline::Entry;
use super::{Code, Owner, Result};

const MAX_SUBSCRIBERS: usize = 64;
/// Of what one subscriber has yet to read.
const MAX_QUEUED_BYTES: usize = 2 << 20;
const EVENT_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventType {
    Sandbox,
    Job,
    Network,
    Snapshot,
    Image,
    Volume,
    Secret,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    #[serde(rename = "type")]
    pub kind: EventType,
    pub action: String,
    /// What it is about: an id, a name or a host.
    pub id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox_name: Option<String>,
    /// In words. A caller or a guest may have written it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

impl Event {
    pub fn new(kind: EventType, action: &str, id: &str) -> Self {
        let (time, action, id) = (Timestamp::now(), action.into(), id.into());
        Self { time, kind, action, id, sandbox_id: None, sandbox_name: None, detail: String::new() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StreamItem {
    Event(Box<Event>),
    /// An entry of the followed timeline is new, or has changed.
    Entry(Box<Entry>),
    /// That timeline has a picture of this name.
    Picture(String),
    /// The subscriber has fallen behind, and has missed some.
    Overflow,
}

#[derive(Default)]
pub struct Events(Mutex<HashMap<Owner, Vec<Weak<Queue>>>>);

struct Queue {
    /// The id of the sandbox whose timeline it follows.
    follows: Option<String>,
    /// With their size.
    items: Mutex<(VecDeque<StreamItem>, usize)>,
    arrived: Notify,
}

/// With the task that feeds it other hosts' events, if any.
pub struct Subscription(Arc<Queue>, Option<AbortOnDropHandle<()>>);

/// Adds to a subscription, for as long as that lives.
#[derive(Clone)]
pub struct Feeder(Weak<Queue>);

impl Feeder {
    pub fn push(&self, item: StreamItem) {
        self.0.upgrade().inspect(|queue| queue.push(item));
    }
}

impl Events {
    pub fn subscribe(&self, owner: &Owner, follows: Option<String>) -> Result<Subscription> {
        let mut all = self.0.lock();
        let queues = all.entry(owner.clone()).or_default();
        queues.retain(|queue| queue.strong_count() > 0);
        if queues.len() >= MAX_SUBSCRIBERS {
            return Err(Code::Unavailable.because(format!(
                "you have {MAX_SUBSCRIBERS} streams of events open; close a console's tab, or end \
                 a `cryobox events` or `logs -f`"
            )));
        }
        let queue = Arc::new(Queue { follows, items: Mutex::default(), arrived: Notify::new() });
        queues.push(Arc::downgrade(&queue));
        Ok(Subscription(queue, None))
    }

    /// The event is made only if the owner has a subscriber.
    pub fn publish(&self, owner: &Owner, event: impl FnOnce() -> Event) {
        deliver(self.queues(owner, None), || StreamItem::Event(event().into()));
    }

    pub(super) fn publish_to_followers(
        &self,
        (owner, sandbox): (&Owner, &str),
        item: impl FnOnce() -> StreamItem,
    ) {
        deliver(self.queues(owner, Some(sandbox)), item);
    }

    pub(super) fn is_followed(&self, owner: &Owner, sandbox: &str) -> bool {
        !self.queues(owner, Some(sandbox)).is_empty()
    }

    fn queues(&self, owner: &Owner, following: Option<&str>) -> Vec<Arc<Queue>> {
        let all = self.0.lock();
        let queues = all.get(owner).into_iter().flatten().filter_map(Weak::upgrade);
        queues.filter(|it| following.is_none() || it.follows.as_deref() == following).collect()
    }
}

fn deliver(queues: Vec<Arc<Queue>>, item: impl FnOnce() -> StreamItem) {
    if !queues.is_empty() {
        let item = item();
        queues.iter().for_each(|queue| queue.push(item.clone()));
    }
}

impl StreamItem {
    fn size(&self) -> usize {
        if let Self::Entry(entry) = self { entry.size() } else { EVENT_BYTES }
    }
}

impl Queue {
    fn push(&self, item: StreamItem) {
        let (items, bytes) = &mut *self.items.lock();
        // An entry holds all that an earlier state of it did.
        if let (StreamItem::Entry(new), Some(StreamItem::Entry(last))) = (&item, items.back())
            && new.id == last.id
        {
            *bytes -= items.pop_back().map_or(0, |it| it.size());
        }
        if *bytes > MAX_QUEUED_BYTES {
            (*items, *bytes) = ([StreamItem::Overflow].into(), EVENT_BYTES);
        }
        *bytes += item.size();
        items.push_back(item);
        self.arrived.notify_one();
    }
}

impl Subscription {
    pub(super) fn feeder(&self) -> Feeder {
        Feeder(Arc::downgrade(&self.0))
    }

    pub(super) fn keep(&mut self, task: JoinHandle<()>) {
        self.1 = Some(AbortOnDropHandle::new(task));
    }

    /// Safe to cancel.
    pub async fn next(&self) -> StreamItem {
        loop {
            match self.try_next() {
                Some(item) => return item,
                None => self.0.arrived.notified().await,
            }
        }
    }

    pub fn try_next(&self) -> Option<StreamItem> {
        let (items, bytes) = &mut *self.0.items.lock();
        items.pop_front().inspect(|item| *bytes -= item.size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_gets_only_its_owners_events_and_is_told_of_those_that_it_missed() {
        let (events, owner) = (Events::default(), Owner::Uid(1));
        let (own, other) = (events.subscribe(&owner, None), events.subscribe(&Owner::Uid(2), None));
        for number in 0..10_000 {
            events.publish(&owner, || Event::new(EventType::Volume, "create", &number.to_string()));
        }
        let own = own.unwrap();
        let items: Vec<_> = std::iter::from_fn(|| own.try_next()).collect();
        assert!(matches!(items[0], StreamItem::Overflow));
        assert!(matches!(items.last(), Some(StreamItem::Event(last)) if last.id == "9999"));
        assert!(items.len() * EVENT_BYTES <= MAX_QUEUED_BYTES + EVENT_BYTES);
        assert!(other.unwrap().try_next().is_none());
    }

    #[test]
    fn an_owner_has_only_so_many_subscribers() {
        let events = Events::default();
        let subscribe = || events.subscribe(&Owner::Uid(1), None);
        let mut open: Vec<_> = (0..MAX_SUBSCRIBERS).map(|_| subscribe().unwrap()).collect();
        assert!(subscribe().is_err());
        open.pop();
        assert!(subscribe().is_ok());
    }
}
