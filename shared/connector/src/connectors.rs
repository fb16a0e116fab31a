//! The connector types that a job file can name.

use std::sync::Arc;

use chunkline_core::error::Result;
use chunkline_job::AggregateSettings;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::commands::Commands;
use crate::processor::{self, Processor, ProcessorType, ValidatingProcessor};
use crate::sink::{self, Sink, SinkType};
use crate::source::{self, Source, SourceType};

/// Sources, processors and sinks by their `type`. The default is empty; each built-in connector crate has a `register`
/// function that adds its types.
#[derive(Clone, Default)]
pub struct Connectors {
    sources: Vec<(&'static str, SourceType)>,
    processors: Vec<(&'static str, ProcessorType)>,
    sinks: Vec<(&'static str, SinkType)>,
    commands: Commands,
}

impl Connectors {
    /// # Panics
    /// If `name` is already registered.
    pub fn with_source(mut self, name: &'static str, source_type: SourceType) -> Self {
        register_type(&mut self.sources, (name, source_type));
        self
    }

    /// # Panics
    /// If `name` is already registered.
    pub fn with_processor(mut self, name: &'static str, processor_type: ProcessorType) -> Self {
        assert!(name != AggregateSettings::TYPE, "the type `{name}` is already registered");
        register_type(&mut self.processors, (name, processor_type));
        self
    }

    /// # Panics
    /// If `name` is already registered.
    pub fn with_sink(mut self, name: &'static str, sink_type: SinkType) -> Self {
        register_type(&mut self.sinks, (name, sink_type));
        self
    }

    /// Sets the programs that the operator allows `command` to run.
    pub fn with_commands(self, commands: Commands) -> Self {
        Self { commands, ..self }
    }

    pub fn commands(&self) -> &Commands {
        &self.commands
    }

    pub fn sources(&self) -> &[(&'static str, SourceType)] {
        &self.sources
    }

    pub fn processors(&self) -> &[(&'static str, ProcessorType)] {
        &self.processors
    }

    pub fn sinks(&self) -> &[(&'static str, SinkType)] {
        &self.sinks
    }
}

fn register_type<T>(types: &mut Vec<(&'static str, T)>, (name, connector_type): (&'static str, T)) {
    assert!(
        types.iter().all(|(registered_name, _)| *registered_name != name),
        "the type `{name}` is already registered"
    );
    types.push((name, connector_type));
}

/// Any `async fn(Options, Setup) -> Result<Output>`. Unlike `AsyncFn`, it can require the future to be `Send`.
pub trait Constructor<Options, Setup, Output>: Send + Sync + 'static {
    type Future: Future<Output = Result<Output>> + Send;

    fn call(&self, options: Options, setup: Setup) -> Self::Future;
}

impl<Options, Setup, Output, Fut, F> Constructor<Options, Setup, Output> for F
where
    F: Fn(Options, Setup) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Output>> + Send,
{
    type Future = Fut;

    fn call(&self, options: Options, setup: Setup) -> Fut {
        self(options, setup)
    }
}

impl SourceType {
    /// Returns a source type that deserializes the options and passes them to the constructor `open`.
    pub fn from_constructor<O, S, F>(open: F) -> Self
    where
        O: DeserializeOwned + JsonSchema + 'static,
        S: Source + 'static,
        F: for<'a> Constructor<O, &'a source::Setup<'a>, S>,
    {
        Self::new::<O>(move |setup| {
            let open_future = setup.settings.parse().map(|options| open.call(options, setup));
            Box::pin(async move { Ok(Box::new(open_future?.await?) as Box<dyn Source>) })
        })
    }
}

impl ProcessorType {
    /// Returns a processor type that deserializes the options and passes them to the constructor `build`. The
    /// processor's output is validated against its declared columns, and `name` identifies the processor in error
    /// messages.
    pub fn from_constructor<O, P, F>(name: &'static str, build: F) -> Self
    where
        O: DeserializeOwned + JsonSchema + 'static,
        P: Processor + 'static,
        F: for<'a> Constructor<O, &'a processor::Setup<'a>, P>,
    {
        Self::new::<O>(move |setup, _| {
            let build_future = setup.settings.parse().map(|options| build.call(options, setup));
            Box::pin(async move {
                Ok(Box::new(ValidatingProcessor { name, processor: build_future?.await? })
                    as Box<dyn Processor>)
            })
        })
    }
}

impl SinkType {
    /// Returns a sink type that deserializes the options and passes them to the constructor `build`.
    pub fn from_constructor<O, S, F>(build: F) -> Self
    where
        O: DeserializeOwned + JsonSchema + 'static,
        S: Sink + 'static,
        F: for<'a> Constructor<O, &'a sink::Setup<'a>, S>,
    {
        Self::new::<O>(move |setup| {
            let build_future = setup.settings.parse().map(|options| build.call(options, setup));
            Box::pin(async move { Ok(Arc::new(build_future?.await?) as Arc<dyn Sink>) })
        })
    }
}
