//! Login shells. `/etc/profile` sets a `PATH` of its own, which would lose the image's programs. So
//! once the start-up files have run, the shell gets its `PATH` back, after what they have added.

use std::path::{Component, Path, PathBuf};

use crate::guest::drivers::quote;
use crate::wire::{Account, Envs, HOME};

/// The descriptor of the file that `BASH_ENV` names, which bash runs after its profiles.
pub const START_UP_FD: i32 = 7;

/// What a login shell's profiles can depend on.
#[derive(Clone, PartialEq)]
pub struct Login {
    pub account: Account,
    pub cwd: PathBuf,
}

/// For that file. Scripts that the profiles run are given it too.
pub fn start_up(envs: &Envs) -> String {
    let restore = restore_path(envs);
    format!("shopt -q login_shell || return 0; unset BASH_ENV; exec {START_UP_FD}<&-; {restore}")
}

/// For `PROMPT_COMMAND`, since a shell at a terminal does not read that file.
pub fn before_prompt(envs: &Envs) -> String {
    let restore = restore_path(envs);
    format!("[[ ${{__has_path-}} ]] || {{ __has_path=1; export -n PROMPT_COMMAND; {restore}; }}")
}

/// Whether a profile may read this file. It errs towards yes.
pub fn may_read(path: &Path) -> bool {
    let is_users = |rest: &Path| match rest.components().next() {
        Some(Component::Normal(name)) => {
            name != "bin" && !name.as_encoded_bytes().starts_with(b".")
        }
        _ => false,
    };
    let is_plain = !path.components().any(|it| it == Component::ParentDir);
    !(is_plain && [HOME, "/tmp"].iter().any(|own| path.strip_prefix(own).is_ok_and(is_users)))
}

fn restore_path(envs: &Envs) -> String {
    let path = quote(envs.get("PATH").map_or("", String::as_str));
    format!(
        r#"__rest=$PATH: __added= PATH={path}; while [[ $__rest ]]; do
        [[ :$PATH: == *:"${{__rest%%:*}}":* ]] || __added+=${{__rest%%:*}}:; __rest=${{__rest#*:}}
        done; PATH=$__added$PATH; unset __rest __added"#
    )
}
