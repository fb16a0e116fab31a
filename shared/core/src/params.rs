//! The values of a run's parameters.

use std::collections::BTreeMap;

use schemars::{Schema, json_schema};

use crate::error::{Error, format_name_suggestion};

/// Values are text. In SQL and expressions their type is inferred from context, as for a quoted literal.
pub type Params = BTreeMap<String, String>;

/// Returns the error for an undeclared `:name` in SQL or an expression.
pub fn build_unknown_parameter_error(name: &str, params: &Params) -> Error {
    let hint = format_name_suggestion(name, params.keys().map(String::as_str));
    Error::fatal(format!("unknown parameter `:{name}`; {hint}"))
}

/// Extends `schema` to also accept a string that contains `${params.x}`.
pub fn or_parameter(schema: &mut Schema) {
    let description = schema.remove("description");
    let original_schema = std::mem::take(schema);
    *schema = json_schema!({ "anyOf": [original_schema, { "type": "string", "pattern": r"\$\{params\." }] });
    schema.ensure_object().extend(description.map(|text| ("description".to_owned(), text)));
}
