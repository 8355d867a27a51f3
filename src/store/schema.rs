//! The format of the state folder, and the steps that bring an older one up to date.
//!
//! The format's version is SQLite's `user_version`: the number of steps applied. A released step
//! is never changed. Columns exist for look-ups; the rest of a row is JSON, whose new fields need
//! a default rather than a step.

use anyhow::{Result, ensure};
use rusqlite::Connection;

const STEPS: &[&str] = &[
    "
    CREATE TABLE sandboxes (
        id       TEXT PRIMARY KEY,
        owner    TEXT NOT NULL,
        name     TEXT,
        ended_at INTEGER,
        record   TEXT NOT NULL
    ) STRICT;
    CREATE INDEX sandboxes_by_name ON sandboxes (owner, name);
    CREATE INDEX sandboxes_by_end ON sandboxes (ended_at);
",
    "
    CREATE TABLE snapshots (
        id     TEXT PRIMARY KEY,
        record TEXT NOT NULL
    ) STRICT;
",
    "
    CREATE TABLE tokens (
        name   TEXT PRIMARY KEY,
        record TEXT NOT NULL
    ) STRICT;
",
    // Snapshots lose the lifetime of seven days that was their default. Those from before may have
    // been used at any time, and sandboxes from before may have been given variables.
    "
    UPDATE snapshots SET record = json_set(record, '$.expires_at', NULL)
        WHERE unixepoch(record ->> '$.expires_at') - unixepoch(record ->> '$.created_at') = 604800;
    UPDATE snapshots SET record = json_set(record, '$.last_used', strftime('%Y-%m-%dT%H:%M:%SZ'));
    UPDATE sandboxes SET record = json_set(record, '$.initial', json('{\"has_envs\": true}'))
        WHERE ended_at IS NULL AND record ->> '$.checkpoint' IS NULL;
    ",
    // Records may name host storage and packed checkpoints, which an earlier cryobox would lose.
    "",
    "
    CREATE TABLE volumes (
        id     TEXT PRIMARY KEY,
        record TEXT NOT NULL
    ) STRICT;
",
];

pub fn migrate(connection: &mut Connection) -> Result<()> {
    let found: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        found as usize <= STEPS.len(),
        "they are in format {found}, and this cryobox knows formats up to {}; use a newer cryobox",
        STEPS.len()
    );
    for (version, step) in (1u32..).zip(STEPS).skip(found as usize) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(step)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}
