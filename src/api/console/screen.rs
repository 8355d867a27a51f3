//! Emulates a terminal, so that the page gets only text and colours, and never an escape code.

use std::num::NonZeroU16;
use std::time::Instant;

use serde::Serialize;
use serde_json::{Value, json};
use vt100::{Callbacks, Cell, Color, Parser};

use crate::wire::TerminalSize;

const MAX_SIZE: TerminalSize = TerminalSize { rows: 120, columns: 320 };
const SCROLLBACK_LINES: usize = 1000;
/// The clock is read after each of these.
const STEP_BYTES: usize = 64;
/// The parser keeps all of a title or a link until that ends, so a longer one is cancelled.
const MAX_STRING_BYTES: usize = 64 << 10;
const MAX_REPLY_BYTES: usize = 1024;
const CANCEL: u8 = 0x18;
const ESCAPE: u8 = 0x1b;

pub struct Screen {
    parser: Parser<Replies>,
    /// Since the last escape.
    run_bytes: usize,
    /// What the page has.
    sent: (Vec<Vec<Span>>, Value),
}

/// Text of one style: its colours, and a letter for each of its other attributes.
#[derive(PartialEq, Serialize)]
struct Span(String, Value, Value, String);

/// The answers to a program's questions.
#[derive(Default)]
struct Replies(Vec<u8>);

impl Callbacks for Replies {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        parameters: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        let reply = match (prefix, parameters, action) {
            (None, [[6]], 'n') => format!("\x1b[{};{}R", row + 1, column + 1),
            (None, [] | [[0]], 'c') => "\x1b[?1;2c".into(),
            _ => return,
        };
        if self.0.len() < MAX_REPLY_BYTES {
            self.0.extend(reply.bytes());
        }
    }
}

pub fn bounded(TerminalSize { rows, columns }: TerminalSize) -> TerminalSize {
    TerminalSize {
        rows: rows.clamp(2, MAX_SIZE.rows),
        columns: columns.clamp(10, MAX_SIZE.columns),
    }
}

fn dimensions(size: TerminalSize) -> [NonZeroU16; 2] {
    [size.rows, size.columns].map(|it| NonZeroU16::new(it).unwrap_or(NonZeroU16::MIN))
}

impl Screen {
    pub fn new(size: TerminalSize) -> Self {
        let [rows, columns] = dimensions(bounded(size));
        let parser =
            Parser::new_with_callbacks(rows, columns, SCROLLBACK_LINES, Replies::default());
        Self { parser, run_bytes: 0, sent: Default::default() }
    }

    /// Returns how many of the bytes it has taken in by the deadline.
    pub fn feed(&mut self, bytes: &[u8], deadline: Instant) -> usize {
        let mut taken = 0;
        for step in bytes.chunks(STEP_BYTES) {
            self.parser.process(step);
            taken += step.len();
            self.run_bytes = if step.contains(&ESCAPE) { 0 } else { self.run_bytes + step.len() };
            let is_between_characters = step.last().is_some_and(u8::is_ascii);
            if self.run_bytes > MAX_STRING_BYTES * if is_between_characters { 1 } else { 16 } {
                self.parser.process(&[CANCEL]);
                self.run_bytes = 0;
            }
            if Instant::now() > deadline {
                break;
            }
        }
        taken
    }

    pub fn take_replies(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.parser.callbacks_mut().0)
    }

    /// Returns the size that it has taken.
    pub fn resize(&mut self, size: TerminalSize) -> TerminalSize {
        let [rows, columns] = dimensions(bounded(size));
        self.parser.set_size(rows, columns);
        bounded(size)
    }

    pub fn scroll(&mut self, lines: i32) {
        let screen = self.parser.screen_mut();
        screen.set_scrollback(screen.scrollback().saturating_add_signed(lines as isize));
    }

    /// The rows that differ from what the page has, by their numbers, and the modes.
    pub fn take_changes(&mut self) -> Option<Value> {
        let screen = self.parser.screen();
        let rows: Vec<_> = (0..screen.size().0.get()).map(|row| spans(screen, row)).collect();
        let modes = json!({
            "height": rows.len(),
            "application_cursor": screen.application_cursor(),
            "bracketed_paste": screen.bracketed_paste(),
            "alternate": screen.alternate_screen(),
        });
        let is_new = |&(number, row): &(usize, &Vec<Span>)| self.sent.0.get(number) != Some(row);
        let changed: Vec<_> = rows.iter().enumerate().filter(is_new).collect();
        let is_changed = !changed.is_empty() || modes != self.sent.1;
        let changes = is_changed.then(|| json!({"rows": changed, "modes": modes}));
        self.sent = (rows, modes);
        changes
    }
}

fn spans(screen: &vt100::Screen, row: u16) -> Vec<Span> {
    let (width, (cursor_row, cursor_column)) = (screen.size().1.get(), screen.cursor_position());
    let has_cursor = !screen.hide_cursor() && screen.scrollback() == 0 && row == cursor_row;
    let mut spans: Vec<Span> = Vec::new();
    for column in 0..width {
        let Some(cell) = screen.cell(row, column).filter(|it| !it.is_wide_continuation()) else {
            continue;
        };
        let span = span(cell, has_cursor && column == cursor_column.min(width - 1));
        match spans.last_mut() {
            Some(last)
                if (&last.1, &last.2, &last.3) == (&span.1, &span.2, &span.3)
                    && !cell.is_wide() =>
            {
                last.0 += &span.0
            }
            _ => spans.push(span),
        }
    }
    if let Some(Span(text, _, Value::Null, _)) = spans.last_mut().filter(|it| it.3.is_empty()) {
        text.truncate(text.trim_end_matches(' ').len());
    }
    spans
}

fn span(cell: &Cell, is_cursor: bool) -> Span {
    let colour = |colour| match colour {
        Color::Default => Value::Null,
        Color::Idx(index) => json!(index),
        Color::Rgb(red, green, blue) => json!([red, green, blue]),
    };
    let flags = [
        ('b', cell.bold()),
        ('d', cell.dim()),
        ('i', cell.italic()),
        ('u', cell.underline()),
        ('r', cell.inverse()),
        ('w', cell.is_wide()),
        ('c', is_cursor),
    ];
    let text = if cell.has_contents() { cell.contents() } else { " " };
    let flags = flags.into_iter().filter(|flag| flag.1).map(|flag| flag.0).collect();
    Span(text.into(), colour(cell.fgcolor()), colour(cell.bgcolor()), flags)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn fed(bytes: &[u8]) -> Screen {
        let mut screen = Screen::new(TerminalSize { rows: 2, columns: 20 });
        assert_eq!(screen.feed(bytes, Instant::now() + Duration::from_secs(600)), bytes.len());
        screen
    }

    #[test]
    fn only_changed_rows_are_sent_and_questions_are_answered() {
        let mut screen = fed(b"a\x1b[1;31mb\x1b[m\x1b[6n");
        let first = json!([
            ["a", null, null, ""],
            ["b", 1, null, "b"],
            [" ", null, null, "c"],
            ["", null, null, ""]
        ]);
        assert_eq!(screen.take_changes().unwrap()["rows"][0], json!([0, first]));
        assert_eq!(screen.take_replies(), b"\x1b[1;3R");
        assert_eq!(screen.take_changes(), None);
    }

    #[test]
    fn a_title_that_never_ends_is_given_up() {
        let mut screen = fed(&[b"\x1b]0;", &[b'x'; 2 * MAX_STRING_BYTES][..]].concat());
        assert!(screen.take_changes().unwrap().to_string().contains("xxx"));
    }
}
