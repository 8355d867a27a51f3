//! `cryobox ps` and `logs`: what runs in a sandbox, and what has. Neither wakes it.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::client::{self, Client};
use super::table::{span, table};
use super::{print, printable, sandboxes};
use crate::api::control::{Connection, ControlRequest, Entry, Event, JobEntry, StreamItem};
use crate::wire::Status;

#[derive(clap::Args)]
pub struct Ps {
    /// The sandbox's id or name. Without one, this is `ls`
    sandbox: Option<String>,
    /// Also list the jobs that have ended
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    list: sandboxes::List,
}

#[derive(clap::Args)]
pub struct Logs {
    /// Go on until the job or the sandbox ends
    #[arg(short, long)]
    follow: bool,
    /// Start with only this many of the latest jobs, or with JOB of its last lines
    #[arg(short = 'n', long, value_name = "COUNT")]
    tail: Option<usize>,
    /// Say when each job started
    #[arg(short, long)]
    timestamps: bool,
    /// Print each job as a line of JSON, with its code and output. With -f, that is once it ends
    #[arg(long)]
    json: bool,
    /// The sandbox's id or name
    sandbox: String,
    /// Print only this job's output
    job: Option<String>,
}

#[derive(Serialize)]
struct Job {
    job_id: String,
    status: Status,
    exit_code: Option<i32>,
    /// In unix seconds.
    started_at: Option<i64>,
    duration_ms: Option<u64>,
    summary: String,
}

impl Job {
    fn of(id: u64, job: &JobEntry) -> Self {
        Self {
            job_id: job.job_id.clone(),
            status: job.status,
            exit_code: job.exit_code,
            started_at: Some(id as i64 / 1_000_000),
            duration_ms: (job.status != Status::Running).then_some(job.duration_ms),
            summary: job.summary(),
        }
    }

    fn row(self) -> [String; 5] {
        let age = self.started_at.map(|at| span(Timestamp::now().as_second() - at) + " ago");
        let (status, took) = (verdict(self.status, self.exit_code), self.duration_ms.map(duration));
        [self.job_id, status, age.unwrap_or("-".into()), took.unwrap_or("-".into()), self.summary]
    }
}

pub async fn ps(client: &Client, Ps { sandbox, all, list }: Ps) -> Result<()> {
    let Some(sandbox) = sandbox else { return sandboxes::list(client, list).await };
    if !list.label.is_empty() {
        bail!("jobs have no labels; leave out --label, or the sandbox");
    }
    let entries = open(client, &sandbox, false).await?.1;
    let jobs = entries.iter().filter_map(|entry| Some(Job::of(entry.id, entry.job.as_ref()?)));
    let mut jobs: Vec<_> = jobs.collect();
    // The guest agent also knows of jobs from before the timeline, and of what a job left running.
    let listed = client.tool("listSandboxes", json!({"sandbox_id": sandbox})).await?;
    let live = listed["sandboxes"][0]["jobs"].as_array().cloned().unwrap_or_default();
    jobs.retain(|job| all || live.iter().any(|it| it["job_id"] == job.job_id));
    for job in live {
        let text = |field: &str| job[field].as_str().unwrap_or_default().to_owned();
        let (job_id, started_at) = (text("job_id"), job["started_at"].as_i64());
        match jobs.iter().rposition(|it| it.job_id == job_id) {
            Some(at) if all => jobs[at].started_at = started_at.or(jobs[at].started_at),
            known => {
                let known = known.map(|at| jobs.remove(at));
                jobs.retain(|it| it.job_id != job_id);
                jobs.push(Job {
                    job_id,
                    status: serde_json::from_value(job["status"].clone())?,
                    exit_code: known.as_ref().and_then(|it| it.exit_code),
                    duration_ms: known.as_ref().and_then(|it| it.duration_ms),
                    started_at: started_at.or(known.and_then(|it| it.started_at)),
                    summary: text("summary"),
                });
            }
        }
    }
    jobs.reverse();
    print(&match (list.json, list.quiet) {
        (true, _) => format!("{:#}\n", json!(jobs)),
        (_, true) => jobs.iter().map(|job| printable(&job.job_id) + "\n").collect(),
        _ => table(["JOB", "STATUS", "STARTED", "TOOK", "COMMAND"], jobs.into_iter().map(Job::row)),
    })
}

pub async fn logs(client: &Client, logs: Logs) -> Result<()> {
    let (connection, mut entries) = open(client, &logs.sandbox, logs.follow).await?;
    let mut printer = Printer { logs: &logs, seen: HashMap::new(), last: None };
    entries.retain(|entry| printer.wants(entry));
    if let (Some(job), []) = (&logs.job, &entries[..]) {
        bail!(
            "the sandbox's timeline has no job {job:?}; `cryobox ps -a {}` lists those that it has",
            printable(&logs.sandbox)
        );
    }
    let shown = if logs.job.is_some() { 1 } else { logs.tail.unwrap_or(usize::MAX) };
    let (earlier, shown) = entries.split_at(entries.len().saturating_sub(shown));
    earlier.iter().for_each(|entry| printer.skip(entry));
    let mut is_open = shown.iter().all(|entry| printer.print(entry).is_ok());
    let is_last = |entry: &Entry| logs.job.is_some() && !entry.is_live();
    is_open &= logs.follow && !shown.iter().any(is_last);
    while is_open {
        match client::next_seen(&connection).await? {
            Event::Item(StreamItem::Entry(entry)) if printer.wants(&entry) => {
                is_open = printer.print(&entry).is_ok() && !is_last(&entry);
            }
            Event::Item(_) => {}
            done => return Ok(client::result::<serde_json::Value>(done).map(drop)?),
        }
    }
    Ok(())
}

/// Returns the entries that the timeline has now.
async fn open(client: &Client, sandbox: &str, follow: bool) -> Result<(Connection, Vec<Entry>)> {
    let request = ControlRequest::Timeline { sandbox: sandbox.into(), follow };
    let (connection, mut entries) = (client.send(&request, None).await?, Vec::new());
    loop {
        match client::next_seen(&connection).await? {
            Event::Item(StreamItem::Entry(entry)) => entries.push(*entry),
            Event::CaughtUp => return Ok((connection, entries)),
            other => client::result::<()>(other)?,
        }
    }
}

struct Printer<'a> {
    logs: &'a Logs,
    /// By the entry's id.
    seen: HashMap<u64, Seen>,
    /// The entry that was printed last, and whether that has left a line open.
    last: Option<(u64, bool)>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    output: [u64; 2],
    has_ended: bool,
}

impl Seen {
    fn all_of(job: &JobEntry) -> Self {
        Self { output: [job.stdout.length(), job.stderr.length()], has_ended: !job.is_live }
    }
}

impl Printer<'_> {
    fn wants(&self, entry: &Entry) -> bool {
        let wanted = self.logs.job.as_ref();
        entry.job.as_ref().is_some_and(|job| wanted.is_none_or(|id| *id == job.job_id))
    }

    fn skip(&mut self, entry: &Entry) {
        self.seen.extend(entry.job.as_ref().map(|job| (entry.id, Seen::all_of(job))));
    }

    /// Prints what is new of the entry.
    fn print(&mut self, entry: &Entry) -> io::Result<()> {
        let Some(job) = &entry.job else { return Ok(()) };
        let before = self.seen.get(&entry.id).copied();
        let (seen, mut now) = (before.unwrap_or_default(), Seen::all_of(job));
        now.output = [0, 1].map(|stream| now.output[stream].max(seen.output[stream]));
        if seen.has_ended {
            return Ok(());
        }
        self.seen.insert(entry.id, now);
        if self.logs.json {
            let is_due = now.has_ended || !self.logs.follow;
            return if is_due {
                writeln!(io::stdout(), "{}", as_json(entry.id, job))
            } else {
                Ok(())
            };
        }
        let mut output = [job.stdout.after(seen.output[0]), job.stderr.after(seen.output[1])];
        if let (None, Some(lines), Some(_)) = (before, self.logs.tail, &self.logs.job) {
            output = output.map(|text| last_lines(&text, lines));
        }
        let has_news = before.is_none() || now.has_ended || output.iter().any(|it| !it.is_empty());
        if has_news && self.last.is_none_or(|last| last.0 != entry.id) {
            self.line(entry.id, &self.heading(entry.id, job, before.is_none()))?;
        }
        let [stdout, stderr] = output;
        self.write(entry.id, io::stdout(), &stdout)?;
        self.write(entry.id, io::stderr(), &stderr)?;
        if now.has_ended {
            job.value.iter().try_for_each(|it| self.result(entry.id, io::stdout(), it))?;
            job.error.iter().try_for_each(|it| self.result(entry.id, io::stderr(), it))?;
            let (status, took) = (verdict(job.status, job.exit_code), duration(job.duration_ms));
            self.line(entry.id, &format!("<== {} {status}, {took}", job.job_id))?;
        }
        Ok(())
    }

    fn heading(&self, id: u64, job: &JobEntry, is_first: bool) -> String {
        let time = Timestamp::from_microsecond(id as i64).ok().filter(|_| self.logs.timestamps);
        let time = time.map(|time| format!("{time:.3} ")).unwrap_or_default();
        match (is_first, &job.language) {
            (false, _) => format!("==> {} goes on", job.job_id),
            (true, Some(language)) => {
                format!("==> {time}{} {language}> {}", job.job_id, job.summary())
            }
            (true, None) => format!("==> {time}{} $ {}", job.job_id, job.summary()),
        }
    }

    /// A line of our own, which the output of a single job goes without.
    fn line(&mut self, id: u64, text: &str) -> io::Result<()> {
        match self.logs.job {
            Some(_) => Ok(()),
            None => self.result(id, io::stdout(), &printable(text)),
        }
    }

    /// Text that has lines to itself.
    fn result(&mut self, id: u64, to: impl Write + IsTerminal, text: &str) -> io::Result<()> {
        let start = if self.last.is_some_and(|last| last.1) { "\n" } else { "" };
        self.write(id, to, &format!("{start}{}\n", text.trim_end_matches('\n')))
    }

    /// A guest has written the text, so a terminal gets no escape code of it.
    fn write(&mut self, id: u64, mut to: impl Write + IsTerminal, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.last = Some((id, !text.ends_with('\n')));
        match to.is_terminal() {
            true => to.write_all(without_escapes(text).as_bytes())?,
            false => to.write_all(text.as_bytes())?,
        }
        to.flush()
    }
}

fn as_json(id: u64, job: &JobEntry) -> serde_json::Value {
    let mut value = json!(Job::of(id, job));
    let JobEntry { language, code, stdout, stderr, error, .. } = job;
    let more = json!({
        "language": language, "code": code, "stdout": stdout.after(0), "stderr": stderr.after(0),
        "value": job.value, "error": error,
    });
    more.as_object().into_iter().flatten().for_each(|(key, it)| value[key] = it.clone());
    value
}

fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    lines[lines.len().saturating_sub(count)..].concat()
}

fn without_escapes(text: &str) -> String {
    struct Plain(String);
    impl vte::Perform for Plain {
        fn print(&mut self, character: char) {
            self.0.extend((!character.is_control()).then_some(character));
        }
        fn execute(&mut self, control: u8) {
            self.0.extend(b"\r\t".contains(&control).then_some(char::from(control)));
        }
    }
    // A parser for each line, so that a stray escape code cannot swallow later output.
    let plain = |line: &str| {
        let mut plain = Plain(String::new());
        vte::Parser::new().advance(&mut plain, line.as_bytes());
        plain.0
    };
    text.split('\n').map(plain).collect::<Vec<_>>().join("\n")
}

fn verdict(status: Status, exit_code: Option<i32>) -> String {
    match exit_code.filter(|&code| code != 0) {
        Some(code) => format!("{} ({code})", status.name()),
        None => status.name().into(),
    }
}

fn duration(milliseconds: u64) -> String {
    match milliseconds {
        ..1000 => format!("{milliseconds}ms"),
        1000..60_000 => format!("{:.1}s", milliseconds as f64 / 1000.0),
        _ => span((milliseconds / 1000) as i64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_no_escape_code() {
        let text = "\x1b]0;title\x07a\x1b[31mb\u{9b}\x07\tc\r\n\x1b]never closed\nd";
        assert_eq!(without_escapes(text), "ab\tc\r\n\nd");
    }
}
