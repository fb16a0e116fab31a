//! Reading rows again under lock, in the transaction that deletes or marks them.

use chunkline_core::error::Result;
use chunkline_core::item::{Key, Row};

use crate::cleanup::CleanupStatement;
use crate::{Cleanup, Relation, Transaction};

impl Transaction {
    /// Locks the pending rows among `keys` until the transaction ends, and calls `visit_row` with each one that is in
    /// `relation`. The values are decoded exactly as in any other read.
    pub async fn lock_and_read(
        &mut self,
        cleanup: &Cleanup,
        relation: &Relation,
        keys: &[&Key],
        mut visit_row: impl FnMut(Row) + Send,
    ) -> Result<()> {
        // The rows are locked in a separate statement, so that the read's snapshot is taken after any wait for a lock.
        self.run_cleanup(cleanup, CleanupStatement::Lock, keys).await?;
        let url = self.get_url();
        let writer = url.writer()?;
        for keys in keys.chunks(writer.get_cleanup_batch_size(cleanup)) {
            let mut select = relation.select(0..relation.columns.len());
            let condition = writer.bind_cleanup_keys(&mut select, cleanup, keys);
            select.push_clause(&cleanup.build_where_clause(&condition));
            let rows =
                self.fetch_rows(&select).await.map_err(|error| cleanup.add_context(error))?;
            rows.into_iter().for_each(&mut visit_row);
        }
        Ok(())
    }
}
