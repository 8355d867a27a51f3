//! `cryobox events` and `top`: what all of your sandboxes do, as it happens.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use serde_json::{Value, json};

use super::client::{self, Client};
use super::table::table;
use super::{pair, printable, warn};
use crate::api::control::{ControlRequest, Event, StreamItem, Usage};

const TYPES: [&str; 7] = ["sandbox", "job", "network", "snapshot", "image", "volume", "secret"];
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Events {
    /// Only those with this type, event or sandbox; may be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = filter)]
    filter: Vec<(String, String)>,
    /// Print a line of JSON for each
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Top {
    /// Their ids or names [default: all that are awake]
    #[arg(value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    /// Print once, as happens anyway unless the output is a terminal
    #[arg(long)]
    no_stream: bool,
    /// Print JSON, once
    #[arg(long)]
    json: bool,
}

pub async fn events(client: &Client, Events { filter, json }: Events) -> Result<()> {
    let connection = client.send(&ControlRequest::Events, None).await?;
    loop {
        let event = match client::next_seen(&connection).await? {
            Event::Item(StreamItem::Event(event)) => json!(event),
            Event::Item(StreamItem::Overflow) => {
                warn("some events were lost, since they came faster than they were read");
                continue;
            }
            Event::Item(_) | Event::CaughtUp => continue,
            done => return Ok(client::result::<Value>(done).map(drop)?),
        };
        let line = if json { event.to_string() } else { line(&event) };
        if passes(&event, &filter) && writeln!(io::stdout(), "{line}").is_err() {
            return Ok(());
        }
    }
}

pub async fn top(client: &Client, Top { sandboxes, no_stream, json }: Top) -> Result<()> {
    let connection = client.send(&ControlRequest::Top { sandboxes }, None).await?;
    loop {
        let all = match client::next_seen(&connection).await? {
            Event::Usage(all) => all,
            done => return Ok(client::result::<Value>(done).map(drop)?),
        };
        if json {
            return super::print(&format!("{:#}\n", json!(all)));
        }
        let heading = ["ID", "NAME", "STATE", "CPU %", "CPU TIME", "MEMORY", "DISK"];
        if no_stream || !io::stdout().is_terminal() {
            return super::print(&table(heading, all.into_iter().map(row)));
        }
        let height = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_row);
        let room = usize::from(height).checked_sub(2).unwrap_or(usize::MAX);
        super::print(
            &(CLEAR_SCREEN.to_owned() + &table(heading, all.into_iter().take(room).map(row))),
        )?;
    }
}

fn row(usage: Usage) -> [String; 7] {
    [
        usage.sandbox_id,
        usage.sandbox_name.unwrap_or("-".into()),
        format!("{:?}", usage.state).to_lowercase(),
        format!("{:.1}", usage.cpu_percent),
        format!("{:.1}s", usage.cpu_seconds),
        format!("{}/{} MiB", usage.memory_used_mb, usage.memory_mb),
        format!("{}/{} MiB", usage.disk_used_mb, usage.disk_mb),
    ]
}

fn line(event: &Value) -> String {
    let text = |field: &str| event[field].as_str().unwrap_or_default();
    let time = text("time").parse::<jiff::Timestamp>().unwrap_or_default();
    let sandbox = Some(text("sandbox_id")).filter(|&id| id != text("id")).unwrap_or_default();
    let all = [("sandbox", sandbox), ("name", text("sandbox_name")), ("detail", text("detail"))];
    let given = all.iter().filter(|it| !it.1.is_empty()).map(|(key, it)| format!("{key}={it}"));
    let given = given.collect::<Vec<_>>().join(", ");
    let given = if given.is_empty() { given } else { format!(" ({given})") };
    printable(&format!("{time:.3} {} {} {}{given}", text("type"), text("action"), text("id")))
}

/// As with Docker, one filter of each key must match.
fn passes(event: &Value, filters: &[(String, String)]) -> bool {
    let matches = |(key, value): &(String, String)| match &**key {
        "type" => event["type"] == *value,
        "event" => event["action"] == *value,
        _ => event["sandbox_id"] == *value || event["sandbox_name"] == *value,
    };
    filters.iter().all(|(key, _)| filters.iter().filter(|it| it.0 == *key).any(matches))
}

fn filter(text: &str) -> Result<(String, String), String> {
    let (key, value) = pair(text)?;
    match &*key {
        "type" if !TYPES.contains(&&*value) => Err(format!("the types are {}", TYPES.join(", "))),
        "type" | "event" | "sandbox" => Ok((key, value)),
        _ => Err("the keys are type, event and sandbox".into()),
    }
}
