//! A message: a length, that much JSON, then a body of raw bytes.

use serde::Serialize;
use serde::de::{DeserializeOwned, Error};

const PREFIX: usize = 4;

pub fn encode(head: &impl Serialize, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256 + body.len());
    bytes.extend_from_slice(&[0; PREFIX]);
    serde_json::to_writer(&mut bytes, head).expect("messages are plain data");
    let length = (bytes.len() - PREFIX) as u32;
    bytes[..PREFIX].copy_from_slice(&length.to_le_bytes());
    bytes.extend_from_slice(body);
    bytes
}

/// The JSON, if all of it is there.
pub fn head(message: &[u8]) -> Option<&[u8]> {
    let (length, rest) = message.split_first_chunk::<PREFIX>()?;
    rest.get(..u32::from_le_bytes(*length) as usize)
}

pub fn decode<T: DeserializeOwned>(mut bytes: Vec<u8>) -> serde_json::Result<(T, Vec<u8>)> {
    let head = head(&bytes).ok_or_else(|| serde_json::Error::custom("the message is cut short"))?;
    let (value, end) = (serde_json::from_slice(head)?, PREFIX + head.len());
    bytes.drain(..end);
    Ok((value, bytes))
}

/// Adds a frame's payload to what there is of its message.
pub fn append(message: &mut Vec<u8>, payload: &[u8], more: bool) {
    // Most long messages are a transfer's chunks, and growing by steps would copy each twice.
    if message.is_empty() && more && !payload.is_empty() {
        message.reserve(super::CHUNK_BYTES + payload.len());
    }
    message.extend_from_slice(payload);
}
