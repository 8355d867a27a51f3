//! This host's copy of the catalog. A change goes to the database first, and reaches the copy and
//! the host's own stores only from there, so every host applies the same changes in one order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::images::SharedImage;
use super::snapshots::SharedSnapshot;
use super::volumes::SharedVolume;
use super::{Member, unconfirmed};
use crate::cluster::catalog::{Change, Expected, Place, Write};
use crate::engine::{Engine, Result, Token, blocking};
use crate::network::Secret;

pub const FILE: &str = "file";
pub const IMAGE: &str = "image";
pub const SECRET: &str = "secret";
pub const SNAPSHOT: &str = "snapshot";
pub const TOKEN: &str = "token";
pub const VOLUME: &str = "volume";

/// It is stored, so a new field needs a default.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Item {
    File(String),
    Image(SharedImage),
    Secret(Secret),
    Snapshot(Box<SharedSnapshot>),
    Token(Token),
    Volume(SharedVolume),
}

/// Each with its revision.
type Items = BTreeMap<Place, (Arc<Item>, i64)>;

#[derive(Default)]
pub(super) struct Replica {
    items: RwLock<Items>,
    revision: AtomicI64,
    /// Held while changes are read and applied. It has the number of the last caller served.
    updating: tokio::sync::Mutex<i64>,
    callers: AtomicI64,
    /// Since when every attempt to read the changes has failed.
    failing_since: Mutex<Option<Instant>>,
}

impl Item {
    /// A shared image and a user's token are not lost work: the cluster's take their place.
    /// What the cluster has revoked must not come back with a host.
    pub fn clashes_with(&self, other: Option<&Self>) -> bool {
        let Some(other) = other else {
            return matches!(self, Self::Secret(_))
                || matches!(self, Self::Token(it) if !it.name.starts_with('_'));
        };
        match (self, other) {
            (Self::Token(a), Self::Token(b)) => a.hash != b.hash && !a.name.starts_with('_'),
            (Self::Secret(a), Self::Secret(b)) => a.value != b.value,
            (Self::Image(a), Self::Image(b)) => !a.info.shared && a.info.digest != b.info.digest,
            (Self::Volume(a), Self::Volume(b)) => a.record.id != b.record.id,
            _ => false,
        }
    }

    /// The names of its archives.
    pub fn needs(&self) -> Vec<String> {
        match self {
            Self::Image(image) => vec![super::archives::layer_name(&image.info.digest)],
            Self::Snapshot(it) => {
                let record = &it.record;
                super::archives::needs_of(&record.owner, &record.config, Some(&record.checkpoint))
            }
            _ => Vec::new(),
        }
    }
}

pub(super) fn token_place(name: &str) -> Place {
    Place::new(TOKEN, "", name)
}

pub(super) fn secret_item(secret: &Secret) -> (Place, Item) {
    (Place::new(SECRET, &secret.owner, &secret.name), Item::Secret(secret.clone()))
}

impl Replica {
    pub fn revision(&self) -> i64 {
        self.revision.load(Ordering::SeqCst)
    }

    pub fn failing_for(&self) -> Option<Duration> {
        self.failing_since.lock().map(|since| since.elapsed())
    }

    pub fn get(&self, place: &Place) -> Option<(Arc<Item>, i64)> {
        self.items.read().get(place).cloned()
    }

    /// What `pick` makes of each item of a kind, of one owner or of all.
    pub fn select<T>(
        &self,
        kind: &str,
        owner: Option<&str>,
        pick: impl Fn(&Item) -> Option<T>,
    ) -> Vec<T> {
        let items = self.items.read();
        let rest = items.range(Place::new(kind, owner.unwrap_or_default(), "")..);
        let is_wanted = |it: &Place| it.kind == kind && owner.is_none_or(|owner| it.owner == owner);
        rest.take_while(|(place, _)| is_wanted(place)).filter_map(|(_, it)| pick(&it.0)).collect()
    }
}

impl Member {
    /// After this, the copy has every change that was made before the call. Callers who come
    /// together share one query.
    pub async fn catch_up(&self) -> Result<()> {
        let number = self.replica.callers.fetch_add(1, Ordering::SeqCst) + 1;
        let mut served = self.replica.updating.lock().await;
        if *served < number {
            let waiting = self.replica.callers.load(Ordering::SeqCst);
            self.apply_changes(|_| {}).await?;
            *served = waiting;
        }
        Ok(())
    }

    /// For a database that may have lost its latest changes.
    pub(super) async fn reload_catalog(&self) -> Result<()> {
        let (_alone, mut seen) = (self.replica.updating.lock().await, Vec::new());
        self.replica.revision.store(0, Ordering::SeqCst);
        self.apply_changes(|place| seen.push(place.clone())).await?;
        seen.sort();
        self.replica.items.write().retain(|place, _| seen.binary_search(place).is_ok());
        self.has_unshared.notify_one();
        Ok(())
    }

    /// As the database has it, with nothing applied here. None stands for what has been removed.
    pub(super) async fn read_catalog(&self) -> Result<BTreeMap<Place, Option<Item>>> {
        let (mut items, mut last) = (BTreeMap::new(), 0);
        loop {
            let (changes, has_more) = self.catalog.changes_after::<Item>(last).await?;
            for Change { place, revision, item } in changes {
                last = revision;
                items.extend(item.transpose().ok().map(|item| (place, item)));
            }
            if !has_more {
                return Ok(items);
            }
        }
    }

    /// Returns false if the place is not as expected.
    pub(super) async fn write(
        &self,
        place: &Place,
        item: &Item,
        expected: Expected,
    ) -> Result<bool> {
        let write =
            Write { place, item, alias: None, takes_alias: false, needs: item.needs(), expected };
        self.catalog.put(write).await.map_err(unconfirmed)
    }

    /// The same, and every host that answers has the change when this returns.
    pub(super) async fn put(&self, place: &Place, item: &Item, expected: Expected) -> Result<bool> {
        let is_written = self.write(place, item, expected).await?;
        self.announce(is_written).await
    }

    /// Returns whether it was there.
    pub(super) async fn remove(&self, place: &Place) -> Result<bool> {
        let was_there = self.catalog.remove(place, None).await.map_err(unconfirmed)?;
        self.announce(was_there).await
    }

    async fn announce(&self, is_written: bool) -> Result<bool> {
        tokio::join!(self.read_back(is_written), self.broadcast_change(None)).0
    }

    /// Catches up after a write. If that was made, it stands whatever happens here, and the next
    /// heartbeat brings it.
    pub(super) async fn read_back(&self, is_written: bool) -> Result<bool> {
        match self.catch_up().await {
            Err(error) if !is_written => Err(error),
            _ => Ok(is_written),
        }
    }

    async fn apply_changes(&self, mut see: impl FnMut(&Place)) -> Result<()> {
        let engine = self.engine()?;
        loop {
            let read = self.catalog.changes_after(self.replica.revision()).await;
            let since = &self.replica.failing_since;
            let note_failure = |_: &_| _ = since.lock().get_or_insert_with(Instant::now);
            let (changes, has_more) = read.inspect_err(note_failure)?;
            *since.lock() = None;
            for Change { place, revision, item } in changes {
                see(&place);
                match item.transpose() {
                    Ok(item) => self.apply(&engine, place, (item.map(Arc::new), revision)).await,
                    Err(error) => tracing::warn!("{error}"),
                }
                self.replica.revision.store(revision, Ordering::SeqCst);
            }
            if !has_more {
                return Ok(());
            }
        }
    }

    async fn apply(
        &self,
        engine: &Arc<Engine>,
        place: Place,
        (item, revision): (Option<Arc<Item>>, i64),
    ) {
        match &item {
            Some(item) => {
                self.replica.items.write().insert(place.clone(), (item.clone(), revision))
            }
            None => self.replica.items.write().remove(&place),
        };
        let applied = match &*place.kind {
            IMAGE => self.apply_image(engine, &place, item.as_deref()).await,
            SECRET => apply_secret(engine, place.clone(), item).await,
            SNAPSHOT => self.apply_snapshot(engine, &place.name, item.as_deref()).await,
            VOLUME if item.is_none() => self.apply_removed_volume(engine, &place).await,
            _ => Ok(()),
        };
        if let Err(error) = applied {
            let Place { kind, owner, name } = &place;
            tracing::warn!(
                owner,
                "cannot apply the cluster's change to the {kind} {name:?}: {error}"
            );
        }
    }

    /// In order of name.
    pub fn find_tokens(&self, is_wanted: impl Fn(&Token) -> bool) -> Vec<Token> {
        self.replica.select(TOKEN, None, |item| match item {
            Item::Token(token) if is_wanted(token) => Some(token.clone()),
            _ => None,
        })
    }

    /// Returns false if the name is taken, and not to be replaced.
    pub async fn save_token(&self, token: Token, replace: bool) -> Result<bool> {
        let expected = if replace { Expected::Anything } else { Expected::Absent };
        self.put(&token_place(&token.name), &Item::Token(token), expected).await
    }

    pub async fn remove_token(&self, name: &str) -> Result<()> {
        self.remove(&token_place(name)).await.map(drop)
    }

    pub(in crate::engine) async fn save_secret(&self, secret: &Secret) -> Result<()> {
        let (place, item) = secret_item(secret);
        self.put(&place, &item, Expected::Anything).await.map(drop)
    }

    pub(in crate::engine) async fn remove_secret(&self, owner: &str, name: &str) -> Result<bool> {
        Ok(!name.contains('\0') && self.remove(&Place::new(SECRET, owner, name)).await?)
    }
}

async fn apply_secret(engine: &Engine, place: Place, item: Option<Arc<Item>>) -> Result<()> {
    let network = engine.network.clone();
    blocking(move || {
        let own = network.secrets.get(&place.owner, &place.name);
        match item.as_deref() {
            Some(Item::Secret(new)) if own.is_some_and(|it| it.updated_at == new.updated_at) => {
                Ok(())
            }
            Some(Item::Secret(new)) => Ok(network.secrets.set(new.clone())?),
            _ => Ok(network.secrets.remove(&place.owner, &place.name).map(drop)?),
        }
    })
    .await
}
