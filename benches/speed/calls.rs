//! Calls to a paused sandbox.

use serde_json::json;

use crate::plain::Plain;
use crate::support::{Daemon, check, eventually, host};
use crate::table::{GAP, Table, time};

/// The language, or none for a command; the code; the baseline; the target; the rounds.
type Call = (Option<&'static str>, &'static str, &'static str, Option<f64>, usize);

const CALLS: &[Call] = &[
    (Some("python"), "1+1", "python3 -c 1", Some(0.025), 100),
    (None, "true", "bash -c true", Some(0.25), 100),
    (Some("bash"), "true", "bash -c true", Some(0.1), 40),
    (Some("js"), "1+1", "node -e 1", Some(0.1), 40),
    (Some("ts"), "1+1", "tsc --version", None, 20),
    (Some("r"), "1+1", "Rscript -e 1", None, 20),
    (Some("java"), "1+1", "javac -version", None, 20),
];

pub fn run(table: &mut Table) {
    let daemon = Daemon::start();
    let (sandbox, plain) = (daemon.full_sandbox(), Plain::start("full"));
    let sentry = host::sentry(&sandbox.id);
    for &(language, code, baseline, target, rounds) in CALLS {
        let call = || language.map_or_else(|| sandbox.command(code), |it| sandbox.cell(it, code));
        let kind = language.map_or("`runCommand`".into(), |it| format!("A {it} cell"));
        let (work, theirs) =
            (format!("{kind} of `{code}`, paused"), format!("`runsc exec {baseline}`"));
        table.measure((&work, rounds), [(&theirs, target)], || {
            std::thread::sleep(GAP);
            let ours = time(|| check(&call(), json!({"status": "ok"})));
            eventually("the sandbox is paused", || host::is_stopped(sentry));
            std::thread::sleep(GAP);
            (ours, [time(|| plain.run(&baseline.split(' ').collect::<Vec<_>>()))])
        });
    }
    let work = "A python cell of `1+1`, straight after another";
    table.measure((work, 100), [("`runsc exec python3 -c 1`", Some(0.015))], || {
        let cell = || time(|| check(&sandbox.python("1+1"), json!({"value": "2"})));
        let [.., ours] = [(); 3].map(|()| cell());
        (ours, [time(|| plain.run(&["python3", "-c", "1"]))])
    });
}
