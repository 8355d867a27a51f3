//! How many hosts and creations one PostgreSQL carries. Simulated hosts replay the queries that real
//! daemons have made, with ids of their own.

use std::collections::VecDeque;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::{Client, NoTls};

use crate::support::Postgres;
use crate::table::{Table, milliseconds, quantile};

const HOSTS: u32 = 100;
/// A daemon opens up to four for its calls, and one more for its lease.
const CONNECTIONS: u32 = 2;
/// For each connection. Once it has this many, each creation is followed by an end.
const LIVE_SANDBOXES: usize = 50;
const AIM_PER_SECOND: u32 = 1000;

pub struct Query {
    /// Its address.
    pub client: String,
    pub sql: String,
    /// As a list of literals.
    pub parameters: String,
}

pub struct Trace {
    pub dump: String,
    pub sandbox: String,
    pub hosts: Vec<String>,
    pub creation: Vec<Query>,
    pub ending: Vec<Query>,
    /// What a host asks in each period.
    pub idle: Vec<Query>,
    pub period: Duration,
}

struct Connection<'a> {
    trace: &'a Trace,
    client: Client,
    host: String,
    prepared: Vec<&'a str>,
    live: VecDeque<String>,
}

impl<'a> Connection<'a> {
    async fn open(trace: &'a Trace, host: u32) -> Self {
        let (client, connection) =
            tokio_postgres::connect("host=127.0.0.1 user=postgres", NoTls).await.unwrap();
        tokio::spawn(connection);
        Self {
            trace,
            client,
            host: format!("host-{host}"),
            prepared: Vec::new(),
            live: VecDeque::new(),
        }
    }

    async fn replay(&mut self, query: &'a Query, sandbox: &str) {
        if !self.prepared.contains(&&*query.sql) {
            let prepare = format!("PREPARE q{} AS {}", self.prepared.len(), query.sql);
            self.client.batch_execute(&prepare).await.unwrap();
            self.prepared.push(&query.sql);
        }
        let number = self.prepared.iter().position(|it| *it == query.sql).unwrap();
        let own = query.parameters.replace(&self.trace.sandbox, sandbox);
        let own = self.trace.hosts.iter().fold(own, |text, host| text.replace(host, &self.host));
        let list = if own.is_empty() { own } else { format!("({own})") };
        self.client.batch_execute(&format!("EXECUTE q{number}{list}")).await.unwrap();
    }

    /// Gives how long after `due` the new sandbox was recorded.
    async fn create(&mut self, due: Instant) -> Duration {
        sleep_until(due).await;
        let id = format!("sbx-{:016x}", rand::random::<u64>());
        for query in &self.trace.creation {
            self.replay(query, &id).await;
        }
        let took = due.elapsed();
        self.live.push_back(id);
        if let Some(oldest) =
            (self.live.len() > LIVE_SANDBOXES).then(|| self.live.pop_front()).flatten()
        {
            for query in &self.trace.ending {
                self.replay(query, &oldest).await;
            }
        }
        took
    }

    /// Gives how late each query was answered.
    async fn idle(&mut self, start: Instant) -> Vec<Duration> {
        let (mut times, step) = (Vec::new(), self.trace.period / self.trace.idle.len() as u32);
        let start = start + step.mul_f64(rand::random());
        let first = rand::random_range(0..self.trace.idle.len());
        for index in 0..self.trace.idle.len() {
            let due = start + step * index as u32;
            sleep_until(due).await;
            self.replay(&self.trace.idle[(first + index) % self.trace.idle.len()], "").await;
            times.push(due.elapsed());
        }
        times
    }
}

/// The prepared queries that it gets during `work`, and just after. It must log as JSON.
pub fn queries_during(database: &Postgres, work: impl FnOnce()) -> Vec<Query> {
    let read = || database.query("SELECT pg_read_file('log/all.json')");
    let log = |what: &str| {
        database.query(&format!("ALTER SYSTEM SET log_statement = '{what}'"));
        database.query("SELECT pg_reload_conf(), pg_sleep(0.5)");
    };
    log("all");
    let before = read().lines().count();
    work();
    database.query("SELECT pg_sleep(0.5)");
    log("none");
    let query = |line: &str| {
        let entry: serde_json::Value = serde_json::from_str(line).ok()?;
        let sql = entry["message"].as_str()?.strip_prefix("execute ")?.split_once(": ")?.1.into();
        let detail = entry["detail"].as_str().unwrap_or_default();
        let values = detail.split(" $").skip(1).map(|it| it.split_once(" = ").unwrap().1);
        Some(Query {
            client: entry["remote_host"].as_str()?.into(),
            sql,
            parameters: values.collect(),
        })
    };
    read().lines().skip(before).filter_map(query).collect()
}

pub fn simulate(table: &mut Table, trace: &Trace) {
    let database = Postgres::start("max_connections = 600");
    let mut restore = database.program("psql");
    let mut restore = restore.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    restore.stdin.take().unwrap().write_all(trace.dump.as_bytes()).unwrap();
    assert!(restore.wait().unwrap().success());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(load(table, trace));
    let live = database.query("SELECT count(*) FROM sandboxes WHERE ended_at IS NULL");
    assert_eq!(live, (LIVE_SANDBOXES as u32 * HOSTS * CONNECTIONS).to_string());
}

async fn load(table: &mut Table, trace: &Trace) {
    let (mut hearts, mut workers) = (Vec::new(), Vec::new());
    for host in 0..HOSTS {
        let mut heart = Connection::open(trace, host).await;
        for query in &trace.idle {
            heart.replay(query, "").await;
        }
        hearts.push(heart);
        for _ in 0..CONNECTIONS {
            workers.push(Connection::open(trace, host).await);
        }
    }
    join_all(workers.iter_mut().map(async |worker| {
        for _ in 0..=LIVE_SANDBOXES {
            worker.create(Instant::now()).await;
        }
    }))
    .await;

    let paced = Duration::from_secs(1) * HOSTS * CONNECTIONS / AIM_PER_SECOND;
    for interval in [paced, Duration::ZERO] {
        let start = Instant::now();
        let create = async |worker: &mut Connection| {
            let (mut due, mut times) = (start + interval.mul_f64(rand::random()), Vec::new());
            while due < start + trace.period {
                times.push(worker.create(due).await);
                due = if interval.is_zero() { Instant::now() } else { due + interval };
            }
            times
        };
        let created =
            async { (join_all(workers.iter_mut().map(create)).await.concat(), start.elapsed()) };
        let ((created, took), beats) =
            tokio::join!(created, join_all(hearts.iter_mut().map(|it| it.idle(start))));
        let rate = created.len() as f64 / took.as_secs_f64();
        let [median, p99] =
            [0.5, 0.99].map(|at| milliseconds(quantile(created.iter().copied(), at)));
        let slowest = milliseconds(quantile(beats.concat().into_iter(), 1.0));
        println!(
            "| A creation's queries, {HOSTS} hosts, {rate:.0} a second | {median} | {p99} | The slowest heartbeat | {slowest} | | |"
        );
        if interval.is_zero() {
            table.compare(
                ("Creations, the aim", AIM_PER_SECOND.into()),
                ("The most", rate),
                "a second",
                1.0,
            );
        }
    }
}
