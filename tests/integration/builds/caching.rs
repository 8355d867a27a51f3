//! The cache of steps, cache mounts, and layers that are stored once.

use std::fs;

use nix::sys::signal::Signal;

use super::*;

#[test]
fn a_step_runs_again_only_when_something_that_it_depends_on_has_changed() {
    let daemon = with_busybox(Setup::default());
    let dockerfile = "FROM busybox
        RUN echo ran-$((0 + 1))
        COPY input /
        ARG VALUE
        RUN echo ran-$((0 + 2)) >&2; cat /input >/output";
    let ran = |arguments: &[&str]| {
        let log = log_of(daemon.build("app", dockerfile).args(arguments));
        ["ran-1", "ran-2"].map(|mark| log.contains(mark))
    };
    let write = |name, text| fs::write(daemon.context().join(name), text).unwrap();
    write("input", "one");
    assert_eq!(ran(&[]), [true, true]);
    daemon.restart(Signal::SIGKILL);
    write("input", "one");
    write("unrelated", "");
    assert_eq!(ran(&[]), [false, false]);
    write("input", "two");
    assert_eq!(ran(&[]), [false, true]);
    assert_eq!(output_in(&daemon, "app", "cat /output"), "two");
    assert_eq!(ran(&["--build-arg", "VALUE=1"]), [false, true]);
    assert_eq!(ran(&["--no-cache"]), [true, true]);

    stdout_of(&mut daemon.command(&["image", "prune"]));
    assert_eq!(output_in(&daemon, "app", "cat /output"), "two");
    for name in ["app", "busybox"] {
        stdout_of(&mut daemon.command(&["image", "rm", name]));
    }
    eventually("no layer is left", || daemon.stored("images/roots").is_empty());
}

#[test]
fn a_cache_mount_lasts_between_builds_and_no_mount_is_in_the_image() {
    let daemon = with_busybox(Setup::default());
    fs::write(daemon.context().join("list"), "bound\n").unwrap();
    for round in 1..=2 {
        let dockerfile = format!(
            "FROM busybox
            RUN --mount=type=cache,target=/var/cache/x --mount=type=bind,source=list,target=/list \\
                --mount=type=tmpfs,target=/scratch \\
                echo {round} >>/var/cache/x/log && cat /var/cache/x/log /list >/seen && touch /scratch/a"
        );
        log_of(&mut daemon.build("app", dockerfile));
    }
    let look = "cat /seen; ls -d /var /list /scratch 2>/dev/null; true";
    assert_eq!(output_in(&daemon, "app", look), "1\n2\nbound\n");
}

#[test]
fn a_sandbox_keeps_its_layers_through_a_sleep_a_move_and_the_loss_of_every_name() {
    for storage in STORAGES {
        let daemon = on_storage(storage);
        log_of(
            &mut daemon.build("app", "FROM busybox\nRUN echo built >/file; rm /bin/vi\nUSER dev"),
        );
        let sandbox = daemon.sandbox_with(json!({"image": "app"}));
        sandbox.output("echo mine >/tmp/own");
        sandbox.hibernate();
        for command in [&["rm", "app"][..], &["rm", "busybox"], &["prune"]] {
            stdout_of(daemon.command(&["image"]).args(command));
        }
        daemon.restart(Signal::SIGTERM);
        let (look, seen) = ("cat /file /tmp/own; id -u; test ! -L /bin/vi", "built\nmine\n7\n");
        let sandbox = Sandbox { client: daemon.client(), id: sandbox.id };
        assert_eq!(sandbox.output(look), seen);

        let archive = daemon.scratch().join("archive");
        stdout_of(daemon.command(&["export", &sandbox.id]).arg(&archive));
        let other =
            Daemon::with(Setup { own_images: true, storage: Some(storage), ..Setup::default() });
        let id = stdout_of(other.command(&["import"]).arg(&archive)).trim().into();
        assert_eq!(Sandbox { client: other.client(), id }.output(look), seen);
    }
}

#[test]
fn an_image_can_have_as_many_layers_as_the_limit_says() {
    let daemon = with_busybox(Setup::default());
    let steps = |count| (0..count).map(|n| format!("WORKDIR /deep/{n}\n")).collect::<String>();
    log_of(&mut daemon.build("app", format!("FROM busybox\n{}", steps(498))));
    assert_eq!(output_in(&daemon, "app", "ls /deep | wc -l"), "498\n");
    has(stderr_of(&mut daemon.build("app", format!("FROM busybox\n{}", steps(499)))), "499 layers");
}
