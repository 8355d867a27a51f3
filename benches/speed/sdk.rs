//! Through E2B's Python SDK.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::plain::Plain;
use crate::support::{E2b, Setup, eventually, source};
use crate::table::{GAP, Table, time};

struct Program(Child);

pub fn run(table: &mut Table) {
    let e2b = E2b::with(Setup { warm: true, ..Setup::default() });
    let (daemon, mut python) = (&e2b.daemon, e2b.python("newest"));
    eventually("there is a template", || !daemon.stored("checkpoints").is_empty());
    python.arg(source("benches/speed/sdk.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut program = Program(python.spawn().unwrap());

    let work = "E2B's `Sandbox.create()` and a first command";
    table.measure(
        (work, 60),
        [("`runsc create`, `start`, `exec bash -c true`", Some(0.1))],
        || {
            daemon.await_still(3);
            let ours = program.time("create true");
            program.time("kill");
            daemon.await_still(3);
            (ours, [time(|| Plain::start("python").exec(&["bash", "-c", "true"]))])
        },
    );

    program.time("create true");
    let plain = Plain::start("python");
    let work = "A later command through E2B's SDK, paused";
    table.measure((work, 100), [("`runsc exec bash -c true`", Some(0.5))], || {
        std::thread::sleep(GAP);
        let ours = program.time("run true");
        daemon.await_still(4);
        (ours, [time(|| plain.run(&["bash", "-c", "true"]))])
    });

    let [small, large] = [10, 100].map(|megabytes| {
        daemon.forget_peak();
        program.time(&format!("run yes | head -c {megabytes}000000"));
        daemon.peak_mb() as f64
    });
    table.compare(
        ("The daemon's peak memory, streaming 100 MB", large),
        ("For 10 MB", small),
        "MiB",
        1.2,
    );
    program.time("kill");
}

impl Program {
    fn time(&mut self, request: &str) -> Duration {
        let mut line = String::new();
        writeln!(self.0.stdin.as_ref().unwrap(), "{request}").unwrap();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        Duration::from_secs_f64(line.trim().parse().unwrap())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}
