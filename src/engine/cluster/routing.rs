//! Finds the host that a request is for, and opens a stream to it.
//!
//! A host remembers where it last found each sandbox, and asks the database only when that host
//! says that it no longer has it. The request itself is sent only once a host has said yes, so
//! until then any failure is safe to retry.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::placement::Needs;
use super::records::Standing;
use super::requests::{Request, Target};
use super::{Member, detached, moving, retry};
use crate::cluster::Stream;
use crate::cluster::directory::Row;
use crate::engine::ids::IdKind;
use crate::engine::sandbox::registry;
use crate::engine::{Code, Error, MIN_FREE_MB, Owner, Result, Sandbox, State, host_cpus};
use crate::store::Record;

const MAX_ROUTES: usize = 100_000;
const ATTEMPTS: u32 = 8;
const RETRY: Duration = Duration::from_millis(20);

/// What a request is about.
pub enum Destination {
    /// By its id or name.
    Sandbox(Owner, String),
    /// By its id, for a caller who may have no right to it. Nothing is moved for them.
    Unverified(String),
    /// By its id.
    Volume(String),
    /// The image of this name that is being made.
    ImageBuild(Owner, String),
    /// By its id.
    Host(String),
    /// Any one host, but the same for the same text.
    Key(String),
    /// A sandbox for one call.
    Anywhere,
}

pub enum Route {
    Here,
    There(Stream),
    /// For `Unverified`: the sandbox exists, and no host has answered for it.
    Unclaimed(Box<Record>),
}

/// The host of each owner's id or unique name.
#[derive(Default)]
pub(super) struct Routes(Mutex<HashMap<(String, String), String>>);

impl Routes {
    pub fn get(&self, key: &(String, String)) -> Option<String> {
        self.0.lock().get(key).cloned()
    }

    pub fn set(&self, key: (String, String), host: &str) {
        let mut routes = self.0.lock();
        if routes.len() >= MAX_ROUTES {
            routes.clear();
        }
        routes.insert(key, host.into());
    }

    pub fn forget(&self, key: &(String, String)) {
        self.0.lock().remove(key);
    }
}

impl Member {
    /// A request for something that does not exist stays here, and gets its error here.
    pub async fn route(self: &Arc<Self>, destination: Destination) -> Result<Route> {
        self.check_lease()?;
        let host = match destination {
            Destination::Sandbox(owner, key) => {
                return self.route_to_sandbox(Some(owner), key).await;
            }
            Destination::Unverified(id) => return self.route_to_sandbox(None, id).await,
            Destination::Volume(id) => self
                .shared_volumes(None)
                .into_iter()
                .find(|it| it.record.id == id)
                .map(|it| it.host),
            Destination::ImageBuild(owner, name) => {
                let ask = |_: &str| Request::IsMaking { owner: owner.clone(), name: name.clone() };
                let answers = self.gather::<bool>(self.live_hosts(), ask).await;
                answers.into_iter().find(|it| matches!(it.1, Ok(true))).map(|it| it.0)
            }
            Destination::Host(id) => self.view.read().hosts.contains_key(&id).then_some(id),
            Destination::Key(text) => self
                .live_hosts()
                .into_iter()
                .max_by_key(|id| *blake3::hash(format!("{id} {text}").as_bytes()).as_bytes()),
            Destination::Anywhere => return Ok(self.route_anywhere().await),
        };
        match host.filter(|id| *id != self.host_id) {
            Some(host) => {
                Ok(self.relay(&host, Target::Host).await?.map_or(Route::Here, Route::There))
            }
            None => Ok(Route::Here),
        }
    }

    /// The next stream on which another host passes a request on.
    pub async fn next_relayed(&self) -> Option<Stream> {
        self.relayed.1.lock().await.recv().await
    }

    /// The sandbox, if this host is the one to serve it. It may first move to a host with room.
    pub(super) async fn admit(
        self: &Arc<Self>,
        owner: Option<&Owner>,
        key: &str,
    ) -> Option<Arc<Sandbox>> {
        let engine = self.engine().ok()?;
        let sandbox = match owner {
            Some(owner) => engine.sandboxes.get(owner, key)?,
            None => engine.sandboxes.of_any_owner(key)?,
        };
        self.moves.wait(&sandbox.id).await;
        if owner.is_some() && self.wakes_better_elsewhere(&sandbox) {
            let _or_it_stays = detached(self.clone().move_away(sandbox.clone())).await;
        }
        let is_here = sandbox.artifacts().is_some();
        (is_here && matches!(self.standing(&sandbox), Standing::Held | Standing::Unsure))
            .then_some(sandbox)
    }

    /// The row of a live sandbox, or else that of the last to have had this id or name.
    pub(super) async fn look_up(
        &self,
        owner: Option<&Owner>,
        key: &str,
    ) -> Result<Option<Row<Record>>> {
        let owner = owner.map(Owner::to_string);
        if IdKind::Sandbox.has_id(key) {
            let row = self.directory.get::<Record>(key).await?;
            return Ok(row.filter(|it| owner.is_none_or(|owner| it.record.owner == owner)));
        }
        let Some(owner) = owner else { return Ok(None) };
        let mut rows = self.directory.named::<Record>(&owner, key).await?;
        match rows.len() {
            0 | 1 => Ok(rows.pop()),
            count => Err(registry::ambiguous(key, count, rows.iter().map(|it| &it.record.id))),
        }
    }

    /// The row of a live sandbox. The error for one that has ended says how it did.
    pub(super) async fn find_row(&self, owner: &Owner, key: &str) -> Result<Row<Record>> {
        match self.look_up(Some(owner), key).await? {
            Some(row) if row.has_ended => Err(Error::ended(&row.record)),
            row => row.ok_or_else(|| registry::unknown(key)),
        }
    }

    /// For a call that has been routed here, and has found no such sandbox.
    pub async fn explain_absence(&self, owner: &Owner, key: &str, own: Error) -> Error {
        match self.find_row(owner, key).await {
            // The database may have yet to hear of it.
            Ok(row) if own.code == Code::Ended && row.host.as_ref() == Some(&self.host_id) => own,
            Ok(row) => moving(&row.record.id),
            Err(error) if error.code == Code::NotFound => own,
            Err(error) => error,
        }
    }

    pub(super) fn silent(&self, host: &str, id: &str) -> Error {
        retry(format_args!(
            "the host {host}, which has sandbox {id}, does not answer; if it stays away, another \
             takes the sandbox over within {:.0} seconds",
            self.lease.length.as_secs_f64()
        ))
    }

    async fn route_to_sandbox(
        self: &Arc<Self>,
        owner: Option<Owner>,
        key: String,
    ) -> Result<Route> {
        let route = (owner.as_ref().map(Owner::to_string).unwrap_or_default(), key.clone());
        let enter = async |host: &str| match host == self.host_id {
            true => Ok(self.admit(owner.as_ref(), &key).await.map(|_| Route::Here)),
            false => Ok(self
                .relay(host, Target::Sandbox(owner.clone(), key.clone()))
                .await?
                .map(Route::There)),
        };
        // A name may be another host's sandbox's as well.
        let own = IdKind::Sandbox.has_id(&key).then(|| self.host_id.clone());
        let mut silent = None;
        for host in own.into_iter().chain(self.routes.get(&route)) {
            match enter(&host).await {
                Result::Ok(Some(route)) => return Ok(route),
                Ok(None) => {}
                Err(_) => silent = Some(host),
            }
        }
        self.routes.forget(&route);
        for attempt in 0..ATTEMPTS {
            let turn = if owner.is_none() { self.strangers.acquire().await.ok() } else { None };
            let Some(row) = self.look_up(owner.as_ref(), &key).await? else {
                return Ok(Route::Here);
            };
            drop(turn);
            let holder = row.host.clone().filter(|_| row.has_live_host);
            if row.has_ended {
                // That host knows whether a stranger may hear of it.
                let host = holder.filter(|it| owner.is_none() && *it != self.host_id);
                let relayed = futures_util::future::OptionFuture::from(
                    host.as_ref().map(|it| self.relay(it, Target::Host)),
                );
                return Ok(relayed.await.and_then(|it| it.ok()?).map_or(Route::Here, Route::There));
            }
            let host = match holder {
                Some(host) => host,
                None if owner.is_none() => return Ok(Route::Unclaimed(row.record.into())),
                None => self.rehome(&row).await?,
            };
            let entered =
                if silent.as_ref() == Some(&host) { Err(moving(&key)) } else { enter(&host).await };
            match entered {
                Ok(Some(found)) => {
                    self.routes.set(route, &host);
                    return Ok(found);
                }
                _ if owner.is_none() => return Ok(Route::Unclaimed(row.record.into())),
                Err(_) => return Err(self.silent(&self.name_of(&host), &row.record.id)),
                // It has just left that host, or that host has yet to store it.
                Ok(None) if attempt % 2 == 1 => {
                    drop(self.ask::<()>(&host, Request::TakeOver { id: row.record.id }).await)
                }
                Ok(None) => {}
            }
            tokio::time::sleep(RETRY * attempt * attempt).await;
        }
        Err(moving(&key))
    }

    /// It stays here unless this host is busy, since it is over before a hop would pay.
    async fn route_anywhere(self: &Arc<Self>) -> Route {
        let Ok(engine) = self.engine() else { return Route::Here };
        let is_busy = engine.sandboxes.count_running() >= 2 * host_cpus();
        if !is_busy
            && !self.is_draining()
            && self.view.read().own.1.free_memory_mb >= 2 * MIN_FREE_MB
        {
            return Route::Here;
        }
        let needs = Needs::default();
        for host in self.candidates(&needs).into_iter().take_while(|id| *id != self.host_id) {
            if let Ok(Some(stream)) = self.relay(&host, Target::Host).await {
                self.note_placed(&host, &needs);
                return Route::There(stream);
            }
        }
        Route::Here
    }

    fn wakes_better_elsewhere(&self, sandbox: &Sandbox) -> bool {
        if sandbox.status().state != State::Hibernated || sandbox.record().config.has_mounts() {
            return false;
        }
        let memory_mb = sandbox.record().checkpoint.as_ref().map_or(0, |it| it.memory_bytes >> 20);
        let is_full = self.view.read().own.1.free_memory_mb < memory_mb + MIN_FREE_MB;
        (is_full || self.is_draining())
            && self.has_room_elsewhere(&Needs { memory_mb, ..Needs::default() })
    }
}
