//! What APIs need in order to pass a request to the host that it is for, and the calls on hosts.
//! On a single host, every route leads here.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Call, Code, Destination, DrainReport, Error, HostInfo, Incoming, Result, Route, Service, Stream,
};
use crate::engine::Member;

/// The first message on a relayed stream, which says who is to read the rest.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tool,
    Control,
    Http,
}

impl Service {
    pub fn is_clustered(&self) -> bool {
        self.engine.cluster().is_some()
    }

    pub async fn route(&self, destination: Destination) -> Result<Route> {
        match self.engine.cluster() {
            Some(cluster) => Box::pin(cluster.route(destination)).await,
            None => Ok(Route::Here),
        }
    }

    /// The next request that another host passes on. A single host has none.
    pub async fn next_relayed(&self) -> Option<Stream> {
        self.engine.cluster()?.next_relayed().await
    }

    /// Fails while this host cannot know which tokens and sandboxes still count.
    pub fn check_lease(&self) -> Result<()> {
        self.engine.cluster().map_or(Ok(()), |cluster| cluster.check_lease())
    }

    /// Whether a load balancer should send requests here.
    pub fn check_ready(&self) -> Result<()> {
        match self.engine.cluster().filter(|cluster| cluster.is_draining()) {
            Some(_) => Err(Code::Unavailable.because("this host is draining; use another")),
            None => self.check_lease(),
        }
    }

    pub fn host_id(&self) -> Option<&str> {
        self.engine.cluster().map(|cluster| &*cluster.host_id)
    }

    /// What goes before a code that only this host knows, so that others can find it.
    pub fn code_prefix(&self) -> String {
        self.host_id().map(|id| format!("{id}.")).unwrap_or_default()
    }

    /// The way to the host that has issued a code.
    pub async fn route_code(&self, code: &str) -> Result<Route> {
        self.route(Destination::Host(code.split('.').next().unwrap_or_default().into())).await
    }

    /// Makes a file the same on every host: as the first of them has it, after `create`.
    pub async fn share_file(
        &self,
        name: &str,
        path: &Path,
        create: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(cluster) = self.engine.cluster() else { return Ok(()) };
        cluster.share_file(name, path, create).await
    }

    /// A caller's file, which the host that they have reached is sending.
    pub async fn receive_file(&self, incoming: &mut Incoming) -> Result<File> {
        let (folder, has_room) = (self.downloads.folder(), || self.downloads.has_room());
        incoming.receive_file(folder, has_room).await.map_err(|error| match error.kind() {
            std::io::ErrorKind::StorageFull => Error::disk_full(),
            _ => Code::Interrupted.because(format!("the file broke off between hosts ({error})")),
        })
    }
}

impl Call {
    pub async fn list_hosts(&self) -> Result<Vec<HostInfo>> {
        self.require_admin("list the hosts")?;
        self.cluster()?.list_hosts().await
    }

    /// Without a name or an id, it is this one.
    pub async fn drain_host(&self, host: Option<&str>) -> Result<DrainReport> {
        host.iter().for_each(|host| self.set_subject(host));
        self.require_admin("drain a host")?;
        self.cluster()?.drain(host).await
    }

    pub fn is_clustered(&self) -> bool {
        self.service.is_clustered()
    }

    fn cluster(&self) -> Result<&Arc<Member>> {
        self.engine().cluster().ok_or_else(|| {
            Code::Conflict
                .because("this host is in no cluster; docs/cluster.md says how to join one")
        })
    }
}

/// For a request that another host has taken, and not answered.
pub fn cut_off() -> Error {
    Code::Interrupted.because(
        "the sandbox's host stopped answering, and the call may have run; check before you repeat it",
    )
}
