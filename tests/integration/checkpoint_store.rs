//! Checkpoints are packed into shared chunks, and are no less safe for it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::storage::{STORAGES, base};
use crate::support::*;

const PACK_ALL: &str = "unpacked_mb = 0\nautosave = false";
/// Its text is different each time, and takes 4 MiB however it is compressed.
const REMEMBER: &str = "k=$(head -c 4M /dev/urandom | base64 -w 0); echo ${k: -9} | tee f";
const RECALL: &str = "[[ ${k: -9} = $(<f) ]] && cat f";

#[test]
fn copies_share_their_chunks_wake_whole_and_take_their_own_away() {
    for storage in STORAGES {
        let daemon = Daemon::on_storage(storage, PACK_ALL);
        let parent = base(&daemon);
        let shared = parent.bash(REMEMBER)["stdout"].take();
        let snapshot = parent.call("createSnapshot", json!({}));
        daemon.await_packing();
        let first = daemon.packed_bytes();
        let [same, other] = [(); 2]
            .map(|()| daemon.sandbox_with(json!({"from_snapshot": snapshot["snapshot_id"]})));
        same.hibernate();
        daemon.await_packing();
        let with_copy = daemon.packed_bytes();
        assert!(first > 4 << 20 && with_copy - first < 2 << 20, "{first} {with_copy}");
        let own = other.bash(REMEMBER)["stdout"].take();
        // A size is that of the whole, so it tells nothing of what else is stored.
        assert!(
            other.call("createSnapshot", json!({"name": "s"}))["size"].as_u64()
                > snapshot["size"].as_u64()
        );
        other.hibernate();
        daemon.await_packing();

        daemon.restart(Signal::SIGKILL);
        check(&other.bash(RECALL), json!({"stdout": own, "notes": null}));
        other.call("killSandbox", json!({}));
        other.client.call("deleteSnapshot", json!({"snapshot_id": "s"}));
        eventually("its chunks have gone", || daemon.packed_bytes() <= with_copy);
        parent.call("killSandbox", json!({}));
        other.client.call("deleteSnapshot", json!({"snapshot_id": snapshot["snapshot_id"]}));
        eventually("so have the parent's", || daemon.packed().len() == 1);
        check(&same.bash(RECALL), json!({"stdout": shared, "notes": null}));
        same.call("killSandbox", json!({}));
        eventually("nothing is left", || daemon.packs().is_empty());
    }
}

#[test]
fn what_was_stored_unpacked_is_packed_later_and_an_unpacked_copy_is_only_a_cache() {
    let daemon = Daemon::configured("autosave = false");
    let sandbox = base(&daemon);
    let (word, snapshot) = (sandbox.bash(REMEMBER)["stdout"].take(), sandbox.snapshot());
    sandbox.call("killSandbox", json!({}));
    assert_eq!((daemon.checkpoints().len(), daemon.packed().len()), (1, 0));
    daemon.reconfigure(PACK_ALL);
    daemon.await_packing();

    daemon.reconfigure("autosave = false");
    let folder = daemon.state.join("private/checkpoints").join(&daemon.packed()[0]);
    for _after_a_power_cut in [false, true] {
        let copy = daemon.sandbox_with(json!({"from_snapshot": snapshot}));
        check(&copy.bash(RECALL), json!({"stdout": word, "notes": null}));
        fs::read_dir(&folder)
            .unwrap()
            .for_each(|file| fs::write(file.unwrap().path(), "").unwrap());
    }
}

#[test]
fn an_autosave_stores_only_what_is_new() {
    let daemon = Daemon::start();
    let sandbox = base(&daemon);
    let word = sandbox.bash(REMEMBER)["stdout"].take();
    sandbox.await_save();
    let before = daemon.packs();
    sandbox.bash("n=1");
    sandbox.await_save();
    let new = daemon.packs().into_iter().filter(|pack| !before.contains(pack));
    assert!(new.flat_map(|pack| pack.metadata()).map(|meta| meta.len()).sum::<u64>() < 2 << 20);
    daemon.await_packing();
    host::crash(&sandbox.id);
    check(&sandbox.bash(&format!("(( n )) && {RECALL}")), json!({"stdout": word}));
}

#[test]
fn a_damaged_chunk_is_never_restored_and_doctor_names_what_has_it() {
    let daemon = Daemon::on_storage("overlay", PACK_ALL);
    daemon.expect_errors();
    let [whole, harmed] = [(); 2].map(|()| base(&daemon));
    whole.hibernate();
    daemon.await_packing();
    has(stdout_of(&mut daemon.command(&["doctor", "--verify"])), "chunks are whole");
    let before = daemon.packs();
    harmed.bash(REMEMBER);
    let snapshot = harmed.snapshot();
    harmed.hibernate();
    daemon.await_packing();
    // If it ran between the two saves, each has a pack.
    for pack in daemon.packs().into_iter().filter(|pack| !before.contains(pack)) {
        let middle = pack.metadata().unwrap().len() / 2;
        File::options().write(true).open(pack).unwrap().write_all_at(b"rot", middle).unwrap();
    }

    has(harmed.refused("runCommand", json!({"cmd": ":"}), "internal"), "is damaged");
    let doctor = daemon.cli(&["doctor", "--verify"]);
    let said = String::from_utf8(doctor.stdout).unwrap();
    assert!(!doctor.status.success() && !said.contains(&whole.id), "{said}");
    [&*harmed.id, text(&snapshot), "FAIL  stored"].iter().for_each(|it| has(&said, it));
    whole.output(":");
}

#[test]
fn a_full_disk_delays_packing_and_waking_and_harms_no_checkpoint() {
    let setup = Setup { disk_mb: Some(1000), storage: Some("overlay"), ..Setup::default() };
    let daemon = Daemon::with(Setup { config: "autosave = false", ..setup });
    let (sandbox, disk) = (base(&daemon), daemon.disk.as_ref().unwrap());
    let word = sandbox.bash(REMEMBER)["stdout"].take();
    sandbox.hibernate();
    // Packing leaves 256 MiB, and so gets part of the way.
    daemon.signal(Signal::SIGTERM);
    let filler = disk.fill(258);
    daemon.serve();
    daemon.reconfigure(PACK_ALL);
    eventually("packing has failed", || daemon.log().contains("stays as it is"));
    assert_eq!((daemon.stored("checkpoints").len(), daemon.packs().len()), (1, 0));
    drop(filler);
    daemon.restart(Signal::SIGTERM);
    daemon.await_packing();

    let filler = disk.fill(0);
    eventually("the reserve has been freed", || disk.free_mb() > 64);
    disk.top_up(&filler, 34);
    has(sandbox.refused("runCommand", json!({"cmd": ":"}), "unavailable"), "disk");
    drop(filler);
    check(&sandbox.bash(RECALL), json!({"stdout": word, "state_lost": null}));
}
