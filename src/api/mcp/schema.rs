//! JSON schemas in the small dialect that every client accepts.
//!
//! `$ref`, `$schema`, lists of types, formats such as `uint64` and a bare `true` each make some
//! client reject a whole server, and schemars writes all of them unless told otherwise.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

pub fn of_input<T: JsonSchema>() -> Object {
    generate::<T>(SchemaSettings::draft2020_12().for_deserialize())
}

pub fn of_output<T: JsonSchema>() -> Object {
    generate::<T>(SchemaSettings::draft2020_12().for_serialize())
}

fn generate<T: JsonSchema>(settings: SchemaSettings) -> Object {
    let settings =
        settings.with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let generator = settings.with_transform(RecursiveTransform(flatten)).into_generator();
    let mut object = generator.into_root_schema_for::<T>().as_object().cloned().unwrap_or_default();
    object.shift_remove("description");
    object.entry("properties").or_insert_with(|| Object::new().into());
    object
}

fn flatten(schema: &mut Schema) {
    let Some(object) = schema.as_object_mut() else { return };
    // Descriptions state the defaults: in the schema, models tend to send them back as choices.
    for key in ["title", "format", "default"] {
        object.shift_remove(key);
    }
    // An option is left out rather than null.
    if let Some(Value::Array(types)) = object.get("type") {
        let kind = types.iter().find(|kind| *kind != "null").cloned().unwrap_or_default();
        object.insert("type".into(), kind);
    }
    if let Some(Value::Array(choices)) = object.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(text)) = object.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}
