//! Tells a caller what has befallen a sandbox, in the next result of whichever tool works on it.

use serde_json::{Value, json};

use super::Object;
use crate::engine::{Error, Tidings};

/// Whether a tool with this input schema works on one sandbox.
pub fn concerns(input: &Object) -> bool {
    let required = input.get("required").and_then(Value::as_array);
    required.is_some_and(|names| names.contains(&json!("sandbox_id")))
}

/// Adds the fields that `tell` sets to an output schema.
pub fn declare(output: &mut Object) {
    let Some(Value::Object(fields)) = output.get_mut("properties") else { return };
    fields.entry("notes").or_insert(json!({
        "description": "Things that you should know.",
        "type": "array",
        "items": {"type": "string"},
    }));
    fields.entry("rolled_back_to").or_insert(json!({
        "description": "Present once after a crash: the sandbox is as it was at this time, in unix seconds.",
        "type": "integer",
    }));
    fields.entry("damaged_at").or_insert(json!({
        "description": "Present once if the host's disk lost writes: files written shortly before this time, in unix seconds, may be damaged.",
        "type": "integer",
    }));
}

pub fn tell(result: &mut Value, output: Option<&Object>, tidings: &Tidings) {
    if let Some(setback) = &tidings.setback {
        result["rolled_back_to"] = setback.to.as_second().into();
        if output.is_some_and(|output| output["properties"].get("state_lost").is_some()) {
            result["state_lost"] = true.into();
        }
    }
    if let Some(at) = tidings.damaged_at {
        result["damaged_at"] = at.as_second().into();
    }
    add_notes(result, &tidings.notes);
}

/// Puts them before those that the result has.
pub fn add_notes(result: &mut Value, notes: &[String]) {
    for (place, note) in notes.iter().enumerate() {
        match &mut result["notes"] {
            Value::Array(notes) => notes.insert(place, note.as_str().into()),
            absent => *absent = json!([note]),
        }
    }
}

pub fn explain(error: &mut Error, tidings: &Tidings) {
    tidings.notes.iter().for_each(|note| error.message += &format!(". Note that {note}"));
}
