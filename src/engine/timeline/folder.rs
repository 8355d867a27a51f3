//! A timeline on the disk: a log of JSON lines, and a file for each picture. All of this blocks.
//!
//! A later line replaces an earlier one with the same entry. Nothing is synced, and a line that
//! cannot be read is passed over.

use std::borrow::Cow;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::contents::{Contents, MAX_TEXT_BYTES, excess_pictures};
use super::entry::{Contact, Entry};

const LOG: &str = "log.jsonl";
const DRAFT: &str = "log.new";
const PICTURES: &str = "pictures";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Line<'a> {
    Entry(Cow<'a, Entry>),
    /// Its count is what has been added.
    Host(Cow<'a, Contact>),
}

pub struct Folder(pub PathBuf);

impl Folder {
    pub fn read(&self) -> Contents {
        let (mut contents, bytes) = (Contents::default(), fs::read(self.0.join(LOG)));
        for line in bytes.unwrap_or_default().split(|&byte| byte == b'\n') {
            match serde_json::from_slice(line) {
                Ok(Line::Entry(entry)) => contents.add_entry(entry.into_owned()),
                Ok(Line::Host(contact)) => drop(contents.add_contact(contact.into_owned())),
                Err(_) => {}
            }
        }
        contents
    }

    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    /// Each time that the log grows past a multiple of the bound on its text, it is written anew.
    pub fn append(&self, new: &Contents) -> io::Result<()> {
        self.create()?;
        let mut log = File::options().append(true).create(true).open(self.0.join(LOG))?;
        let (before, lines) = (log.metadata()?.len() as usize, encode(new));
        log.write_all(&lines)?;
        let step = 2 * MAX_TEXT_BYTES;
        if before / step != (before + lines.len()) / step {
            fs::write(self.0.join(DRAFT), encode(&self.read()))?;
            fs::rename(self.0.join(DRAFT), self.0.join(LOG))?;
        }
        if new.pictures.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(self.0.join(PICTURES))?;
        new.pictures.iter().try_for_each(|(name, bytes)| fs::write(self.picture(name), bytes))?;
        let (names, sizes): (Vec<_>, Vec<_>) = self.pictures().into_iter().unzip();
        names[..excess_pictures(&sizes)].iter().try_for_each(|it| fs::remove_file(self.picture(it)))
    }

    /// Their names and sizes, oldest first.
    pub fn pictures(&self) -> Vec<(String, u64)> {
        let files = fs::read_dir(self.0.join(PICTURES)).into_iter().flatten().flatten();
        let describe = |file: fs::DirEntry| {
            let meta = file.metadata().ok()?;
            Some((meta.modified().ok()?, file.file_name().into_string().ok()?, meta.len()))
        };
        let mut found: Vec<_> = files.filter_map(describe).collect();
        found.sort();
        found.into_iter().map(|(_, name, size)| (name, size)).collect()
    }

    /// The name must be one of ours.
    pub fn picture(&self, name: &str) -> PathBuf {
        self.0.join(PICTURES).join(name)
    }

    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

/// It starts with a line break, in case the last write was cut short.
fn encode(contents: &Contents) -> Vec<u8> {
    let entries = contents.entries().map(|it| Line::Entry(Cow::Borrowed(it)));
    let mut bytes = Vec::new();
    for line in entries.chain(contents.hosts.iter().map(|it| Line::Host(Cow::Borrowed(it)))) {
        bytes.push(b'\n');
        let _writes_to_memory = serde_json::to_writer(&mut bytes, &line);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_stays_bounded_and_outlives_a_torn_write() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = Folder(temporary.path().join("sandbox"));
        for id in 0..100 {
            let mut new = Contents::default();
            new.add_entry(Entry { id, action: "a".into(), detail: "x".repeat(99_000), job: None });
            folder.append(&new).unwrap();
            let mut log = File::options().append(true).open(folder.0.join(LOG)).unwrap();
            log.write_all(b"\n{\"entry\":{\"id\":").unwrap();
            assert!(log.metadata().unwrap().len() < 2 * MAX_TEXT_BYTES as u64 + 100);
        }
        let ids: Vec<_> = folder.read().entries().map(|it| it.id).collect();
        assert_eq!(ids, Vec::from_iter(79..100));
    }
}
