//! Reads arguments by their declared types.
//!
//! Models send numbers, maps and lists as strings, and fill options that they do not mean with
//! null, `""` or `0`. All of that is put right here, from the schema, before serde sees it.

use serde_json::Value;

use super::schema::Object;
use crate::service::{Code, Error, Result};
use crate::util::json_limits;

/// Arguments for which an empty string, or zero, is a value like any other.
const EMPTY_IS_REAL: &[&str] = &["code", "content", "count", "new_text", "stdin", "wait"];

pub fn read(schema: &Object, arguments: Object) -> Result<Value> {
    read_record(schema, arguments, "")
}

fn read_record(schema: &Object, given: Object, at: &str) -> Result<Value> {
    let no_properties = Object::new();
    let properties = schema.get("properties").and_then(Value::as_object).unwrap_or(&no_properties);
    let mut record = Object::new();
    for (key, value) in given {
        let place = format!("{at}{key:.100}");
        let Some(Value::Object(property)) = properties.get(&key) else {
            if value.is_null() {
                continue;
            }
            return Err(unknown_key(&place, &key, properties));
        };
        let keeps_empty = EMPTY_IS_REAL.contains(&key.as_str());
        if value.is_null() || value == "" && !(keeps_empty && property["type"] == "string") {
            continue;
        }
        let value = convert(property, value, &place)?;
        if value.as_f64() != Some(0.0) || keeps_empty {
            check_range(property, &value, &place)?;
            record.insert(key, value);
        }
    }
    let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    match required.filter_map(Value::as_str).find(|key| !record.contains_key(*key)) {
        Some(key) => Err(invalid(format!("{at}{key} is missing or empty; it is required"))),
        None => Ok(record.into()),
    }
}

fn convert(schema: &Object, value: Value, at: &str) -> Result<Value> {
    let kind = schema.get("type").and_then(Value::as_str).unwrap_or_default();
    let value = match value {
        Value::String(text) if kind != "string" => {
            json_limits::check(text.as_bytes())?;
            parse(&text, kind).unwrap_or(text.into())
        }
        other => other,
    };
    match (kind, value) {
        ("string", Value::String(text)) => choose(schema, text, at),
        ("string", value @ (Value::Number(_) | Value::Bool(_))) => {
            choose(schema, value.to_string(), at)
        }
        // Declared as a string, because some clients refuse a choice of types.
        ("string", Value::Array(items)) if at == "path" && items.iter().all(Value::is_string) => {
            Ok(items.into())
        }
        ("boolean", value @ Value::Bool(_)) | ("number", value @ Value::Number(_)) => Ok(value),
        ("boolean", value) if value == 0 || value == 1 => Ok((value == 1).into()),
        ("integer", Value::Number(number))
            if number.as_f64().is_some_and(|number| number.fract() == 0.0) =>
        {
            Ok((number.as_f64().unwrap_or_default() as i64).into())
        }
        ("object", Value::Object(given)) if schema.contains_key("properties") => {
            read_record(schema, given, &format!("{at}."))
        }
        ("object", Value::Object(given)) => read_map(given, at),
        ("object", Value::Array(items)) if items.is_empty() => Ok(Object::new().into()),
        ("array", Value::Array(items)) => read_list(schema, items, at),
        ("array", only @ Value::Object(_)) => read_list(schema, vec![only], at),
        ("array", only @ Value::String(_)) if schema["items"]["type"] == "string" => {
            read_list(schema, vec![only], at)
        }
        (_, value) => Err(invalid(format!(
            "{at} must be {}, and is {}; send it as that",
            noun(kind),
            noun(kind_of(&value))
        ))),
    }
}

fn parse(text: &str, kind: &str) -> Option<Value> {
    serde_json::from_str(&if kind == "boolean" { text.to_lowercase() } else { text.into() }).ok()
}

fn read_map(given: Object, at: &str) -> Result<Value> {
    let entries = given.into_iter().filter(|(_, value)| !value.is_null());
    let as_text = |(key, value): (String, Value)| match value {
        Value::String(_) => Ok((key, value)),
        Value::Number(_) | Value::Bool(_) => Ok((key, value.to_string().into())),
        _ => Err(invalid(format!(
            "{at}.{key:.100} must be a string, and is {}; send it as JSON text",
            noun(kind_of(&value))
        ))),
    };
    entries.map(as_text).collect::<Result<Object>>().map(Value::from)
}

fn read_list(schema: &Object, items: Vec<Value>, at: &str) -> Result<Value> {
    let item_schema = schema.get("items").and_then(Value::as_object).cloned().unwrap_or_default();
    let items = items.into_iter().enumerate();
    items.map(|(index, item)| convert(&item_schema, item, &format!("{at}[{index}]"))).collect()
}

fn choose(schema: &Object, text: String, at: &str) -> Result<Value> {
    let Some(choices) = schema.get("enum").and_then(Value::as_array) else {
        return Ok(text.into());
    };
    let wanted = text.trim().to_lowercase();
    choices.iter().find(|choice| **choice == wanted).cloned().ok_or_else(|| {
        invalid(format!(
            "{at} cannot be {:?}; use one of {}",
            format!("{text:.100}"),
            Value::from(choices.clone())
        ))
    })
}

fn check_range(schema: &Object, value: &Value, at: &str) -> Result<()> {
    let Some(number) = value.as_f64() else { return Ok(()) };
    let bound = |name| schema.get(name).and_then(Value::as_f64);
    if let Some(least) = bound("minimum").filter(|&least| number < least) {
        return Err(invalid(format!("{at} is {value}; it must be at least {least}")));
    }
    if let Some(most) = bound("maximum").filter(|&most| number > most) {
        return Err(
            Code::LimitExceeded.because(format!("{at} is {value}; it may be at most {most}"))
        );
    }
    Ok(())
}

fn unknown_key(place: &str, key: &str, properties: &Object) -> Error {
    let known: Vec<&str> = properties.keys().map(String::as_str).collect();
    let hint = nearest(key, known.iter().copied())
        .map(|near| format!("did you mean {near}? "))
        .unwrap_or_default();
    invalid(format!(
        "{place:?} is not an argument here; {hint}The arguments are: {}",
        known.join(", ")
    ))
}

/// The candidate that `word` is probably a mistake for, if any is close enough.
pub fn nearest<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    const NEAR: f64 = 0.75;
    let word = format!("{word:.64}");
    let plain = |text: &str| text.to_lowercase().replace(['_', '-'], "");
    // For example, `cmd` for `command`.
    let abbreviates = |short: &str, long: &str| {
        let mut letters = long.chars();
        let ends = |text: &str| (text.chars().next(), text.chars().last());
        ends(short) == ends(long) && short.chars().all(|it| letters.any(|letter| letter == it))
    };
    // For example, `path` in `save_path`, or `run` in `runCode`.
    let is_part = |part: &str, whole: &str| {
        part.len() > 1 && (whole.starts_with(part) || whole.ends_with(part))
    };
    let likeness = |candidate: &'a str| {
        let (word, known) = (plain(&word), plain(candidate));
        let likeness = strsim::normalized_damerau_levenshtein(&word, &known);
        let is_related = |a: &str, b: &str| abbreviates(a, b) || is_part(a, b);
        let is_near = likeness >= NEAR || is_related(&word, &known) || is_related(&known, &word);
        is_near.then_some((likeness, candidate))
    };
    candidates.filter_map(likeness).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn noun(kind: &str) -> &'static str {
    match kind {
        "boolean" => "true or false",
        "number" => "a number",
        "integer" => "a whole number",
        "string" => "a string",
        "array" => "a list",
        "object" => "an object",
        _ => "null",
    }
}

fn invalid(message: String) -> Error {
    Code::InvalidArgument.because(message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::mcp::tools;

    fn read_for(tool: &str, arguments: Value) -> Result<Value> {
        read(
            &tools::find(tool).unwrap().definition.input_schema,
            arguments.as_object().unwrap().clone(),
        )
    }

    #[test]
    fn values_are_read_by_their_declared_type() {
        let given = json!({
            "max_alive_time": "300", "memory_mb": 512.0, "reuse": "True", "sandbox_name": 7,
            "envs": "{\"PORT\": 80}", "metadata": {"on": true, "gone": null}, "network": "None",
        });
        let meant = json!({
            "max_alive_time": 300, "memory_mb": 512, "reuse": true, "sandbox_name": "7",
            "envs": {"PORT": "80"}, "metadata": {"on": "true"}, "network": "none",
        });
        assert_eq!(read_for("createSandbox", given).unwrap(), meant);
    }

    #[test]
    fn filler_is_absent_but_real_empty_values_stay() {
        let given = json!({"sandbox_id": "s", "cmd": "[1]", "cwd": "", "timeout": "0", "envs": "", "raw": null, "wait": 0});
        assert_eq!(
            read_for("runCommand", given).unwrap(),
            json!({"sandbox_id": "s", "cmd": "[1]", "wait": 0})
        );

        let given = json!({"sandbox_id": "s", "file_list": "[{\"save_path\": \"a\", \"content\": \
         \"\", \"file\": \"\"}]"});
        let meant = json!({"sandbox_id": "s", "file_list": [{"save_path": "a", "content": ""}]});
        assert_eq!(read_for("writeSandboxFiles", given).unwrap(), meant);
    }

    #[test]
    fn only_a_near_match_is_suggested() {
        for (tool, key) in
            [("updateSandbox", "swap_mb"), ("createSandbox", "password"), ("runCommand", "gpu")]
        {
            let message = read_for(tool, json!({key: 1})).unwrap_err().message;
            assert!(
                message.contains("The arguments are") && !message.contains("mean"),
                "{message}"
            );
        }
        let advice = |name| tools::find(name).err().unwrap().message;
        for far in ["help", "deleteSandbox"] {
            assert!(advice(far).contains("the tools are: createSandbox"), "{}", advice(far));
        }
        for (slip, meant) in [("run_code", "runCode"), ("listSandbox", "listSandboxes")] {
            assert!(advice(slip).ends_with(&format!("did you mean {meant}?")), "{}", advice(slip));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_remedy() {
        for (tool, given, expected) in [
            ("runCommand", json!({"command": "ls"}), "did you mean cmd?"),
            ("runCode", json!({"sandboxId": "s"}), "did you mean sandbox_id?"),
            ("runCode", json!({"sandbox_id": "", "code": ""}), "sandbox_id is missing"),
            ("runCode", json!({"timeout": "soon"}), "timeout must be a number"),
            ("runCode", json!({"timeout": -1}), "at least 0"),
            ("runCode", json!({"max_output_bytes": 1e12}), "limit_exceeded: max_output_bytes"),
            (
                "controlJob",
                json!({"signal": "hup"}),
                r#"use one of ["interrupt","terminate","kill"]"#,
            ),
            ("writeSandboxFiles", json!({"file_list": [{"path": "a"}]}), "did you mean save_path?"),
            ("createSandbox", json!({"envs": {"A": [1]}}), "envs.A must be a string"),
        ] {
            let message = read_for(tool, given).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
