//! Prints the changes in git's format.

use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::Result;
use similar::TextDiff;

use super::{Comparison, Entry, Folders};
use crate::cli::client::Client;
use crate::cli::{printable, warn};
use crate::wire::project::{Kind, Version};

/// A larger file is only said to differ.
const MAX_TEXT_BYTES: u64 = 4 << 20;
/// After this, a file's diff is right but may not be the shortest.
const TIMEOUT: Duration = Duration::from_secs(2);

pub async fn diff(client: &Client, folders: Folders) -> Result<()> {
    let comparison = Comparison::of(client, folders).await?;
    for entry in comparison.entries.iter().filter(|entry| entry.differs()) {
        let mut text = patch(&comparison, entry)?;
        if io::stdout().is_terminal() {
            let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
            let lines = String::from_utf8_lossy(&text).split('\n').map(line).collect::<Vec<_>>();
            text = lines.join("\n").into();
        }
        match io::stdout().write_all(&text) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
        if entry.is_conflict() {
            warn(&format!("{} has changed on the host too", entry.shown()));
        }
    }
    Ok(())
}

fn patch(comparison: &Comparison, entry: &Entry) -> io::Result<Vec<u8>> {
    let (mut old, mut new, mut patch) = (Vec::new(), Vec::new(), Vec::new());
    match super::find(&comparison.host, &entry.path)? {
        Some(found) if found.meta.is_symlink() => {
            old = found.link_target()?.into_os_string().into_encoded_bytes()
        }
        Some(found) if found.meta.is_file() => {
            found.open()?.take(MAX_TEXT_BYTES).read_to_end(&mut old).map(drop)?
        }
        _ => {}
    }
    comparison.content(entry)?.take(MAX_TEXT_BYTES).read_to_end(&mut new)?;
    let (path, modes) = (entry.shown(), [entry.on_host.clone(), entry.new_version()].map(mode));
    writeln!(patch, "diff --git a/{path} b/{path}")?;
    match modes {
        [None, Some(mode)] => writeln!(patch, "new file mode {mode}")?,
        [Some(mode), None] => writeln!(patch, "deleted file mode {mode}")?,
        [Some(old), Some(new)] if old != new => writeln!(patch, "old mode {old}\nnew mode {new}")?,
        _ => {}
    }
    let [a, b] = [("a", modes[0]), ("b", modes[1])]
        .map(|(side, mode)| mode.map_or("/dev/null".into(), |_| format!("{side}/{path}")));
    let is_binary = |bytes: &Vec<u8>| bytes.contains(&0) || bytes.len() as u64 == MAX_TEXT_BYTES;
    if is_binary(&old) || is_binary(&new) {
        writeln!(patch, "Binary files {a} and {b} differ")?;
    } else {
        let diff = TextDiff::configure().timeout(TIMEOUT).diff_lines(&old[..], &new[..]);
        diff.unified_diff().header(&a, &b).to_writer(&mut patch)?;
    }
    Ok(patch)
}

fn mode(version: Option<Version>) -> Option<u32> {
    version.map(|version| match version.kind {
        Kind::File => 100_644,
        Kind::Executable => 100_755,
        Kind::Link => 120_000,
    })
}
