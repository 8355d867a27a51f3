//! What the daemon knows of one sandbox's network: its policy, its connections, the names that it
//! has looked up, and what it has been denied. All of it is bounded.

mod checkpoint;

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use dns_lookup::LookupErrorKind;
use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::handshake::Handshakes;
use super::outbound::OutboundActivity;
use super::policy::{Denial, PolicyCheck};
use super::{Injection, Network, Policy, Secret, proxy};
use crate::wire::Note;

pub const MAX_CONNECTIONS: usize = 512;
const MAX_NAMES: usize = 4096;
/// A connection is checked against this many of the names that were last looked up for its address.
const MAX_ALIASES: usize = 64;
const MAX_ADDRESSES: usize = 16;
const MAX_LOOKUPS: usize = 16;
const MAX_NOTES: usize = 10;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
/// A host behind a proxy may have no name server that answers.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const RESOLVE_LISTED_TIMEOUT: Duration = Duration::from_secs(2);
/// For how long a guest may keep an answer.
pub const TTL: Duration = Duration::from_secs(30);

pub struct Gateway {
    pub(super) network: Arc<Network>,
    owner: String,
    state: Mutex<State>,
    pub outbound: OutboundActivity,
    /// A lookup takes a permit from each: the sandbox's, its owner's and the host's.
    lookups: [Arc<Semaphore>; 3],
    resolving_listed_names: tokio::sync::Mutex<()>,
    /// The number of live `ConnectionHold`s.
    holds: watch::Sender<usize>,
    on_contact: OnceLock<Box<OnContact>>,
}

/// Is given each host that the guest has reached, or has been denied.
type OnContact = dyn Fn(&str, Option<Denial>) + Send + Sync;

#[derive(Default)]
struct State {
    policy: Policy,
    /// The sandbox's id, and the names of its secrets.
    secrets: (String, Vec<String>),
    /// Those whose placeholders it may use. The others go only into the headers of its rules.
    given_secrets: Vec<String>,
    injections: Arc<[Injection]>,
    /// The answers that the guest has been given, oldest first.
    names: VecDeque<(IpAddr, String)>,
    /// Until when the guest may hold answers that another gateway gave.
    inherits_until: Option<Instant>,
    connections: HashMap<u64, Connection>,
    last_id: u64,
    /// One entry for each open link. There are two during a rollback.
    handshakes: Vec<Weak<Handshakes>>,
    tunnels: HashMap<u64, oneshot::Sender<Tunnel>>,
    notes: Vec<Note>,
}

struct Connection {
    /// None for one that ends at the gateway.
    destination: Option<Destination>,
    cut: CancellationToken,
    closed: CancellationToken,
    /// Set once the far end has closed: the time of the last traffic.
    half_closed_and_quiet: Option<Instant>,
}

struct Destination {
    to: SocketAddr,
    names: Vec<String>,
    /// The hosts that it has asked for in TLS or HTTP.
    claims: Vec<String>,
}

impl Destination {
    fn check(&self, check: &PolicyCheck) -> Result<(), (String, Denial)> {
        let named = self.names.last().map(|name| format!("{name}:{}", self.to.port()));
        let verdict = check.connection(self.to, &self.names);
        verdict.map_err(|denial| (named.unwrap_or(self.to.to_string()), denial))?;
        let check_host =
            |host: &String| check.check_claim(host, self.to).map_err(|why| (host.clone(), why));
        self.claims.iter().try_for_each(check_host)
    }
}

/// Where a connection that the policy allows is going.
pub struct Route {
    pub to: SocketAddr,
    /// Those that are known to resolve to the address, with the latest last.
    pub names: Vec<String>,
}

impl Route {
    pub fn host(&self) -> String {
        self.names.last().cloned().unwrap_or(self.to.ip().to_string())
    }

    pub fn authority(&self) -> String {
        format!("{}:{}", self.host(), self.to.port())
    }

    pub fn note_failure(&self, gateway: &Gateway, error: &io::Error) {
        let cause = error.get_ref().map_or(error.kind().to_string(), ToString::to_string);
        gateway.note(format!("the host could not connect to {}: {cause}", self.authority()));
    }
}

/// Keeps a connection in the gateway's table. Its owner must close the connection when `cut` is
/// cancelled.
pub struct ConnectionGuard {
    pub(super) gateway: Arc<Gateway>,
    id: u64,
    pub(super) cut: CancellationToken,
}

/// A connection that the guest agent has made, to carry one from the host.
pub struct Tunnel {
    pub(super) stream: TcpStream,
    pub(super) guard: ConnectionGuard,
}

pub enum Unresolved {
    /// With the reason, in words.
    Denied(Note),
    NoSuchName,
    TryAgain,
}

impl Gateway {
    pub fn new(network: Arc<Network>, owner: String, policy: Policy) -> Arc<Self> {
        let state = Mutex::new(State { policy, ..State::default() });
        let own = Semaphore::new(MAX_LOOKUPS).into();
        let lookups = [own, network.owner_lookups.of(&owner), network.lookups.clone()];
        let (outbound, resolving_listed_names, holds, on_contact) = Default::default();
        Arc::new(Self {
            network,
            owner,
            state,
            outbound,
            lookups,
            resolving_listed_names,
            holds,
            on_contact,
        })
    }

    pub fn report_contacts(&self, to: impl Fn(&str, Option<Denial>) + Send + Sync + 'static) {
        let _ = self.on_contact.set(Box::new(to));
    }

    pub(super) fn report_contact(&self, host: &str, denial: Option<Denial>) {
        self.on_contact.get().inspect(|report| report(host, denial));
    }

    fn note_denial(&self, (host, denial): (String, Denial)) {
        self.report_contact(&host, Some(denial));
        self.note(blocked(host, denial));
    }

    /// Returns when the connections that it does not allow have been cut.
    pub async fn set_policy(&self, policy: Policy) {
        self.state().policy = policy.clone();
        let is_denied = |destination: &Destination| {
            self.network.check(&policy, |it| destination.check(&it).is_err())
        };
        self.cut(|connection| connection.destination.as_ref().is_some_and(is_denied)).await;
    }

    pub fn set_secrets(&self, sandbox: &str, mut names: Vec<String>, injections: Vec<Injection>) {
        self.state().given_secrets = names.clone();
        names.extend(injections.iter().flat_map(Injection::secret_names).cloned());
        names.sort();
        names.dedup();
        let mut state = self.state();
        (state.secrets, state.injections) = ((sandbox.into(), names), injections.into());
    }

    pub(super) fn injections(&self) -> Arc<[Injection]> {
        self.state().injections.clone()
    }

    /// With the values that they have now.
    pub(super) fn secrets(&self) -> Vec<Arc<Secret>> {
        let state = self.state();
        state.secrets.1.iter().filter_map(|it| self.network.secrets.get(&self.owner, it)).collect()
    }

    pub(super) fn given_secrets(&self) -> Vec<Arc<Secret>> {
        let (mut secrets, state) = (self.secrets(), self.state());
        secrets.retain(|secret| state.given_secrets.contains(&secret.name));
        secrets
    }

    /// All of them, and what they were before they were changed or removed. A host may still have that.
    pub(super) fn masked_secrets(&self) -> Vec<Arc<Secret>> {
        let (mut secrets, state) = (self.secrets(), self.state());
        secrets.extend(self.network.secrets.retired(&self.owner, &state.secrets.1));
        secrets
    }

    pub(super) fn sandbox(&self) -> String {
        self.state().secrets.0.clone()
    }

    pub async fn cut_all(&self) {
        self.cut(|_| true).await;
    }

    pub fn connection_count(&self) -> usize {
        self.state().connections.len()
    }

    /// What has gone wrong since the last time, for a caller to read.
    pub fn take_notes(&self) -> Vec<Note> {
        std::mem::take(&mut self.state().notes)
    }

    /// Returns a token for the guest agent to present, and a receiver for the resulting tunnel.
    pub fn expect_tunnel(&self) -> (u64, oneshot::Receiver<Tunnel>) {
        let (token, (sender, tunnel)) = (rand::random(), oneshot::channel());
        let mut state = self.state();
        state.tunnels.retain(|_, expected| !expected.is_closed());
        state.tunnels.insert(token, sender);
        (token, tunnel)
    }

    pub(super) fn deliver_tunnel(&self, token: u64, tunnel: Tunnel) {
        let expected = self.state().tunnels.remove(&token);
        expected.into_iter().next().map(|expected| expected.send(tunnel));
    }

    pub fn note(&self, note: impl Into<Note>) {
        let (note, notes) = (note.into(), &mut self.state().notes);
        match notes.len() {
            _ if notes.contains(&note) => {}
            ..MAX_NOTES => notes.push(note),
            MAX_NOTES => {
                notes.push(format!("only the first {MAX_NOTES} network notes are shown").into())
            }
            _ => {}
        }
    }

    pub(super) fn check<T>(&self, question: impl FnOnce(PolicyCheck) -> T) -> T {
        self.network.check(&self.state().policy, question)
    }

    /// The name's addresses, but for those that the policy could never allow.
    pub(super) async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, Unresolved> {
        let denied = |denial| {
            self.report_contact(name, Some(denial));
            Unresolved::Denied(blocked(name, denial))
        };
        self.check(|it| it.lookup(name)).map_err(denied)?;
        let placeholder = self.network.proxy_resolves(name).then(|| proxy::placeholder(name));
        let is_known = |it: &&IpAddr| self.state().names.contains(&(**it, name.into()));
        let found = match placeholder.as_ref().filter(is_known) {
            Some(_) => Err(Unresolved::NoSuchName),
            None => {
                // A guest can make a lookup wait for its turn, so that gives no placeholder.
                let lookup = tokio::time::timeout(LOOKUP_TIMEOUT, self.look_up(name.into()));
                lookup.await.map_err(|_| Unresolved::TryAgain)?
            }
        };
        let is_allowed = |&address: &IpAddr| self.check(|it| it.address(address)).is_ok();
        let mut found = match (found, placeholder) {
            (Err(_), Some(placeholder)) => vec![placeholder],
            (found, _) => found?.into_iter().filter(is_allowed).collect(),
        };
        if found.is_empty() {
            return Err(denied(Denial::NotPublic));
        }
        found.sort_by_key(IpAddr::is_ipv6);
        found.truncate(MAX_ADDRESSES);
        let names = &mut self.state().names;
        names.retain(|(address, known)| known != name || !found.contains(address));
        names.extend(found.iter().map(|&address| (address, name.into())));
        names.drain(..names.len().saturating_sub(MAX_NAMES));
        Ok(found)
    }

    /// Records that the guest may have cached DNS answers from before a restore or a daemon
    /// restart.
    pub(super) fn inherit_answers(&self) {
        self.state().inherits_until = Some(Instant::now() + 2 * TTL);
    }

    /// Registers a connection, unless the sandbox is at its limit.
    pub(super) fn admit(self: &Arc<Self>, cut: CancellationToken) -> Option<ConnectionGuard> {
        let mut state = self.state();
        if state.connections.len() >= MAX_CONNECTIONS {
            drop(state);
            self.note(format!(
                "a connection was refused: a sandbox may have {MAX_CONNECTIONS} at once"
            ));
            return None;
        }
        state.last_id += 1;
        let (id, closed) = (state.last_id, CancellationToken::new());
        let connection =
            Connection { destination: None, cut: cut.clone(), closed, half_closed_and_quiet: None };
        state.connections.insert(id, connection);
        Some(ConnectionGuard { gateway: self.clone(), id, cut })
    }

    /// If the guest may have cached addresses that this gateway never gave out, resolves the
    /// policy's exact names, so that connections to those addresses are recognised.
    async fn resolve_listed_names(&self) {
        let _resolving = self.resolving_listed_names.lock().await;
        let names: Vec<String> = {
            let mut state = self.state();
            let is_due = state.inherits_until.take().is_some_and(|until| Instant::now() < until);
            let rules = state.policy.rules.iter().chain(&self.network.ceiling.rules);
            rules
                .filter(|_| is_due)
                .filter_map(|rule| rule.exact_name())
                .map(String::from)
                .collect()
        };
        let lookups = join_all(names.iter().map(|name| self.resolve(name)));
        let _ = tokio::time::timeout(RESOLVE_LISTED_TIMEOUT, lookups).await;
    }

    async fn look_up(&self, name: String) -> Result<Vec<IpAddr>, Unresolved> {
        let mut permits = Vec::new();
        for semaphore in &self.lookups {
            permits.push(semaphore.clone().acquire_owned().await);
        }
        let is_proxied = self.network.proxy_resolves(&name);
        let lookup = tokio::task::spawn_blocking(move || {
            let _permits = permits;
            dns_lookup::lookup_host(&name).map(Iterator::collect).map_err(|error| {
                match error.kind() {
                    LookupErrorKind::NoName | LookupErrorKind::NoData => Unresolved::NoSuchName,
                    _ => Unresolved::TryAgain,
                }
            })
        });
        let limit = if is_proxied { PROXIED_LOOKUP_TIMEOUT } else { Duration::MAX };
        let found = tokio::time::timeout(limit, lookup).await.ok().and_then(Result::ok);
        found.unwrap_or(Err(Unresolved::TryAgain))
    }

    async fn cut(&self, unwanted: impl Fn(&Connection) -> bool) {
        let endings: Vec<_> = {
            let state = self.state();
            let selected = state.connections.values().filter(|connection| unwanted(connection));
            selected
                .inspect(|it| it.cut.cancel())
                .map(|it| it.closed.clone().cancelled_owned())
                .collect()
        };
        join_all(endings).await;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl ConnectionGuard {
    /// Checks that the policy allows `to`, and notes any denial.
    pub(super) async fn authorize(&self, to: SocketAddr) -> Option<Route> {
        let attempt = || {
            let state = self.gateway.state();
            let known = state.names.iter().filter(|(address, _)| *address == to.ip());
            let mut names: Vec<String> =
                known.rev().take(MAX_ALIASES).map(|(_, name)| name.clone()).collect();
            names.reverse();
            drop(state);
            let route = Route { to, names: names.clone() };
            self.update(|destination| {
                *destination = Some(Destination { to, names, claims: Vec::new() })
            })
            .map(|()| route)
        };
        if attempt().is_err() {
            self.gateway.resolve_listed_names().await;
        }
        attempt().map_err(|denied| self.gateway.note_denial(denied)).ok()
    }

    /// A proxy is given one name, which must be allowed by itself, now and after any change.
    pub(super) fn narrow_to_name(&self, Route { to, mut names }: Route) -> Option<Route> {
        names.retain(|name| {
            let alone = std::slice::from_ref(name);
            self.gateway.check(|it| it.lookup(name).and(it.connection(to, alone))).is_ok()
        });
        let names = Vec::from_iter(names.pop());
        let narrowed = self.update(|it| it.iter_mut().for_each(|it| it.names = names.clone()));
        narrowed.map(|()| Route { to, names }).map_err(|it| self.gateway.note_denial(it)).ok()
    }

    /// Checks the hosts that the connection has named in TLS or HTTP, and notes any denial.
    pub(super) fn check_claim(&self, hosts: Vec<String>) -> bool {
        let claimed = self
            .update(|destination| destination.iter_mut().for_each(|it| it.claims = hosts.clone()));
        claimed.map_err(|denied| self.gateway.note_denial(denied)).is_ok()
    }

    /// Under one lock with the verdict, so that no change of policy can miss this connection.
    fn update(
        &self,
        change: impl FnOnce(&mut Option<Destination>),
    ) -> Result<(), (String, Denial)> {
        let state = &mut *self.gateway.state();
        let Some(Connection { destination, .. }) = state.connections.get_mut(&self.id) else {
            return Ok(());
        };
        change(destination);
        let verdict = |check: PolicyCheck| {
            destination.iter().try_for_each(|destination| destination.check(&check))
        };
        self.gateway.network.check(&state.policy, verdict)
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let connection = self.gateway.state().connections.remove(&self.id);
        connection.iter().for_each(|connection| connection.closed.cancel());
    }
}

/// The note for a denial. `what` comes from the guest, so it is escaped and shortened.
pub fn blocked(what: impl Display, denial: Denial) -> Note {
    let what: String = what.to_string().escape_debug().take(300).collect();
    denial.explain().context(format_args!("the network blocked {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_lookup_waits_while_the_sandbox_its_owner_or_the_host_has_too_many() {
        let network = Network::new(Default::default(), Default::default()).unwrap();
        let gateway = |owner: &str| Gateway::new(network.clone(), owner.into(), Policy::default());
        let (first, sibling, stranger) = (gateway("a"), gateway("a"), gateway("b"));
        for (semaphore, most) in first.lookups.iter().zip([16, 256, 1024]) {
            let all = semaphore.try_acquire_many(most).unwrap();
            for (gateway, waits) in [(&first, true), (&sibling, most > 16), (&stranger, most > 256)]
            {
                let wait = Duration::from_millis(if waits { 20 } else { 60_000 });
                // An address resolves to itself, so no query is sent.
                let lookup = tokio::time::timeout(wait, gateway.look_up("127.0.0.1".into()));
                assert_eq!(lookup.await.is_err(), waits, "with {most} taken");
            }
            drop(all);
        }
    }
}
