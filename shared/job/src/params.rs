//! Resolves a run's parameters from command-line arguments, `default` values and `compute` expressions.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use chrono::{DateTime, NaiveDate, TimeDelta, Utc};
use chrono_tz::Tz;
use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Type, Value};
use chunkline_core::params::Params;
use chunkline_expression::{Environment, Expression};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::file::normalize_path;
use crate::forms::{Ordered, Scalar};
use crate::{ConfigTable, Job, Spanned};

/// The size limit of a parameter's value. It is needed because every consumer reads the values whenever it polls for
/// runs. The limit allows a list of thousands of ids.
const MAX_VALUE_KIB: usize = 64;

#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    params: Ordered<Declaration>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{}, { default = … } or { compute = \"…\" }")]
#[schemars(extend("not" = { "required": ["default", "compute"] }))]
pub(crate) struct Declaration {
    /// The value, unless one is given.
    default: Option<Scalar>,
    /// An SQL expression that is evaluated once, when the run starts, unless a value is given.
    compute: Option<Spanned<String>>,
    /// The value is parsed as this type and normalized, so that equivalent values identify the same run.
    #[serde(rename = "type")]
    kind: Option<Type>,
}

/// The values of a job's parameters, and how they were obtained.
#[derive(Debug, Clone, Default)]
pub(crate) struct Binding {
    pub values: Params,
    /// The parameters that were computed rather than given.
    pub computed_names: BTreeSet<String>,
    /// The computed parameters that change every second, as `now()` does, so they cannot identify a run's time period.
    pub volatile_names: BTreeSet<String>,
    /// The parameters that have their default value.
    pub defaulted_names: BTreeSet<String>,
    /// Each parameter's declared type or, if it has none, the type of its `compute` expression.
    pub types: BTreeMap<String, Type>,
}

impl Job {
    /// If `template` is exactly `${params.NAME}`, returns that parameter's value as JSON. Returns `None` otherwise, or
    /// if the value is a string. A parameter without a declared `type` is a number if its `default` or its `compute`
    /// expression is numeric, and a string otherwise.
    pub fn format_param_as_json(&self, template: &str) -> Result<Option<String>> {
        let name = template.strip_circumfix("${params.", "}");
        let Some((name, text)) = name.and_then(|name| self.params.get_key_value(name)) else {
            return Ok(None);
        };
        let settings = ConfigTable::from_file(&self.file, None).child("params").child(name);
        let Declaration { compute, kind, .. } = settings.parse()?;
        if let Some(kind) = kind {
            let is_string = !kind.is_number() && !matches!(kind, Type::Bool | Type::Json);
            return (!is_string).then(|| Ok(Value::parse(text, kind)?.to_json())).transpose();
        }
        let is_numeric = match compute {
            Some(compute) => {
                let expression = self.get_environment().compile_parameter(compute.get_ref());
                expression.is_ok_and(|expression| expression.kind().is_number())
            }
            None => settings.child("default").parse::<f64>().is_ok(),
        };
        let is_json_number = serde_json::from_str::<serde_json::Number>(text).is_ok();
        Ok((is_numeric && is_json_number).then(|| text.clone()))
    }
}

/// Checks that each of `given_params` (from the command line) is declared and occurs once. Normalizes the values that
/// are file paths with [`relativize_to_job_directory`].
pub(crate) fn resolve_given_params(
    document: &ConfigTable,
    given_params: &[(String, String)],
) -> Result<Params> {
    let declarations = document.parse::<Document>()?.params.0;
    let iter_names = || declarations.iter().map(|(name, _)| name.get_ref().as_str());
    let mut params = Params::new();
    for (name, value) in given_params {
        if !iter_names().any(|declared_name| declared_name == name) {
            let hint = format_name_suggestion(name, iter_names());
            return Err(Error::fatal(format!("the job has no parameter `{name}`; {hint}")));
        }
        let value = if is_path_param(document, name)? {
            relativize_to_job_directory(document, value)
        } else {
            value.clone()
        };
        if params.insert(name.clone(), value).is_some() {
            return Err(Error::fatal(format!("--param {name} is given twice")));
        }
    }
    Ok(params)
}

/// Adds the default and computed values of the parameters that are not in `given_params`.
pub(crate) fn bind_params(document: &ConfigTable, given_params: &Params) -> Result<Binding> {
    let now = Utc::now();
    let mut binding = bind_params_at(document, given_params, now)?;
    if !binding.computed_names.is_empty() {
        // A value is volatile if it changes in each of the next two seconds. A value such as `current_date` can change
        // in one of them, but not in both.
        let after_one_second =
            bind_params_at(document, given_params, now + TimeDelta::seconds(1))?.values;
        let after_two_seconds =
            bind_params_at(document, given_params, now + TimeDelta::seconds(2))?.values;
        let is_volatile = |name: &&String| {
            binding.values[*name] != after_one_second[*name]
                && after_one_second[*name] != after_two_seconds[*name]
        };
        binding.volatile_names =
            binding.computed_names.iter().filter(is_volatile).cloned().collect();
    }
    match binding.values.iter().find(|(_, value)| value.len() > MAX_VALUE_KIB << 10) {
        None => Ok(binding),
        Some((name, _)) => Err(Error::fatal(format!(
            "the parameter `{name}` is over the limit of {MAX_VALUE_KIB} KiB; data belongs in a source"
        ))),
    }
}

fn bind_params_at(
    document: &ConfigTable,
    given_params: &Params,
    now: DateTime<Utc>,
) -> Result<Binding> {
    let mut binding = Binding { values: given_params.clone(), ..Binding::default() };
    for (spanned_name, Declaration { default, compute, kind }) in
        document.parse::<Document>()?.params.0
    {
        let name = spanned_name.get_ref().clone();
        let time_zone = parse_time_zone(document, &binding.values).unwrap_or_default();
        let expression = compute.as_ref().map(|text| {
            Environment { params: &binding.values, time_zone }
                .compile_parameter_at(document.validate_sql(text)?, now)
                .map_err(|error| document.error(text, error))
        });
        let inferred_type = expression.iter().flatten().map(Expression::kind).next();
        let value = match (given_params.get(&name), default, compute.zip(expression)) {
            (_, Some(_), Some(_)) => {
                return Err(document.error(&spanned_name, "give `default` or `compute`, not both"));
            }
            (Some(value), ..) => value.clone(),
            (None, Some(Scalar(default)), None) => {
                binding.defaulted_names.insert(name.clone());
                default
            }
            (None, None, Some((text, expression))) => {
                binding.computed_names.insert(name.clone());
                evaluate_to_text(&expression?).map_err(|error| document.error(&text, error))?
            }
            (None, None, None) => {
                let hint = format!("`{name}` is required; add --param {name}=VALUE");
                return Err(document.error(&spanned_name, hint));
            }
        };
        let value = match kind {
            Some(kind) => normalize_value(&value, kind)
                .map_err(|error| Error::fatal(error.at(format!("the parameter `{name}`"))))?,
            None => value,
        };
        binding.types.extend(kind.or(inferred_type).map(|kind| (name.clone(), kind)));
        binding.values.insert(name, value);
    }
    Ok(binding)
}

/// The job's `time_zone`, which may itself be a parameter.
pub(crate) fn parse_time_zone(document: &ConfigTable, params: &Params) -> Result<Option<Tz>> {
    if !document.has_key("time_zone") {
        return Ok(None);
    }
    let setting: Spanned<String> = document.child("time_zone").parse()?;
    let name = crate::fill_params(setting.get_ref(), params)
        .map_err(|error| document.error(&setting, error))?;
    let build_zone_error = |_| {
        document.error(
            &setting,
            format!("`{name}` is not a time zone such as \"Asia/Seoul\" or \"UTC\""),
        )
    };
    name.parse().map(Some).map_err(build_zone_error)
}

fn evaluate_to_text(expression: &Expression) -> Result<String> {
    let value = expression.evaluate(&[])?;
    if value.is_null() {
        return Err(Error::fatal("the `compute` expression evaluated to null"));
    }
    expression.format_value(&value)
}

/// Parses `text` as the type `kind`, and returns its canonical form.
pub(crate) fn normalize_value(text: &str, kind: Type) -> Result<String> {
    let parse_date =
        |format| NaiveDate::parse_from_str(text, format).ok().filter(|_| text.len() >= 8);
    let value = match ["%Y%m%d", "%Y/%m/%d"].into_iter().find_map(parse_date) {
        Some(date) if kind == Type::Date => date.into(),
        _ => Value::parse(text, kind)?,
    };
    Ok(match value {
        Value::Decimal(number) => number.normalized().to_plain_string(),
        value => value.to_string(),
    })
}

/// Whether the parameter `name` is a source's or an export's path, or a leading directory of that path.
fn is_path_param(document: &ConfigTable, name: &str) -> Result<bool> {
    let placeholder = format!("${{params.{name}}}");
    Ok(document.children("steps")?.iter().any(|step| {
        let source = Some(step.child("source")).filter(|source| source.has_type("file"));
        let mut paths = source
            .into_iter()
            .chain([step.child("export")])
            .flat_map(|settings| settings.child("path").parse());
        paths.any(|path: String| Path::new(&path).starts_with(&placeholder))
    }))
}

/// Makes the command-line `argument_path` relative to the job's directory if it is inside it, and absolute otherwise,
/// so that equivalent paths to a file identify the same run.
fn relativize_to_job_directory(document: &ConfigTable, argument_path: &str) -> String {
    let path = normalize_path(Path::new(argument_path));
    match path.strip_prefix(document.file.directory()) {
        Ok(relative_path) if relative_path.is_empty() => ".".to_owned(),
        relative_path => relative_path.unwrap_or(&path).to_string_lossy().into_owned(),
    }
}
