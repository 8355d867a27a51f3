//! The one environment that every tool and language shares: variables, programs and paths.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::Result;
use crate::wire::{Envs, HOME, ImageConfig, RefusalKind};

/// While nobody is at a terminal, nothing may prompt.
pub const UNATTENDED: &[(&str, &str)] =
    &[("DEBIAN_FRONTEND", "noninteractive"), ("EDITOR", "true"), ("GIT_TERMINAL_PROMPT", "0")];

/// A pager would need `/dev/tty`, which older versions of gVisor lack.
const DEFAULTS: &[(&str, &str)] = &[
    ("GIT_PAGER", "cat"),
    ("HOME", HOME),
    ("LANG", "C.UTF-8"),
    ("LOGNAME", "root"),
    ("MPLBACKEND", "Agg"),
    ("MPLCONFIGDIR", "/var/cache/matplotlib"),
    ("PAGER", "cat"),
    ("PYTHONUNBUFFERED", "1"),
    ("TERM", "dumb"),
    ("USER", "root"),
];

static IMAGE_CONFIG: LazyLock<ImageConfig> = LazyLock::new(|| {
    let text = std::fs::read(ImageConfig::FILE).unwrap_or_default();
    serde_json::from_slice(&text).unwrap_or_default()
});

pub fn defaults() -> Envs {
    // Without SHELL, bash looks up the user each time that it starts.
    let shell = find_program("bash").or_else(|| find_program("sh"));
    let shell = shell.map(|path| ("SHELL".into(), path.display().to_string()));
    let ours = DEFAULTS
        .iter()
        .chain(UNATTENDED)
        .map(|&(name, value)| (name.into(), value.into()))
        .chain(shell);
    ours.chain(IMAGE_CONFIG.envs.clone()).chain([("PATH".into(), IMAGE_CONFIG.path())]).collect()
}

/// Finds a program on the image's path, whatever `envs` did to `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    find_on(&IMAGE_CONFIG.path(), name)
}

pub fn find_on(path: &str, name: &str) -> Option<PathBuf> {
    path.split(':').map(|folder| Path::new(folder).join(name)).find(|path| {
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
    Path::new(IMAGE_CONFIG.home()).join(path).components().collect()
}

/// The home folder or the image's `WORKDIR`, made anew if a user has removed it.
pub fn home() -> PathBuf {
    let home = PathBuf::from(IMAGE_CONFIG.home());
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
