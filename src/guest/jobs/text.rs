//! Turns the bytes that a program printed into text that a model can read.

use vte::{Params, Parser, Perform};

const ESCAPE: char = '\x1b';
const BACKSPACE: char = '\x08';

/// How many bytes at the end are the start of a character or an escape code, with the rest still
/// to come.
pub fn unfinished(bytes: &[u8]) -> usize {
    let end = &bytes[bytes.len().saturating_sub(32)..];
    if let Some(at) = end.iter().rposition(|&byte| byte == ESCAPE as u8) {
        let open = match &end[at + 1..] {
            [] => true,
            [b'[', parameters @ ..] => parameters.iter().all(|byte| (b' '..=b'?').contains(byte)),
            _ => false,
        };
        if open {
            return end.len() - at;
        }
    }
    let last = end.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match std::str::from_utf8(last) {
        Err(error) if error.error_len().is_none() => last.len(),
        _ => 0,
    }
}

/// What a terminal would be left showing: no escape codes, and each redrawn line in its last state.
pub fn render(text: String) -> String {
    if !text.contains([ESCAPE, BACKSPACE, '\r']) {
        return text;
    }
    let mut screen = Screen::default();
    // A parser for each line, so that a stray escape code cannot swallow later output.
    for (number, line) in text.split('\n').enumerate() {
        if number > 0 {
            screen.print('\n');
        }
        Parser::new().advance(&mut screen, line.as_bytes());
    }
    screen.text
}

#[derive(Default)]
struct Screen {
    text: String,
    /// Where the last line starts.
    line: usize,
    /// The cursor is at the start of the line, so that more text replaces it.
    returned: bool,
}

impl Perform for Screen {
    fn print(&mut self, next: char) {
        match (std::mem::take(&mut self.returned), next) {
            (true, '\n') => self.text.push('\r'),
            (true, _) => self.text.truncate(self.line),
            (false, _) => {}
        }
        self.text.push(next);
        if next == '\n' {
            self.line = self.text.len();
        }
    }

    fn execute(&mut self, control: u8) {
        match char::from(control) {
            BACKSPACE if self.text.len() > self.line => drop(self.text.pop()),
            BACKSPACE => {}
            '\r' => self.returned = true,
            other => self.print(other),
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, _: &[u8], _: bool, action: char) {
        let count = parameters.iter().flatten().next().map_or(1, |&count| count.max(1));
        match action {
            'A' | 'F' => self.erase_lines(count.into()),
            'G' if count == 1 => self.returned = true,
            _ => {}
        }
    }
}

impl Screen {
    /// Programs move the cursor up in order to draw those lines again.
    fn erase_lines(&mut self, count: usize) {
        let starts = self.text[..self.line].rmatch_indices('\n').map(|(at, _)| at + 1);
        self.line = starts.chain([0]).nth(count).unwrap_or(0);
        self.text.truncate(self.line);
    }
}

/// Text that may already have lost its middle.
#[derive(Default)]
pub struct ElidedText {
    pub start: String,
    pub gap: u64,
    pub end: String,
}

impl ElidedText {
    pub fn whole(text: &str) -> Self {
        Self { start: text.into(), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.start.len() + self.gap as usize + self.end.len()
    }

    /// At most `budget` bytes from the two ends, or just the marker if even that does not fit.
    /// Also says whether anything was left out.
    pub fn clip(&self, budget: usize) -> (String, bool) {
        let marker = |omitted: usize| format!("\n[... {omitted} bytes omitted ...]\n");
        let whole;
        let (start, end) = if self.gap == 0 {
            whole = [&*self.start, &self.end].concat();
            if whole.len() <= budget {
                return (whole, false);
            }
            (&whole, &whole)
        } else {
            (&self.start, &self.end)
        };
        let room = budget.saturating_sub(marker(self.len()).len());
        let head = &start[..start.floor_char_boundary(room / 2)];
        let tail = &end[end.ceil_char_boundary(end.len().saturating_sub(room - head.len()))..];
        // Half a line is misleading, so cut at a line break if one is near.
        let head =
            head.rfind('\n').filter(|at| at * 4 > head.len() * 3).map_or(head, |at| &head[..at]);
        let tail =
            tail.find('\n').filter(|at| at * 4 < tail.len()).map_or(tail, |at| &tail[at + 1..]);
        ([head, &marker(self.len() - head.len() - tail.len()), tail].concat(), true)
    }
}

/// Shares `budget` so that small parts stay whole and large ones get equal amounts.
pub fn share<const N: usize>(mut budget: usize, sizes: [usize; N]) -> [usize; N] {
    let mut order: [usize; N] = std::array::from_fn(|index| index);
    order.sort_by_key(|&index| sizes[index]);
    let mut shares = [0; N];
    for (served, index) in order.into_iter().enumerate() {
        shares[index] = sizes[index].min(budget / (N - served));
        budget -= shares[index];
    }
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::testing::seeded;

    #[test]
    fn rendering_keeps_what_a_terminal_would_show() {
        for (printed, shown) in [
            ("\x1b[1;31mred\x1b[0m\n", "red\n"),
            ("a\n10%\r50%\r100%\nb", "a\n100%\nb"),
            ("done\r", "done"),
            ("dos\r\nlines\r\n", "dos\r\nlines\r\n"),
            ("ab\x08c\n\x08", "ac\n"),
            ("top\nx 1\ny 1\n\x1b[2Ax 2\ny 2\n", "top\nx 2\ny 2\n"),
            ("old\x1b[2K\x1b[1Gnew", "new"),
            ("\x1b]0;title\x07a\x1b]8;;url\x1b\\b\x1b(Bc", "abc"),
            ("\x1b]never closed\nVERDICT", "\nVERDICT"),
            ("a\x1bPq#0;2~~\x1b\\b\x1bXnever closed\nc", "ab\nc"),
        ] {
            assert_eq!(render(printed.into()), shown, "{printed:?}");
        }
    }

    #[test]
    fn only_an_unfinished_character_or_code_is_held_back() {
        let cases: [(&[u8], usize); 5] = [
            (b"a\xe2\x82", 2),
            ("a€".as_bytes(), 0),
            (b"a\xff", 0),
            (b"a\x1b[3", 3),
            (b"\x1b[0m", 0),
        ];
        for (bytes, held) in cases {
            assert_eq!(unfinished(bytes), held, "{bytes:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn clipping_keeps_both_ends_within_the_budget(text in "[a€\n]{0,400}", budget in 40..500usize) {
            let (clipped, cut) = ElidedText::whole(&text).clip(budget);
            prop_assert!(clipped.len() <= budget);
            prop_assert_eq!(cut, text.len() > budget);
            match clipped.split_once("\n[... ") {
                Some((head, rest)) => {
                    prop_assert!(text.starts_with(head));
                    prop_assert!(text.ends_with(rest.split_once("...]\n").unwrap().1));
                }
                None => prop_assert_eq!(clipped, text),
            }
        }

        #[test]
        fn rendering_removes_every_escape(text in "[\x1b\\[\\]\r\n\x08AG0-9;m€]{0,60}") {
            prop_assert!(!render(text).contains([ESCAPE, BACKSPACE]));
        }

        #[test]
        fn sharing_wastes_nothing(budget in 0..1000usize, sizes in prop::array::uniform4(0..600usize)) {
            let total: usize = share(budget, sizes).iter().sum();
            prop_assert_eq!(total, budget.min(sizes.iter().sum()));
        }
    }
}
