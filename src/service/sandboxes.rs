//! Calls that make, find, change and end sandboxes.

use std::sync::Arc;

use super::{
    Call, Code, Creation, Description, Filter, Lease, NetworkRequest, NewSandbox, Owner, Record,
    Result, Update,
};
use crate::engine::{Order, Page, Sandbox};
use crate::wire::{NetworkMode, Note};

impl Call {
    pub async fn create(&self, new: NewSandbox, run_image_command: bool) -> Result<Creation> {
        Ok(self.launch(Order { new, count: None, run_image_command }).await?.swap_remove(0))
    }

    /// All or none.
    pub async fn create_many(
        &self,
        new: NewSandbox,
        count: usize,
        run_image_command: bool,
    ) -> Result<Vec<Creation>> {
        self.launch(Order { new, count: Some(count), run_image_command }).await
    }

    async fn launch(&self, order: Order) -> Result<Vec<Creation>> {
        order.new.from_snapshot.iter().for_each(|snapshot| self.set_subject(snapshot));
        let made = self.engine().launch(&self.owner, order, &self.cancel).await?;
        self.add_affected(made.iter().map(|it| &it.sandbox.record.id));
        Ok(made)
    }

    /// Lends `work` a new sandbox, which is destroyed while the result is on its way.
    pub async fn with_ephemeral<T, F: Future<Output = Result<T>>>(
        &self,
        new: NewSandbox,
        work: impl FnOnce(Lease) -> F,
    ) -> Result<T> {
        self.engine().with_ephemeral(&self.owner, new, &self.cancel, work).await
    }

    /// Wakes a sandbox, and keeps it running while the lease lives.
    pub async fn enter(&self, id_or_name: &str) -> Result<Lease> {
        self.find(id_or_name).await?.enter_or_rescue().await
    }

    /// Wakes nothing, and takes no notices.
    pub async fn list(
        &self,
        id_or_name: Option<&str>,
        filter: Filter,
        cursor: Option<&str>,
    ) -> Result<Page<Description>> {
        let sandboxes = &self.engine().sandboxes;
        let id = |name| sandboxes.get(&self.owner, name).map_or(name.into(), |it| it.id.clone());
        self.add_affected(&id_or_name.map(id));
        match self.engine().cluster() {
            Some(cluster) => cluster.list(&self.owner, id_or_name, filter, cursor).await,
            None => sandboxes.list(&self.owner, id_or_name, filter, cursor).await,
        }
    }

    /// As it is this moment, with no jobs unless it is hibernated. It waits for nothing.
    pub async fn inspect(&self, id_or_name: &str) -> Result<Description> {
        let Some(cluster) = self.engine().cluster() else {
            return Ok(self.find(id_or_name).await?.description(Vec::new(), &self.engine().limits));
        };
        let found = Box::pin(cluster.inspect(&self.owner, id_or_name)).await;
        self.set_target(found.as_ref().map_or(id_or_name, |it| &it.record.id));
        found
    }

    pub async fn record(&self, id_or_name: &str) -> Result<Record> {
        if self.engine().cluster().is_some_and(|cluster| !cluster.has(&self.owner, id_or_name)) {
            return Ok(self.inspect(id_or_name).await?.record);
        }
        Ok(self.find(id_or_name).await?.record().clone())
    }

    pub async fn records(&self, filter: &Filter) -> Result<Vec<Record>> {
        if let Some(cluster) = self.engine().cluster() {
            return cluster.records(&self.owner, filter).await;
        }
        let matching = self.engine().sandboxes.matching(&self.owner, filter);
        Ok(matching.iter().map(|sandbox| sandbox.record().clone()).collect())
    }

    /// The longest life that a caller may ask for, in seconds.
    pub fn max_alive_time(&self) -> f64 {
        self.engine().limits.max_alive_time
    }

    /// What gives a sandbox the network that it would have had unasked.
    pub fn default_network(&self) -> NetworkRequest {
        let policy = self.engine().network.settings.default_policy();
        let (network, allow_hosts) = (Some(policy.mode), Some(policy.entries()));
        let allow_hosts = allow_hosts.filter(|_| policy.mode == NetworkMode::Allowlist);
        NetworkRequest { network, allow_hosts, deny_hosts: Some(Vec::new()) }
    }

    pub async fn update(
        &self,
        id_or_name: &str,
        update: Update,
    ) -> Result<(Description, Vec<Note>)> {
        self.engine().update(&*self.find(id_or_name).await?, update).await
    }

    /// Returns the port on the host, unless this closes it.
    pub async fn expose(&self, id_or_name: &str, port: u16, open: bool) -> Result<Option<u16>> {
        self.find(id_or_name).await?.expose(port, open).await
    }

    /// Later calls to the sandbox are told `cause`.
    pub async fn kill(&self, id_or_name: &str, cause: &str) -> Result<Vec<String>> {
        let Some(cluster) = self.engine().cluster() else {
            return self.engine().sandboxes.kill(&[self.find(id_or_name).await?], cause).await;
        };
        let killed = Box::pin(cluster.kill(&self.owner, id_or_name, cause)).await;
        self.set_target(killed.as_deref().unwrap_or(id_or_name));
        Ok(vec![killed?])
    }

    pub async fn kill_matching(&self, filter: &Filter, cause: &str) -> Result<Vec<String>> {
        let killed = self.kill_all_of(&self.owner, filter, cause).await?;
        self.add_affected(&killed);
        Ok(killed)
    }

    pub(super) async fn kill_all_of(
        &self,
        owner: &Owner,
        filter: &Filter,
        cause: &str,
    ) -> Result<Vec<String>> {
        let sandboxes = &self.engine().sandboxes;
        match self.engine().cluster() {
            Some(cluster) => Box::pin(cluster.kill_matching(owner, filter, cause)).await,
            None => sandboxes.kill(&sandboxes.matching(owner, filter), cause).await,
        }
    }

    /// Makes the sandbox this call's target.
    pub(super) async fn find(&self, id_or_name: &str) -> Result<Arc<Sandbox>> {
        let found = self.find_here(id_or_name).await;
        self.set_target(found.as_ref().map_or(id_or_name, |sandbox| &sandbox.id));
        found
    }

    /// In a cluster, the call must have been routed to the sandbox's host.
    pub(super) async fn find_here(&self, id_or_name: &str) -> Result<Arc<Sandbox>> {
        self.service.check_lease()?;
        let found = self.engine().sandboxes.find(&self.owner, id_or_name).await;
        match (found, self.engine().cluster()) {
            (Err(error), Some(cluster)) if matches!(error.code, Code::NotFound | Code::Ended) => {
                Err(Box::pin(cluster.explain_absence(&self.owner, id_or_name, error)).await)
            }
            (found, _) => found,
        }
    }
}
