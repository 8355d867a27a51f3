//! Docker's patterns for paths, and `.dockerignore`.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

const MAX_PATTERN_BYTES: usize = 4096;

/// `*` and `?` stay within one name, and `**` crosses folders.
pub fn glob(pattern: &str) -> Result<GlobMatcher, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern is longer than {MAX_PATTERN_BYTES} bytes; shorten it"));
    }
    // Braces are ordinary characters, and `**.log` matches at any depth.
    let plain = pattern.replace('{', "[{]").replace('}', "[}]");
    let parts = plain.split('/').map(|part| match part.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
        _ => part.into(),
    });
    let glob =
        GlobBuilder::new(&parts.collect::<Vec<_>>().join("/")).literal_separator(true).build();
    Ok(glob.map_err(|error| error.to_string())?.compile_matcher())
}

/// Relative, and with no `.` or `..`.
pub fn clean(path: &str) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

/// Each pattern, with whether it is an exception.
#[derive(Default)]
pub struct Ignore(Vec<(GlobMatcher, bool)>);

impl Ignore {
    pub fn parse(text: &str) -> Result<Self, String> {
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let rule = |line: &str| {
            let pattern = line.strip_prefix('!').map_or(line, str::trim);
            Ok((glob(&clean(pattern).to_string_lossy())?, line.starts_with('!')))
        };
        lines.filter(|line| !line.is_empty()).map(rule).collect::<Result<_, _>>().map(Self)
    }

    /// The last pattern that matches the relative path, or a folder above it, decides.
    pub fn has(&self, path: &Path) -> bool {
        let matches = |glob: &GlobMatcher| {
            path.ancestors().any(|it| !it.as_os_str().is_empty() && glob.is_match(it))
        };
        self.0.iter().rev().find(|(glob, _)| matches(glob)).is_some_and(|(_, except)| !except)
    }

    /// Whether something in an ignored folder may be wanted all the same.
    pub fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, is_exception)| *is_exception)
    }
}
