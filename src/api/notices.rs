//! Adds a call's notices to its result, in the JSON fields that cryobox's own APIs share.

use serde_json::{Value, json};

use super::Wording;
use crate::service::Notices;

pub fn add(result: &mut Value, notices: Notices, wording: Wording) {
    match notices.rollback.map(|rollback| rollback.files_to()) {
        Some(Some(to)) => result["rolled_back_to"] = to.as_second().into(),
        Some(None) => result["state_lost"] = true.into(),
        None => {}
    }
    if let Some(at) = notices.damaged_at {
        result["damaged_at"] = at.as_second().into();
    }
    add_notes(result, wording.notes(notices.notes));
}

/// Inserts `notes` before any that the result already has.
pub fn add_notes(result: &mut Value, notes: Vec<String>) {
    for (index, note) in notes.into_iter().enumerate() {
        match &mut result["notes"] {
            Value::Array(notes) => notes.insert(index, note.into()),
            absent => *absent = json!([note]),
        }
    }
}
