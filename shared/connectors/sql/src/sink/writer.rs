//! Writes the rows of one or more chunks to the table, inside their commit transaction.

use chunkline_connector::sink::{Commit, ItemIndex, OpenContext, UnwrittenItems};
use chunkline_core::error::Result;
use chunkline_database::Database;

use super::loss::SinkLossDetector;
use super::{SinkTable, WriteOrder, WriteSet};

/// The state that the commits of one step execution share.
pub struct TableWriter {
    database: Database,
    job_name: String,
    step_name: String,
    /// Set if the result depends on the order of rows.
    pub order: Option<WriteOrder>,
    pub loss_detector: SinkLossDetector,
}

impl TableWriter {
    pub fn new(
        job_name: &str,
        context: &OpenContext<'_>,
        order: Option<WriteOrder>,
        loss_detector: SinkLossDetector,
    ) -> Self {
        Self {
            database: context.database.clone(),
            job_name: job_name.to_owned(),
            step_name: context.step_name.to_owned(),
            order,
            loss_detector,
        }
    }

    pub async fn write_items(
        &self,
        table: &SinkTable,
        commit: &mut Commit<'_>,
        write_set: &mut WriteSet<'_>,
    ) -> Result<UnwrittenItems> {
        self.loss_detector.check_before_write(commit, &table.write_plan, &self.database).await?;
        match &self.order {
            Some(order) => {
                order
                    .write_items(table, commit, (&self.job_name, &self.step_name), write_set)
                    .await?
            }
            None => table.write_items(&mut commit.transaction, write_set).await?,
        }
        if !write_set.items.is_empty() {
            table.check_unaltered(&mut commit.transaction).await?;
            let written_rows = write_set.get_pending_rows();
            commit.transaction.advance_sequences(&table.write_plan, &written_rows).await?;
        }

        let items = &write_set.items;
        Ok(std::mem::take(&mut write_set.item_outcomes)
            .into_iter()
            .map(|(item, outcome)| {
                (ItemIndex { chunk: items[item].chunk_index, item: items[item].index }, outcome)
            })
            .collect())
    }
}
