//! The table of hosts, in which each renews its lease and says how busy it is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::Database;
use super::key::Key;
use super::{Outage, Result};

pub struct Hosts {
    database: Database,
    renewals: Database,
    key: Arc<Key>,
    id: String,
    /// Tells this daemon from earlier ones, and from one on a copy of the state folder.
    session: i64,
    has_registered: AtomicBool,
    lease: Duration,
}

pub struct Renewed {
    /// The catalog's.
    pub revision: i64,
    /// A database that has restarted may have lost its latest writes.
    pub database_started_at: SystemTime,
}

pub struct HostRow<Profile, Load> {
    pub id: String,
    pub session: i64,
    /// None for a session whose profile the reader has.
    pub profile: Option<Profile>,
    pub load: Load,
    pub is_live: bool,
    /// It has given its lease up.
    pub has_left: bool,
}

impl Hosts {
    pub(super) fn new(database: &Database, id: &str, key: Arc<Key>, lease: Duration) -> Self {
        let (renewals, database) = (database.dedicated(lease / 4), database.clone());
        let (id, session, has_registered) = (id.into(), rand::random(), false.into());
        Self { database, renewals, key, id, session, has_registered, lease }
    }

    pub async fn renew(&self, profile: &impl Serialize, load: &impl Serialize) -> Result<Renewed> {
        const RENEW: &str = "
            INSERT INTO hosts (id, session, profile, load, expires_at)
            VALUES ($1, $2, $3, $4, clock_timestamp() + make_interval(secs => $5))
            ON CONFLICT (id) DO UPDATE SET session = $2, profile = $3, load = $4, has_left = false,
                expires_at = excluded.expires_at
            WHERE hosts.session = $2 OR $6
            RETURNING (SELECT revision FROM cluster), pg_postmaster_start_time()";
        let (profile, load) =
            (self.key.seal(&self.id, profile), serde_json::json!(load).to_string());
        let (seconds, is_first) =
            (self.lease.as_secs_f64(), !self.has_registered.load(Ordering::SeqCst));
        let rows = self
            .renewals
            .query(RENEW, &[&self.id, &self.session, &profile, &load, &seconds, &is_first])
            .await?;
        let row = rows.first().ok_or_else(|| {
            Outage::of_database(
                "a daemon on a copy of this state folder has taken this host's place",
            )
        })?;
        self.has_registered.store(true, Ordering::SeqCst);
        Ok(Renewed { revision: row.get(0), database_started_at: row.get(1) })
    }

    /// Nothing may run here any more.
    pub async fn leave(&self) -> Result<()> {
        const LEAVE: &str = "
            UPDATE hosts SET expires_at = clock_timestamp(), has_left = true
            WHERE id = $1 AND session = $2";
        self.renewals.execute(LEAVE, &[&self.id, &self.session]).await.map(drop)
    }

    pub async fn list<Profile: DeserializeOwned, Load: DeserializeOwned + Default>(
        &self,
        known_sessions: &[i64],
    ) -> Result<Vec<HostRow<Profile, Load>>> {
        const LIST: &str = "
            SELECT id, session, CASE WHEN session <> ALL ($1) THEN profile END, load,
                expires_at > clock_timestamp(), has_left
            FROM hosts";
        let rows = self.database.query(LIST, &[&known_sessions]).await?;
        let read = |row: &tokio_postgres::Row| HostRow {
            id: row.get(0),
            session: row.get(1),
            profile: row.get::<_, Option<_>>(2).and_then(|it| self.key.open(row.get(0), it).ok()),
            load: serde_json::from_str(row.get(3)).unwrap_or_default(),
            is_live: row.get(4),
            has_left: row.get(5),
        };
        Ok(rows.iter().map(read).collect())
    }

    /// Removes the hosts that have been gone for this long, and have no sandbox and no other use.
    pub async fn forget(&self, gone_for: Duration, in_use: &[String]) -> Result<()> {
        const FORGET: &str = "
            DELETE FROM hosts WHERE expires_at < now() - make_interval(secs => $1) AND id <> ALL ($2)
            AND NOT EXISTS (SELECT FROM sandboxes WHERE host = hosts.id AND ended_at IS NULL)";
        self.database.execute(FORGET, &[&gone_for.as_secs_f64(), &in_use]).await.map(drop)
    }
}
