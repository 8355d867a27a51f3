//! Why a call failed, in the terms that callers see.

use serde::{Deserialize, Serialize};

use crate::image;
use crate::outline::Excess;
use crate::quota::NoRoom;
use crate::store::Record;
use crate::wire::{Refusal, RefusalKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}: {message}", code.name())]
pub struct Error {
    pub code: Code,
    /// What happened, and what to do.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    NotFound,
    Ended,
    Conflict,
    Forbidden,
    /// A retry will not help.
    LimitExceeded,
    /// Nothing was started, so a retry is safe.
    Unavailable,
    /// The call was cut off, and may have run.
    Interrupted,
    /// A fault of ours.
    Internal,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidArgument => "invalid_argument",
            Self::NotFound => "not_found",
            Self::Ended => "ended",
            Self::Conflict => "conflict",
            Self::Forbidden => "forbidden",
            Self::LimitExceeded => "limit_exceeded",
            Self::Unavailable => "unavailable",
            Self::Interrupted => "interrupted",
            Self::Internal => "internal",
        }
    }
}

const SEE_DOCTOR: &str = "; run `cryobox doctor` if it happens again";
/// For whatever has filled up with sandboxes and snapshots.
pub const SEE_PRUNE: &str =
    "`cryobox prune` removes sandboxes and snapshots that are no longer used";

impl Error {
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Code::Internal.because(format!("{cause:#}{SEE_DOCTOR}"))
    }

    /// The message, without the advice that any fault of ours gets.
    pub fn cause(&self) -> &str {
        self.message.strip_suffix(SEE_DOCTOR).unwrap_or(&self.message)
    }

    pub fn cancelled() -> Self {
        Code::Interrupted.because("the call was cancelled")
    }

    pub fn disk_full() -> Self {
        Code::Unavailable
            .because(format!("the host's disk is full; free some space and try again. {SEE_PRUNE}"))
    }

    /// What a call to an ended sandbox gets.
    pub fn ended(record: &Record) -> Self {
        let how = record.ending.as_ref().map(|ending| {
            format!(" at {:.0} ({}): {}", ending.at, ending.reason.name(), ending.cause)
        });
        let (id, how) = (&record.id, how.unwrap_or_default());
        Code::Ended.because(format!("sandbox {id} ended{how}; make a new one with createSandbox"))
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::internal(error)
    }
}

impl From<Excess> for Error {
    fn from(excess: Excess) -> Self {
        Code::LimitExceeded.because(format!("{excess}; send less at once"))
    }
}

impl From<NoRoom> for Error {
    fn from(no_room: NoRoom) -> Self {
        Code::Unavailable.because(format!("{no_room}; wait for some to end"))
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { kind, mut message }: Refusal) -> Self {
        // The guest wrote this.
        message.truncate(message.floor_char_boundary(8192));
        match kind {
            RefusalKind::Invalid | RefusalKind::NoLanguage => {
                Code::InvalidArgument.because(message)
            }
            RefusalKind::NotFound => Code::NotFound.because(message),
            RefusalKind::Conflict => Code::Conflict.because(message),
            RefusalKind::Limit => Code::LimitExceeded.because(message),
            RefusalKind::Fault => Self::internal(message),
        }
    }
}

impl From<image::Error> for Error {
    fn from(error: image::Error) -> Self {
        match error {
            image::Error::Invalid(message) => Code::InvalidArgument.because(message),
            image::Error::TooLarge(message) => Code::LimitExceeded.because(message),
            image::Error::Io(cause) if cause.kind() == std::io::ErrorKind::StorageFull => {
                Self::disk_full()
            }
            image::Error::Io(_) => Self::internal(error),
        }
    }
}
