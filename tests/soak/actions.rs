//! What well-behaved clients do. Together, these use every tool.

use std::io::Read;
use std::net::TcpStream;

use rand::RngExt;
use serde_json::{Value, json};

use crate::model::Model;
use crate::support::*;
use crate::worker::{Action, DISK_MB, MEMORY_MB, Worker};

pub const OFTEN: &[Action] = &[("set", set), ("write", write), ("verify", verify)];

pub const ALL: &[Action] = &[
    ("set", set),
    ("write", write),
    ("verify", verify),
    ("files", files),
    ("job", job),
    ("serve", serve),
    ("once", once),
    ("list", list),
    ("hibernate", hibernate),
    ("snapshot", snapshot),
    ("restore", restore),
    ("commit", |it| if it.random.random_ratio(1, 4) { commit(it) } else { None }),
    ("delete snapshot", |it| if it.random.random_ratio(1, 3) { delete_snapshot(it) } else { None }),
    ("kill", |it| it.random.random_ratio(1, 2).then(|| kill(it))),
];

pub fn create(worker: &mut Worker) -> Option<()> {
    let snapshot = worker.snapshot.clone().filter(|_| worker.random.random());
    let new = json!({
        "sandbox_name": worker.name, "metadata": {"owner": worker.owner.name}, "image": "base",
        "from_snapshot": snapshot.as_ref().map(|_| &worker.name),
        "cpus": 0.5, "memory_mb": MEMORY_MB, "disk_mb": DISK_MB,
    });
    let id = text(&worker.attempt("createSandbox", new)?["sandbox_id"]).to_owned();
    worker.shared.stats.latest.lock().unwrap().insert((worker.owner.name, "sandbox"), id.clone());
    (worker.id, worker.has_crashed) = (Some(id), false);
    worker.model = snapshot.unwrap_or_else(Model::new);
    Some(())
}

pub fn kill(worker: &mut Worker) {
    if let Some(id) = worker.id.take() {
        worker.call("killSandbox", json!({"sandbox_id": id})).unwrap();
    }
}

fn set(worker: &mut Worker) -> Option<()> {
    worker.last_number += 1;
    let number = worker.last_number;
    worker.model.variable.may_hold(number);
    worker.run("runCode", json!({"language": "bash", "code": format!("v={number}")}))?;
    worker.model.variable.holds(number);
    Some(())
}

/// The file has many pages, each of which must survive.
fn write(worker: &mut Worker) -> Option<()> {
    worker.last_number += 1;
    let (number, content) = (worker.last_number, format!("{}\n", worker.last_number).repeat(9000));
    worker.model.file.may_hold(number);
    worker
        .on("writeSandboxFiles", json!({"file_list": [{"save_path": "n", "content": content}]}))?;
    worker.model.file.holds(number);
    Some(())
}

pub fn verify(worker: &mut Worker) -> Option<()> {
    let code = "echo ${v:-0}; if [ -e n ]; then uniq n; else echo 0; fi";
    let run = worker.run("runCode", json!({"language": "bash", "code": code}))?;
    let (variable, file) = text(&run["stdout"]).trim_end().split_once('\n').unwrap();
    let model = &worker.model;
    let is_sound = model.variable.allows(variable) && (model.is_damaged || model.file.allows(file));
    assert!(is_sound, "{} has {:.500}, and should have {model:?}", worker.name, run.to_string());
    Some(())
}

fn files(worker: &mut Worker) -> Option<()> {
    let (name, path) = (worker.name.clone(), json!({"path": "d/f"}));
    worker
        .on("writeSandboxFiles", json!({"file_list": [{"save_path": "d/f", "content": "old"}]}))?;
    worker.on("editSandboxFile", json!({"path": "d/f", "old_text": "old", "new_text": name}))?;
    let read = worker.on("readSandboxFile", path.clone())?;
    let listed = worker.on("listSandboxFiles", path.clone())?;
    let download = worker.on("downloadSandboxFiles", path)?;
    if !worker.model.is_damaged {
        check(&read, json!({"content": name}));
        check(&listed["paths"][0]["file_list"][0], json!({"size": name.len()}));
        assert_eq!(
            std::fs::read_to_string(text(&download["files"][0]["host_path"])).unwrap(),
            name
        );
    }
    Some(())
}

fn job(worker: &mut Worker) -> Option<()> {
    let job = worker.on("runCommand", json!({"cmd": "cat", "background": true}))?["job_id"].take();
    worker.on("controlJob", json!({"job_id": job, "stdin": worker.name, "close_stdin": true}))?;
    let run = worker.run("readJob", json!({"job_id": job, "wait": 100}))?;
    check(&run, json!({"stdout": worker.name}));
    Some(())
}

/// Only root, the owner's user and for a token the daemon's user may connect, and we are root.
fn serve(worker: &mut Worker) -> Option<()> {
    let port = worker.random.random_range(1024..32_000);
    // With Debian's runsc, an autosave interrupts the `accept`.
    let server = format!(
        "use Socket; socket(S, AF_INET, SOCK_STREAM, 0); bind(S, sockaddr_in({port}, INADDR_ANY));
        listen(S, 1); 1 until accept(C, S); print C q({})",
        worker.name
    );
    let host_port = worker.on("exposePort", json!({"port": port}))?["host_port"].as_u64()? as u16;
    let cmd = format!("perl -e '{server}'");
    let run = worker.on("runCommand", json!({"cmd": cmd, "wait_for_port": port, "wait": 100}))?;
    check(&run, json!({"port_ready": true}));
    let (mut stream, mut said) =
        (TcpStream::connect(("127.0.0.1", host_port)).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let read = stream.read_to_string(&mut said);
    drop(stream);
    let closed = worker.on("exposePort", json!({"port": port, "close": true}));
    if said != worker.name {
        // With the disk full, the sandbox may have failed to wake.
        let notes = worker.on("runCommand", json!({"cmd": "true"}))?["notes"].to_string();
        assert!(
            notes.contains("was dropped") && notes.contains("disk"),
            "{read:?} {said:?} {notes}"
        );
        return None;
    }
    closed.map(drop)
}

fn once(worker: &mut Worker) -> Option<()> {
    let (language, code) =
        if worker.uses_python { ("python", "print(6 * 7)") } else { ("bash", "echo $((6 * 7))") };
    let once = json!({"language": language, "code": code, "image": (!worker.uses_python).then_some("base"), "timeout": 100});
    let run = worker.attempt("directRunCode", once)?;
    if run["error"].as_str().is_some_and(|error| error.contains("s to start")) {
        worker.shared.stats.count("interpreter that was too slow to start");
        return None;
    }
    check(&run, json!({"stdout": "42\n"}));
    worker.attempt("listImages", json!({})).map(drop)
}

/// An owner sees all that is theirs, and can neither see nor touch anything else.
fn list(worker: &mut Worker) -> Option<()> {
    let names = |tool, list: &str, field: &str| -> Vec<String> {
        let mut page = worker.call(tool, json!({})).unwrap();
        let items: Vec<Value> = serde_json::from_value(page[list].take()).unwrap();
        // A snapshot that was kept at a crash has no name.
        items.iter().filter_map(|item| Some(item[field].as_str()?.into())).collect()
    };
    for (found, has_one) in [
        (names("listSandboxes", "sandboxes", "sandbox_name"), true),
        (names("listSnapshots", "snapshots", "name"), worker.snapshot.is_some()),
    ] {
        assert!(found.iter().all(|name| name.starts_with(worker.owner.name)), "{found:?}");
        assert!(!has_one || found.contains(&worker.name), "{} is not in {found:?}", worker.name);
    }
    let latest = worker.shared.stats.latest.lock().unwrap().clone();
    for ((_, kind), id) in latest.iter().filter(|((owner, _), _)| *owner != worker.owner.name) {
        let refusal = match *kind {
            "sandbox" => worker.call("killSandbox", json!({"sandbox_id": id})),
            _ => worker.call("createSandbox", json!({"from_snapshot": id})),
        };
        has(refusal.unwrap_err(), "not_found: ");
    }
    Some(())
}

fn hibernate(worker: &mut Worker) -> Option<()> {
    worker.on("updateSandbox", json!({"hibernate": true}))?;
    worker.model.save();
    Some(())
}

fn snapshot(worker: &mut Worker) -> Option<()> {
    let made = worker.on("createSnapshot", json!({"name": worker.name, "replace": true}))?;
    let id = text(&made["snapshot_id"]).into();
    worker.shared.stats.latest.lock().unwrap().insert((worker.owner.name, "snapshot"), id);
    worker.model.save();
    worker.snapshot = Some(worker.model.clone());
    worker
        .attempt("updateSnapshot", json!({"snapshot_id": worker.name, "max_alive_time": -1}))
        .map(drop)
}

fn commit(worker: &mut Worker) -> Option<()> {
    let made = worker.on("createImage", json!({"name": worker.name, "wait": 100}))?;
    assert_ne!(made["status"], "failed", "{made}");
    // Its layer must go again, or the disk would fill.
    let empty = json!({"name": worker.name, "dockerfile": "FROM scratch", "wait": 100});
    worker.attempt("createImage", empty).map(drop)
}

fn restore(worker: &mut Worker) -> Option<()> {
    let snapshot = worker.snapshot.clone()?;
    worker.on("restoreSnapshot", json!({"snapshot_id": worker.name}))?;
    worker.model = snapshot;
    verify(worker)
}

pub fn delete_snapshot(worker: &mut Worker) -> Option<()> {
    worker.snapshot.as_ref()?;
    worker.attempt("deleteSnapshot", json!({"snapshot_id": worker.name}))?;
    worker.snapshot = None;
    Some(())
}
