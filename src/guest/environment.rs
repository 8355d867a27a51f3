//! The one environment that every tool and language shares: variables, programs and paths.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::Result;
use crate::layers::MAX_TEXT_BYTES;
use crate::wire::{Account, Envs, HOSTNAME, ImageConfig, RefusalKind};

/// While nobody is at a terminal, nothing may prompt.
pub const UNATTENDED: &[(&str, &str)] =
    &[("DEBIAN_FRONTEND", "noninteractive"), ("EDITOR", "true"), ("GIT_TERMINAL_PROMPT", "0")];

/// A pager would need `/dev/tty`, which older versions of gVisor lack.
const DEFAULTS: &[(&str, &str)] = &[
    ("GIT_PAGER", "cat"),
    ("LANG", "C.UTF-8"),
    ("MPLBACKEND", "Agg"),
    ("PAGER", "cat"),
    ("PYTHONUNBUFFERED", "1"),
    ("TERM", "dumb"),
];

static IMAGE_CONFIG: LazyLock<ImageConfig> =
    LazyLock::new(|| serde_json::from_str(&read_text(ImageConfig::FILE)).unwrap_or_default());

pub fn root() -> &'static Account {
    static ROOT: LazyLock<Account> = LazyLock::new(|| Account::root(read_text));
    &ROOT
}

pub fn account(user: &str) -> Result<Account> {
    Account::find(user, read_text).map_err(|cause| RefusalKind::NotFound.because(cause))
}

pub fn defaults(account: &Account) -> Envs {
    let mut envs = Envs::new();
    let mut set = |name: &str, value: &str| envs.insert(name.into(), value.into());
    if IMAGE_CONFIG.is_build_step {
        set("HOSTNAME", HOSTNAME);
    } else {
        DEFAULTS.iter().chain(UNATTENDED).for_each(|(name, value)| drop(set(name, value)));
        // Without SHELL, bash looks up the user each time that it starts.
        let shell = ["bash", "sh"].iter().find_map(|name| find_on(&IMAGE_CONFIG.path(), name));
        shell.iter().for_each(|path| drop(set("SHELL", &path.to_string_lossy())));
        if let Some(name) = &account.name {
            set("USER", name);
            set("LOGNAME", name);
        }
        if account.is_root() {
            set("MPLCONFIGDIR", "/var/cache/matplotlib");
        }
    }
    set("HOME", IMAGE_CONFIG.home_of(account));
    envs.extend(IMAGE_CONFIG.envs.clone());
    envs.insert("PATH".into(), IMAGE_CONFIG.path());
    envs
}

/// Looks on the `PATH` of `envs`, and then on the image's.
pub fn find_program(name: &str, envs: &Envs) -> Option<PathBuf> {
    let own = envs.get("PATH").and_then(|path| find_on(path, name));
    own.filter(|path| path.is_absolute()).or_else(|| find_on(&IMAGE_CONFIG.path(), name))
}

pub fn find_on(path: &str, name: &str) -> Option<PathBuf> {
    path.split(':').map(|folder| Path::new(folder).join(name)).find(|path| {
        path.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    })
}

/// Like `find_program`, for a program that a language needs.
pub fn require_program(name: &str, envs: &Envs) -> Result<PathBuf> {
    find_program(name, envs)
        .ok_or_else(|| RefusalKind::NoLanguage.because(format!("this sandbox has no {name}")))
}

/// Makes a caller's path absolute: `~` and relative paths mean the image's working folder.
pub fn resolve(path: &str) -> PathBuf {
    Account::resolve(IMAGE_CONFIG.workdir(), path)
}

/// The same for a file of the operator's.
pub fn resolve_provisioned(path: &str) -> PathBuf {
    IMAGE_CONFIG.provisioned(root(), path)
}

/// The image's working folder, made anew if a user has removed it.
pub fn workdir() -> PathBuf {
    let folder = PathBuf::from(IMAGE_CONFIG.workdir());
    if folder.is_dir() || std::fs::create_dir_all(&folder).is_ok() { folder } else { "/".into() }
}

/// Users may have put anything there, so this neither waits nor reads without end.
pub fn read_text(path: &str) -> String {
    let (file, mut bytes) =
        (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path), Vec::new());
    let _ = file.and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}
