//! Determines whether the constraints of a step's source table also hold for the rows in its sink tables.

use crate::{ChunkStep, ConfigTable, Job};

/// The built-in processors that output at most one row for each input row.
const ROW_PRESERVING_TYPES: [&str; 4] = ["map", "filter", "lookup", "validate"];

impl Job {
    /// Whether the tables of `step` get rows from one source table only: no other step writes to
    /// them, and no parameter selects the source.
    pub fn has_single_source(&self, step: &ChunkStep) -> bool {
        let get_table =
            |sink: &ConfigTable| Some(sink.child("table").parse::<String>().ok()?.to_lowercase());
        let tables: Vec<String> = step.sinks.iter().filter_map(get_table).collect();
        let writes_to_same_table = |step: &&ChunkStep| {
            step.sinks.iter().filter_map(get_table).any(|table| tables.contains(&table))
        };
        self.steps
            .iter()
            .filter_map(|step| step.as_chunk_step())
            .filter(writes_to_same_table)
            .count()
            == 1
            && !["table", "url"]
                .iter()
                .any(|name| self.refers_to_parameter(&step.source.child(name)))
    }

    /// Whether `step` writes at most one row for each key of its source. An incremental source may reuse a key, and a
    /// parameter in a processor or in the source's `where` may output one source row in several runs, as in a daily
    /// snapshot.
    pub fn keeps_keys_unique(&self, step: &ChunkStep) -> bool {
        !step.is_incremental()
            && !self.refers_to_parameter(&step.source.child("where"))
            && step.processors.iter().all(|processor| {
                ROW_PRESERVING_TYPES.iter().any(|name| processor.has_type(name))
                    && !self.refers_to_parameter(processor)
            })
    }

    fn refers_to_parameter(&self, settings: &ConfigTable) -> bool {
        let text =
            settings.as_written().parse::<toml::Value>().map_or_default(|value| value.to_string());
        text.contains("${params.")
            || self.params.keys().any(|name| text.contains(&format!(":{name}")))
    }
}
