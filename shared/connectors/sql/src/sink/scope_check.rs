//! Rejects the rows that do not match the sink's `where`. A later run would neither replace nor delete them.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use chunkline_database::{RowScope, TemporaryIndex, Transaction, WritePlan};
use itertools::Itertools;

use super::publish::PublishingSink;
use super::write_set::select_fields;

/// The database evaluates `where` on a temporary table, whose columns have the types and collations of the sink's.
pub struct ScopeCheck {
    scope: RowScope,
    description: String,
    fields: Vec<usize>,
    rows_table: WritePlan,
    /// Set if a row updates the stored row with its key, which must then match `where` too.
    merge_plan: Option<WritePlan>,
}

impl ScopeCheck {
    /// Returns `None` if the sink has no `where`.
    pub(super) async fn new(
        sink: &PublishingSink<'_>,
        transaction: &mut Transaction,
        merge_plan: Option<&WritePlan>,
    ) -> Result<Option<Self>> {
        let Some(condition) = &sink.settings.condition else { return Ok(None) };
        let (write_plan, scope) = (&sink.table.write_plan, sink.scope.clone());
        let mut fields = scope.list_mentioned_fields(write_plan);
        fields.extend(merge_plan.iter().flat_map(|plan| &plan.policy.key));
        // A table needs a column, even if the condition reads none.
        fields.extend(fields.is_empty().then_some(0));
        let fields = fields.into_iter().unique().collect_vec();
        let rows_table = transaction
            .create_temporary_table("chunkline_checked", write_plan, &fields, TemporaryIndex::None)
            .await?;
        let description = condition.get_ref().split_whitespace().join(" ");
        let merge_plan = merge_plan.cloned();
        Ok(Some(Self { scope, description, fields, rows_table, merge_plan }))
    }

    pub(super) async fn close(check: Option<Self>, transaction: &mut Transaction) -> Result<()> {
        let Some(check) = check else { return Ok(()) };
        transaction.drop_temporary_table(&check.rows_table).await
    }

    /// Returns an item error if any of `rows` is outside the scope.
    pub async fn check_rows(&self, transaction: &mut Transaction, rows: &[&Row]) -> Result<()> {
        let Self { scope, description, fields, rows_table, merge_plan } = self;
        let values = rows.iter().map(|row| select_fields(row, fields)).collect_vec();
        transaction.clear_temporary_table(rows_table).await?;
        transaction.write(rows_table, &values.iter().collect_vec()).await?;
        let subject = if transaction.has_rows_outside(scope, rows_table).await? {
            "the row"
        } else if let Some(plan) = merge_plan
            && transaction.has_keys_outside(scope, plan, rows_table).await?
        {
            "the stored row with its key"
        } else {
            return Ok(());
        };
        Err(Error::item(format!("{subject} does not match the sink's `where`: {description}")))
    }
}
