//! Data-flow analysis: finds the external responses that each field and each filter of a step depends on.

use std::collections::BTreeSet;

use chunkline_connector::processor::{FieldOrigin, Processor};

/// A set of processors that make external calls, each identified by its `CallingProcessor::index`.
pub type CallerSet = BTreeSet<usize>;

pub struct ResponseDependencies {
    /// For each output field of the last added processor, the processors whose responses it depends on.
    field_dependencies: Vec<CallerSet>,
    /// For each processor, the processors whose responses determine whether it filters out a row.
    filter_dependencies: Vec<CallerSet>,
    caller_count: usize,
}

impl ResponseDependencies {
    pub fn new(field_count: usize) -> Self {
        Self {
            field_dependencies: vec![CallerSet::new(); field_count],
            filter_dependencies: Vec::new(),
            caller_count: 0,
        }
    }

    /// Records the dependencies of `processor`'s output fields and filter. Each depends on every input field, unless
    /// `processor` declares its inputs. A response also depends on the fields of its request, because polling with
    /// stale request fields has no effect.
    pub fn add_processor(&mut self, processor: &dyn Processor) {
        let caller_index = processor.calls_out().then_some(self.caller_count);
        let trace_inputs = |inputs: Option<Vec<usize>>| -> CallerSet {
            let inputs = inputs
                .or_else(|| processor.list_request_fields())
                .unwrap_or_else(|| (0..self.field_dependencies.len()).collect());
            let dependencies =
                inputs.into_iter().filter_map(|input| self.field_dependencies.get(input));
            dependencies.flatten().copied().chain(caller_index).collect()
        };
        let set_fields = processor.list_set_fields();
        let trace_field = |field: usize| {
            let copied_input = match (&set_fields, processor.get_field_origin(field)) {
                (Some(set_fields), _) => (!set_fields.contains(&field)).then_some(field),
                (None, Some(FieldOrigin::Input(input))) => Some(input),
                (None, _) => None,
            };
            match copied_input.and_then(|input| self.field_dependencies.get(input)) {
                Some(dependencies) => dependencies.clone(),
                None => trace_inputs(processor.list_field_inputs(field)),
            }
        };
        let filter_dependencies = trace_inputs(processor.list_condition_fields());
        self.field_dependencies = (0..processor.columns().len()).map(trace_field).collect();
        self.filter_dependencies.push(filter_dependencies);
        self.caller_count += usize::from(caller_index.is_some());
    }

    /// Returns the processors whose responses do not affect the filter of the processor at `processor_index`.
    pub fn find_independent_callers(&self, processor_index: usize) -> CallerSet {
        let dependencies = &self.filter_dependencies[processor_index];
        (0..self.caller_count).filter(|caller| !dependencies.contains(caller)).collect()
    }
}
