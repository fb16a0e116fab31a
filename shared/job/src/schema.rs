//! Generates the job file's JSON Schema, for editors, from the types that the file is deserialized into.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::RawJob;

/// Generates the schema for the settings of one `type` of source, processor or sink.
pub type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

pub type ConnectorSchemas<'a> = Vec<(&'a str, SchemaFn)>;

pub fn schema(
    sources: ConnectorSchemas<'_>,
    processors: ConnectorSchemas<'_>,
    sinks: ConnectorSchemas<'_>,
) -> Schema {
    // Draft 7 has the best editor support.
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.transforms.insert(0, Box::new(RecursiveTransform(adapt_to_toml)));
    });
    let mut generator = settings.into_generator();
    for (connector_kind, types) in [("source", sources), ("processor", processors), ("sink", sinks)]
    {
        let build_typed_schema = |(name, schema_fn): (&str, SchemaFn)| {
            add_type_property(name, schema_fn(&mut generator))
        };
        let choices: Vec<_> = types.into_iter().map(build_typed_schema).collect();
        generator.definitions_mut().insert(connector_kind.to_owned(), json!({ "oneOf": choices }));
    }
    generator.into_root_schema_for::<RawJob>()
}

fn add_type_property(name: &str, mut settings: Schema) -> Value {
    settings.insert("title".into(), name.into());
    let mut settings = settings.to_value();
    settings["properties"]["type"] = json!({ "const": name });
    match &mut settings["required"] {
        Value::Array(required) => required.insert(0, "type".into()),
        missing_value => *missing_value = json!(["type"]),
    }
    settings
}

/// Adapts `schema` to TOML: removes null types, and defaults that are null or a table.
fn adapt_to_toml(schema: &mut Schema) {
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
        if let [Value::Object(only_variant)] = &mut choices[..] {
            let only_variant = std::mem::take(only_variant);
            schema.remove("anyOf");
            for (keyword, value) in only_variant {
                schema.ensure_object().entry(keyword).or_insert(value);
            }
        }
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|kind| kind != "null");
        if let [only_variant] = &mut types[..] {
            let only_variant = only_variant.take();
            schema.insert("type".into(), only_variant);
        }
    }
    if let Some(Value::Null | Value::Object(_)) = schema.get("default") {
        schema.remove("default");
    }
}

pub(crate) fn build_source_schema(_: &mut SchemaGenerator) -> Schema {
    Schema::new_ref("#/definitions/source".into())
}

pub(crate) fn build_processors_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "array", "items": { "$ref": "#/definitions/processor" } })
}

pub(crate) fn build_sink_schema(_: &mut SchemaGenerator) -> Schema {
    Schema::new_ref("#/definitions/sink".into())
}

pub(crate) fn build_sinks_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "array", "items": { "$ref": "#/definitions/sink" } })
}

/// Implements `JsonSchema` for `$wrapper<T>` by delegating to `$other`, which may use `T`.
macro_rules! schema_like {
    ($wrapper:ident<T>, $other:ty) => {
        impl<T: JsonSchema> JsonSchema for super::$wrapper<T> {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                <$other>::schema_name()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                generator.subschema_for::<$other>()
            }
        }
    };
}

schema_like!(Spanned<T>, T);
schema_like!(Ordered<T>, std::collections::BTreeMap<String, T>);
schema_like!(OneOrMany<T>, Either<T>);

#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
enum Either<T> {
    One(T),
    Many(Vec<T>),
}
