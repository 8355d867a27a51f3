//! The one environment that every tool and language shares: variables, programs and paths.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Result;
use crate::wire::{Envs, HOME, PATH, RefusalKind};

/// Nobody is at a terminal: nothing may page, prompt or hold output back.
const DEFAULTS: &[(&str, &str)] = &[
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("EDITOR", "true"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("HOME", HOME),
    ("LANG", "C.UTF-8"),
    ("LOGNAME", "root"),
    ("MPLBACKEND", "Agg"),
    ("MPLCONFIGDIR", "/var/cache/matplotlib"),
    ("PAGER", "cat"),
    ("PATH", PATH),
    ("PYTHONUNBUFFERED", "1"),
    ("TERM", "dumb"),
    ("USER", "root"),
];

pub fn defaults() -> Envs {
    // Without SHELL, bash looks up the user each time that it starts.
    let shell = find_program("bash").or_else(|| find_program("sh"));
    let shell = shell.map(|path| ("SHELL".into(), path.display().to_string()));
    DEFAULTS.iter().map(|&(name, value)| (name.into(), value.into())).chain(shell).collect()
}

/// Finds a program on the standard path, whatever `envs` did to `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    PATH.split(':').map(|folder| Path::new(folder).join(name)).find(|path| {
        path.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    })
}

/// Like `find_program`, for a program that a language needs.
pub fn require_program(name: &str) -> Result<PathBuf> {
    find_program(name)
        .ok_or_else(|| RefusalKind::NoLanguage.because(format!("this sandbox has no {name}")))
}

/// Makes a caller's path absolute: `~` and relative paths mean the home folder.
pub fn resolve(path: &str) -> PathBuf {
    let path = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
        _ => path,
    };
    Path::new(HOME).join(path).components().collect()
}

/// The home folder, made anew if a user has removed it.
pub fn home() -> PathBuf {
    let home = PathBuf::from(HOME);
    if home.is_dir() || std::fs::create_dir_all(&home).is_ok() { home } else { "/".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_paths_and_tilde_mean_home() {
        for (given, meant) in [
            ("a/b", "/home/user/a/b"),
            ("./a/", "/home/user/a"),
            ("~", "/home/user"),
            ("~//a", "/home/user/a"),
            ("~a", "/home/user/~a"),
            ("/etc//hosts", "/etc/hosts"),
        ] {
            assert_eq!(resolve(given).to_str(), Some(meant));
        }
    }
}
