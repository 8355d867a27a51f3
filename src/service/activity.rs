//! Calls that look at what an owner's sandboxes do. None of them wakes a sandbox, keeps one awake,
//! or takes its notices.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{
    BuildLog, Call, Error, Event, EventType, Filter, Glance, History, Overview, Record, Result,
    Sampler, Search, Subscription,
};
use crate::engine::{Sandbox, blocking};

/// One sandbox of the caller's, to be looked at.
pub struct Watched {
    call: Call,
    sandbox: Arc<Sandbox>,
}

impl Call {
    pub async fn events(&self) -> Result<Subscription> {
        let mut subscription = self.engine().events.subscribe(&self.owner, None)?;
        if let Some(cluster) = self.engine().cluster() {
            cluster.add_others_events(&self.owner, &mut subscription).await;
        }
        Ok(subscription)
    }

    pub async fn watch(&self, id_or_name: &str) -> Result<Watched> {
        let sandbox = self.find_here(id_or_name).await?;
        self.add_affected([&sandbox.id]);
        Ok(Watched { call: self.clone(), sandbox })
    }

    /// At most `limit` of the sandboxes that match.
    pub async fn overview(
        &self,
        search: &Search,
        limit: usize,
        sampler: &mut Sampler,
    ) -> Result<Overview> {
        if let Some(cluster) = self.engine().cluster() {
            return Ok(Overview::of_glances(cluster.glances(&self.owner).await?, (search, limit)));
        }
        let (call, search, mut lent) = (self.clone(), search.clone(), std::mem::take(sampler));
        let measure =
            move || Ok((call.engine().overview(&call.owner, (&search, limit), &mut lent), lent));
        let overview;
        (overview, *sampler) = blocking(measure).await?;
        Ok(overview)
    }

    /// The id of a sandbox on any host.
    pub async fn id_of(&self, id_or_name: &str) -> Result<String> {
        let id = match self.engine().cluster() {
            Some(cluster) => cluster.inspect(&self.owner, id_or_name).await?.record.id,
            None => self.find_here(id_or_name).await?.id.clone(),
        };
        self.add_affected([&id]);
        Ok(id)
    }

    /// In the same order. Once one has ended, the error says how.
    pub async fn glance_at(&self, ids: &[String], sampler: &mut Sampler) -> Result<Vec<Glance>> {
        let Some(cluster) = self.engine().cluster() else {
            let found = try_join_all(ids.iter().map(|id| self.find_here(id))).await?;
            return Ok(self.engine().glance_at(&found, sampler));
        };
        let mut found = cluster.glances(&self.owner).await?;
        let place = |it: &Glance| ids.iter().position(|id| *id == it.description.record.id);
        found.retain(|it| place(it).is_some());
        found.sort_by_key(place);
        for id in ids.iter().filter(|id| found.iter().all(|it| it.description.record.id != **id)) {
            cluster.inspect(&self.owner, id).await?;
        }
        Ok(found)
    }

    pub async fn search_ids(&self, search: &Search) -> Result<Vec<String>> {
        if !self.is_clustered() {
            return Ok(self.engine().search_ids(&self.owner, search));
        }
        let search = Search { offset: 0, ..search.clone() };
        let all = self.overview(&search, usize::MAX, &mut Sampler::default()).await?.sandboxes;
        Ok(all.into_iter().map(|it| it.description.record.id).collect())
    }

    /// What `pick` makes of each sandbox's record.
    pub async fn select<T>(&self, pick: impl Fn(&Record) -> Option<T>) -> Result<Vec<T>> {
        if self.is_clustered() {
            return Ok(self.records(&Filter::default()).await?.iter().filter_map(pick).collect());
        }
        let all = self.engine().sandboxes.matching(&self.owner, &Filter::default());
        Ok(all.iter().filter_map(|sandbox| pick(&sandbox.record())).collect())
    }

    pub fn snapshot_name(&self, id: &str) -> Option<String> {
        self.engine().snapshots.name_of(&self.owner, id)
    }

    pub async fn build_logs(&self) -> Result<Vec<BuildLog>> {
        let call = self.clone();
        blocking(move || Ok(call.engine().images.logs.list(&call.owner))).await
    }

    pub(super) fn publish(&self, kind: EventType, action: &str, id: &str) {
        self.engine().events.publish(&self.owner, || Event::new(kind, action, id));
    }
}

impl Watched {
    pub fn id(&self) -> &str {
        &self.sandbox.id
    }

    /// All of the owner's events, and each change of this timeline.
    pub fn follow(&self) -> Result<Subscription> {
        self.call.engine().events.subscribe(&self.call.owner, Some(self.id().into()))
    }

    pub async fn history(&self) -> Result<History> {
        self.sandbox.timeline.read().await
    }

    pub async fn picture(&self, name: String) -> Result<Vec<u8>> {
        self.sandbox.timeline.picture(name).await
    }

    /// Once it has ended or left this host, the error says so.
    pub async fn check(&self) -> Result<()> {
        self.call.find_here(self.id()).await.map(drop)
    }

    pub async fn glance(&self, sampler: &mut Sampler) -> Result<Glance> {
        self.check().await?;
        let mut found = self.call.engine().glance_at(std::slice::from_ref(&self.sandbox), sampler);
        found.pop().ok_or_else(|| Error::internal("the sandbox was not measured"))
    }
}
