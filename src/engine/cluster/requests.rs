//! What one host asks of another. Hosts are upgraded one at a time, so each request must stay as
//! the release before expects it.
//!
//! A host answers a new stream at once with an empty message. Only then is it sent anything that
//! has an effect, so a host that is gone is told apart from a request that may have run.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::{Member, detached, retry};
use crate::cluster::Stream;
use crate::engine::sandbox::launch::Order;
use crate::engine::{Code, Error, Owner, Prune, Result};
use crate::wire::Note;

const GREETING_TIMEOUT: Duration = Duration::from_secs(3);
/// For what is asked of many hosts, and can do without one's answer.
const GATHER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// The stream goes on with an API's request. Gives whether this host takes it.
    Relay(Target),
    /// The catalog or the hosts have changed, or else this owner's name is no longer unique.
    Changed(Option<(String, String)>),
    Create {
        owner: Owner,
        order: Box<Order>,
    },
    /// Gives those that are here. With `settled`, each waits for a boot or a pause, and has its jobs.
    Describe {
        owner: Owner,
        ids: Vec<String>,
        settled: bool,
    },
    /// Gives those that are awake.
    Glances {
        owner: Owner,
    },
    /// Gives the ids of those that were here.
    Kill {
        owner: Owner,
        ids: Vec<String>,
        cause: String,
    },
    Prune {
        owner: Owner,
        prune: Prune,
    },
    AddNote {
        id: String,
        note: Note,
    },
    /// Goes on with a `StreamItem` for each event.
    Events {
        owner: Owner,
    },
    IsMaking {
        owner: Owner,
        name: String,
    },
    ForgetBuilds {
        owner: Owner,
    },
    Volumes {
        owner: Owner,
    },
    CreateVolume {
        owner: Owner,
        name: String,
        size_mb: Option<u64>,
    },
    RemoveVolume {
        owner: Owner,
        name: String,
    },
    TakeOver {
        id: String,
    },
    Drain,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Target {
    Host,
    Sandbox(Option<Owner>, String),
}

/// An error keeps its remedy, which the asking host's API puts into words.
type Answer<T> = Result<T, (Code, Note)>;

impl Member {
    pub(super) async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        host: &str,
        request: Request,
    ) -> Result<T> {
        self.ask_until(host, request, &CancellationToken::new()).await
    }

    /// Cancelling tells the host so, and still waits for its answer.
    pub(super) async fn ask_until<T: DeserializeOwned>(
        self: &Arc<Self>,
        host: &str,
        request: Request,
        cancel: &CancellationToken,
    ) -> Result<T> {
        if host == self.host_id {
            return serde_json::from_value(self.clone().answer(request, cancel.clone()).await?)
                .map_err(Error::internal);
        }
        let Stream { mut incoming, mut outgoing } = self.connect(host, None).await?;
        let until_cancelled = async {
            outgoing.send(&request).await?;
            cancel.cancelled().await;
            drop(outgoing);
            std::future::pending().await
        };
        let answer = tokio::select! {
            answer = incoming.receive::<Answer<T>>() => answer,
            failed = until_cancelled => failed,
        };
        answer.map_err(|_| self.cut_off(host))?.map_err(decode)
    }

    /// Each host's answer. One that is slow gives an error.
    pub(super) async fn gather<T: DeserializeOwned>(
        self: &Arc<Self>,
        hosts: Vec<String>,
        request: impl Fn(&str) -> Request,
    ) -> Vec<(String, Result<T>)> {
        let asked: Vec<_> = hosts.into_iter().map(|host| (request(&host), host)).collect();
        let ask = async |(request, host): (Request, String)| {
            let answer = timeout(GATHER_TIMEOUT, self.ask(&host, request)).await;
            let answer = answer.unwrap_or_else(|_| Err(self.cut_off(&host)));
            (host, answer)
        };
        join_all(asked.into_iter().map(ask)).await
    }

    /// A host that misses it learns of the change with its next heartbeat, or by its routes failing.
    pub(super) async fn broadcast_change(&self, name: Option<(String, String)>) {
        let tell = async |host: String| {
            let mut stream =
                self.connect(&host, Some(&Request::Changed(name.clone()))).await.ok()?;
            timeout(GATHER_TIMEOUT, stream.incoming.receive::<Value>()).await.ok()?.ok()
        };
        join_all(self.other_live_hosts().into_iter().map(tell)).await;
    }

    /// None if the host does not have the target.
    pub(super) async fn relay(&self, host: &str, target: Target) -> Result<Option<Stream>> {
        let mut stream = self.connect(host, Some(&Request::Relay(target))).await?;
        let answer = stream.incoming.receive::<Answer<bool>>().await;
        Ok(answer
            .map_err(|cause| self.unreachable(host, cause))?
            .map_err(decode)?
            .then_some(stream))
    }

    /// A `harmless` request goes ahead of the greeting, which saves a round trip.
    pub(super) async fn connect(&self, host: &str, harmless: Option<&Request>) -> Result<Stream> {
        let address = || self.view.read().hosts.get(host).map(|it| it.profile.address.clone());
        if address().is_none() {
            self.read_hosts().await?;
        }
        let connect = async {
            let mut stream = self.peers.open(host, &address().unwrap_or_default()).await?;
            if let Some(request) = harmless {
                stream.outgoing.send(request).await?;
            }
            stream.incoming.receive::<()>().await.map(|()| stream)
        };
        let connected = timeout(GREETING_TIMEOUT, connect).await.map_err(Into::into).flatten();
        connected.map_err(|cause| self.unreachable(host, cause))
    }

    pub(super) async fn serve_peers(self: Arc<Self>) {
        let member = self.clone();
        self.peers.serve(move |stream| drop(tokio::spawn(member.clone().serve(stream)))).await
    }

    async fn serve(self: Arc<Self>, mut stream: Stream) -> std::io::Result<()> {
        stream.outgoing.send(&()).await?;
        let request = match stream.incoming.receive().await {
            Ok(request) => request,
            Err(_) => {
                let older = retry(format_args!(
                    "the host {} runs an older cryobox, which cannot do that",
                    self.name
                ));
                return stream.outgoing.send(&encode::<()>(Err(older))).await;
            }
        };
        match request {
            Request::Relay(target) => {
                let is_taken = match &target {
                    Target::Host => true,
                    Target::Sandbox(owner, key) => self.admit(owner.as_ref(), key).await.is_some(),
                };
                let answer = self.check_lease().map(|()| is_taken);
                stream.outgoing.send(&encode(answer.clone())).await?;
                if answer.is_ok_and(|it| it) {
                    let _unless_stopping = self.relayed.0.send(stream);
                }
                Ok(())
            }
            Request::Events { owner } => self.send_events(&owner, stream).await,
            request => {
                let cancel = CancellationToken::new();
                let mut answer = std::pin::pin!(self.answer(request, cancel.clone()));
                let answer = tokio::select! {
                    answer = &mut answer => answer,
                    () = stream.incoming.closed() => {
                        cancel.cancel();
                        answer.await
                    }
                };
                stream.outgoing.send(&encode(answer)).await
            }
        }
    }

    /// Boxed, since some answers ask in turn.
    fn answer(
        self: Arc<Self>,
        request: Request,
        cancel: CancellationToken,
    ) -> futures_util::future::BoxFuture<'static, Result<Value>> {
        Box::pin(async move {
            let engine = self.engine()?;
            match request {
                Request::Relay(_) | Request::Events { .. } => {
                    Err(Error::internal("that takes a stream"))
                }
                Request::Changed(Some(name)) => {
                    self.routes.forget(&name);
                    json(())
                }
                Request::Changed(None) => {
                    json(tokio::try_join!(self.catch_up(), self.read_hosts())?)
                }
                Request::Create { owner, order } => {
                    self.check_lease()?;
                    json(engine.launch_here(&owner, *order, &cancel).await?)
                }
                Request::Describe { owner, ids, settled } => {
                    json(self.describe_here(&engine, &owner, &ids, settled).await)
                }
                Request::Glances { owner } => json(self.glance_here(engine, owner).await?),
                Request::Kill { owner, ids, cause } => {
                    json(detached(self.kill_here(owner, ids, cause)).await?)
                }
                Request::Prune { owner, prune } => {
                    json(prune.sandboxes_here(&engine, &owner).await)
                }
                Request::AddNote { id, note } => {
                    json(engine.sandboxes.of_any_owner(&id).map(|it| it.add_notes(vec![note])))
                }
                Request::IsMaking { owner, name } => json(engine.images.is_making(&owner, &name)),
                Request::ForgetBuilds { owner } => json(engine.images.forget_builds(&owner).await?),
                Request::Volumes { owner } => json(engine.list_volumes_here(&owner).await?),
                Request::CreateVolume { owner, name, size_mb } => json(
                    engine
                        .describe_volume(engine.create_volume(&owner, &name, size_mb).await?)
                        .await?,
                ),
                Request::RemoveVolume { owner, name } => {
                    json(engine.remove_volume(&owner, &name).await?)
                }
                Request::TakeOver { id } => json(self.take_over(id).await?),
                Request::Drain => json(detached(self.drain_here()).await?),
            }
        })
    }

    fn unreachable(&self, host: &str, cause: std::io::Error) -> Error {
        self.view.write().silent.insert(host.into(), Instant::now());
        retry(format_args!("the host {} cannot be reached ({cause})", self.name_of(host)))
    }

    fn cut_off(&self, host: &str) -> Error {
        let host = self.name_of(host);
        Code::Interrupted.because(format!("the host {host} stopped answering, and the call may have run; check before you repeat it"))
    }
}

fn json(value: impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(Error::internal)
}

fn encode<T>(result: Result<T>) -> Answer<T> {
    result.map_err(|error| (error.code, error.into_note()))
}

fn decode((code, Note { text, remedy }): (Code, Note)) -> Error {
    Error { remedy, ..code.because(text) }
}
