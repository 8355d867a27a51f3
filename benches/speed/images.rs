//! Building, committing and storing images.

use std::time::Duration;

use serde_json::json;

use crate::support::{Daemon, Setup, shell, stdout_of};
use crate::table::{Table, time};

const STEPS: u32 = 5;

pub fn run(table: &mut Table) {
    let daemon = Daemon::with(Setup { own_images: true, ..Setup::default() });
    daemon.link_image("python");
    daemon.build_busybox();
    let build = |name: &str, dockerfile: &str, flags: &[&str]| {
        time(|| stdout_of(daemon.build(name, dockerfile).args(flags)))
    };

    shell(&format!("cp -r {:?} {:?}", crate::support::source("src"), daemon.context()));
    let project =
        "FROM python\nRUN python3 -m venv /venv\nCOPY src /app\nRUN python3 -m compileall -q /app";
    table.measure(("A rebuild with nothing changed", 3), [("The first build", Some(0.05))], || {
        let first = build("project", project, &["--no-cache"]);
        (build("project", project, &[]), [first])
    });

    let steps = format!("FROM python\n{}", "RUN true\n".repeat(STEPS as usize));
    let client = daemon.client();
    table.measure(("A step of `RUN true`", 5), [("A cold boot", Some(3.0))], || {
        let step = build("steps", &steps, &["--no-cache"]) / STEPS;
        let mut sandbox = json!({});
        let boot = time(|| sandbox = client.call("createSandbox", json!({"image": "python"})));
        client.call("killSandbox", json!({"sandbox_id": sandbox["sandbox_id"]}));
        (step, [boot])
    });

    for command in [&["rm", "project"][..], &["rm", "steps"], &["prune"]] {
        stdout_of(daemon.command(&["image"]).args(command));
    }
    let add = |from: &str, mib: u32, file: &str| {
        format!("FROM {from}\nRUN dd if=/dev/urandom of=/{file} bs=1M count={mib}")
    };
    build("large", &add("busybox", 1024, "base"), &[]);
    for name in (0..20).map(|n| format!("task{n}")) {
        build(&name, &add("large", 10, &name), &[]);
    }
    let used = shell(&format!("du -sm {:?} | cut -f1", daemon.state.join("private/images")));
    let work = ("20 images that each add 10 MiB to one of 1 GiB", used.trim().parse().unwrap());
    table.compare(work, ("The budget", 1.4 * 1024.0), "MiB", 1.0);

    let commit = |image: &str| -> Duration {
        let sandbox = daemon.sandbox_with(json!({"image": image}));
        sandbox.output("dd if=/dev/urandom of=/changed bs=1M count=10");
        let took =
            time(|| stdout_of(&mut daemon.command(&["image", "commit", &sandbox.id, "new"])));
        sandbox.call("killSandbox", json!({}));
        took
    };
    build("larger", &add("python", 1024, "base"), &[]);
    let work = ("Committing 10 MiB, on the `python` image with 1 GiB more", 5);
    table.measure(work, [("On an image of 2 MiB", Some(1.5))], || {
        (commit("larger"), [commit("busybox")])
    });
}
