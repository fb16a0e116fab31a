//! Matches a job's parameter values to stored runs and incremental cursors.

use std::collections::BTreeSet;

use chunkline_core::error::Result;
use chunkline_core::params::Params;

use crate::params::{self, normalize_value};
use crate::{ConfigTable, Identity, Job};

impl Job {
    /// Returns this job with the parameter values that a run stored in `run_params`. Tuning parameters keep this job's
    /// values.
    pub fn with_run_params(&self, run_params: &Params) -> Result<Self> {
        let mut params = self.params.clone();
        for (name, value) in
            params.iter_mut().filter(|(name, _)| !self.usage.tuning_params.contains(*name))
        {
            run_params.get(name).inspect(|stored_value| value.clone_from(stored_value));
        }
        Ok(Self { binding: self.binding.clone(), ..Self::with_params(self.file.clone(), params)? })
    }

    /// Whether this job's parameters identify the run that stored `run_params`.
    pub fn identifies_run(&self, run_params: &Params) -> bool {
        self.params.keys().all(|name| self.matches_param(name, run_params))
    }

    /// Like [`Self::identifies_run`], but ignores volatile parameters, which change at every start.
    pub fn has_same_period(&self, run_params: &Params) -> bool {
        self.params.keys().all(|name| {
            self.binding.volatile_names.contains(name) || self.matches_param(name, run_params)
        })
    }

    /// Whether each parameter either matches `run_params`, or is computed both in this job and in that run.
    /// `run_computed_names` is `None` for a run stored by ledger version 1, which did not record the computed
    /// parameters.
    pub fn has_same_given_params(
        &self,
        run_params: &Params,
        run_computed_names: Option<&BTreeSet<String>>,
    ) -> bool {
        self.params.keys().all(|name| {
            self.matches_param(name, run_params)
                || self.binding.computed_names.contains(name)
                    && run_computed_names.is_none_or(|computed_names| computed_names.contains(name))
        })
    }

    /// Whether the parameter `name` is a tuning parameter, or has the same value in this job as in `run_params`.
    pub fn matches_param(&self, name: &str, run_params: &Params) -> bool {
        self.usage.tuning_params.contains(name)
            || match run_params.get(name) {
                Some(stored_value) => {
                    self.normalize_param(name, stored_value)
                        == self.normalize_param(name, &self.params[name])
                }
                // The parameter was added to the job file after the run started, so only its default value matches.
                None => self.binding.defaulted_names.contains(name),
            }
    }

    pub fn computed_params(&self) -> &BTreeSet<String> {
        &self.binding.computed_names
    }

    /// Whether a parameter other than a tuning parameter is volatile, so that every command starts a new run.
    pub fn has_volatile_params(&self) -> bool {
        !self.binding.volatile_names.is_subset(&self.usage.tuning_params)
    }

    /// Returns the values that identify the incremental cursor of the step at `index`, besides the job and step names.
    pub fn get_cursor_identity(&self, index: usize) -> Identity {
        let Some(chunk_step) =
            self.steps[index].as_chunk_step().filter(|chunk_step| chunk_step.is_incremental())
        else {
            return Identity::new();
        };
        let declarations = ConfigTable::from_file(&self.file, None).child("params");
        let selecting_names = self.usage.selecting_params[index]
            .iter()
            .filter(|name| !declarations.child(name).has_key("compute"));
        let values = selecting_names.filter_map(|name| {
            Some((format!("params.{name}"), self.normalize_param(name, self.params.get(name)?)))
        });
        chunk_step.get_cursor_target().into_iter().chain(values).collect()
    }

    fn normalize_param(&self, name: &str, value: &str) -> String {
        let normalized =
            self.binding.types.get(name).and_then(|kind| normalize_value(value, *kind).ok());
        normalized.unwrap_or_else(|| value.to_owned())
    }

    /// Builds the job that `file` describes, for a run that stored `run_params`. A parameter that is not in
    /// `run_params` gets its default or computed value.
    pub fn for_run(file: crate::JobFile, run_params: &Params) -> Result<Self> {
        let file = std::sync::Arc::new(file);
        let binding = params::bind_params(&ConfigTable::from_file(&file, None), run_params)?;
        Ok(Self { binding: binding.clone().into(), ..Self::with_params(file, binding.values)? })
    }
}
