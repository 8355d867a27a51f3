//! Reads some lines of a text file, in bounded memory however long the file or its lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::guest::{Result, environment, refuse};
use crate::wire::{LineRange, Lines, Note, RefusalKind, Remedy};

const BUFFER_BYTES: usize = 256 << 10;

/// Returns None for a picture.
pub fn lines(range: &LineRange) -> Result<Option<Lines>> {
    let path = environment::resolve(&range.path);
    let failed = |error| refuse(format_args!("read {path:?}"), error);
    let _whole = super::put::between_rewrites();
    // A byte order mark selects UTF-16. Without one, the bytes pass as they are.
    let decoded =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(open(&path)?);
    let mut text = BufReader::with_capacity(BUFFER_BYTES, decoded);
    let mut start = Vec::new();
    text.by_ref().take(8192).read_to_end(&mut start).map_err(failed)?;
    if image::guess_format(&start).is_ok_and(|format| format.reading_enabled())
        && str::from_utf8(&start).is_err()
    {
        return Ok(None);
    }
    if start.contains(&0) {
        let message = format!("{path:?} is neither text nor a picture");
        return Err(RefusalKind::Invalid.because(message).with(Remedy::InspectBinaryFile));
    }
    take_lines(start.chain(text), range).map(Some).map_err(failed)
}

/// Opens a regular file. Reading anything else could wait for ever.
pub fn open(path: &Path) -> Result<File> {
    let failed = |error| refuse(format_args!("read {path:?}"), error);
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(RefusalKind::Invalid
            .because(format!("{path:?} is a folder, pipe or device; give a regular file")));
    }
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(failed)
}

fn take_lines(mut text: impl BufRead, range: &LineRange) -> io::Result<Lines> {
    let &LineRange { offset, limit, max_bytes, .. } = range;
    let (mut content, mut notes, mut number) = (Vec::new(), Vec::new(), 1);
    while number < offset && text.skip_until(b'\n')? > 0 {
        number += 1;
    }
    if offset > 1 && text.fill_buf()?.is_empty() {
        notes.push(format!("the file has only {} lines", number - 1).into());
    }
    let mut is_cut = false;
    let mut more = !text.fill_buf()?.is_empty();
    while more && number - offset < limit && content.len() < max_bytes {
        let mut line = Vec::new();
        text.by_ref().take(max_bytes as u64).read_until(b'\n', &mut line)?;
        // A line that does not fit starts the next page, where it has all the room.
        if !content.is_empty() && content.len() + line.len() > max_bytes {
            break;
        }
        if !line.ends_with(b"\n") && text.skip_until(b'\n')? > 1 {
            is_cut = true;
            let text = format!("line {number} is cut after {max_bytes} bytes");
            notes.push(Note::new(text, Remedy::ReadWithCommand));
        }
        content.append(&mut line);
        (number, more) = (number + 1, !text.fill_buf()?.is_empty());
    }
    // A cut may fall inside a character.
    if str::from_utf8(&content).is_err_and(|error| error.error_len().is_some() || !is_cut) {
        let text = "the file is not UTF-8, and each \u{fffd} stands for bytes that are not";
        notes.push(Note::new(text, Remedy::ConvertEncoding));
    }
    Ok(Lines {
        content: String::from_utf8_lossy(&content).into(),
        next_offset: more.then_some(number),
        notes,
    })
}
