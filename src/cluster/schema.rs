//! The cluster's tables, and the steps that bring older ones up to date.
//!
//! A released step is never changed. Hosts are upgraded one at a time, so a new step must leave the
//! release before it working. Columns exist for look-ups, and each `bytea` is sealed JSON.

use anyhow::{Context, Result};

use super::database::Database;

const STEPS: &[&str] = &["
    CREATE TABLE hosts (
        id         text PRIMARY KEY,
        session    bigint NOT NULL,
        profile    bytea NOT NULL,
        load       text NOT NULL,
        expires_at timestamptz NOT NULL,
        has_left   boolean NOT NULL DEFAULT false,
        needs      text[] NOT NULL DEFAULT '{}'
    );
    CREATE TABLE sandboxes (
        id             text COLLATE \"C\" PRIMARY KEY,
        owner          text NOT NULL,
        name           text,
        holds_name     boolean NOT NULL,
        host           text,
        epoch          bigint NOT NULL,
        version        bigint NOT NULL,
        record         bytea NOT NULL,
        state          text,
        stored_bytes   bigint NOT NULL,
        due_at         timestamptz,
        ended_at       timestamptz,
        upload         bytea,
        uploaded_state text,
        needs          text[] NOT NULL
    );
    CREATE INDEX ON sandboxes (owner, id) WHERE ended_at IS NULL;
    CREATE INDEX ON sandboxes (host) WHERE ended_at IS NULL;
    CREATE INDEX ON sandboxes (owner, name, ended_at) WHERE name IS NOT NULL;
    CREATE INDEX ON sandboxes (ended_at) WHERE ended_at IS NOT NULL;
    CREATE UNIQUE INDEX one_holder_of_a_name ON sandboxes (owner, name)
        WHERE holds_name AND ended_at IS NULL;
    CREATE TABLE catalog (
        kind       text,
        owner      text,
        name       text,
        alias      text,
        revision   bigint NOT NULL,
        changed_at timestamptz NOT NULL,
        value      bytea,
        needs      text[] NOT NULL,
        PRIMARY KEY (kind, owner, name)
    );
    CREATE INDEX ON catalog (revision);
    CREATE UNIQUE INDEX one_holder_of_an_alias ON catalog (kind, owner, alias);
    CREATE TABLE archives (
        name         text PRIMARY KEY,
        manifest     text NOT NULL,
        packs        text[] NOT NULL,
        needs        text[] NOT NULL,
        unused_since timestamptz
    );
    CREATE TABLE packs (
        name       text PRIMARY KEY,
        used_at    timestamptz NOT NULL DEFAULT now(),
        is_removed boolean NOT NULL DEFAULT false
    );
"];

/// Hosts that start together take turns.
const BEGINNING: &str = "
    SELECT pg_advisory_xact_lock(hashtext('cryobox schema'));
    CREATE TABLE IF NOT EXISTS cluster (id text, format integer NOT NULL, revision bigint NOT NULL);
    INSERT INTO cluster SELECT NULL, 0, 0 WHERE NOT EXISTS (SELECT FROM cluster);
";

pub async fn migrate(database: &Database) -> Result<()> {
    let steps = (0..).zip(STEPS).map(|(format, step)| {
        format!(
            "DO $step$ BEGIN IF (SELECT format FROM cluster) = {format} THEN
                {step}
                UPDATE cluster SET format = format + 1;
            END IF; END $step$;"
        )
    });
    let migrated = database.run_script(&format!("{BEGINNING}{}", steps.collect::<String>())).await;
    migrated.context("cannot make the cluster's tables; give cryobox a database that its user owns")
}
