//! The live sandboxes, and how a caller's words pick among them.

use std::collections::hash_map::{Entry, HashMap};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use super::error::SEE_PRUNE;
use super::page::Ids;
use super::sandbox::Sandbox;
use super::{Code, Error, Owner, Result};
use crate::locked::Locked;
use crate::store::Record;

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

#[derive(Default)]
pub struct Registry(Mutex<Live>);

#[derive(Default)]
pub struct Live {
    owners: HashMap<Owner, Owned>,
    closed: bool,
}

#[derive(Default)]
struct Owned {
    by_id: BTreeMap<String, Arc<Sandbox>>,
    ids_by_name: HashMap<String, BTreeSet<String>>,
}

impl Registry {
    pub fn lock(&self) -> MutexGuard<'_, Live> {
        self.0.locked()
    }
}

impl Live {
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
            return Err(Code::LimitExceeded.because(format!(
                "you have {max_for_owner} sandboxes, the most that this host allows; end some \
                 with killSandbox. {SEE_PRUNE}"
            )));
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

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.owners.values().flat_map(|owned| owned.by_id.values()).cloned().collect()
    }

    /// All of the owner's sandboxes, throwaway ones too.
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
        within.filter(|it| !it.throwaway && filter.matches(&it.record())).cloned()
    }

    pub fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Option<Arc<Sandbox>>> {
        let Some(owned) = self.owners.get(owner) else { return Ok(None) };
        let id = match owned.ids_by_name.get(id_or_name) {
            Some(ids) if ids.len() > 1 => {
                let first: Vec<&str> = ids.iter().take(20).map(String::as_str).collect();
                return Err(Code::Conflict.because(format!(
                    "{} sandboxes are named {id_or_name:?}; use one of their ids: {}",
                    ids.len(),
                    first.join(", ")
                )));
            }
            ids => ids.and_then(BTreeSet::first).map_or(id_or_name, String::as_str),
        };
        let found = owned.by_id.get(id).filter(|sandbox| !sandbox.throwaway);
        Ok(found.inspect(|sandbox| sandbox.was_named.store(true, Ordering::Relaxed)).cloned())
    }
}

pub fn stopping() -> Error {
    Code::Unavailable.because("the daemon is stopping; try again in a moment")
}
