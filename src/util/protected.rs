//! The names of the files that the host's programs run or obey unasked.

use std::ffi::OsStr;
use std::path::Path;

#[rustfmt::skip]
pub const NAMES: &[&str] = &[
    // Version control.
    ".git", ".gitconfig", ".githooks", ".gitmodules", ".hg", ".husky", ".pre-commit-config.yaml",
    // Editors and coding agents.
    ".claude", ".codex", ".cursor", ".devcontainer", ".gemini", ".idea", ".mcp.json", ".vscode",
    // Shells and logins.
    ".bash_login", ".bash_logout", ".bash_profile", ".bashrc", ".envrc", ".profile", ".ssh",
    ".zprofile", ".zshenv", ".zshrc",
];

/// Whether this path on the host lies in what a writable mount would protect.
pub fn is_protected(path: &Path) -> bool {
    path.iter().any(is_protected_name)
}

pub fn is_protected_name(name: &OsStr) -> bool {
    NAMES.iter().any(|protected| name.eq_ignore_ascii_case(protected))
}
