//! Random numbers in the copies of a snapshot.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::*;

/// The words that a cell prints.
fn draw(sandbox: &Sandbox, language: &str, code: &str) -> Vec<String> {
    let run = sandbox.cell(language, code);
    check(&run, json!({"status": "ok", "stderr": ""}));
    assert!(!run["notes"].to_string().contains("could not"), "{run}");
    text(&run["stdout"]).split_whitespace().map(String::from).collect()
}

/// How many different words the draws have at each place.
fn variety(draws: &[Vec<String>]) -> Vec<usize> {
    let at = |place| draws.iter().map(|words| &words[place]).collect::<HashSet<_>>().len();
    (0..draws[0].len()).map(at).collect()
}

fn copy(daemon: &Daemon, snapshot: &Value) -> Sandbox {
    daemon.sandbox_with(json!({"from_snapshot": snapshot}))
}

#[test]
fn python_copies_differ_unless_seeded_and_a_wake_or_rollback_is_exact() {
    let daemon = Daemon::start();
    let parent = daemon.sandbox();
    parent.write(
        "torch.py",
        "class default_generator:\n  seed = 5\n  def manual_seed(n): default_generator.seed = n\n\
         def initial_seed(): return default_generator.seed",
    );
    let prepare = "import random, numpy as np, ssl, torch
state = random.getstate(); random.seed(1); random.setstate(state)
state = np.random.get_state(); np.random.seed(1); np.random.set_state(state)
free = [random, np.random, random.Random(), np.random.default_rng(), np.random.RandomState()]
fixed = [random.Random(1), np.random.default_rng(2**127), np.random.RandomState(1), np.random.default_rng()]
fixed[3].bit_generator.state = fixed[1].bit_generator.state";
    draw(&parent, "python", prepare);
    let code = "print(*(it.random() for it in free), free[3].spawn(1)[0].random(), torch.initial_seed(), \
                *(it.random() for it in fixed))";
    let snapshot = parent.snapshot();
    let draws = [(); 8].map(|()| draw(&copy(&daemon, &snapshot), "python", code));
    assert_eq!(variety(&draws), [8, 8, 8, 8, 8, 8, 8, 1, 1, 1, 1]);

    // A copy that has yet to run a cell is the hardest to replay.
    for sandbox in [&parent, &copy(&daemon, &snapshot)] {
        let start = sandbox.snapshot();
        sandbox.hibernate();
        let woken = draw(sandbox, "python", code);
        sandbox.call("restoreSnapshot", json!({"snapshot_id": start}));
        assert_eq!(draw(sandbox, "python", code), woken);
    }

    draw(
        &parent,
        "python",
        "random.seed(7); np.random.seed(7); torch.default_generator.manual_seed(7)",
    );
    let seeded = copy(&daemon, &parent.snapshot());
    let draws = [&parent, &seeded].map(|sandbox| draw(sandbox, "python", code));
    assert_eq!(variety(&draws), [1, 1, 2, 2, 2, 2, 1, 1, 1, 1, 1]);
}

#[test]
#[ignore = "slow"]
fn copies_differ_in_the_other_languages_unless_seeded() {
    let daemon = Daemon::start();
    let parent = daemon.full_sandbox();
    let java = "var list = new ArrayList<>(IntStream.range(0, 20).boxed().toList()); Collections.shuffle(list);
        System.out.println(Math.random() + \" \" + ThreadLocalRandom.current().nextLong() + \" \" + list.hashCode());";
    let cells = [
        ("bash", "echo $RANDOM-$RANDOM-$RANDOM$CRYOBOX_RESEED"),
        ("r", "cat(format(runif(1), digits = 15))"),
        ("js", "globalThis.kept ??= Math.random; console.log(Math.random(), kept())"),
        ("java", java),
    ];
    let draw_all = |sandbox: &Sandbox, count: usize| -> Vec<String> {
        cells[..count].iter().flat_map(|(language, code)| draw(sandbox, language, code)).collect()
    };
    draw_all(&parent, 4);
    draw(&parent, "java", "var mine = new Random();");
    let snapshot = parent.snapshot();
    let draws = [(); 2].map(|()| {
        let copy = copy(&daemon, &snapshot);
        has(copy.cell("java", "1")["notes"].to_string(), "Random objects");
        let draws = draw_all(&copy, 4);
        has(copy.cell("js", "crypto.randomUUID()")["notes"].to_string(), "node:crypto");
        copy.call("killSandbox", json!({}));
        draws
    });
    assert_eq!(variety(&draws), [2; 7]);

    parent.cell("java", "System.exit(0)");
    draw(&parent, "bash", "RANDOM=7");
    draw(&parent, "r", "set.seed(7)");
    let seeded = copy(&daemon, &parent.snapshot());
    assert_eq!(draw_all(&parent, 2), draw_all(&seeded, 2));
}
