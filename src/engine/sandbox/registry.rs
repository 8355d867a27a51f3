//! The live sandboxes, and their lookup by id, name or metadata.

use std::collections::hash_map::{Entry, HashMap};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};

use super::{Sandbox, TaskCommand};
use crate::engine::ids::IdKind;
use crate::engine::page::{self, Ids};
use crate::engine::{Code, Description, Error, Limits, Owner, Page, Result, State, blocking};
use crate::store::{EndReason, Record, Store};
use crate::wire::Remedy;

/// All conditions must hold.
#[derive(Default)]
pub struct Filter {
    pub name: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

impl Filter {
    pub fn matches(&self, record: &Record) -> bool {
        (self.name.is_none() || self.name == record.name)
            && self.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
    }
}

pub struct Registry {
    index: Mutex<RegistryIndex>,
    /// Those that are not parked, by id. Apart from the index, which is locked while one is added.
    active: Mutex<HashMap<String, Arc<Sandbox>>>,
    /// For the sandboxes that have ended.
    store: Arc<Store>,
    limits: Limits,
}

#[derive(Default)]
pub struct RegistryIndex {
    owners: HashMap<Owner, Owned>,
    closed: bool,
}

#[derive(Default)]
struct Owned {
    by_id: BTreeMap<String, Arc<Sandbox>>,
    ids_by_name: HashMap<String, BTreeSet<String>>,
}

impl Registry {
    pub(in crate::engine) fn new(store: Arc<Store>, limits: Limits) -> Self {
        Self { index: Mutex::default(), active: Mutex::default(), store, limits }
    }

    /// The sandboxes that have a task, which include all that are awake.
    pub(in crate::engine) fn active(&self) -> Vec<Arc<Sandbox>> {
        self.active.lock().values().cloned().collect()
    }

    pub(in crate::engine) fn count_active(&self) -> usize {
        self.active.lock().len()
    }

    pub(in crate::engine) fn count_running(&self) -> usize {
        self.active().iter().filter(|it| it.status().state == State::Running).count()
    }

    pub(super) fn set_active(&self, sandbox: &Arc<Sandbox>, is_active: bool) {
        match is_active {
            true => self.active.lock().insert(sandbox.id.clone(), sandbox.clone()),
            false => {
                // It may have left this host and come back, as another value.
                let mut active = self.active.lock();
                let is_it = active.get(&sandbox.id).is_some_and(|it| Arc::ptr_eq(it, sandbox));
                is_it.then(|| active.remove(&sandbox.id)).flatten()
            }
        };
    }

    /// A live sandbox. The error for one that has ended says how it did.
    pub async fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Sandbox>> {
        if let Some(found) = self.lock().find(owner, id_or_name)? {
            return Ok(found);
        }
        if let Some(record) = self.tombstone(owner, id_or_name).await? {
            return Err(Error::ended(&record));
        }
        Err(unknown(id_or_name))
    }

    /// Like `find`, for a caller who needs no reason.
    pub fn get(&self, owner: &Owner, id_or_name: &str) -> Option<Arc<Sandbox>> {
        self.lock().find(owner, id_or_name).ok().flatten()
    }

    /// For a caller who has yet to be told apart from a stranger.
    pub fn of_any_owner(&self, id: &str) -> Option<Arc<Sandbox>> {
        let found = self.lock().owners.values().find_map(|owned| owned.by_id.get(id).cloned());
        found.filter(|sandbox| !sandbox.ephemeral)
    }

    /// Whether a sandbox with this id has ended, and had public traffic.
    pub async fn was_public(&self, id: &str) -> bool {
        let (store, id) = (self.store.clone(), id.to_owned());
        let ended = blocking(move || Ok(store.tombstone_of_any_owner(&id)?)).await;
        ended.ok().flatten().is_some_and(|record| record.config.public_traffic)
    }

    pub fn count_of(&self, owner: &Owner) -> usize {
        self.lock().owners.get(owner).map_or(0, |owned| owned.by_id.len())
    }

    /// Lists without waking anything. An ended sandbox is shown only if `id` asks for it.
    pub async fn list(
        &self,
        owner: &Owner,
        id: Option<&str>,
        mut filter: Filter,
        cursor: Option<&str>,
    ) -> Result<Page<Description>> {
        let ids = page::after(IdKind::Sandbox, cursor)?;
        let Page { items, next_cursor } = {
            let (index, id_of) = (self.lock(), Sandbox::id);
            match id {
                Some(id) if IdKind::Sandbox.has_id(id) => Page::of(index.find(owner, id)?, id_of),
                Some(name) if filter.name.get_or_insert(name.into()) != name => Page::of([], id_of),
                _ => Page::of(index.select(owner, ids, &filter), id_of),
            }
        };
        let described =
            join_all(items.iter().map(|sandbox| sandbox.describe_quickly(&self.limits))).await;
        let mut sandboxes: Vec<Description> = described.into_iter().flatten().collect();
        if let Some(id) = id.filter(|id| sandboxes.is_empty() && IdKind::Sandbox.has_id(id)) {
            let ended = self.tombstone(owner, id).await?;
            sandboxes.extend(ended.map(|record| Description {
                expires_at: record.ending.as_ref().map(|ending| ending.at),
                record,
                state: State::Ended,
                jobs: Vec::new(),
                usage: None,
            }));
        }
        sandboxes.retain(|sandbox| filter.matches(&sandbox.record));
        Ok(Page { items: sandboxes, next_cursor })
    }

    pub fn matching(&self, owner: &Owner, filter: &Filter) -> Vec<Arc<Sandbox>> {
        self.lock().select(owner, page::ALL, filter).collect()
    }

    /// Returns their ids, once nothing is left of them. `cause` goes into their tombstones.
    pub async fn kill(&self, sandboxes: &[Arc<Sandbox>], cause: &str) -> Result<Vec<String>> {
        for sandbox in sandboxes {
            sandbox.command(TaskCommand::End(EndReason::Killed, cause.into()));
        }
        join_all(sandboxes.iter().map(|sandbox| sandbox.gone())).await;
        // One that has outlived its task was too late: the daemon is stopping.
        match sandboxes.iter().find(|sandbox| sandbox.artifacts().is_some()) {
            Some(survivor) => Err(survivor.exit_error()),
            None => Ok(sandboxes.iter().map(|sandbox| sandbox.id.clone()).collect()),
        }
    }

    pub(in crate::engine) fn lock(&self) -> MutexGuard<'_, RegistryIndex> {
        self.index.lock()
    }

    async fn tombstone(&self, owner: &Owner, id_or_name: &str) -> Result<Option<Record>> {
        let (store, owner, key) = (self.store.clone(), owner.to_string(), id_or_name.to_owned());
        blocking(move || Ok(store.tombstone(&owner, &key)?)).await
    }
}

impl RegistryIndex {
    pub fn remove(&mut self, sandbox: &Sandbox) {
        let name = sandbox.record().name.clone();
        let Some(owned) = self.owners.get_mut(&sandbox.owner) else { return };
        owned.by_id.remove(&sandbox.id);
        if let Some(Entry::Occupied(mut ids)) = name.map(|name| owned.ids_by_name.entry(name))
            && ids.get_mut().remove(&sandbox.id)
            && ids.get().is_empty()
        {
            ids.remove();
        }
    }
    pub fn insert(&mut self, sandbox: Arc<Sandbox>, max_for_owner: usize) -> Result<()> {
        self.check_open()?;
        if self.owners.get(&sandbox.owner).map_or(0, |owned| owned.by_id.len()) >= max_for_owner {
            let message =
                format!("you have {max_for_owner} sandboxes, the most that this host allows");
            return Err(Code::LimitExceeded.because(message).with(Remedy::KillSandboxes));
        }
        self.restore(sandbox);
        Ok(())
    }

    /// For a sandbox that was admitted by an earlier daemon.
    pub fn restore(&mut self, sandbox: Arc<Sandbox>) {
        let owned = self.owners.entry(sandbox.owner.clone()).or_default();
        if let Some(name) = sandbox.record().name.clone() {
            owned.ids_by_name.entry(name).or_default().insert(sandbox.id.clone());
        }
        owned.by_id.insert(sandbox.id.clone(), sandbox);
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closed {
            return Err(stopping());
        }
        Ok(())
    }

    /// Takes no more sandboxes, and returns those that there are.
    pub fn close(&mut self) -> Vec<Arc<Sandbox>> {
        self.closed = true;
        self.all()
    }

    pub fn owners(&self) -> Vec<Owner> {
        self.owners.keys().cloned().collect()
    }

    /// Whoever owns it.
    pub fn has_id(&self, id: &str) -> bool {
        self.owners.values().any(|owned| owned.by_id.contains_key(id))
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.owners.values().flat_map(|owned| owned.by_id.values()).cloned().collect()
    }

    /// All of the owner's sandboxes, ephemeral ones too.
    pub fn owned_by(&self, owner: &Owner) -> Vec<Arc<Sandbox>> {
        self.owners.get(owner).into_iter().flat_map(|it| it.by_id.values()).cloned().collect()
    }

    /// The owner's sandboxes that match, in order of id.
    pub fn select(
        &self,
        owner: &Owner,
        ids: Ids,
        filter: &Filter,
    ) -> impl Iterator<Item = Arc<Sandbox>> {
        let owned = self.owners.get(owner).into_iter();
        let within =
            owned.flat_map(move |it| it.by_id.range::<str, _>(ids).map(|(_, sandbox)| sandbox));
        within.filter(|it| !it.ephemeral && filter.matches(&it.record())).cloned()
    }

    pub fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Option<Arc<Sandbox>>> {
        let Some(owned) = self.owners.get(owner) else { return Ok(None) };
        let id = match owned.ids_by_name.get(id_or_name) {
            Some(ids) if ids.len() > 1 => return Err(ambiguous(id_or_name, ids.len(), ids.iter())),
            ids => ids.and_then(BTreeSet::first).map_or(id_or_name, String::as_str),
        };
        let found = owned.by_id.get(id).filter(|sandbox| !sandbox.ephemeral);
        Ok(found.inspect(|sandbox| sandbox.was_looked_up.store(true, Ordering::Relaxed)).cloned())
    }
}

pub fn unknown(id_or_name: &str) -> Error {
    let shown = &id_or_name[..id_or_name.floor_char_boundary(200)];
    let message = format!("you have no sandbox with the id or name {shown:?}");
    Code::NotFound.because(message).with(Remedy::FindSandbox)
}

pub fn ambiguous<'a>(name: &str, count: usize, ids: impl Iterator<Item = &'a String>) -> Error {
    let first: Vec<&str> = ids.take(20).map(String::as_str).collect();
    let count =
        if count > first.len() { format!("over {}", first.len()) } else { count.to_string() };
    let first = first.join(", ");
    Code::Conflict
        .because(format!("{count} sandboxes are named {name:?}; use one of their ids: {first}"))
}

pub fn stopping() -> Error {
    Code::Unavailable.because("the daemon is stopping; try again in a moment")
}
