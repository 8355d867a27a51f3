//! Follows JSON as it arrives, in fixed memory, to see whether it is safe to parse.
//!
//! A request that is too large or malformed must still be answered under its own id, or the
//! client waits for ever; and some clients put the id last. So the top level is kept, with
//! everything nested cut out.

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// A value takes far more memory parsed than as text.
const MAX_VALUES: usize = 100_000;
/// The most that serde_json takes.
const MAX_DEPTH: usize = 127;
const MAX_KEPT_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
#[error("JSON may hold at most {MAX_VALUES} values, and nest {MAX_DEPTH} levels")]
pub struct JsonLimitExceeded;

/// Checks a complete text.
pub fn check(text: &[u8]) -> Result<(), JsonLimitExceeded> {
    let mut scanner = JsonScanner::default();
    scanner.feed(text);
    scanner.check()
}

#[derive(Default)]
pub struct JsonScanner {
    top_level: Vec<u8>,
    depth: usize,
    deepest: usize,
    in_string: bool,
    escaped: bool,
    values: usize,
}

impl JsonScanner {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let depth_before = self.depth;
            match (self.in_string, byte) {
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => {
                    (self.depth, self.values) = (self.depth + 1, self.values + 1);
                    self.deepest = self.deepest.max(self.depth);
                }
                (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                (false, b',') => self.values += 1,
                _ => {}
            }
            if depth_before.min(self.depth) <= 1 && self.top_level.len() < MAX_KEPT_BYTES {
                self.top_level.push(byte);
            }
        }
    }

    pub fn check(&self) -> Result<(), JsonLimitExceeded> {
        (self.values <= MAX_VALUES && self.deepest <= MAX_DEPTH)
            .then_some(())
            .ok_or(JsonLimitExceeded)
    }

    /// The id, if the top level is readable as far as that.
    pub fn id<T: DeserializeOwned>(&self) -> Option<T> {
        #[derive(Deserialize)]
        struct Envelope<T> {
            id: T,
        }
        let text = self.top_level.trim_ascii();
        let ends = (1..text.len()).rev().filter(|&end| b",}".contains(&text[end]));
        let parse =
            |end: usize| serde_json::from_slice::<Envelope<T>>(&[&text[..end], b"}"].concat()).ok();
        ends.filter_map(parse).map(|envelope| envelope.id).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_is_found_wherever_it_stands() {
        for (line, id) in [
            (r#"{"method":"m","params":{"id":1,"s":"}\"{"},"id":7}"#, Some(7)),
            (r#"{"id":7,"params":{"cut off"#, Some(7)),
            (r#"{"id":7,"method":nonsense}"#, Some(7)),
            (r#"{"params":{"id":1}}"#, None),
            (r#"{"id":71"#, None),
            ("not json", None),
        ] {
            let mut scanner = JsonScanner::default();
            line.as_bytes().chunks(3).for_each(|part| scanner.feed(part));
            assert_eq!(scanner.id(), id, "{line}");
        }
    }
}
