//! `[apis.NAME] rules`: user-defined rules that classify API responses.

use std::fmt;
use std::sync::Arc;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Type, Value};
use chunkline_expression::{Environment, Expression};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{ConfigTable, Spanned};

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Rules {
    rules: Vec<Rule>,
    /// The compiled `when` of each rule.
    #[serde(skip)]
    conditions: Arc<[Expression]>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[serde(expecting = "a table such as { when = \"status = 404\", action = \"empty\" }")]
pub struct Rule {
    /// An SQL condition over `status`, and `headers` and `body`, which are JSON.
    pub when: Spanned<String>,
    /// The action for a response that matches.
    pub action: RuleAction,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RuleAction {
    Success,
    Empty,
    Retry,
    Throttle,
    FailItem,
    PauseRun,
    FailRun,
}

impl Rules {
    pub(crate) fn compile(
        &mut self,
        settings: &ConfigTable,
        environment: Environment<'_>,
    ) -> Result<()> {
        let fields = [("status", Type::Integer), ("headers", Type::Json), ("body", Type::Json)];
        let columns: Columns =
            fields.map(|(name, kind)| Column::new(name, kind)).into_iter().collect();
        let compile_rule = |Rule { when, .. }: &Rule| {
            environment
                .compile_condition(settings.validate_sql(when)?, &columns)
                .map_err(|error| settings.error(when, error))
        };
        self.conditions = self.rules.iter().map(compile_rule).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Returns the first rule that matches a response. `get_body` is called only if a condition that is evaluated
    /// names `body`.
    pub fn find_match(
        &self,
        status: u16,
        headers: Value,
        get_body: impl FnOnce() -> Value,
    ) -> Result<Option<&Rule>> {
        let mut row = [i64::from(status).into(), headers, Value::Null];
        let mut get_body = Some(get_body);
        for (rule, condition) in self.rules.iter().zip(&*self.conditions) {
            let references_body = rule.when.get_ref().to_ascii_lowercase().contains("body");
            if let Some(get_body) = get_body.take_if(|_| references_body) {
                row[2] = get_body();
            }
            let add_rule_context = |error: Error| error.at(format!("the rule `{}`", rule.when));
            if condition.is_true_for(&row).map_err(add_rule_context)? {
                return Ok(Some(rule));
            }
        }
        Ok(None)
    }

    fn list_settings(&self) -> impl Iterator<Item = (&String, RuleAction)> {
        self.rules.iter().map(|rule| (rule.when.get_ref(), rule.action))
    }
}

impl PartialEq for Rules {
    fn eq(&self, other: &Self) -> bool {
        self.list_settings().eq(other.list_settings())
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.list_settings()).finish()
    }
}

#[cfg(test)]
mod tests {
    use crate::{Job, JobFile};

    #[test]
    fn an_invalid_rule_is_rejected_at_its_line() {
        for (rule, expected) in [
            ("{ when = 'stauts = 404', action = 'empty' }", "did you mean `status`?"),
            ("{ when = 'status = 404', action = 'emtpy' }", "did you mean `empty`?"),
            ("{ when = 'status + 1', action = 'empty' }", "boolean"),
            ("{ when = 'status = :code', action = 'empty' }", "unknown parameter"),
            ("{ when = 'status = 404' }", "`action` is missing"),
            ("'status = 404'", "a table such as"),
        ] {
            let text = format!(
                "name = 'job'\n[apis.a]\nbase_url = 'http://localhost'\nrules = [\n{rule},\n]\n\
                 [[steps]]\nname = 'step'\nsql = 'SELECT 1'"
            );
            let error = Job::new(JobFile { path: "job.toml".into(), text }, &[]).unwrap_err();
            let message = error.to_string();
            assert!(message.contains("line 5:") && message.contains(expected), "{message}");
        }
    }
}
