//! Writes a zip that is safe to unpack: no odd names, no special files, no links that lead out.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use zip::write::SimpleFileOptions;
use zip::{DateTime, ZipWriter};

use super::get::copy;
use crate::wire::Note;

/// Zips `paths`, which are under `root`. Returns notes on what was left out or renamed.
pub fn write(
    root: &Path,
    paths: impl Iterator<Item = io::Result<PathBuf>>,
    out: &mut impl Write,
) -> io::Result<Vec<Note>> {
    let real_root = root.canonicalize()?;
    let mut zip = ZipWriter::new_stream(out);
    let mut taken = HashSet::new();
    let mut skipped =
        PathCounter::new("left out of the zip, as special files or links that lead out of it");
    let mut renamed =
        PathCounter::new("renamed in the zip, for characters that are unsafe in a name");
    for path in paths {
        let (meta, path) = match path.and_then(|path| Ok((path.symlink_metadata()?, path))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            found => found?,
        };
        let relative = path.strip_prefix(root).unwrap_or(&path);
        let link = meta.is_symlink().then(|| inward_link(&path, relative, &real_root)).flatten();
        if !meta.is_dir() && !meta.is_file() && link.is_none() {
            skipped.add(relative);
            continue;
        }
        let name = safe_name(relative, &mut taken);
        if relative != Path::new(&name) {
            renamed.add(relative);
        }
        if let Some(target) = link {
            zip.add_symlink(name, target, options(&meta))?;
        } else if meta.is_dir() {
            zip.add_directory(name, options(&meta))?;
        } else {
            zip.start_file(name, options(&meta))?;
            copy(&path, &mut zip)?;
        }
    }
    zip.finish()?;
    Ok([skipped, renamed].into_iter().filter_map(PathCounter::note).map(Note::from).collect())
}

fn options(meta: &Metadata) -> SimpleFileOptions {
    let time = TimeZone::UTC.to_datetime(Timestamp::from_second(meta.mtime()).unwrap_or_default());
    let [month, day, hour, minute, second] =
        [time.month(), time.day(), time.hour(), time.minute(), time.second()]
            .map(|part| part as u8);
    let time = DateTime::from_date_and_time(time.year() as u16, month, day, hour, minute, second);
    SimpleFileOptions::default()
        .last_modified_time(time.unwrap_or_default())
        .unix_permissions(meta.mode() & 0o777)
        .large_file(meta.len() >= 1 << 31)
}

/// The link's target, if it stays inside the zip wherever that is unpacked.
fn inward_link(link: &Path, relative: &Path, real_root: &Path) -> Option<String> {
    let target = fs::read_link(link).ok()?;
    let ups = target.components().take_while(|part| *part == Component::ParentDir).count();
    let descends = target
        .components()
        .skip(ups)
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let inward = descends
        && ups < relative.components().count()
        && link.canonicalize().ok()?.starts_with(real_root);
    target.into_os_string().into_string().ok().filter(|_| inward)
}

fn safe_name(relative: &Path, taken: &mut HashSet<String>) -> String {
    let mut name = relative.to_string_lossy().replace(|c: char| c.is_control() || c == '\\', "_");
    while !taken.insert(name.clone()) {
        name.push('_');
    }
    name
}

/// Counts paths, and remembers the first few.
struct PathCounter {
    what: &'static str,
    count: usize,
    examples: Vec<PathBuf>,
}

impl PathCounter {
    fn new(what: &'static str) -> Self {
        Self { what, count: 0, examples: Vec::new() }
    }

    fn add(&mut self, path: &Path) {
        self.count += 1;
        if self.examples.len() < 3 {
            self.examples.push(path.into());
        }
    }

    fn note(self) -> Option<String> {
        (self.count > 0)
            .then(|| format!("{} {}, such as {:?}", self.count, self.what, self.examples))
    }
}
