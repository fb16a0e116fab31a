//! Building a SELECT from a user's table or query, and running it.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Row, Type, Value};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;

use crate::{Access, Connection, Database, Relation, Transaction};

/// A SELECT from a [`Relation`], built up with bound values.
pub struct Select<'a> {
    pub(crate) relation: &'a Relation,
    pub(crate) arguments: Vec<Value>,
    pub(crate) kinds: Vec<Type>,
    pub(crate) sql: String,
}

impl Relation {
    pub fn select(&self, indexes: impl IntoIterator<Item = usize>) -> Select<'_> {
        let indexes = indexes.into_iter().collect_vec();
        let mut select_list =
            indexes.iter().map(|index| self.dialect.format_selected_column(self, *index));
        self.select_expressions(
            &select_list.join(", "),
            indexes.iter().map(|index| self.columns[*index].kind).collect(),
        )
    }

    /// Selects every column. If the relation is a query, its row order is preserved.
    pub fn select_all(&self) -> Select<'_> {
        let mut select = self.select(0..self.columns.len());
        if let Some(query) = self.sql.strip_circumfix('(', ')') {
            self.dialect.preserve_order(&mut select, query);
        }
        select
    }

    /// Selects the row count and `aggregate`, a SQL expression of type text.
    pub fn select_count_with_text(&self, aggregate: &str) -> Select<'_> {
        self.select_expressions(&format!("count(*), {aggregate}"), vec![Type::Integer, Type::Text])
    }

    pub(crate) fn select_count(&self) -> Select<'_> {
        self.select_expressions("count(*)", vec![Type::Integer])
    }

    pub(crate) fn select_expressions(&self, select_list: &str, kinds: Vec<Type>) -> Select<'_> {
        let sql = format!("SELECT {select_list} FROM {} AS source", self.sql);
        Select { relation: self, arguments: self.arguments.clone(), kinds, sql }
    }
}

impl Select<'_> {
    /// Binds a value that was read from the column at `index`, and returns it as SQL.
    pub fn bind_value(&mut self, value: &Value, index: usize) -> String {
        self.relation.dialect.bind_value(self, value, index)
    }

    /// Returns the condition that compares the columns at the indexes `key` with `bound` lexicographically. `operator`
    /// is `>`, `>=`, `<` or `<=`.
    pub fn compare_key(&mut self, key: &[usize], operator: &str, bound: &Key) -> String {
        self.relation.dialect.compare_key(self, key, operator, bound)
    }

    /// Returns the condition that the columns at `key` equal one of `keys`.
    pub fn match_keys(&mut self, key: &[usize], keys: &[Key]) -> String {
        self.relation.dialect.match_keys(self, key, keys)
    }

    /// Implements [`Self::compare_key`] with a row value on each side.
    pub(crate) fn compare_row_values(
        &mut self,
        key: &[usize],
        operator: &str,
        bound: &Key,
    ) -> String {
        format!("{} {operator} {}", self.format_row(key), self.bind_row(key, bound))
    }

    /// Implements [`Self::match_keys`] with a VALUES list.
    pub(crate) fn match_row_values(&mut self, key: &[usize], keys: &[Key]) -> String {
        let rows = keys.iter().map(|values| self.bind_row(key, values)).join(", ");
        format!("{} IN (VALUES {rows})", self.format_row(key))
    }

    fn format_row(&self, key: &[usize]) -> String {
        format!("({})", key.iter().map(|index| self.relation.column(*index)).format(", "))
    }

    fn bind_row(&mut self, key: &[usize], values: &Key) -> String {
        format!(
            "({})",
            key.iter()
                .zip(&values.0)
                .map(|(index, value)| self.bind_value(value, *index))
                .join(", ")
        )
    }

    /// Sorts the rows, unless a scan already returns them in a repeatable order.
    pub fn push_scan_order(&mut self) {
        if let Some(clause) = self.relation.dialect.scan_order() {
            self.push_clause(clause);
        }
    }

    pub fn push_clause(&mut self, clause: &str) {
        self.sql.extend([" ", clause]);
    }
}

impl Database {
    /// Returns all the rows of `select`, which must fit in memory.
    pub async fn fetch_rows(&self, select: &Select<'_>) -> Result<Vec<Row>> {
        let mut connection = self.acquire_connection(Access::Read).await?;
        let rows = connection.select(select).await?.try_collect().await?;
        connection.end_select().await?;
        Ok(rows)
    }

    pub async fn count_rows(&self, relation: &Relation) -> Result<u64> {
        parse_count(&self.fetch_rows(&relation.select_count()).await?)
    }
}

pub(crate) fn parse_count(rows: &[Row]) -> Result<u64> {
    match rows.concat()[..] {
        [Value::Integer(count)] => Ok(count.cast_unsigned()),
        ref other => {
            Err(Error::fatal(format!("count(*) returned {other:?}; expected one integer")))
        }
    }
}

impl Transaction {
    /// Returns the rows of `select` as this transaction sees them, decoded as by [`Connection::select`].
    pub async fn fetch_rows(&mut self, select: &Select<'_>) -> Result<Vec<Row>> {
        self.stream_rows(select).await?.try_collect().await
    }
}

impl Connection {
    /// Streams the rows of `select` with the session in read-only mode. Call [`Self::end_select`] after the last row.
    pub async fn select<'a>(
        &'a mut self,
        select: &'a Select<'_>,
    ) -> Result<BoxStream<'a, Result<Row>>> {
        self.unfinished_count += 1;
        self.get_url().backend().begin_read(self).await?;
        self.stream_rows(select).await
    }

    /// Streams the rows of `select` in the session's open transaction.
    async fn stream_rows<'a>(
        &'a mut self,
        select: &'a Select<'_>,
    ) -> Result<BoxStream<'a, Result<Row>>> {
        let url = self.get_url();
        let (session, watchdog) = self.borrow_session_and_watchdog();
        let rows = watchdog.watch(url.backend().stream_rows(session, select)).await?;
        Ok(watchdog.clone().watch_stream(rows))
    }

    pub async fn end_select(mut self) -> Result<()> {
        self.get_url().backend().end_read(&mut self).await?;
        self.unfinished_count -= 1;
        Ok(())
    }
}
