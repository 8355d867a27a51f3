//! Notes on arguments that are valid, and probably not what was meant.

use serde_json::Value;

/// Above this, a multiple of 1000 seconds was probably meant as milliseconds.
const PLAUSIBLE_SECONDS: f64 = 4000.0;

pub fn notes(arguments: &Value) -> Vec<String> {
    let times = ["timeout", "wait"].into_iter().filter_map(|name| milliseconds(name, arguments));
    let envs = arguments["envs"].as_object().into_iter().flatten();
    let envs = envs.filter_map(|(name, value)| unexpanded(name, value.as_str()?));
    times.chain(envs.take(3)).collect()
}

fn milliseconds(name: &str, arguments: &Value) -> Option<String> {
    let seconds = arguments[name].as_f64()?;
    let is_whole_hours = seconds % 3600.0 == 0.0 && seconds <= 86_400.0;
    (seconds > PLAUSIBLE_SECONDS && seconds % 1000.0 == 0.0 && !is_whole_hours).then(|| {
        format!(
            "{name} is in seconds, so {seconds} is {:.1} hours; if you meant milliseconds, pass {}",
            seconds / 3600.0,
            seconds / 1000.0
        )
    })
}

/// A value may be a secret, which may well hold a `$`, so the note shows none.
fn unexpanded(name: &str, value: &str) -> Option<String> {
    let names_itself =
        [format!("${name}"), format!("${{{name}")].iter().any(|it| value.contains(it));
    let is_path = ["PATH", "HOME", "DIR", "ROOT"].iter().any(|end| name.ends_with(end));
    let needs_shell = value.contains('$') || value.split(':').any(|part| part.starts_with("~/"));
    (names_itself || is_path && needs_shell).then(|| {
        format!(
            "envs.{name:.64} is taken as it stands, and no $ or ~ in it is expanded; write the \
             whole value out, or export it in the command"
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_likely_mistake_gets_a_note() {
        for mistake in [
            json!({"timeout": 120_000}),
            json!({"timeout": 180_000}),
            json!({"wait": 5000}),
            json!({"envs": {"PATH": "/x/bin:$PATH"}}),
            json!({"envs": {"CFLAGS": "${CFLAGS} -O2"}}),
            json!({"envs": {"PYTHONPATH": "/a:~/lib"}}),
        ] {
            assert_eq!(notes(&mistake).len(), 1, "{mistake}");
        }
        let envs = json!({"PATH": "/x/bin:/bin", "PASSWORD": "pa$$WORD", "PS1": "$ "});
        for timeout in [300, 3000, 7200, 18_000, 86_400, 259_200] {
            assert_eq!(notes(&json!({"timeout": timeout, "envs": envs})), [""; 0]);
        }
    }
}
