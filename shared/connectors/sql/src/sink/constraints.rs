//! The constraints of a table that a sink creates.

use chunkline_connector::processor::FieldOrigin;
use chunkline_database::{Constraints, WriteMode};

use super::SqlSink;

impl SqlSink {
    /// Applies the constraints of the `source` to the fields that are copied from it unchanged. The sink's own `key`
    /// takes precedence over the source's.
    pub(super) fn build_constraints(&self, source: &Constraints) -> Constraints {
        let find_copied_field = |column: &usize| {
            self.origins.iter().position(|origin| *origin == FieldOrigin::Input(*column))
        };
        let key: Vec<usize> = match self.policy.mode {
            // With `where`, a source row that has moved to another scope is stored in both scopes, so the source key is
            // not unique.
            WriteMode::Insert if self.policy.key.is_empty() && !self.settings.has_key("where") => {
                source.key.iter().map(find_copied_field).collect::<Option<_>>().unwrap_or_default()
            }
            _ => self.policy.key.clone(),
        };
        let mut not_null: Vec<usize> =
            source.not_null.iter().filter_map(find_copied_field).collect();
        // MySQL and SQLite write one row at a time if a `keep_existing` column is NOT NULL.
        not_null.retain(|field| !self.policy.keep_existing.contains(field));
        if self.generated_key.is_some() {
            not_null.extend(&key);
        }
        Constraints { key, not_null, generated_key: self.generated_key.clone() }
    }
}
