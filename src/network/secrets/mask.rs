//! Overwrites a secret's value with asterisks wherever a server sends it back. Lengths stay as they
//! are.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A server that has been silent for this long may be waiting for the guest.
const PAUSE: Duration = Duration::from_millis(50);
/// In a pause, only this much of a value's start or more is kept back. Less is too often chance.
const MIN_KEPT_BYTES: usize = 4;
/// How much is decompressed at a time. It can grow a thousandfold.
const COMPRESSED_BYTES: usize = 1024;

/// The values, in each form in which servers quote a header.
#[derive(Clone)]
pub struct Patterns(Arc<[Vec<u8>]>);

impl Patterns {
    pub fn of<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        let mut patterns: Vec<Vec<u8>> = values.flat_map(forms).map(String::into_bytes).collect();
        patterns.sort();
        patterns.dedup();
        Self(patterns.into())
    }

    /// Returns whether it found any.
    fn mask(&self, bytes: &mut [u8]) -> bool {
        let places = |pattern: &Vec<u8>| {
            memmem::find_iter(bytes, pattern).map(|at| at..at + pattern.len()).collect::<Vec<_>>()
        };
        let found: Vec<_> = self.0.iter().flat_map(places).collect();
        found.iter().for_each(|place| bytes[place.clone()].fill(b'*'));
        !found.is_empty()
    }

    fn mask_headers(&self, headers: &mut HeaderMap) {
        let is_bad = |name: &&header::HeaderName| self.mask(&mut name.as_str().as_bytes().to_vec());
        for name in headers.keys().filter(is_bad).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            if self.mask(&mut bytes) {
                *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }
}

fn forms(value: &str) -> Vec<String> {
    let json = serde_json::Value::from(value).to_string();
    let json = json[1..json.len() - 1].to_owned();
    let html = value.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut forms = vec![
        value.into(),
        value.to_lowercase(),
        json.replace('/', "\\/"),
        json,
        html.replace('"', "&quot;"),
        utf8_percent_encode(value, IN_URL).to_string(),
    ];
    // Inside longer base64, it starts at one of three places in a group. The characters at its
    // ends depend on its neighbours.
    for before in 0..3 {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..before], value.as_bytes()].concat());
        forms.push(encoded[(before * 4).div_ceil(3)..(before + value.len()) * 4 / 3].into());
    }
    forms
}

/// Masks a stream that comes in pieces.
///
/// How much is kept back of a piece does not depend on the values. If it did, a guest could guess
/// them a letter at a time, from the sizes of what it gets.
pub struct Masker {
    patterns: Patterns,
    /// The end of the stream so far, in which a value may have begun.
    tail: Vec<u8>,
    /// How much of that has been given out.
    given: usize,
}

impl Masker {
    pub fn new(patterns: Patterns) -> Self {
        Self { patterns, tail: Vec::new(), given: 0 }
    }

    /// No value has a control character, so a line is passed on at once.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.tail.extend(piece);
        self.patterns.mask(&mut self.tail);
        let longest = self.patterns.0.iter().map(Vec::len).max().unwrap_or_default();
        let kept = self.tail.iter().rev().take(longest).take_while(|it| !it.is_ascii_control());
        let done = self.tail.len() - kept.count();
        let rest = self.tail.split_off(done);
        let mut ready = std::mem::replace(&mut self.tail, rest);
        ready.drain(..self.given.min(done));
        self.given = self.given.saturating_sub(done);
        ready
    }

    /// For a pause in the stream.
    pub fn release(&mut self) -> Vec<u8> {
        let begins_value = |&at: &usize| {
            let end = &self.tail[at..];
            end.len() >= MIN_KEPT_BYTES && self.patterns.0.iter().any(|it| it.starts_with(end))
        };
        let end =
            (0..self.tail.len()).find(begins_value).unwrap_or(self.tail.len()).max(self.given);
        self.tail[std::mem::replace(&mut self.given, end)..end].to_vec()
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.tail).split_off(std::mem::take(&mut self.given))
    }
}

enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decoder {
    fn decode(&mut self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let output = match self {
            Self::Gzip(it) => it.write_all(bytes).and_then(|()| it.flush()).map(|()| it.get_mut()),
            Self::Deflate(it) => {
                it.write_all(bytes).and_then(|()| it.flush()).map(|()| it.get_mut())
            }
        };
        output.map(std::mem::take)
    }
}

/// None if it is compressed in a way that we cannot undo. A server may compress unasked.
pub fn reply(reply: Response<Incoming>, patterns: Patterns) -> Option<Response<Body>> {
    let (mut head, body) = reply.into_parts();
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    patterns.mask_headers(&mut head.headers);
    if body.is_end_stream() {
        return Some(Response::from_parts(head, Body::empty()));
    }
    // hyper undoes one `chunked`, and passes on whatever lies under it.
    match head.headers.get_all(header::TRANSFER_ENCODING).iter().collect::<Vec<_>>()[..] {
        [] => {}
        [only] if only.as_bytes().eq_ignore_ascii_case(b"chunked") => {}
        _ => return None,
    }
    let encodings = head.headers.get_all(header::CONTENT_ENCODING).iter();
    let encodings: Vec<_> = encodings.map(|it| it.as_bytes().to_ascii_lowercase()).collect();
    let decoder = match &encodings.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
        [] | [b"identity"] => None,
        [b"gzip" | b"x-gzip"] => Some(Decoder::Gzip(MultiGzDecoder::new(Vec::new()).into())),
        [b"deflate"] => Some(Decoder::Deflate(ZlibDecoder::new(Vec::new()).into())),
        _ => return None,
    };
    if decoder.is_some() {
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let (masker, undecoded) = (Masker::new(patterns), Bytes::new());
    let masked = Masked { body, masker, decoder, undecoded, trailers: None, is_over: false };
    let frames = futures_util::stream::try_unfold(masked, Masked::next_frame);
    Some(Response::from_parts(head, Body::new(StreamBody::new(frames))))
}

struct Masked {
    body: Incoming,
    masker: Masker,
    decoder: Option<Decoder>,
    undecoded: Bytes,
    trailers: Option<HeaderMap>,
    is_over: bool,
}

impl Masked {
    async fn next_frame(mut self) -> io::Result<Option<(Frame<Bytes>, Self)>> {
        while !self.is_over {
            let bytes = self.next_bytes().await?;
            if !bytes.is_empty() {
                return Ok(Some((Frame::data(bytes.into()), self)));
            }
        }
        Ok(self.trailers.take().map(|trailers| (Frame::trailers(trailers), self)))
    }

    async fn next_bytes(&mut self) -> io::Result<Vec<u8>> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !self.undecoded.is_empty()) {
            let piece = self.undecoded.split_to(self.undecoded.len().min(COMPRESSED_BYTES));
            return Ok(self.masker.push(&decoder.decode(&piece)?));
        }
        let has_kept = self.masker.tail.len() > self.masker.given && !self.body.is_end_stream();
        let frame = match has_kept {
            false => self.body.frame().await,
            true => match tokio::time::timeout(PAUSE, self.body.frame()).await {
                Ok(frame) => frame,
                Err(_) => match self.masker.release() {
                    nothing if nothing.is_empty() => self.body.frame().await,
                    released => return Ok(released),
                },
            },
        };
        match frame.transpose().map_err(io::Error::other)?.map(Frame::into_data) {
            Some(Ok(data)) if self.decoder.is_some() => self.undecoded = data,
            Some(Ok(data)) if self.body.is_end_stream() => {
                return Ok([self.masker.push(&data), self.masker.finish()].concat());
            }
            Some(Ok(data)) => return Ok(self.masker.push(&data)),
            last => {
                self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                self.trailers.iter_mut().for_each(|it| self.masker.patterns.mask_headers(it));
                self.is_over = true;
                return Ok(self.masker.finish());
            }
        }
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    const VALUE: &str = "sk-live/A+b\"9f8e7d6c";

    fn masked(text: &str, size: usize, with_pauses: bool) -> String {
        let (mut masker, mut bytes) = (Masker::new(Patterns::of([VALUE].into_iter())), Vec::new());
        for piece in text.as_bytes().chunks(size) {
            bytes.extend(masker.push(piece));
            if with_pauses {
                bytes.extend(masker.release());
            }
        }
        String::from_utf8([bytes, masker.finish()].concat()).unwrap()
    }

    #[test]
    fn a_value_is_masked_however_it_is_cut_and_all_else_is_kept() {
        let text =
            format!("a\nsk-li {VALUE}{VALUE} and some more text, longer than the value sk-l");
        for size in 1..text.len() {
            assert_eq!(masked(&text, size, false), text.replace(VALUE, &"*".repeat(VALUE.len())));
            let dripped = masked(&text, size, true);
            assert!(dripped.len() == text.len() && !dripped.contains("live"), "{dripped}");
        }
    }

    #[test]
    fn it_is_masked_in_a_login_a_url_and_json() {
        let logins =
            ["", "a:", "ab:", "abc:"].map(|it| BASE64_STANDARD.encode(it.to_owned() + VALUE));
        let others = ["sk-live%2FA%2Bb%229f8e7d6c".into(), serde_json::json!(VALUE).to_string()];
        for text in logins.into_iter().chain(others) {
            assert!(masked(&text, 5, false).contains(&"*".repeat(VALUE.len())), "{text}");
        }
    }

    #[test]
    fn what_is_kept_back_tells_nothing_of_the_value() {
        let passed =
            |text: &str| Masker::new(Patterns::of([VALUE].into_iter())).push(text.as_ref());
        assert_eq!(passed("data\n\nsk-live"), passed("data\n\nxx-xxxx"));
        assert_eq!(passed("data: s\n\n"), b"data: s\n\n");
    }
}
