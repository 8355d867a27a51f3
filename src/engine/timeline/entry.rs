//! What a timeline holds. These are stored, so a field that is added needs a default.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::network::Denial;
use crate::wire::Status;

/// What an entry takes besides its text.
const ENTRY_BYTES: usize = 256;
/// Of each stream of a job. The rest of [`OUTPUT_BYTES`] is from its end.
const OUTPUT_START_BYTES: usize = 8 << 10;
pub const OUTPUT_BYTES: usize = 64 << 10;
const SUMMARY_CHARS: usize = 120;

/// A job, or a change of the sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// When it began, in microseconds since 1970. No two are the same.
    pub id: u64,
    /// `run` for a job. Any other is the action of an event.
    pub action: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobEntry>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobEntry {
    pub job_id: String,
    /// A command has none.
    pub language: Option<String>,
    pub code: String,
    pub status: Status,
    /// It runs, has left a process running, or has output that is still to be read.
    pub is_live: bool,
    /// It is somebody's terminal, whose output is not kept.
    pub is_interactive: bool,
    pub exit_code: Option<i32>,
    pub duration_ms: u64,
    pub value: Option<String>,
    pub error: Option<String>,
    pub stdout: Output,
    pub stderr: Output,
}

/// The two ends of a stream.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Output {
    pub start: String,
    /// How many bytes lay between them.
    pub omitted: u64,
    pub end: String,
    /// How far the stream has been read in the guest.
    pub read_to: u64,
    /// The start of a character whose other bytes are still to come.
    #[serde(skip)]
    unfinished: Vec<u8>,
}

/// A host that the sandbox has connected to, or has been kept from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    /// With its port, unless only its name was looked up.
    pub host: String,
    /// Of the last attempt.
    pub denial: Option<Denial>,
    pub count: u64,
    pub last_at: Timestamp,
}

impl Entry {
    pub fn size(&self) -> usize {
        let text = |job: &JobEntry| {
            let results = job.value.iter().chain(&job.error).map(String::len).sum::<usize>();
            job.code.len() + results + job.stdout.kept() + job.stderr.kept()
        };
        ENTRY_BYTES + self.detail.len() + self.job.as_ref().map_or(0, text)
    }

    pub fn is_live(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.is_live)
    }
}

impl JobEntry {
    /// The start of its code, on one line.
    pub fn summary(&self) -> String {
        let lines = self.code.lines().map(str::trim).filter(|line| !line.is_empty());
        let mut characters = lines.flat_map(|line| "; ".chars().chain(line.chars())).skip(2);
        let mut summary: String = characters.by_ref().take(SUMMARY_CHARS).collect();
        summary.extend(characters.next().map(|_| '…'));
        summary
    }
}

impl Output {
    /// How much text it has been given, with what it has left out.
    pub fn length(&self) -> u64 {
        self.omitted.saturating_add(self.kept() as u64)
    }

    /// What follows the first `seen` bytes, with a marker for any that are gone.
    pub fn after(&self, seen: u64) -> String {
        let rest = |text: &str, skip: u64| {
            text[text.ceil_char_boundary(skip.min(text.len() as u64) as usize)..].to_owned()
        };
        let end_at = self.length() - self.end.len() as u64;
        let gone = end_at.saturating_sub(seen.max(self.start.len() as u64));
        let marker = if gone > 0 { omission(gone) } else { String::new() };
        rest(&self.start, seen) + &marker + &rest(&self.end, seen.saturating_sub(end_at))
    }

    /// Takes in the stream's bytes from `at` on, but for those that it has had. It keeps `room`.
    pub(super) fn append_at(&mut self, at: u64, bytes: &[u8], room: usize) {
        self.skip(at.saturating_sub(self.read_to));
        let had = self.read_to.saturating_sub(at).min(bytes.len() as u64);
        self.read_to = self.read_to.max(at.saturating_add(bytes.len() as u64));
        self.append(&bytes[had as usize..], room);
    }

    pub(super) fn append(&mut self, bytes: &[u8], room: usize) {
        let start_room = OUTPUT_START_BYTES.min(room / 2);
        // Most of a flood is not even decoded.
        let (first, rest) = bytes.split_at(bytes.len().min(start_room));
        let (middle, last) = rest.split_at(rest.len().saturating_sub(room));
        self.decode(first, start_room);
        self.skip(middle.len() as u64);
        self.decode(last, start_room);
        // The start may have been kept when there was more room.
        let end_room = room.saturating_sub(self.start.len()).max(room / 2);
        let excess = self.end.len().saturating_sub(end_room);
        let excess = self.end.ceil_char_boundary(excess);
        self.end.drain(..excess);
        self.end.shrink_to(room);
        self.omitted = self.omitted.saturating_add(excess as u64);
    }

    fn decode(&mut self, bytes: &[u8], start_room: usize) {
        let mut bytes = [&std::mem::take(&mut self.unfinished), bytes].concat();
        let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
            self.unfinished = bytes.split_off(bytes.len() - last.len());
        }
        let text = String::from_utf8_lossy(&bytes);
        let has_gone_on = self.omitted > 0 || !self.end.is_empty();
        let space = if has_gone_on { 0 } else { start_room.saturating_sub(self.start.len()) };
        let (start, end) = text.split_at(text.floor_char_boundary(space));
        self.start += start;
        self.end += end;
    }

    fn skip(&mut self, count: u64) {
        if count > 0 {
            let dropped = (self.end.len() + self.unfinished.len()) as u64;
            self.omitted = self.omitted.saturating_add(count).saturating_add(dropped);
            (self.end, self.unfinished) = Default::default();
        }
    }

    pub(super) fn kept(&self) -> usize {
        self.start.len() + self.end.len()
    }
}

/// At most about `most` bytes, from the two ends of the text.
pub fn clip(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.into();
    }
    let (start, end) =
        (text.floor_char_boundary(most / 2), text.ceil_char_boundary(text.len() - most / 2));
    [&text[..start], &omission((end - start) as u64), &text[end..]].concat()
}

fn omission(bytes: u64) -> String {
    format!("\n[... {bytes} bytes omitted ...]\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::testing::seeded;

    #[test]
    fn the_end_is_kept_when_the_room_shrinks() {
        let mut output = Output::default();
        output.append(&[b'x'; 50_000], 64 << 10);
        output.append(b"the last line", 4 << 10);
        assert!(output.end.ends_with("the last line") && output.end.len() <= 4 << 10);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn output_is_the_two_true_ends_however_it_is_cut_or_repeated(
            text in "[a-z€\n]{0,300}",
            steps in prop::collection::vec((1..40usize, 0..9usize), 1..9),
            room in 100..400usize,
        ) {
            let (mut output, mut followed, mut at) = (Output::default(), String::new(), 0);
            for (length, again) in steps.iter().cycle().take(text.len()) {
                let (from, seen) = (at - at.min(*again), output.length());
                at = text.len().min(at + length);
                output.append_at(from as u64, &text.as_bytes()[from..at], room);
                followed += &output.after(seen);
            }
            prop_assert_eq!(&followed, &text);
            prop_assert_eq!(output.length(), text.len() as u64);
            prop_assert!(text.starts_with(&output.start) && text.ends_with(&output.end));
            prop_assert!(output.kept() <= room && (output.omitted > 0) == (text.len() > room));
        }
    }

    #[test]
    fn what_was_never_read_is_marked() {
        let mut output = Output::default();
        output.append_at(0, b"first", 100);
        output.append_at(1005, b"last", 100);
        assert_eq!(output.after(2), "rst\n[... 1000 bytes omitted ...]\nlast");
        assert_eq!(output.after(1006), "ast");
        output.append_at(u64::MAX, &[b'x'; 1000], 100);
        assert!(output.after(0).len() < 200);
    }
}
