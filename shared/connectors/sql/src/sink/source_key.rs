//! Deciding whether a step's commits must track the source order of their items.

use chunkline_connector::processor::FieldOrigin;
use chunkline_connector::sink::OpenContext;
use chunkline_core::error::Result;
use chunkline_database::{Access, Database, WritePlan};
use chunkline_ledger::ChunkStepDefinition;

use super::{PositionScheme, SourceKind, SqlSink, WriteOrder};

impl SqlSink {
    /// Returns `None` if the result of `write_plan` does not depend on the order of rows.
    pub(super) async fn plan_order(
        &self,
        context: &OpenContext<'_>,
        write_plan: &WritePlan,
    ) -> Result<Option<WriteOrder>> {
        let OpenContext { database, definition, is_aggregated, can_groups_share_key, .. } =
            *context;
        if !self.policy.depends_on_order() && !self.policy.ignores_conflicts() {
            return Ok(None);
        }
        let can_repeat_keys = match is_aggregated {
            true => can_groups_share_key,
            false => !self.has_source_key(database, definition, write_plan).await?,
        };
        let scheme = PositionScheme::new(&self.source_kind, context);
        Ok(Some(WriteOrder::new(can_repeat_keys.then_some(scheme))))
    }

    /// Whether the sink's key holds all of the source's key, unchanged, so that no two items share a sink key.
    async fn has_source_key(
        &self,
        database: &Database,
        definition: &ChunkStepDefinition,
        write_plan: &WritePlan,
    ) -> Result<bool> {
        let (SourceKind::Database { table }, Some(key_columns)) =
            (&self.source_kind, self.source_kind.find_key_columns(definition))
        else {
            return Ok(false);
        };
        let mut connection = database.acquire_connection(Access::Read).await?;
        for column in key_columns {
            let is_copy = |field: &usize| self.origins[*field] == FieldOrigin::Input(column);
            let Some(field) = write_plan.policy.key.iter().copied().find(is_copy) else {
                return Ok(false);
            };
            if !connection
                .keeps_values_distinct(
                    write_plan,
                    field,
                    &definition.columns[column],
                    table.as_ref().filter(|_| self.url.is_none()),
                )
                .await?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
