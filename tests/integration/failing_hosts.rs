//! Hosts on which gVisor panics or cannot wake a sandbox, and what people are told there.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::*;

#[test]
fn a_host_that_cannot_wake_a_sandbox_never_hibernates_one_and_doctor_says_so() {
    // The restore itself works, and the guest's processes then die.
    let wrapper = r#""$RUNSC" "$@" || exit; for name; do :; done
case " $* " in *" restore "*) "$RUNSC" "$1" kill --all "$name" ILL;; esac"#;
    let config = "hibernate_after = 0.2";
    let daemon = Daemon::with(Setup { config, runsc_wrapper: Some(wrapper), ..Setup::default() });
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.bash("k=7");
    eventually("it was not hibernated", || daemon.log().contains("cannot wake a sandbox"));
    // Nor once a snapshot has left it with nothing more to save.
    sandbox.snapshot();
    sandbox.refused("updateSandbox", json!({"hibernate": true}), "conflict");
    let report = String::from_utf8(daemon.cli(&["doctor"]).stdout).unwrap();
    has(&report, "FAIL  waking");

    has(stderr_of(&mut daemon.command(&["stop"])), &sandbox.id);
    daemon.restart(Signal::SIGKILL);
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n", "notes": null}));
    sandbox.call("killSandbox", json!({}));
}

#[test]
fn what_gvisor_says_as_it_dies_is_kept_and_shown() {
    let runsc_wrapper = Some(r#"exec "$RUNSC" --panic-signal=10 "$@""#);
    let daemon =
        Daemon::with(Setup { config: "autosave = false", runsc_wrapper, ..Setup::default() });
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let call = sandbox.start("runCommand", json!({"cmd": "touch begun; sleep 100"}));
    sandbox.await_file("begun");
    kill(Pid::from_raw(host::sentry(&sandbox.id)), Signal::SIGUSR1).unwrap();
    has(sandbox.client.outcome(call).unwrap_err(), "gVisor died (panic: Signal-induced panic)");
    has(daemon.log(), "goroutine");
}

/// As WSL 2 gives every process, with mirrored networking.
fn install_seccomp_listener() -> std::io::Result<()> {
    let (code, k) = ((libc::BPF_RET | libc::BPF_K) as u16, libc::SECCOMP_RET_ALLOW);
    let mut allow = libc::sock_filter { code, jt: 0, jf: 0, k };
    let program = libc::sock_fprog { len: 1, filter: &raw mut allow };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program outlives the call, and the listener's descriptor is kept across exec.
    let kept = unsafe {
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        libc::fcntl(listener as i32, libc::F_SETFD, 0)
    };
    if kept == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

#[test]
fn under_a_seccomp_listener_sandboxes_work_or_doctor_names_the_remedy() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let mut serve = daemon.command(&["serve"]);
    // SAFETY: the function makes only system calls.
    unsafe { serve.pre_exec(install_seccomp_listener) };
    daemon.serve_with(serve);
    let doctor = daemon.cli(&["doctor"]);
    let report = String::from_utf8(doctor.stdout).unwrap();
    println!("{report}");
    has(&report, if doctor.status.success() { "ok    waking" } else { "networkingMode=mirrored" });
    assert!(!report.contains("cryobox doctor"), "{report}");
}
