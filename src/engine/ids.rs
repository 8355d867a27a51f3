//! Who owns things, and what things are called.

use std::fmt;

const SANDBOX_PREFIX: &str = "sbx-";
const SANDBOX_DIGITS: usize = 12;

/// The caller, as the daemon has established it. Owners see only their own things.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Uid(u32),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uid(uid) => write!(f, "uid:{uid}"),
        }
    }
}

/// runsc matches ids by prefix, so they all have one length.
pub fn sandbox() -> String {
    format!("{SANDBOX_PREFIX}{}", hex::encode(rand::random::<[u8; SANDBOX_DIGITS / 2]>()))
}

pub fn is_sandbox(text: &str) -> bool {
    let digits = text.strip_prefix(SANDBOX_PREFIX).unwrap_or_default();
    digits.len() == SANDBOX_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub fn job() -> String {
    format!("job-{}", hex::encode(rand::random::<[u8; 5]>()))
}
