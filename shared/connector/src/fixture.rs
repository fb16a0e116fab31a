//! A test fixture that builds a processor from a TOML fragment.

use std::sync::Arc;

use chunkline_api_client::Answer;
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns, Type};
use chunkline_core::params::Params;
use chunkline_core::secret::{Secret, Secrets};
use chunkline_job::{Job, JobFile};
use reqwest::StatusCode;

use crate::processor::Setup;

pub struct Fixture {
    pub base_url: &'static str,
    /// An additional line for the API's table.
    pub limits: &'static str,
    pub input: &'static [&'static str],
    /// The value of `${secrets.key}`.
    pub key: &'static str,
}

impl Fixture {
    /// Calls `build` with `settings` as the processor's table. The first line of `settings` is line 12 of the job file.
    pub fn build_processor<T>(
        &self,
        settings: &str,
        build: fn(&Setup<'_>) -> Result<T>,
    ) -> Result<T> {
        let text = format!(
            r#"name = "test"
            [apis.it]
            base_url = "{}"
            {}
            [[steps]]
            name = "call"
            source = {{}}
            sink = {{}}
            [[steps.processors]]
            type = "tested"
            api = "it"
            {settings}"#,
            self.base_url, self.limits
        );
        let file = Arc::new(JobFile { path: "job.toml".into(), text });
        let job = Job::with_params(file, Params::new())?;
        let (_, settings) = job.steps[0].as_chunk_step().unwrap().processors[0]
            .select_by_type(&[("tested", ())])?;
        let input: Columns = self.input.iter().map(|name| Column::new(*name, Type::Any)).collect();
        let secrets = Secrets::Static([("key".to_owned(), Secret::new(self.key))].into());
        build(&Setup {
            job: &job,
            settings: &settings,
            input: &input,
            secrets: &secrets,
            commands: &Default::default(),
        })
    }

    /// Returns the validation error for `settings`. Panics if they are valid.
    pub fn get_build_error<T>(&self, settings: &str, build: fn(&Setup<'_>) -> Result<T>) -> String {
        self.build_processor(settings, build).err().expect(settings).to_string()
    }
}

pub fn build_response(status: u16, body: impl Into<String>) -> Answer {
    Answer {
        status: StatusCode::from_u16(status).unwrap(),
        headers: Default::default(),
        body: body.into().into_bytes(),
    }
}
