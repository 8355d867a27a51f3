//! `cryobox prune`: removes sandboxes and snapshots that are no longer used.

use std::time::Duration;

use anyhow::Result;
use jiff::{Span, SpanRelativeTo, Timestamp};

use super::client::Client;
use super::table::{span, table};
use super::{print, warn};
use crate::api::control::ControlRequest;
use crate::api::control::{Prune, Pruned};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only what has been unused for this long, such as 90m, 12h or 30d
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = duration)]
    older_than: Duration,
    /// List what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// Also those of other users and of tokens
    #[arg(long)]
    all_owners: bool,
}

pub async fn prune(
    client: &Client,
    Arguments { older_than, dry_run, all_owners }: Arguments,
) -> Result<()> {
    let request = ControlRequest::Prune(Prune { older_than, dry_run, all_owners });
    let pruned: Vec<Pruned> = client.ask(&request, None).await?;
    if pruned.is_empty() {
        let age = span(older_than.as_secs() as i64);
        warn(&format!("nothing has been unused for {age}; --older-than sets that time"));
        return Ok(());
    }
    let count = pruned.len();
    print(&table(["ID", "NAME", "OWNER", "UNUSED", "SIZE"], pruned.into_iter().map(row)))?;
    warn(&format!("{} {count}", if dry_run { "would remove these" } else { "removed these" }));
    Ok(())
}

fn row(Pruned { id, name, owner, last_used, size }: Pruned) -> [String; 5] {
    let unused = span(Timestamp::now().duration_since(last_used).as_secs());
    [id, name.unwrap_or("-".into()), owner, unused, format!("{} MiB", size >> 20)]
}

/// A bare number could mean seconds or days, and so is refused.
fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = (if text == "0" { "0s" } else { text }).parse::<Span>();
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    signed
        .and_then(Duration::try_from)
        .or(Err("write a time with its unit, such as 90m, 12h or 30d"))
}
