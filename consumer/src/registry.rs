//! The registry of built-in and custom connector types.

use std::ops::Deref;

use chunkline_connector::commands::Commands;
use chunkline_connector::processor::{self, Processor, ProcessorType};
use chunkline_connector::sink::{self, Sink, SinkType};
use chunkline_connector::source::{self, Source, SourceType};
use chunkline_connector::{Connectors, Constructor};
use chunkline_job::AggregateSettings;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;

/// The sources, processors and sinks that a job file can name as a `type`: both built-in and custom ones.
#[derive(Clone)]
pub struct Registry(Connectors);

impl Default for Registry {
    /// The built-in types.
    fn default() -> Self {
        let register_functions = [
            chunkline_transform::register,
            chunkline_sql::register,
            chunkline_file::register,
            #[cfg(feature = "mongodb")]
            chunkline_mongodb::register,
            chunkline_http::register,
            chunkline_llm::register,
            #[cfg(feature = "kma")]
            chunkline_kma::register,
            chunkline_command::register,
        ];
        Self(
            register_functions
                .into_iter()
                .fold(Connectors::default(), |connectors, register| register(connectors)),
        )
    }
}

impl Registry {
    /// Adds a source. `open` is an `async fn(Options, &SourceSetup<'_>) -> Result<YourSource>`, where
    /// `Options` is read from the source's table in the job file. It validates the options and must not write.
    ///
    /// # Panics
    /// If `name` is already registered.
    pub fn source<O, S, F>(self, name: &'static str, open: F) -> Self
    where
        O: DeserializeOwned + JsonSchema + 'static,
        S: Source + 'static,
        F: for<'a> Constructor<O, &'a source::Setup<'a>, S>,
    {
        Self(self.0.with_source(name, SourceType::from_constructor(open)))
    }

    /// Adds a processor. `build` is an `async fn(Options, &ProcessorSetup<'_>) -> Result<YourProcessor>`,
    /// where `Options` is read from the processor's table in the job file. The producer calls it too, to
    /// validate the job, so it must not call an API or write. If it fails in a consumer, that consumer does not serve
    /// the job.
    ///
    /// # Panics
    /// If `name` is already registered.
    pub fn processor<O, P, F>(self, name: &'static str, build: F) -> Self
    where
        O: DeserializeOwned + JsonSchema + 'static,
        P: Processor + 'static,
        F: for<'a> Constructor<O, &'a processor::Setup<'a>, P>,
    {
        Self(self.0.with_processor(name, ProcessorType::from_constructor(name, build)))
    }

    /// Adds a sink. `build` is an `async fn(Options, &SinkSetup<'_>) -> Result<YourSink>`, where `Options` is read from
    /// the sink's table in the job file. The producer calls it too, to validate the job, so it must not write. If it
    /// fails in a consumer, that consumer does not serve the job.
    ///
    /// # Panics
    /// If `name` is already registered.
    pub fn sink<O, S, F>(self, name: &'static str, build: F) -> Self
    where
        O: DeserializeOwned + JsonSchema + 'static,
        S: Sink + 'static,
        F: for<'a> Constructor<O, &'a sink::Setup<'a>, S>,
    {
        Self(self.0.with_sink(name, SinkType::from_constructor(build)))
    }

    /// The JSON Schema of a job file that may use these types.
    pub fn schema(&self) -> Schema {
        let sources =
            self.sources().iter().map(|(name, connector_type)| (*name, connector_type.schema_fn));
        let processors = self
            .processors()
            .iter()
            .map(|(name, connector_type)| (*name, connector_type.schema_fn));
        let processors =
            processors.chain([(AggregateSettings::TYPE, AggregateSettings::json_schema as _)]);
        let sinks =
            self.sinks().iter().map(|(name, connector_type)| (*name, connector_type.schema_fn));
        chunkline_job::schema(sources.collect(), processors.collect(), sinks.collect())
    }

    /// Sets the programs that the operator allows `command` to run.
    pub fn with_commands(self, commands: Commands) -> Self {
        Self(self.0.with_commands(commands))
    }
}

impl Deref for Registry {
    type Target = Connectors;

    fn deref(&self) -> &Connectors {
        &self.0
    }
}

impl From<Registry> for Connectors {
    fn from(registry: Registry) -> Self {
        registry.0
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;
    use chunkline_core::error::{Class, Result};
    use chunkline_core::item::{Columns, Row, Type};
    use serde::Deserialize;

    use super::*;
    use chunkline_connector::Harness;
    use chunkline_connector::processor::{Context, Outcome, Setup};

    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    struct Options {
        words: Vec<String>,
    }

    /// Returns the same row for every input row, regardless of its declared columns.
    struct ConstantProcessor(Columns, Row);

    async fn build_constant_processor(
        Options { words }: Options,
        setup: &Setup<'_>,
    ) -> Result<ConstantProcessor> {
        Ok(ConstantProcessor(setup.input.clone(), words.into_iter().map(Into::into).collect()))
    }

    #[async_trait]
    impl Processor for ConstantProcessor {
        fn columns(&self) -> &Columns {
            &self.0
        }

        async fn process(&self, rows: Vec<Row>, _: Context<'_>) -> Result<Vec<Outcome>> {
            Ok(rows.iter().map(|_| Outcome::Keep(self.1.clone())).collect())
        }
    }

    #[tokio::test]
    async fn custom_processor_settings_and_output_are_validated() {
        let harness =
            Harness::new(Registry::default().processor("constant", build_constant_processor));
        for (setting, expected_message) in [
            ("wrods = []", "did you mean `words`?"),
            ("words = []", "`constant` returned a row of 0 values for the columns `n`"),
            ("words = ['1']", "`constant` returned a value of type text for `n`"),
        ] {
            let settings = format!("{{ type = 'constant', {setting} }}");
            let rows = vec![vec![1.into()]];
            let error =
                harness.process(&settings, &[("n", Type::Integer)], rows).await.unwrap_err();
            assert!(
                error.class() == Class::Fatal && error.to_string().contains(expected_message),
                "{error}"
            );
        }
    }

    #[test]
    #[should_panic = "the type `map` is already registered"]
    fn a_built_in_type_cannot_be_replaced() {
        Registry::default().processor("map", build_constant_processor);
    }
}
