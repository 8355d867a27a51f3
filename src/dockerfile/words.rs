//! Quotes and variables, which a Dockerfile has in most instructions and takes from the shell.

use std::cell::Cell;
use std::iter::Peekable;
use std::str::Chars;

use globset::GlobBuilder;

use crate::wire::Envs;

const MAX_NESTING: usize = 16;
const MAX_WORD_BYTES: usize = 1 << 20;
const MAX_EXPANDED_BYTES: usize = 4 << 20;
/// A pattern is tried on each part of a value.
const MAX_MATCHED_BYTES: usize = 1024;

type Result<T> = std::result::Result<T, String>;

/// Cuts at white space that is neither quoted nor escaped.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let words = text.split(|character: char| {
        match (character, quote) {
            _ if std::mem::take(&mut is_escaped) => {}
            (_, None | Some('"')) if character == escape => is_escaped = true,
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) if character == open => quote = None,
            (_, None) => return character.is_whitespace(),
            _ => {}
        }
        false
    });
    words.filter(|word| !word.is_empty()).collect()
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub variables: &'a Envs,
    pub escape: char,
    /// The bytes that the variables of this build have expanded to so far.
    pub expanded: &'a Cell<usize>,
}

impl Scope<'_> {
    pub fn expand(self, word: &str) -> Result<String> {
        self.read(&mut word.chars().peekable(), true, &[], 0)
    }

    /// For a here-document, in which quotes are ordinary text.
    pub fn expand_text(self, text: &str) -> Result<String> {
        Self { escape: '\\', ..self }.read(&mut text.chars().peekable(), false, &[], 0)
    }

    /// Reads `NAME=VALUE ...`, or the older `NAME VALUE`.
    pub fn pairs(self, text: &str) -> Result<Vec<(String, String)>> {
        let words = split(text, self.escape);
        let raw: Option<Vec<_>> = match words.first().is_some_and(|word| word.contains('=')) {
            true => words.iter().map(|word| word.split_once('=')).collect(),
            false => text.split_once(char::is_whitespace).map(|(it, rest)| vec![(it, rest.trim())]),
        };
        let pairs = raw.filter(|pairs| pairs.iter().all(|(name, _)| !name.is_empty()));
        let expand = |(name, value)| Ok((self.expand(name)?, self.expand(value)?));
        pairs.ok_or("write each one as NAME=VALUE")?.into_iter().map(expand).collect()
    }

    /// Reads up to one of `ends`, or to the end of the text.
    fn read(
        self,
        input: &mut Peekable<Chars>,
        has_quotes: bool,
        ends: &[char],
        depth: usize,
    ) -> Result<String> {
        let (mut word, mut quote) = (String::new(), None);
        while let Some(character) = input.next_if(|it| quote.is_some() || !ends.contains(it)) {
            match (character, quote) {
                (_, Some(open)) if character == open => quote = None,
                (_, Some('\'')) => word.push(character),
                ('"' | '\'', None) if has_quotes => quote = Some(character),
                ('$', _) => word += &self.count(self.variable(input, has_quotes, depth)?)?,
                (_, None) if character == self.escape => word.extend(input.next()),
                _ if character == self.escape => {
                    let escaped = input.next_if(|it| ['"', '$', self.escape].contains(it));
                    word.push(escaped.unwrap_or(character));
                }
                _ => word.push(character),
            }
            if word.len() > MAX_WORD_BYTES {
                return Err("a value is longer than 1 MiB; put it in a file".into());
            }
        }
        quote.map_or(Ok(word), |open| Err(format!("a {open} is not closed; add one")))
    }

    fn count(self, value: String) -> Result<String> {
        self.expanded.update(|bytes| bytes + value.len());
        match self.expanded.get() <= MAX_EXPANDED_BYTES {
            true => Ok(value),
            false => Err("the variables expand to over 4 MiB; put large values in files".into()),
        }
    }

    /// After a `$`.
    fn variable(
        self,
        input: &mut Peekable<Chars>,
        has_quotes: bool,
        depth: usize,
    ) -> Result<String> {
        let is_braced = input.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| input.next_if(|it| it.is_alphanumeric() || *it == '_')).collect();
        let value = self.variables.get(&name).map(String::as_str);
        if !is_braced {
            return Ok(if name.is_empty() { "$" } else { value.unwrap_or_default() }.into());
        }
        let malformed =
            || format!("${{{name:.100} is malformed; write ${{NAME}} or ${{NAME:-VALUE}}");
        if name.is_empty() || depth > MAX_NESTING {
            return Err(malformed());
        }
        let counts_empty_as_unset = input.next_if_eq(&':').is_some();
        let set = value.filter(|value| !(counts_empty_as_unset && value.is_empty()));
        let (value, operator) = (value.unwrap_or_default(), input.next_if(|it| *it != '}'));
        let is_doubled = matches!(operator, Some('#' | '%' | '/'))
            && input.next_if(|it| Some(*it) == operator).is_some();
        let ends: &[char] = if operator == Some('/') { &['/', '}'] } else { &['}'] };
        let word = self.read(input, has_quotes, ends, depth + 1)?;
        let result = match operator {
            None => value.into(),
            Some('-') => set.map_or(word, String::from),
            Some('+') => set.map(|_| word).unwrap_or_default(),
            Some('?') => set.ok_or(format!("{name:.100} is not set; {word:.200}"))?.into(),
            Some(end @ ('#' | '%')) => trim(value, &word, end == '#', is_doubled)?,
            Some('/') => {
                input.next_if_eq(&'/');
                replace(
                    value,
                    &word,
                    &self.read(input, has_quotes, &['}'], depth + 1)?,
                    is_doubled,
                )?
            }
            Some(_) => return Err(malformed()),
        };
        input.next_if_eq(&'}').map(|_| result).ok_or_else(malformed)
    }
}

fn trim(value: &str, pattern: &str, at_start: bool, longest: bool) -> Result<String> {
    let (matches, mut cuts) = (matcher(value, pattern)?, cuts(value));
    if at_start == longest {
        cuts.reverse();
    }
    let mut parts = cuts.into_iter().map(|cut| value.split_at(cut));
    let kept = parts.find_map(|(start, end)| match at_start {
        true => matches(start).then_some(end),
        false => matches(end).then_some(start),
    });
    Ok(kept.unwrap_or(value).into())
}

fn replace(value: &str, pattern: &str, new: &str, all: bool) -> Result<String> {
    let (matches, cuts) = (matcher(value, pattern)?, cuts(value));
    let (mut result, mut done) = (String::new(), 0);
    for &start in &cuts {
        let mut ends = cuts.iter().rev().take_while(|&&end| end > start && start >= done);
        if let Some(&end) = ends.find(|&&end| (all || done == 0) && matches(&value[start..end])) {
            result.extend([&value[done..start], new]);
            done = end;
        }
        if result.len() > MAX_WORD_BYTES {
            break;
        }
    }
    Ok(result + &value[done..])
}

fn cuts(value: &str) -> Vec<usize> {
    (0..=value.len()).filter(|&cut| value.is_char_boundary(cut)).collect()
}

fn matcher(value: &str, pattern: &str) -> Result<impl Fn(&str) -> bool> {
    if value.len().max(pattern.len()) > MAX_MATCHED_BYTES {
        return Err(format!("a pattern works on up to {MAX_MATCHED_BYTES} bytes; use RUN"));
    }
    let glob = GlobBuilder::new(&pattern.replace('{', "[{]").replace('}', "[}]")).build();
    let glob = glob.map_err(|error| error.to_string())?.compile_matcher();
    Ok(move |text: &str| glob.is_match(text))
}
