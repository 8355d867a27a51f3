//! The table of sandboxes: each one's host, its record, and its last upload.
//!
//! A sandbox's *epoch* rises whenever it leaves a host, and every write names the epoch that its
//! writer knows. So a host that has lost a sandbox can change nothing of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Result;
use super::database::{Database, Parameters};
use super::key::Key;

const COLUMNS: &str = "
    SELECT sandboxes.id, owner, host, epoch, record, state, uploaded_state, ended_at IS NOT NULL,
        coalesce(expires_at > clock_timestamp(), false), coalesce(has_left, true), version
    FROM sandboxes LEFT JOIN hosts ON hosts.id = host";

/// With `$2` for the epoch and `$3` for this host. The lock makes a renewal of the other host's
/// lease come either wholly before or wholly after.
const IS_FREE: &str = "
    id = $1 AND epoch = $2 AND ended_at IS NULL AND (host IS NULL OR host = $3 OR EXISTS (
        SELECT FROM hosts WHERE hosts.id = host AND expires_at < clock_timestamp() FOR SHARE
    ))";

const HAS_NO_LIVE_HOST: &str = "
    ended_at IS NULL AND (host IS NULL OR host = ANY (
        ARRAY(SELECT id FROM hosts WHERE expires_at < clock_timestamp())
    ))";

pub struct Directory {
    database: Database,
    key: Arc<Key>,
    host: String,
    /// A write that has timed out may still arrive, after a later one.
    last_version: AtomicI64,
}

pub struct Row<Record> {
    pub record: Record,
    pub host: Option<String>,
    pub epoch: i64,
    pub version: i64,
    /// Its last upload has all of it.
    pub is_uploaded: bool,
    pub uploaded_state: Option<String>,
    pub has_ended: bool,
    pub has_live_host: bool,
    /// It has no host, or one that has given its lease up.
    pub is_given_up: bool,
}

/// What a host says of a sandbox that it has.
pub struct Entry<'a, Record> {
    pub id: &'a str,
    pub owner: &'a str,
    pub name: Option<&'a str>,
    /// Refuses a new sandbox if another that holds this name lives.
    pub holds_name: bool,
    pub epoch: i64,
    /// From [`Directory::next_version`], at the time that the record was read.
    pub version: i64,
    pub record: &'a Record,
    /// Names what it has on the disk, unless it is awake.
    pub state: Option<String>,
    pub stored_bytes: u64,
    /// When it needs a host although nobody calls it.
    pub due_at: Option<SystemTime>,
    pub has_ended: bool,
}

/// A state of a sandbox that the bucket has.
pub struct Uploaded<'a, Upload> {
    pub state: &'a str,
    pub upload: &'a Upload,
    /// The names of its archives.
    pub needs: Vec<String>,
}

#[derive(PartialEq)]
pub enum Written {
    Done {
        namesakes: i64,
    },
    NameIsHeld,
    /// The sandbox is not this host's, or a later write has come first.
    Refused,
}

/// Of a sandbox that the table gives to this host.
pub struct Held {
    pub epoch: i64,
    pub state: Option<String>,
    pub uploaded_state: Option<String>,
}

impl Directory {
    pub(super) async fn new(database: &Database, host: &str, key: Arc<Key>) -> Result<Self> {
        const LAST: &str =
            "SELECT max(version) FROM sandboxes WHERE host = $1 AND ended_at IS NULL";
        let last: Option<i64> = database.query(LAST, &[&host]).await?[0].get(0);
        // Well above any write of the last daemon's that is still on its way.
        let last_version = (last.unwrap_or(0) + (1 << 32)).into();
        Ok(Self { database: database.clone(), key, host: host.into(), last_version })
    }

    pub fn next_version(&self) -> i64 {
        self.last_version.fetch_add(1, Ordering::SeqCst)
    }

    /// Adds the sandbox if it is new. It also counts, up to two, the live others of its name.
    pub async fn write<Record: Serialize, Upload: Serialize>(
        &self,
        entry: Entry<'_, Record>,
        uploaded: Option<Uploaded<'_, Upload>>,
    ) -> Result<Written> {
        const WRITE: &str = "
            INSERT INTO sandboxes AS old (id, owner, name, holds_name, host, epoch, version, record,
                state, stored_bytes, due_at, ended_at, upload, uploaded_state, needs)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, CASE WHEN $12 THEN now() END, $13,
                $14, $15)
            ON CONFLICT (id) DO UPDATE SET version = $7, record = $8, state = $9, stored_bytes = $10,
                due_at = $11, ended_at = excluded.ended_at,
                upload = CASE WHEN NOT $12 THEN coalesce($13, old.upload) END,
                uploaded_state = coalesce($14, old.uploaded_state),
                needs = CASE WHEN $13 IS NULL THEN old.needs ELSE $15 END
            WHERE old.host = $5 AND old.epoch = $6 AND old.version < $7 AND old.ended_at IS NULL
            RETURNING (SELECT count(*) FROM (
                SELECT FROM sandboxes WHERE owner = $2 AND name = $3 AND ended_at IS NULL
                AND id <> $1 LIMIT 2
            ) AS namesakes)";
        let Entry { id, owner, name, holds_name, epoch, version, state, due_at, has_ended, .. } =
            &entry;
        let (record, bytes) =
            (self.key.seal(&place(id, owner), entry.record), entry.stored_bytes as i64);
        let upload = uploaded.as_ref().map(|it| self.key.seal(&upload_place(id), it.upload));
        let (uploaded_state, needs) =
            uploaded.map(|it| (Some(it.state), it.needs)).unwrap_or_default();
        let parameters: Parameters = &[
            id,
            owner,
            name,
            holds_name,
            &self.host,
            epoch,
            version,
            &record,
            state,
            &bytes,
            due_at,
            has_ended,
            &upload,
            &uploaded_state,
            &needs,
        ];
        match self.database.query(WRITE, parameters).await {
            Err(outage) if outage.is_duplicate => Ok(Written::NameIsHeld),
            rows => Ok(rows?
                .first()
                .map_or(Written::Refused, |it| Written::Done { namesakes: it.get(0) })),
        }
    }

    /// Leaves the sandbox to any host, unless its last upload lacks something.
    pub async fn release(&self, id: &str, epoch: i64) -> Result<bool> {
        const RELEASE: &str = "
            UPDATE sandboxes SET host = NULL, epoch = epoch + 1
            WHERE id = $1 AND epoch = $2 AND host = $3 AND state = uploaded_state";
        self.database.execute(RELEASE, &[&id, &epoch, &self.host]).await
    }

    /// Takes a sandbox that no live host has, if it has not changed since `version`. It then has
    /// the next epoch, this record, and the state of its last upload.
    pub async fn claim(
        &self,
        (id, owner): (&str, &str),
        (epoch, version): (i64, i64),
        record: &impl Serialize,
    ) -> Result<bool> {
        let claim = format!(
            "UPDATE sandboxes SET host = $3, epoch = epoch + 1, version = 0, record = $5,
                state = uploaded_state
            WHERE version = $4 AND {IS_FREE}"
        );
        let record = self.key.seal(&place(id, owner), record);
        self.database.execute(&claim, &[&id, &epoch, &self.host, &version, &record]).await
    }

    /// Ends a sandbox that no live host has, if it has not changed since `version`.
    pub async fn end(
        &self,
        (id, owner): (&str, &str),
        (epoch, version): (i64, i64),
        record: &impl Serialize,
    ) -> Result<bool> {
        let end = format!(
            "UPDATE sandboxes SET epoch = epoch + 1, ended_at = now(), record = $5, upload = NULL
            WHERE version = $4 AND {IS_FREE}"
        );
        let record = self.key.seal(&place(id, owner), record);
        self.database.execute(&end, &[&id, &epoch, &self.host, &version, &record]).await
    }

    pub async fn get<R: DeserializeOwned>(&self, id: &str) -> Result<Option<Row<R>>> {
        Ok(self.select("sandboxes.id = $1", &[&id]).await?.pop())
    }

    /// Up to 21 that live, or else the last to have ended.
    pub async fn named<R: DeserializeOwned>(&self, owner: &str, name: &str) -> Result<Vec<Row<R>>> {
        const NAMED: &str = "owner = $1 AND name = $2 ORDER BY ended_at DESC LIMIT 21";
        // PostgreSQL's text cannot hold it, and no name has it.
        if name.contains('\0') {
            return Ok(Vec::new());
        }
        let mut rows = self.select(NAMED, &[&owner, &name]).await?;
        rows.truncate(rows.iter().filter(|row| !row.has_ended).count().max(1));
        Ok(rows)
    }

    /// The owner's live sandboxes in order of id, from after `id`.
    pub async fn owned_by<R: DeserializeOwned>(
        &self,
        owner: &str,
        (id, limit): (&str, i64),
    ) -> Result<Vec<Row<R>>> {
        const OWNED: &str =
            "owner = $1 AND ended_at IS NULL AND sandboxes.id > $2 ORDER BY sandboxes.id LIMIT $3";
        self.select(OWNED, &[&owner, &id, &limit]).await
    }

    /// The live sandboxes that no live host has.
    pub async fn without_host<R: DeserializeOwned>(&self, only_due: bool) -> Result<Vec<Row<R>>> {
        self.select(&format!("{HAS_NO_LIVE_HOST} AND (due_at <= now() OR NOT $1)"), &[&only_due])
            .await
    }

    /// For each owner, the number and the bytes of those.
    pub async fn usage_without_host(&self) -> Result<Vec<(String, usize, u64)>> {
        let sums = format!(
            "SELECT owner, count(*), sum(stored_bytes)::bigint FROM sandboxes
            WHERE {HAS_NO_LIVE_HOST} GROUP BY owner"
        );
        let read = |row: &tokio_postgres::Row| {
            (row.get(0), row.get::<_, i64>(1) as usize, row.get::<_, i64>(2) as u64)
        };
        Ok(self.database.query(&sums, &[]).await?.iter().map(read).collect())
    }

    /// The number of live sandboxes of each host, and of none.
    pub async fn count_by_host(&self) -> Result<Vec<(Option<String>, usize)>> {
        const COUNT: &str =
            "SELECT host, count(*) FROM sandboxes WHERE ended_at IS NULL GROUP BY host";
        let rows = self.database.query(COUNT, &[]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get::<_, i64>(1) as usize)).collect())
    }

    /// The owner and id of every live sandbox.
    pub async fn ids(&self) -> Result<Vec<(String, String)>> {
        let rows =
            self.database.query("SELECT owner, id FROM sandboxes WHERE ended_at IS NULL", &[]);
        Ok(rows.await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// By id.
    pub async fn held(&self) -> Result<Vec<(String, Held)>> {
        const HELD: &str = "
            SELECT id, epoch, state, uploaded_state FROM sandboxes
            WHERE host = $1 AND ended_at IS NULL";
        let read = |row: &tokio_postgres::Row| {
            (row.get(0), Held { epoch: row.get(1), state: row.get(2), uploaded_state: row.get(3) })
        };
        Ok(self.database.query(HELD, &[&self.host]).await?.iter().map(read).collect())
    }

    /// None if there is none, or if the sandbox has changed since `version`.
    pub async fn upload_of<Upload: DeserializeOwned>(
        &self,
        id: &str,
        (epoch, version): (i64, i64),
    ) -> Result<Option<Upload>> {
        const UPLOAD: &str = "
            SELECT upload FROM sandboxes
            WHERE id = $1 AND epoch = $2 AND version = $3 AND upload IS NOT NULL";
        let rows = self.database.query(UPLOAD, &[&id, &epoch, &version]).await?;
        rows.first().map(|row| self.key.open(&upload_place(id), row.get(0))).transpose()
    }

    /// Frees the id of a sandbox that has ended, for one that comes back from a backup.
    pub async fn forget(&self, id: &str) -> Result<()> {
        const FORGET: &str = "DELETE FROM sandboxes WHERE id = $1 AND ended_at IS NOT NULL";
        self.database.execute(FORGET, &[&id]).await.map(drop)
    }

    /// A few at a time, so that the statement stays short.
    pub async fn forget_ended(&self, ended_for: Duration) -> Result<()> {
        const FORGET: &str = "
            DELETE FROM sandboxes WHERE id = ANY (ARRAY(
                SELECT id FROM sandboxes WHERE ended_at < now() - make_interval(secs => $1) LIMIT 10000
            ))";
        while self.database.execute(FORGET, &[&ended_for.as_secs_f64()]).await? {}
        Ok(())
    }

    async fn select<R: DeserializeOwned>(
        &self,
        condition: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row<R>>> {
        let rows = self.database.query(&format!("{COLUMNS} WHERE {condition}"), parameters).await?;
        let read = |row: &tokio_postgres::Row| {
            let (state, uploaded_state): (Option<String>, _) = (row.get(5), row.get(6));
            Ok(Row {
                record: self.key.open(&place(row.get(0), row.get(1)), row.get(4))?,
                host: row.get(2),
                epoch: row.get(3),
                version: row.get(10),
                is_uploaded: state.is_some() && state == uploaded_state,
                uploaded_state,
                has_ended: row.get(7),
                has_live_host: row.get(8),
                is_given_up: row.get(9),
            })
        };
        rows.iter().map(read).collect()
    }
}

fn place(id: &str, owner: &str) -> String {
    format!("{id} of {owner}")
}

fn upload_place(id: &str) -> String {
    format!("the upload of {id}")
}
