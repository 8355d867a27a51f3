//! Writes the tool reference, `docs/tools.md`, from the tool table.

use serde_json::Value;

use super::schema::Object;
use super::tools;

const HEADING: &str = "# Tools\n\n\
    <!-- Generated from the tool table: cryobox tool-reference > docs/tools.md -->\n\n\
    [Using sandboxes](usage.md) has the rules that all tools share. `*` marks an argument that is\n\
    required, or a result that is always there.\n";

pub fn markdown() -> String {
    let mut text = String::from(HEADING);
    let mut shown: Vec<(&str, String)> = Vec::new();
    for tool in tools::all().iter().map(|tool| &tool.definition) {
        text +=
            &format!("\n## {}\n\n{}\n", tool.name, tool.description.as_deref().unwrap_or_default());
        text += &table("Argument", &tool.input_schema);
        let result = table("Result", &tool.output_schema.clone().unwrap_or_default());
        match shown.iter().find(|(_, earlier)| *earlier == result) {
            Some((name, _)) => {
                text +=
                    &format!("\nThe result is like that of [{name}](#{}).\n", name.to_lowercase())
            }
            None => text += &result,
        }
        shown.push((&tool.name, result));
    }
    text
}

fn table(heading: &str, schema: &Object) -> String {
    match rows(schema, "") {
        rows if rows.is_empty() => rows,
        rows => format!("\n| {heading} | Type | Meaning |\n|---|---|---|\n{rows}"),
    }
}

fn rows(schema: &Object, prefix: &str) -> String {
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let mut text = String::new();
    for (name, property) in
        schema.get("properties").and_then(Value::as_object).into_iter().flatten()
    {
        let star = if required.contains(&name.as_str().into()) { "\\*" } else { "" };
        let meaning = property["description"].as_str().unwrap_or_default().replace('|', "\\|");
        text += &format!("| `{prefix}{name}`{star} | {} | {meaning} |\n", kind(property));
        for (nested, joint) in [(property, "."), (&property["items"], "[].")] {
            text.extend(
                nested.as_object().map(|nested| rows(nested, &format!("{prefix}{name}{joint}"))),
            );
        }
    }
    text
}

fn kind(property: &Value) -> String {
    match (property["enum"].as_array(), property["type"].as_str().unwrap_or_default()) {
        (Some(choices), _) => choices
            .iter()
            .filter_map(Value::as_str)
            .map(|choice| format!("`{choice}`"))
            .collect::<Vec<_>>()
            .join(", "),
        (None, "array") => "list".into(),
        (None, "object") if property["properties"].is_null() => "map of strings".into(),
        (None, other) => other.into(),
    }
}
