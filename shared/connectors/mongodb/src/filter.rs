//! Parses Extended JSON from the job file. Parameters are substituted after parsing, so they cannot inject operators.

use bson::{Bson, Document};
use chunkline_connector::source::Setup;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use chunkline_core::params::Params;
use chunkline_job::{Template, TemplateSegment, fill_params};
use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Deserialize)]
struct RawSettings {
    filter: toml::Value,
}

pub(crate) fn parse_filter(setup: &Setup<'_>) -> Result<Document> {
    let mut json = match setup.settings.as_written().parse::<RawSettings>()?.filter {
        toml::Value::String(text) => serde_json::from_str(&text).map_err(|error| {
            Error::fatal(format!(
                "the filter is not JSON ({error}); quote every name, and write a parameter inside quotes: \
                 \"${{params.x}}\", or {{\"$numberLong\": \"${{params.x}}\"}} for a number"
            )).with_code("mongodb_filter_invalid_json")
        })?,
        table => from_toml(&table),
    };
    substitute_in_json(&mut json, StringContext::Data, &setup.job.params)?;
    match to_bson(json)? {
        Bson::Document(filter) => Ok(filter),
        _ => Err(Error::fatal("a filter is a table, or a JSON object in a string")),
    }
}

pub(crate) fn convert_literal(value: &toml::Value) -> Result<Bson> {
    to_bson(from_toml(value))
}

fn from_toml(value: &toml::Value) -> Json {
    match value {
        toml::Value::Datetime(datetime) => json!({ "$date": datetime.to_string() }),
        toml::Value::Float(number) => Bson::Double(*number).into_relaxed_extjson(),
        toml::Value::Array(values) => values.iter().map(from_toml).collect(),
        toml::Value::Table(table) => {
            table.iter().map(|(name, value)| (name, from_toml(value))).collect()
        }
        scalar => json!(scalar),
    }
}

fn to_bson(mut json: Json) -> Result<Bson> {
    normalize_dates(&mut json)?;
    json.try_into().map_err(|error| {
        Error::fatal(format!("this is not Extended JSON: {error}"))
            .with_code("mongodb_invalid_extended_json")
    })
}

/// Converts each `$date` string, in any date or time format that job parameters accept, to epoch milliseconds. A date
/// without a time means midnight UTC.
fn normalize_dates(json: &mut Json) -> Result<()> {
    if let Some(Json::String(text)) = json.get("$date") {
        let midnight = Value::parse(text, Type::Date).and_then(|date| date.convert(Type::Instant));
        if let Value::Instant(instant) = midnight.or_else(|_| Value::parse(text, Type::Instant))? {
            json["$date"] = json!({ "$numberLong": instant.timestamp_millis().to_string() });
        }
    }
    match json {
        Json::Array(values) => values.iter_mut().try_for_each(normalize_dates),
        Json::Object(object) => object.values_mut().try_for_each(normalize_dates),
        _ => Ok(()),
    }
}

/// How the server interprets a string in a part of a filter.
#[derive(Clone, Copy, PartialEq)]
enum StringContext {
    Data,
    /// A string that starts with `$` is a field path.
    Expression,
    Pattern,
    Script,
}

fn substitute_in_json(json: &mut Json, context: StringContext, params: &Params) -> Result<()> {
    match json {
        Json::String(text) => *text = substitute_in_string(text, context, params)?,
        Json::Array(values) => values
            .iter_mut()
            .try_for_each(|element| substitute_in_json(element, context, params))?,
        Json::Object(object) => {
            for (name, value) in object {
                let context = match (name.as_str(), context) {
                    _ if name.contains("${") => {
                        return Err(Error::fatal("a parameter can be a value, but not a name")
                            .with_code("mongodb_parameter_in_name"));
                    }
                    ("$where", _) => {
                        return Err(Error::fatal(
                            "MongoDB cannot count or group under `$where`; use `$expr`",
                        )
                        .with_code("mongodb_where_unsupported"));
                    }
                    ("$function" | "$code", _) | (_, StringContext::Script) => {
                        StringContext::Script
                    }
                    ("$regex" | "$regularExpression", _) | ("regex", StringContext::Expression) => {
                        StringContext::Pattern
                    }
                    ("$expr", _) => StringContext::Expression,
                    _ => context,
                };
                substitute_in_json(value, context, params)?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn substitute_in_string(
    template_text: &str,
    context: StringContext,
    params: &Params,
) -> Result<String> {
    let substituted_text = if context == StringContext::Pattern {
        let escaped_params =
            params.iter().map(|(name, value)| (name.clone(), regex::escape(value)));
        fill_params(template_text, &escaped_params.collect())?
    } else {
        fill_params(template_text, params)?
    };
    let is_code = context == StringContext::Script
        || (context == StringContext::Expression && substituted_text.starts_with('$'));
    if is_code && substituted_text != template_text {
        return Err(Error::fatal(format!(
            "`{template_text}` would make a parameter part of a script or a field's name; compare it with a field instead"
        )).with_code("mongodb_parameter_in_code"));
    }
    let get_text = |segment| match segment {
        TemplateSegment::Text(text) => Ok(text),
        _ => Err(Error::fatal("a filter takes ${params.NAME}, but no secret and no item's field")),
    };
    Template::try_from(substituted_text)?.0.into_iter().map(get_text).collect()
}
