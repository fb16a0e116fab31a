//! The job file: its parameters, APIs and steps.

mod aggregate;
mod api;
mod auth;
mod budget;
mod credentials;
mod file;
mod forms;
mod identity;
mod parameter_usage;
mod params;
mod rules;
mod run_identity;
mod schema;
mod settings;
mod source_rows;
mod step;
mod template;

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono_tz::Tz;
use chunkline_core::error::{Result, format_name_suggestion};
use chunkline_core::params::Params;
use chunkline_expression::Environment;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

pub use aggregate::AggregateSettings;
pub use api::{Api, Quota, Rate};
pub use auth::{
    Auth, ClientAuthentication, ClientCredentialsGrant, JwtBearerGrant, SigningAlgorithm, Tls,
};
pub use budget::{Budget, Cost};
pub use file::JobFile;
pub use forms::{Count, Number, OneOrMany, Ordered, Spanned, duration};
pub use identity::{ChunkStepIdentity, Identity};
pub use rules::{Rule, RuleAction, Rules};
pub use schema::{SchemaFn, schema};
pub use settings::ConfigTable;
pub use step::{Action, ChunkStep, ExportSettings, RejectSettings, SkipLimit, Step};
pub use template::fill_params;
pub use template::{Template, TemplateSegment};

/// A job file with its parameters substituted.
#[derive(Debug, Clone)]
pub struct Job {
    pub file: Arc<JobFile>,
    pub name: String,
    pub params: Params,
    pub steps: Vec<Step>,
    /// The zone of SQL sessions, expressions and zoneless cursors, if the job names one.
    pub time_zone: Option<Tz>,
    pub on_unfinished: OnUnfinished,
    not_secret: Vec<String>,
    apis: BTreeMap<String, Api>,
    binding: Arc<params::Binding>,
    usage: Arc<parameter_usage::ParameterUsage>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnUnfinished {
    #[default]
    Resume,
    Cancel,
}

/// A job for Chunkline.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Chunkline job")]
struct RawJob {
    /// With the parameter values, it identifies a run: letters, digits, `-`, `_` and `.`.
    name: Spanned<String>,
    /// The zone of the job's SQL sessions, expressions and zoneless cursors, such as "Asia/Seoul". The default
    /// for SQL is the server's.
    #[serde(rename = "time_zone")]
    #[schemars(with = "Option<String>")]
    _time_zone: Option<IgnoredAny>,
    /// What a new run does with an earlier, unfinished one whose given parameters are the same. The default is resume.
    #[serde(default)]
    on_unfinished: OnUnfinished,
    /// The headers, query parameters, body fields, settings and job parameters whose literal values are not credentials.
    #[serde(default)]
    not_secret: Vec<String>,
    /// Values for `${params.NAME}` in strings and `:NAME` in SQL, given with `--param NAME=VALUE`.
    #[serde(rename = "params")]
    #[schemars(with = "Option<Ordered<params::Declaration>>")]
    _params: Option<IgnoredAny>,
    /// The APIs that processors call, with the limits that all consumers share.
    #[serde(default)]
    #[schemars(with = "Ordered<Api>")]
    apis: BTreeMap<String, IgnoredAny>,
    /// Each starts when the one before is complete.
    #[schemars(with = "Vec<step::RawStep>", length(min = 1))]
    steps: Spanned<IgnoredAny>,
}

impl Job {
    /// Builds the job from `file`, with `given_params`, defaults and computed values.
    pub fn new(file: JobFile, given_params: &[(String, String)]) -> Result<Self> {
        let file = Arc::new(file);
        let document = ConfigTable::from_file(&file, None);
        document.parse::<RawJob>()?;
        let binding = params::bind_params(
            &document,
            &params::resolve_given_params(&document, given_params)?,
        )?;
        Ok(Self { binding: binding.clone().into(), ..Self::with_params(file, binding.values)? })
    }

    /// Builds the job from the `file` and `params` that a run stored.
    pub fn with_params(file: Arc<JobFile>, params: Params) -> Result<Self> {
        let document = ConfigTable::from_file(&file, Some(&params));
        let raw_job: RawJob = document.parse()?;
        let name = document.validate_name(&raw_job.name)?;

        let time_zone = params::parse_time_zone(&document.as_written(), &params)?;
        let environment = Environment { params: &params, time_zone };
        let mut apis = BTreeMap::new();
        for name in raw_job.apis.into_keys() {
            let settings = document.child("apis").child(&name);
            apis.insert(name.clone(), Api::new(name, &settings, environment)?);
        }

        let mut steps = Vec::new();
        for settings in document.children("steps")? {
            steps.push(Step::new(&settings, &steps)?);
        }
        if steps.is_empty() {
            return Err(document.error(&raw_job.steps, "a job needs at least one step"));
        }
        let usage = parameter_usage::ParameterUsage::analyze(&document.as_written().parse()?);
        Ok(Self {
            time_zone,
            on_unfinished: raw_job.on_unfinished,
            not_secret: raw_job.not_secret,
            binding: Arc::default(),
            usage: usage.into(),
            file,
            name,
            params,
            steps,
            apis,
        })
    }

    /// Returns the parameters and the time zone for compiling the job's expressions.
    pub fn get_environment(&self) -> Environment<'_> {
        Environment { params: &self.params, time_zone: self.time_zone }
    }

    /// Whether any step reads only the items that are new since the previous run.
    pub fn is_incremental(&self) -> bool {
        self.steps.iter().filter_map(Step::as_chunk_step).any(ChunkStep::is_incremental)
    }

    /// The API that a processor's `api` setting names. Fails if it has no `base_url`.
    pub fn api(&self, name: &Spanned<String>) -> Result<&Api> {
        let api = self.get_api_limits(name)?;
        if api::is_default_base_url(&api.base_url) {
            let message = format!(
                "[apis.{name}] needs a `base_url`; only a `command` can use an API without one"
            );
            return Err(self.file.error(name.span(), message).with_code("api_base_url_missing"));
        }
        Ok(api)
    }

    /// Like [`Self::api`], for a processor that does not use the API's `base_url`.
    pub fn get_api_limits(&self, name: &Spanned<String>) -> Result<&Api> {
        self.apis.get(name.get_ref()).ok_or_else(|| {
            let hint = format_name_suggestion(name.get_ref(), self.apis.keys().map(String::as_str));
            self.file.error(name.span(), format!("no [apis.{name}] table; {hint}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_of_a_custom_source_are_not_interpreted() {
        let text = "name = 'job'\nparams.path = {}\n[[steps]]\nname = 'step'\nsink = { type = 'sql', table = 't' }
                    source = { type = 'custom', path = '${params.path}', incremental = true }";
        let file = JobFile { path: "/jobs/job.toml".into(), text: text.to_owned() };
        let job = Job::new(file, &[("path".to_owned(), "a/b".to_owned())]).unwrap();
        assert_eq!((&*job.params["path"], job.is_incremental()), ("a/b", false));
    }

    #[test]
    fn a_name_that_starts_with_a_dash_is_rejected() {
        let build_job = |job: &str, step: &str| {
            let text = format!("name = '{job}'\n[[steps]]\nname = '{step}'\nsql = 'SELECT 1'");
            Job::new(JobFile { path: "job.toml".into(), text }, &[])
        };
        assert!(build_job("x-", "a-b").is_ok());
        for (result, line) in
            [(build_job("-x", "step"), "line 1"), (build_job("x", "-step"), "line 3")]
        {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(line) && error.contains("as a flag"), "{error}");
        }
    }
}
