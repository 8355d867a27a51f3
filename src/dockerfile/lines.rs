//! Puts each instruction on one line, and takes its here-documents out. The parser knows only a
//! here-document that comes first in a RUN, and does not give its name.

use super::{Error, words};

pub struct Line {
    pub number: usize,
    pub text: String,
    pub here_docs: Vec<HereDoc>,
}

pub struct HereDoc {
    pub name: String,
    /// Its name was not quoted.
    pub expands: bool,
    /// As it was written, with its last line.
    pub raw: String,
    pub text: String,
}

pub fn split(text: &str, escape: char) -> Result<Vec<Line>, Error> {
    let (mut rest, mut lines) = (text.lines().zip(1..), Vec::new());
    let is_code =
        |(line, _): &(&str, usize)| !matches!(line.trim().chars().next(), None | Some('#'));
    while let Some((mut part, number)) = rest.find(is_code) {
        let mut text = String::new();
        while let Some(start) = part.trim_end().strip_suffix(escape) {
            text += start;
            part = rest.find(is_code).map_or("", |(next, _)| next);
        }
        let text = (text + part).trim().to_owned();
        let read = |marker| read_here_doc(marker, &mut rest, number);
        let here_docs = markers(&text).into_iter().map(read).collect::<Result<_, _>>()?;
        lines.push(Line { number, text, here_docs });
    }
    Ok(lines)
}

/// What follows each `<<`.
fn markers(line: &str) -> Vec<String> {
    let words = words::split(line, '\\');
    let takes_them = |word: &&str| ["RUN", "COPY", "ADD"].contains(&&*word.to_uppercase());
    if !words.first().is_some_and(takes_them) {
        return Vec::new();
    }
    let marker = |(index, word): (usize, &&str)| {
        let rest = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<")?;
        if !["", "-"].contains(&rest) {
            return Some(rest.to_owned()).filter(|rest| !rest.contains('<') && rest != "=");
        }
        // In `$((1 << 20))`, it shifts.
        let name = words.get(index + 1)?;
        let is_name =
            name.trim_matches(['"', '\'']).chars().all(|it| it.is_alphabetic() || it == '_');
        (is_name && !line.contains("((")).then(|| format!("{rest}{name}"))
    };
    words.iter().enumerate().filter_map(marker).collect()
}

fn read_here_doc<'a>(
    marker: String,
    lines: &mut impl Iterator<Item = (&'a str, usize)>,
    line: usize,
) -> Result<HereDoc, Error> {
    let (strips_tabs, quoted) = marker.strip_prefix('-').map_or((false, &*marker), |it| (true, it));
    let name = quoted.replace(['"', '\'', '\\'], "");
    let (mut raw, mut text) = (String::new(), String::new());
    for (written, _) in lines {
        let meant = if strips_tabs { written.trim_start_matches('\t') } else { written };
        raw.extend([written, "\n"]);
        if meant == name {
            return Ok(HereDoc { expands: name == quoted, name, raw, text });
        }
        text.extend([meant, "\n"]);
    }
    let message = format!("the here-document has no end; add a line with only {name:.100}");
    Err(Error { line, message })
}
