//! Builds that fail, or are cut off.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;

#[test]
fn a_failed_step_shows_its_output_leaves_the_old_image_and_can_be_kept() {
    let daemon = with_busybox(Setup::default());
    log_of(&mut daemon.build("app", "FROM busybox\nENV AGE=old"));
    let dockerfile =
        "FROM busybox\nWORKDIR /app\n\nRUN echo half >done; echo cause$((1)) >&2; exit 3";
    let said = stderr_of(&mut daemon.build("app", dockerfile));
    has(&said, "cause1\n");
    has(&said, "line 4 of the Dockerfile: RUN exited with code 3");
    assert_eq!(output_in(&daemon, "app", "echo $AGE"), "old\n");
    daemon.check_clean();

    let said = stderr_of(daemon.build("app", dockerfile).arg("--keep-failed"));
    let id = stdout_of(&mut daemon.command(&["ls", "-q"])).trim().to_owned();
    has(said, &format!("cryobox shell {id}"));
    assert_eq!(Sandbox { client: daemon.client(), id }.output("cat done"), "half\n");
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line_and_its_cause() {
    let daemon = with_busybox(Setup::default());
    std::fs::write(daemon.scratch().join("outside"), "").unwrap();
    std::os::unix::fs::symlink(daemon.scratch().join("outside"), daemon.context().join("link"))
        .unwrap();
    for (step, cause) in [
        ("FLY away", "FLY"),
        ("ONBUILD RUN true", "does not support"),
        ("RUN --mount=type=ssh,required true", "ssh"),
        ("COPY missing /", "there is no \"missing\""),
        ("COPY ../outside /", "there is no"),
        ("COPY link /", "there is no"),
        ("COPY --chown=nobody . /", "there is no user \"nobody\""),
        ("COPY --chmod=999 . /", "octal"),
        ("EXPOSE http", "no port"),
        ("EXPOSE 1-65535", "16384 ports"),
        (&format!("LABEL {}", "a=$PATH ".repeat(80_000)), "over 4 MiB"),
        ("RUN [\"missing\"]", "missing"),
        ("FROM Not/A/Name", "lower case"),
        ("FROM --platform=linux/s390x busybox", "remove --platform"),
    ] {
        let said = stderr_of(&mut daemon.build("app", format!("FROM busybox\n{step}")));
        let (_, error) = said.rsplit_once("line 2 of the Dockerfile: ").expect(&said);
        has(error, cause);
    }
    has(stderr_of(&mut daemon.build("app", "")), "FROM");
    has(
        stderr_of(daemon.command(&["image", "build", "-t", "a"]).arg(daemon.context())),
        "Dockerfile",
    );
    assert_eq!(daemon.stored("images/staging"), [""; 0]);
}

#[test]
fn logs_stream_and_a_build_that_is_cut_off_leaves_nothing() {
    let daemon = with_busybox(Setup::default());
    let layers = daemon.stored("images/roots").len();
    for kills_daemon in [false, true] {
        let mut build = daemon.build("app", "FROM busybox\nRUN echo begun$((1)); sleep 600");
        let mut child = build.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap() == "begun1"));
        match kills_daemon {
            true => daemon.restart(Signal::SIGKILL),
            false => child.kill().unwrap(),
        }
        assert!(!child.wait().unwrap().success());
        daemon.check_clean();
        eventually("its layers have gone", || daemon.stored("images/roots").len() == layers);
        check(&daemon.client().call("listSandboxes", json!({})), json!({"sandboxes": []}));
    }
}

#[test]
fn a_step_is_held_to_the_limits_of_the_build_and_of_an_image() {
    let daemon = with_busybox(Setup { config: "limits.image_mb = 8", ..Setup::default() });
    let dockerfile = "FROM busybox\nRUN head -c 10000000 /dev/urandom >/large";
    has(stderr_of(&mut daemon.build("app", dockerfile)), "limits.image_mb");
    let mounts: String = (0..9).map(|n| format!("--mount=from=busybox,target=/{n} ")).collect();
    let dockerfile = format!("FROM busybox\nRUN {mounts} true");
    has(stderr_of(&mut daemon.build("app", dockerfile)), "limits.image_mb");
    let links = "FROM busybox AS a\nRUN mkdir /l; for n in $(seq 10); do ln -s . /l/$n; done";
    let dockerfile = format!("{links}\nFROM scratch\nCOPY --from=a /l{} /", "/*".repeat(10));
    has(stderr_of(&mut daemon.build("app", dockerfile)), "paths match");
    let mut build = daemon.build("app", "FROM busybox\nRUN grep MemTotal /proc/meminfo");
    has(log_of(build.args(["--memory", "256m"])), "262144 kB");
}
