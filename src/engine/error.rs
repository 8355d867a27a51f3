//! Why a call failed, in the terms that callers see.

use serde::{Deserialize, Serialize};

use crate::store::{Record, Store};
use crate::util::json_limits::JsonLimitExceeded;
use crate::util::quota::BudgetExceeded;
use crate::wire::{Note, Refusal, RefusalKind, Remedy};
use crate::{image, runtime};

pub(super) const SAFE_TO_RETRY: &str = "; it is safe to try again";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}: {message}", code.name())]
pub struct Error {
    pub code: Code,
    /// What happened, with any advice that is the same for every API.
    pub message: String,
    /// An API adds these two to the message, in its own words.
    #[serde(skip)]
    pub remedy: Option<Remedy>,
    #[serde(skip)]
    pub notes: Vec<Note>,
    /// The sandbox has just left this host of a cluster, and the call can be routed anew.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_move: bool,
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
        Error {
            code: self,
            message: message.into(),
            remedy: None,
            notes: Vec::new(),
            is_move: false,
        }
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

impl Error {
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Code::Internal.because(format!("{cause:#}")).with(Remedy::RunDoctor)
    }

    pub fn with(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// Puts `prefix` before the message.
    pub fn context(self, prefix: impl std::fmt::Display) -> Self {
        Self { message: format!("{prefix}: {}", self.message), ..self }
    }

    /// For a call that has failed after it has changed something, which `done` says.
    pub fn halfway(self, done: impl std::fmt::Display) -> Self {
        let code = if self.code == Code::Unavailable { Code::Interrupted } else { self.code };
        let message = self.message.trim_end_matches(SAFE_TO_RETRY).into();
        Self { code, message, is_move: false, ..self }.context(done)
    }

    /// For a failure that must not hide the rest of a result.
    pub fn into_note(self) -> Note {
        Note { text: self.message, remedy: self.remedy }
    }

    pub fn cancelled() -> Self {
        Code::Interrupted.because("the call was cancelled")
    }

    pub fn disk_full() -> Self {
        Code::Unavailable.because("the host's disk is full").with(Remedy::FreeHostDisk)
    }

    /// What a call to an ended sandbox gets.
    pub fn ended(record: &Record) -> Self {
        let how = record.ending.as_ref().map(|ending| {
            format!(" at {:.0} ({}): {}", ending.at, ending.reason.name(), ending.cause)
        });
        let (id, how) = (&record.id, how.unwrap_or_default());
        Code::Ended.because(format!("sandbox {id} ended{how}")).with(Remedy::CreateSandbox)
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let is_disk_full = |cause| runtime::is_disk_full(cause) || Store::is_disk_full(cause);
        if error.chain().any(is_disk_full) {
            tracing::warn!("with the disk full: {error:#}");
            return Self::disk_full();
        }
        Self::internal(error)
    }
}

impl From<JsonLimitExceeded> for Error {
    fn from(excess: JsonLimitExceeded) -> Self {
        Code::LimitExceeded.because(format!("{excess}; send less at once"))
    }
}

impl From<BudgetExceeded> for Error {
    fn from(exceeded: BudgetExceeded) -> Self {
        Code::Unavailable.because(format!("{exceeded}; wait for some to end"))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let Refusal { kind, mut message, remedy } = refusal.with_typed_remedy();
        // The guest wrote this.
        message.truncate(message.floor_char_boundary(8192));
        let error = match kind {
            RefusalKind::Invalid | RefusalKind::NoLanguage => {
                Code::InvalidArgument.because(message)
            }
            RefusalKind::NotFound => Code::NotFound.because(message),
            RefusalKind::Conflict => Code::Conflict.because(message),
            RefusalKind::Limit => Code::LimitExceeded.because(message),
            RefusalKind::Fault => Self::internal(message),
        };
        Self { remedy: remedy.or(error.remedy), ..error }
    }
}

impl From<image::Error> for Error {
    fn from(error: image::Error) -> Self {
        match error {
            image::Error::Invalid(message) => Code::InvalidArgument.because(message),
            image::Error::TooLarge(message) => Code::LimitExceeded.because(message),
            image::Error::NoRoom => Code::LimitExceeded.because(error.to_string()),
            image::Error::Io(cause) if cause.kind() == std::io::ErrorKind::StorageFull => {
                Self::disk_full()
            }
            image::Error::Io(_) => Self::internal(error),
        }
    }
}
