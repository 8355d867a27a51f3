//! Owners, and the ids of sandboxes, snapshots, instances and jobs.

use std::fmt;
use std::str::FromStr;

const DIGITS: usize = 12;

/// The caller, as the daemon has established it. Owners see only their own things.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Uid(u32),
    /// By its name, so that a token can be replaced and keep its sandboxes.
    Token(String),
}

impl Owner {
    /// The user of the host who has this owner's rights there.
    pub fn host_uid(&self) -> u32 {
        match self {
            Self::Uid(uid) => *uid,
            Self::Token(_) => nix::unistd::geteuid().as_raw(),
        }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uid(uid) => write!(f, "uid:{uid}"),
            Self::Token(name) => write!(f, "token:{name}"),
        }
    }
}

impl FromStr for Owner {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let uid = text.strip_prefix("uid:").and_then(|uid| uid.parse().ok());
        let token = text.strip_prefix("token:").map(|name| Self::Token(name.into()));
        uid.map(Self::Uid).or(token).ok_or_else(|| anyhow::anyhow!("{text:?} is not an owner"))
    }
}

#[derive(Clone, Copy)]
pub enum IdKind {
    Sandbox,
    Snapshot,
}

impl IdKind {
    pub fn new_id(self) -> String {
        format!("{}{}", self.prefix(), hex::encode(rand::random::<[u8; DIGITS / 2]>()))
    }

    pub fn has_id(self, text: &str) -> bool {
        let digits = text.strip_prefix(self.prefix()).unwrap_or_default();
        digits.len() == DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Sandbox => "sbx-",
            Self::Snapshot => "snap-",
        }
    }
}

/// A name for an instance of a sandbox, or for one that belongs to no sandbox yet. runsc matches
/// names by prefix, so they all have one length.
pub fn instance(sandbox: Option<&str>) -> String {
    let random = hex::encode(rand::random::<[u8; 8]>());
    format!("{:.25}", format!("{}-{random}", sandbox.unwrap_or("sbx-ahead")))
}

pub fn job() -> String {
    format!("job-{}", hex::encode(rand::random::<[u8; 5]>()))
}
