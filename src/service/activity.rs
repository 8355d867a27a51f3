//! Calls that look at what an owner's sandboxes do. None of them wakes a sandbox, keeps one awake,
//! or takes its notices.

use std::sync::Arc;

use super::{
    BuildLog, Call, Event, EventType, Filter, Glance, History, Overview, Record, Result, Sampler,
    Search, Subscription,
};
use crate::engine::{Sandbox, blocking};

/// One sandbox of the caller's, to be looked at.
pub struct Watched {
    call: Call,
    sandbox: Arc<Sandbox>,
}

impl Call {
    pub fn events(&self) -> Result<Subscription> {
        self.engine().events.subscribe(&self.owner, None)
    }

    pub async fn watch(&self, id_or_name: &str) -> Result<Watched> {
        let sandbox = self.engine().sandboxes.find(&self.owner, id_or_name).await?;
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
        let (call, search, mut lent) = (self.clone(), search.clone(), std::mem::take(sampler));
        let measure =
            move || Ok((call.engine().overview(&call.owner, (&search, limit), &mut lent), lent));
        let overview;
        (overview, *sampler) = blocking(measure).await?;
        Ok(overview)
    }

    pub fn search_ids(&self, search: &Search) -> Vec<String> {
        self.engine().search_ids(&self.owner, search)
    }

    /// What `pick` makes of each sandbox's record.
    pub fn select<T>(&self, pick: impl Fn(&Record) -> Option<T>) -> Vec<T> {
        let all = self.engine().sandboxes.matching(&self.owner, &Filter::default());
        all.iter().filter_map(|sandbox| pick(&sandbox.record())).collect()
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

    /// Once it has ended, the error says how.
    pub async fn glance(&self, sampler: &mut Sampler) -> Result<Glance> {
        let engine = self.call.engine();
        engine.sandboxes.find(&self.call.owner, self.id()).await?;
        Ok(engine.glance(&self.sandbox, sampler))
    }
}
