//! Replaces text in a file, and leaves every other byte as it was.

use std::io::Read;
use std::path::Path;

use memchr::memmem;
use parking_lot::Mutex;

use super::{put, read};
use crate::guest::{Result, environment, refuse};
use crate::wire::{Edit, Refusal, RefusalKind, Remedy};

const MAX_BYTES: usize = 16 << 20;
const LINES_NAMED: usize = 10;

/// Returns the number of replacements.
pub fn apply(edit: &Edit) -> Result<usize> {
    // Models send several edits of one file at once, and each must see the last one's result.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _editing = ONE_AT_A_TIME.lock();

    let path = environment::resolve(&edit.path);
    let failed = |error| refuse(format_args!("edit {path:?}"), error);
    let mut bytes = Vec::new();
    let whole = put::between_rewrites();
    read::open(&path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(failed)?;
    drop(whole);
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(RefusalKind::Invalid
            .because(format!("{path:?} is in UTF-16; convert it with iconv first")));
    }
    let (old, new) = with_line_ends_of(&bytes, edit);
    let offsets: Vec<usize> = memmem::find_iter(&bytes, &old).collect();
    check_size(bytes.len())?;
    check_matches(&path, &bytes, &offsets, edit)?;
    check_size(bytes.len() + offsets.len() * new.len() - offsets.len() * old.len())?;
    let (mut edited, mut done) = (Vec::with_capacity(bytes.len()), 0);
    for &offset in &offsets {
        edited.extend_from_slice(&bytes[done..offset]);
        edited.extend_from_slice(new.as_bytes());
        done = offset + old.len();
    }
    edited.extend_from_slice(&bytes[done..]);
    put::replace(&put::follow_links(&path), &mut &edited[..], 0o644).map_err(failed)?;
    Ok(offsets.len())
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(RefusalKind::Limit
            .because(format!("only files of up to {} MiB can be edited", MAX_BYTES >> 20))
            .with(Remedy::EditWithCommand));
    }
    Ok(())
}

/// Models write `\n` whatever the file has.
fn with_line_ends_of(bytes: &[u8], edit: &Edit) -> (String, String) {
    let dos = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let dos_lines = memmem::find_iter(bytes, "\r\n").count();
    let all_dos = dos_lines > 0 && dos_lines == memchr::memchr_iter(b'\n', bytes).count();
    let matches_as_given = memmem::find(bytes, edit.old.as_bytes()).is_some();
    if !edit.old.contains('\r') && (all_dos || dos_lines > 0 && !matches_as_given) {
        return (dos(&edit.old), dos(&edit.new));
    }
    (edit.old.clone(), edit.new.clone())
}

fn check_matches(path: &Path, bytes: &[u8], offsets: &[usize], edit: &Edit) -> Result<()> {
    if offsets.is_empty() {
        return Err(no_match(path, bytes, &edit.old));
    }
    if offsets.len() > 1 && !edit.all {
        let line_of = |&offset: &usize| memchr::memchr_iter(b'\n', &bytes[..offset]).count() + 1;
        let lines: Vec<usize> = offsets.iter().take(LINES_NAMED).map(line_of).collect();
        return Err(RefusalKind::Conflict.because(format!(
            "old_text occurs {} times in {path:?}, first on lines {lines:?}; include more of the \
             text around it, or set replace_all",
            offsets.len()
        )));
    }
    Ok(())
}

fn no_match(path: &Path, bytes: &[u8], old: &str) -> Refusal {
    let start = |line: &str| format!("{:.200}", line.trim());
    let wanted = start(old.lines().find(|line| !line.trim().is_empty()).unwrap_or_default());
    let text = String::from_utf8_lossy(bytes);
    let likeness = |line: &str| {
        if line.contains(&wanted) { 2.0 } else { strsim::sorensen_dice(&start(line), &wanted) }
    };
    let lines =
        text.lines().zip(1..).map(|(line, number): (_, u64)| (likeness(line), number, line));
    let nearest = lines.min_by(|a, b| b.0.total_cmp(&a.0));
    let hint = nearest.map(|(_, number, line)| {
        format!(", and the nearest to its start is line {number}: {:?}", format!("{line:.200}"))
    });
    let message = format!("old_text does not occur in {path:?}{}", hint.unwrap_or_default());
    RefusalKind::NotFound.because(message).with(Remedy::CopyExactText)
}
