//! The `output` setting, which declares the fields that a model must return. Builds their JSON Schema and columns, and
//! parses the model's response.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Type, Value};
use chunkline_job::{ConfigTable, Ordered};
use itertools::Itertools;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json, json};

/// A type's name, or a table of settings.
pub struct Field(OutputField);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OutputField {
    #[serde(rename = "type")]
    kind: OutputType,
    /// The allowed values of a text or an integer.
    #[serde(rename = "enum")]
    allowed_values: Option<Vec<Json>>,
    /// Whether the model may return null.
    #[serde(default)]
    nullable: bool,
    /// Tells the model what the field means.
    description: Option<String>,
    /// The type of an array's elements.
    items: Option<Box<Field>>,
    /// The fields of an object.
    #[serde(default)]
    fields: Ordered<Field>,
}

/// The type of an output field.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum OutputType {
    #[default]
    Text,
    Boolean,
    Integer,
    Float,
    Decimal,
    Date,
    Timestamptz,
    Array,
    Object,
}

impl OutputType {
    /// Returns (item value type, JSON Schema type, PostgreSQL array element type). The last is `None` for an array or
    /// object.
    fn get_type_mapping(self) -> (Type, &'static str, Option<&'static str>) {
        match self {
            Self::Text => (Type::Text, "string", Some("text")),
            Self::Boolean => (Type::Bool, "boolean", Some("boolean")),
            Self::Integer => (Type::Integer, "integer", Some("bigint")),
            Self::Float => (Type::Float, "number", Some("double precision")),
            Self::Decimal => (Type::Decimal, "number", Some("numeric")),
            Self::Date => (Type::Date, "string", Some("date")),
            Self::Timestamptz => (Type::Instant, "string", Some("timestamptz")),
            Self::Array => (Type::Json, "array", None),
            Self::Object => (Type::Json, "object", None),
        }
    }
}

impl Field {
    pub fn to_column(&self, name: &str) -> Column {
        let element_type =
            self.0.items.as_ref().and_then(|items| items.0.kind.get_type_mapping().2);
        let declared = element_type.map(|element_type| format!("{element_type}[]"));
        Column { declared, ..Column::new(name, self.0.kind.get_type_mapping().0) }
    }

    /// Returns an error message if `items`, `fields` or `enum` is invalid for the type of this field or a nested one.
    fn find_error(&self) -> Option<&'static str> {
        let OutputField { kind, allowed_values, items, fields, .. } = &self.0;
        let has_field_type = |value: &Json| match kind {
            OutputType::Text => value.is_string(),
            OutputType::Integer => value.is_i64(),
            _ => false,
        };
        if items.is_some() != (*kind == OutputType::Array) {
            Some("an array needs `items`, and no other type takes it")
        } else if fields.0.is_empty() == (*kind == OutputType::Object) {
            Some("an object needs `fields`, and no other type takes it")
        } else if let Some(values) = allowed_values
            && (values.is_empty() || !values.iter().all(has_field_type))
        {
            Some("`enum` must list strings for a text, or integers for an integer")
        } else {
            let mut children =
                items.as_deref().into_iter().chain(fields.0.iter().map(|(_, field)| field));
            children.find_map(Self::find_error)
        }
    }

    fn build_schema(&self) -> Json {
        let OutputField { kind, allowed_values, nullable, description, items, fields } = &self.0;
        let mut schema = json!({ "type": kind.get_type_mapping().1 });
        match kind {
            OutputType::Date => schema["format"] = "date".into(),
            OutputType::Timestamptz => schema["format"] = "date-time".into(),
            OutputType::Object => schema = build_object_schema(fields),
            _ => {}
        }
        if let Some(items) = items {
            schema["items"] = items.build_schema();
        }
        if let Some(values) = allowed_values {
            schema["enum"] = values.clone().into();
        }
        if *nullable {
            schema = json!({ "anyOf": [schema, { "type": "null" }] });
        }
        if let Some(description) = description {
            schema["description"] = description.as_str().into();
        }
        schema
    }

    /// Converts `json` to the field's type. Not every server enforces the schema, so this validates every constraint.
    fn parse_value(&self, json: &str) -> Result<Value> {
        let OutputField { kind, allowed_values, nullable, items, fields, .. } = &self.0;
        let (value_type, json_type, _) = kind.get_type_mapping();
        let value = match (Value::from_json(json)?, json_type, items) {
            (Value::Null, ..) if *nullable => return Ok(Value::Null),
            (Value::Json(_), _, Some(items)) => {
                let elements: Vec<&RawValue> = serde_json::from_str(json).map_err(Error::item)?;
                let values = elements.iter().map(|element| items.parse_value(element.get()));
                let values: Vec<_> = values.try_collect()?;
                Value::Json(format!("[{}]", values.iter().map(Value::to_json).join(",")))
            }
            (Value::Json(_), "object", _) => {
                let values = parse_object(fields, json)?;
                let mut members = fields.0.iter().zip(values).map(|((name, _), value)| {
                    format!("{}:{}", Json::from(name.get_ref().as_str()), value.to_json())
                });
                Value::Json(format!("{{{}}}", members.join(",")))
            }
            (value @ Value::Text(_), "string", _)
            | (value @ Value::Bool(_), "boolean", _)
            | (value @ (Value::Integer(_) | Value::Decimal(_)), "integer" | "number", _) => {
                value.convert_exactly(value_type)?
            }
            _ => return Err(Error::item(format!("expected a value of the JSON type {json_type}"))),
        };
        let equals_value = |allowed_value: &Json| match &value {
            Value::Text(text) => allowed_value == text,
            Value::Integer(number) => allowed_value == number,
            _ => false,
        };
        match allowed_values {
            Some(values) if !values.iter().any(equals_value) => {
                Err(Error::item(format!("{} is not in `enum`", value.excerpt())))
            }
            _ => Ok(value),
        }
    }
}

pub fn validate_fields(fields: &Ordered<Field>, settings: &ConfigTable) -> Result<()> {
    fields.0.iter().try_for_each(|(name, field)| {
        field.find_error().map_or(Ok(()), |message| Err(settings.error(name, message)))
    })
}

/// OpenAI and Anthropic require an object schema to list every property in `required` and to forbid additional ones.
pub fn build_object_schema(fields: &Ordered<Field>) -> Json {
    let properties: Map<_, _> = fields
        .0
        .iter()
        .map(|(name, field)| (name.get_ref().clone(), field.build_schema()))
        .collect();
    let required = properties.keys().cloned().collect_vec();
    json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
}

/// Returns the value of each of `fields` in the JSON object `json`, which must have no other member.
pub fn parse_object(fields: &Ordered<Field>, json: &str) -> Result<Vec<Value>> {
    let mut members: HashMap<String, &RawValue> =
        serde_json::from_str(json).map_err(|_| Error::item("expected a JSON object"))?;
    let mut values = Vec::new();
    for (name, field) in &fields.0 {
        let member = members.remove(name.get_ref());
        let member = member.ok_or_else(|| Error::item(format!("`{name}` is missing")))?;
        values
            .push(field.parse_value(member.get()).map_err(|error| error.at(format!("`{name}`")))?);
    }
    match members.is_empty() {
        true => Ok(values),
        false => Err(Error::item("an object has a member that was not requested")),
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(FieldVisitor).map(Self)
    }
}

struct FieldVisitor;

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = OutputField;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a type such as \"integer\", or a table with a `type`")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<OutputField, E> {
        let kind = OutputType::deserialize(name.into_deserializer());
        kind.map(|kind| OutputField { kind, ..OutputField::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<OutputField, A::Error> {
        OutputField::deserialize(MapAccessDeserializer::new(table))
    }
}

impl JsonSchema for Field {
    fn schema_name() -> Cow<'static, str> {
        "OutputTypeOrField".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let forms =
            [generator.subschema_for::<OutputType>(), generator.subschema_for::<OutputField>()];
        json_schema!({ "anyOf": forms })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_field(settings: &str) -> Ordered<Field> {
        toml::from_str(&format!("it = {settings}")).unwrap()
    }

    #[test]
    fn a_value_is_accepted_only_if_it_matches_its_field() {
        let object = "{ type = 'object', fields = { n = 'integer' } }";
        for (settings, json, expected) in [
            ("'integer'", "3.0", Some("3")),
            ("'integer'", "3.5", None),
            ("'integer'", "\"3\"", None),
            ("'integer'", "null", None),
            ("'integer'", "1e30", None),
            ("'text'", "3", None),
            ("'text'", "[\"a\"]", None),
            ("'boolean'", "1", None),
            ("'decimal'", "12345678901234567890.10", Some("12345678901234567890.10")),
            ("'date'", "\"2027-02-30\"", None),
            (
                "'timestamptz'",
                "\"2027-02-03T09:00:00+09:00\"",
                Some("\"2027-02-03T00:00:00+00:00\""),
            ),
            ("{ type = 'text', enum = ['a'], nullable = true }", "null", Some("null")),
            ("{ type = 'text', enum = ['a'] }", "\"A\"", None),
            ("{ type = 'integer', enum = [1, 2] }", "2", Some("2")),
            ("{ type = 'array', items = 'integer' }", "[1, 2.0]", Some("[1,2]")),
            ("{ type = 'array', items = 'integer' }", "[1, null]", None),
            ("{ type = 'array', items = 'integer' }", "{}", None),
            (object, "{\"n\": 1}", Some("{\"n\":1}")),
            (object, "{\"n\": 1, \"m\": 2}", None),
            (object, "{}", None),
        ] {
            let values = parse_object(&parse_field(settings), &format!("{{\"it\": {json}}}"));
            let actual = values.ok().map(|values| values[0].to_json());
            assert_eq!(actual.as_deref(), expected, "{settings}, {json}");
        }
    }

    #[test]
    fn the_schema_requires_every_field_and_allows_null_only_where_declared() {
        let items = "{ type = 'text', enum = ['a'] }";
        let settings =
            format!("{{ type = 'array', items = {items}, nullable = true, description = 'Tags' }}");
        let array = json!({ "type": "array", "items": { "type": "string", "enum": ["a"] } });
        let expected = json!({
            "type": "object",
            "properties": { "it": { "anyOf": [array, { "type": "null" }], "description": "Tags" } },
            "required": ["it"],
            "additionalProperties": false,
        });
        assert_eq!(build_object_schema(&parse_field(&settings)), expected);
    }

    #[test]
    fn settings_that_are_invalid_for_the_field_type_are_rejected() {
        for settings in [
            "'array'",
            "'object'",
            "{ type = 'text', items = 'text' }",
            "{ type = 'text', enum = [] }",
            "{ type = 'array', items = { type = 'integer', enum = ['a'] } }",
        ] {
            assert!(parse_field(settings).0[0].1.find_error().is_some(), "{settings}");
        }
    }
}
