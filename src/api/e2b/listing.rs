//! The routes that list sandboxes and measure them.

use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, HeaderValue};
use axum::routing::get;
use futures_util::future::join_all;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Routes;
use super::body::{Json, Query};
use super::client::Client;
use super::error::Result;
use super::sandboxes::{cpu_count, summary, template_of, time};
use crate::service::{self, Call, Code, Description, Filter, Record, State};

const MAX_PAGE: usize = 100;
/// How long a running sandbox's use of the CPU is measured for.
const SAMPLE: Duration = Duration::from_millis(200);
/// A range of time that ended this many seconds ago still means now.
const SLACK: i64 = 5;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Search {
    metadata: Option<String>,
    /// With commas between them.
    state: Option<String>,
    order: Option<Order>,
    started_after: Option<Timestamp>,
    template: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Asc,
    Desc,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Several {
    sandbox_ids: String,
}

pub type Page = (HeaderMap, Json<Vec<Value>>);

/// The query of a list that has no choice of order.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    next_token: Option<String>,
    limit: Option<usize>,
}

pub fn routes() -> Routes {
    Router::new()
        .route("/sandboxes", get(list_running))
        .route("/v2/sandboxes", get(list))
        .route("/sandboxes/metrics", get(measure_several))
        .route("/sandboxes/{id}/metrics", get(measure))
}

async fn list(client: Client, Query(search): Query<Search>) -> Result<Page> {
    let found = search.find(&client).await?.into_iter();
    let entries = found.map(|record| (record.created_at, record.id.clone(), summary(&record)));
    Ok(page(entries, search.order.unwrap_or(Order::Desc), search.next_token, search.limit))
}

async fn list_running(client: Client, Query(search): Query<Search>) -> Result<Json<Vec<Value>>> {
    let search = Search { state: Some("running".into()), ..search };
    Ok(Json(search.find(&client).await?.iter().map(summary).collect()))
}

/// In order of time. A token is the place of the last entry of the page before.
pub fn page(
    entries: impl Iterator<Item = (Timestamp, String, Value)>,
    order: Order,
    token: Option<String>,
    limit: Option<usize>,
) -> Page {
    let place = |at: Timestamp, id| format!("{:020}-{id}", at.as_nanosecond());
    let mut entries: Vec<_> = entries.map(|(at, id, entry)| (place(at, id), entry)).collect();
    let compare = |a: &String, b: &String| if order == Order::Asc { a.cmp(b) } else { b.cmp(a) };
    entries.retain(|(place, _)| token.as_ref().is_none_or(|token| compare(place, token).is_gt()));
    entries.sort_by(|a, b| compare(&a.0, &b.0));
    let (limit, mut headers) = (limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE), HeaderMap::new());
    if entries.len() > limit
        && let Ok(token) = HeaderValue::from_str(&entries[limit - 1].0)
    {
        headers.insert("x-next-token", token);
    }
    (headers, Json(entries.into_iter().take(limit).map(|(_, entry)| entry).collect()))
}

impl Paging {
    pub fn newest_first(self, entries: impl Iterator<Item = (Timestamp, String, Value)>) -> Page {
        page(entries, Order::Desc, self.next_token, self.limit)
    }
}

impl Search {
    async fn find(&self, client: &Client) -> Result<Vec<Record>> {
        // The SDKs encode each key and value twice.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs =
            url::form_urlencoded::parse(self.metadata.as_deref().unwrap_or_default().as_bytes());
        let metadata = pairs.map(|(key, value)| (decode(&key), decode(&value))).collect();
        let work = async |call: Call| call.records(&Filter { name: None, metadata }).await;
        let mut records = client.call("e2b.sandbox.list", work).await?;
        records.retain(|record| self.admits(record));
        Ok(records)
    }

    fn admits(&self, record: &Record) -> bool {
        let state = if record.suspension.is_some() { "paused" } else { "running" };
        self.state.as_ref().is_none_or(|states| states.split(',').any(|it| it == state))
            && self.started_after.is_none_or(|after| record.created_at >= after)
            && self.template.as_ref().is_none_or(|it| it == template_of(record))
    }
}

/// No history is kept, so there is one sample, and only if the range reaches the present.
async fn measure(
    client: Client,
    Path(id): Path<String>,
    Query(range): Query<Range>,
) -> Result<Json<Vec<Value>>> {
    let now = Timestamp::now().as_second();
    let is_now =
        range.start.is_none_or(|it| it <= now) && range.end.is_none_or(|it| it >= now - SLACK);
    let sample =
        client.call("e2b.sandbox.metrics", async move |call| sample(&call, &id).await).await?;
    Ok(Json(is_now.then_some(sample).into_iter().collect()))
}

async fn measure_several(client: Client, Query(asked): Query<Several>) -> Result<Json<Value>> {
    let work = async move |call: Call| {
        let ids: Vec<&str> = asked.sandbox_ids.split(',').collect();
        if ids.len() > MAX_PAGE {
            return Err(
                Code::LimitExceeded.because(format!("ask for {MAX_PAGE} sandboxes at most"))
            );
        }
        let samples = join_all(ids.iter().map(|id| sample(&call, id))).await;
        let found = ids.into_iter().zip(samples).filter_map(|(id, it)| Some((id.into(), it.ok()?)));
        Ok(found.collect::<Map<_, _>>())
    };
    Ok(Json(json!({"sandboxes": client.call("e2b.sandbox.metrics", work).await?})))
}

async fn sample(call: &Call, id: &str) -> service::Result<Value> {
    let (first, began) = (call.inspect(id).await?, Instant::now());
    if first.state == State::Running {
        tokio::time::sleep(SAMPLE).await;
    }
    let (Description { record, usage, .. }, now) = (call.inspect(id).await?, Timestamp::now());
    let (usage, before) = (usage.unwrap_or_default(), first.usage.unwrap_or_default());
    let cores =
        (usage.cpu_seconds - before.cpu_seconds) / began.elapsed().max(SAMPLE).as_secs_f64();
    Ok(json!({
        "timestamp": time(now),
        "timestampUnix": now.as_second(),
        "cpuCount": cpu_count(&record),
        "cpuUsedPct": (100.0 * cores / record.config.cpus).clamp(0.0, 100.0),
        "memUsed": usage.memory_bytes,
        "memTotal": record.config.memory_mb << 20,
        "memCache": 0,
        "diskUsed": usage.disk_bytes,
        "diskTotal": record.config.disk_mb << 20,
    }))
}
