//! Lists and describes sandboxes across hosts. The database says which there are, so none is missed
//! while it moves or its host is away. Their hosts add what they are doing.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join_all;

use super::Member;
use super::requests::Request;
use crate::cluster::directory::Row;
use crate::engine::ids::IdKind;
use crate::engine::{
    Description, Engine, Filter, Glance, Owner, Page, Result, State, blocking, page,
};
use crate::runtime::Usage;
use crate::store::Record;

const ROWS_AT_ONCE: i64 = 1000;

impl Member {
    /// Whether the sandbox with this id is here, as far as this host knows.
    pub fn has(&self, owner: &Owner, id: &str) -> bool {
        let found = self.engine().ok().and_then(|engine| engine.sandboxes.of_any_owner(id));
        found.is_some_and(|it| it.owner == *owner) && !self.lost.lock().contains_key(id)
    }
    /// As it is this moment, with no jobs unless it is hibernated.
    pub async fn inspect(self: &Arc<Self>, owner: &Owner, key: &str) -> Result<Description> {
        self.check_lease()?;
        let route = (owner.to_string(), key.to_owned());
        let own = IdKind::Sandbox.has_id(key).then(|| self.host_id.clone());
        for host in own.into_iter().chain(self.routes.get(&route)) {
            let ids = vec![key.to_owned()];
            let mut found = match host == self.host_id {
                true => self.describe_here(&*self.engine()?, owner, &ids, false).await,
                false => self
                    .ask(&host, Request::Describe { owner: owner.clone(), ids, settled: false })
                    .await
                    .unwrap_or_default(),
            };
            if let Some(description) = found.pop() {
                return Ok(description);
            }
        }
        let row = self.find_row(owner, key).await?;
        Ok(self.describe_rows(owner, vec![row], false).await.remove(0))
    }

    /// An ended sandbox is shown only if `key` is its id.
    pub async fn list(
        self: &Arc<Self>,
        owner: &Owner,
        key: Option<&str>,
        mut filter: Filter,
        cursor: Option<&str>,
    ) -> Result<Page<Description>> {
        page::after(IdKind::Sandbox, cursor)?;
        let rows = match key {
            Some(id) if IdKind::Sandbox.has_id(id) => {
                Vec::from_iter(self.look_up(Some(owner), id).await?)
            }
            Some(name) if filter.name.get_or_insert(name.into()) != name => Vec::new(),
            _ => self.scan(owner, &filter, (cursor.unwrap_or_default(), page::SIZE + 1)).await?,
        };
        let rows = rows.into_iter().filter(|it| filter.matches(&it.record));
        let Page { items, next_cursor } = Page::of(rows, |it| &it.record.id);
        Ok(Page { items: self.describe_rows(owner, items, true).await, next_cursor })
    }

    /// In order of id.
    pub async fn records(&self, owner: &Owner, filter: &Filter) -> Result<Vec<Record>> {
        Ok(self
            .scan(owner, filter, ("", usize::MAX))
            .await?
            .into_iter()
            .map(|it| it.record)
            .collect())
    }

    /// Each one's owner and id, for finding out which of them a stranger's signature is for.
    pub async fn all_ids(&self) -> Result<Vec<(String, String)>> {
        let _turn = self.scans.acquire().await;
        Ok(self.directory.ids().await?)
    }

    /// Every sandbox of the owner's.
    pub async fn glances(self: &Arc<Self>, owner: &Owner) -> Result<Vec<Glance>> {
        let rows = self.scan(owner, &Filter::default(), ("", usize::MAX)).await?;
        let answers =
            self.gather(hosts_of(&rows), |_| Request::Glances { owner: owner.clone() }).await;
        let awake = answers.into_iter().flat_map(|it| it.1.unwrap_or(Vec::<Glance>::new()));
        let mut awake: HashMap<_, _> =
            awake.map(|it| (it.description.record.id.clone(), it)).collect();
        let glance = |row: Row<Record>| {
            awake.remove(&row.record.id).unwrap_or_else(|| Glance::of_stored(as_recorded(row)))
        };
        Ok(rows.into_iter().map(glance).collect())
    }

    /// Up to `most` live sandboxes that match, in order of id, from after one.
    pub(super) async fn scan(
        &self,
        owner: &Owner,
        filter: &Filter,
        (after, most): (&str, usize),
    ) -> Result<Vec<Row<Record>>> {
        let (owner, mut after, mut found) = (owner.to_string(), after.to_owned(), Vec::new());
        let is_filtered = filter.name.is_some() || !filter.metadata.is_empty();
        let limit = if is_filtered { ROWS_AT_ONCE } else { most.min(ROWS_AT_ONCE as usize) as i64 };
        loop {
            let rows = self.directory.owned_by::<Record>(&owner, (&after, limit)).await?;
            let last =
                rows.last().filter(|_| rows.len() as i64 == limit).map(|it| it.record.id.clone());
            found.extend(rows.into_iter().filter(|it| filter.matches(&it.record)));
            match last.filter(|_| found.len() < most) {
                Some(last) => after = last,
                None => return Ok(found),
            }
        }
    }

    /// In the same order.
    pub(super) async fn describe_rows(
        self: &Arc<Self>,
        owner: &Owner,
        rows: Vec<Row<Record>>,
        settled: bool,
    ) -> Vec<Description> {
        let request = |host: &str| {
            let theirs = rows.iter().filter(|it| it.host.as_deref() == Some(host));
            Request::Describe {
                owner: owner.clone(),
                ids: theirs.map(|it| it.record.id.clone()).collect(),
                settled,
            }
        };
        let answers = self.gather(hosts_of(&rows), request).await;
        let described =
            answers.into_iter().flat_map(|it| it.1.unwrap_or(Vec::<Description>::new()));
        let mut described: HashMap<_, _> = described.map(|it| (it.record.id.clone(), it)).collect();
        rows.into_iter()
            .map(|row| described.remove(&row.record.id).unwrap_or_else(|| as_recorded(row)))
            .collect()
    }

    pub(super) async fn describe_here(
        &self,
        engine: &Engine,
        owner: &Owner,
        keys: &[String],
        settled: bool,
    ) -> Vec<Description> {
        let here = keys.iter().filter_map(|key| engine.sandboxes.get(owner, key));
        let here: Vec<_> = here.filter(|it| !self.lost.lock().contains_key(&it.id)).collect();
        match settled {
            true => join_all(here.iter().map(|it| it.describe_quickly(&engine.limits)))
                .await
                .into_iter()
                .flatten()
                .collect(),
            false => here.iter().map(|it| it.description(Vec::new(), &engine.limits)).collect(),
        }
    }

    pub(super) async fn glance_here(
        self: Arc<Self>,
        engine: Arc<Engine>,
        owner: Owner,
    ) -> Result<Vec<Glance>> {
        blocking(move || {
            Ok(engine
                .glance_at_awake(&owner, self.samplers.lock().entry(owner.clone()).or_default()))
        })
        .await
    }
}

fn hosts_of(rows: &[Row<Record>]) -> Vec<String> {
    let live = rows.iter().filter(|it| it.has_live_host && !it.has_ended);
    Vec::from_iter(std::collections::BTreeSet::from_iter(live.filter_map(|it| it.host.clone())))
}

/// For one whose host has not described it.
fn as_recorded(Row { mut record, has_ended, has_live_host, host, .. }: Row<Record>) -> Description {
    if host.is_none() {
        record.holding.iter_mut().for_each(|it| it.host.clear());
    }
    let state = match record.instance {
        _ if has_ended => State::Ended,
        Some(_) if has_live_host => State::Paused,
        _ => State::Hibernated,
    };
    let saved = record.checkpoint.as_ref().filter(|_| !has_ended);
    let usage = Usage {
        disk_bytes: saved.map_or(0, |it| it.disk_bytes),
        cpu_seconds: record.cpu_seconds.max(0.0),
        memory_bytes: 0,
    };
    Description {
        jobs: saved.map(|it| it.jobs.clone()).unwrap_or_default(),
        usage: (!has_ended).then_some(usage),
        expires_at: record.ending.as_ref().map(|it| it.at).or(record.deadline),
        state,
        record,
    }
}
