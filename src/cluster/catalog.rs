//! What all hosts know alike, such as tokens and the names of images.
//!
//! Each change takes the next *revision* under one row's lock, so changes commit in the order of
//! their revisions. A host keeps a copy, and asks only for what is newer. A removal leaves a row
//! without a value, by which a host that was away learns of it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Result;
use super::database::{Database, Parameters};
use super::key::Key;

const PAGE: i64 = 5000;

pub struct Catalog {
    database: Database,
    key: Arc<Key>,
}

/// An item's place. What belongs to nobody has an empty owner.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub kind: String,
    pub owner: String,
    pub name: String,
}

pub struct Change<Item> {
    pub place: Place,
    pub revision: i64,
    /// None if it has been removed.
    pub item: Option<Result<Item>>,
}

/// What must be at a place for a write to it.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Anything,
    Revision(i64),
    Absent,
    /// Not even the trace of a removal.
    Unknown,
}

pub struct Write<'a, Item> {
    pub place: &'a Place,
    pub item: &'a Item,
    /// A second name, which no other item of this kind and owner may have.
    pub alias: Option<&'a str>,
    /// An item that has the alias is removed, rather than refusing the write.
    pub takes_alias: bool,
    /// The names of its archives.
    pub needs: Vec<String>,
    pub expected: Expected,
}

impl Place {
    pub fn new(kind: &str, owner: &str, name: &str) -> Self {
        Self { kind: kind.into(), owner: owner.into(), name: name.into() }
    }

    fn text(&self) -> String {
        format!("{} {} {}", self.kind, self.owner, self.name)
    }
}

impl Catalog {
    pub(super) fn new(database: &Database, key: Arc<Key>) -> Self {
        Self { database: database.clone(), key }
    }

    /// In order. Returns only some, if there are many.
    pub async fn changes_after<Item: DeserializeOwned>(
        &self,
        revision: i64,
    ) -> Result<(Vec<Change<Item>>, bool)> {
        const CHANGES: &str = "
            SELECT kind, owner, name, revision, value FROM catalog WHERE revision > $1
            ORDER BY revision LIMIT $2";
        let rows = self.database.query(CHANGES, &[&revision, &PAGE]).await?;
        let read = |row: &tokio_postgres::Row| {
            let place = Place::new(row.get(0), row.get(1), row.get(2));
            let item = row.get::<_, Option<_>>(4).map(|it| self.key.open(&place.text(), it));
            Change { place, revision: row.get(3), item }
        };
        Ok((rows.iter().map(read).collect(), rows.len() as i64 == PAGE))
    }

    /// Returns false if the place is not as expected, or the alias is taken.
    pub async fn put<Item: Serialize>(&self, write: Write<'_, Item>) -> Result<bool> {
        const PUT: &str = "
            WITH next AS (UPDATE cluster SET revision = revision + 2 RETURNING revision),
            replaced AS (
                UPDATE catalog SET value = NULL, alias = NULL, needs = '{}', changed_at = now(),
                    revision = next.revision - 1
                FROM next WHERE $7 AND (kind, owner, alias) = ($1, $2, $4) AND name <> $3
                RETURNING 1
            )
            INSERT INTO catalog AS old (kind, owner, name, alias, revision, changed_at, value, needs)
            SELECT $1, $2, $3, $4, revision, now(), $5, $6
            FROM next, (SELECT count(*) FROM replaced) AS first
            WHERE $8 OR EXISTS (SELECT FROM catalog WHERE (kind, owner, name) = ($1, $2, $3))
            ON CONFLICT (kind, owner, name) DO UPDATE SET alias = $4, revision = excluded.revision,
                changed_at = now(), value = $5, needs = $6
            WHERE CASE WHEN old.value IS NULL THEN $9 ELSE $10 OR old.revision = $11 END";
        use Expected::*;
        let Write { place: place @ Place { kind, owner, name }, alias, takes_alias, needs, .. } =
            &write;
        let value = self.key.seal(&place.text(), write.item);
        let (if_unknown, if_removed, if_present, revision) = match write.expected {
            Anything => (true, true, true, 0),
            Revision(revision) => (false, false, false, revision),
            Absent => (true, true, false, 0),
            Unknown => (true, false, false, 0),
        };
        let parameters: Parameters = &[
            kind,
            owner,
            name,
            alias,
            &value,
            needs,
            takes_alias,
            &if_unknown,
            &if_removed,
            &if_present,
            &revision,
        ];
        // Of two writes that take one alias at once, the second has not seen the first's row.
        for _ in 0..if *takes_alias { 10 } else { 1 } {
            match self.database.execute(PUT, parameters).await {
                Err(outage) if outage.is_duplicate => {}
                written => return written,
            }
        }
        Ok(false)
    }

    /// Returns whether it was there, and at this revision if one is given.
    pub async fn remove(
        &self,
        Place { kind, owner, name }: &Place,
        revision: Option<i64>,
    ) -> Result<bool> {
        const REMOVE: &str = "
            WITH next AS (UPDATE cluster SET revision = revision + 1 RETURNING revision)
            UPDATE catalog SET value = NULL, alias = NULL, needs = '{}', changed_at = now(),
                revision = next.revision
            FROM next WHERE (kind, owner, name) = ($1, $2, $3) AND value IS NOT NULL
            AND catalog.revision = coalesce($4, catalog.revision)";
        self.database.execute(REMOVE, &[kind, owner, name, &revision]).await
    }

    pub async fn forget_removed(&self, kind: &str, removed_for: Duration) -> Result<()> {
        const FORGET: &str = "
            DELETE FROM catalog
            WHERE kind = $1 AND value IS NULL AND changed_at < now() - make_interval(secs => $2)";
        self.database.execute(FORGET, &[&kind, &removed_for.as_secs_f64()]).await.map(drop)
    }
}
