//! Looking up the rows of a table by value, using the database's equality semantics.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Row, Type, Value};
use itertools::Itertools;

use crate::{Access, Database, Relation, Table, Transaction};

pub struct Lookup {
    database: Database,
    table: Relation,
    /// Indexes among the table's columns.
    key_indexes: Vec<usize>,
    output_indexes: Vec<usize>,
    /// The dialect-specific conversion of each value from text to its column's type.
    conversions: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum LookupResult {
    NoMatch,
    One(Row),
    Multiple,
}

/// SQLite allows 32,766 arguments per statement.
const MAX_ARGUMENTS_PER_QUERY: usize = 30_000;

impl Lookup {
    /// Checks that the table can be searched by the columns at `key_indexes`. A lookup returns the columns at
    /// `output_indexes`.
    pub async fn new(
        database: &Database,
        table: &Table,
        key_indexes: Vec<usize>,
        output_indexes: Vec<usize>,
    ) -> Result<Self> {
        let (mut connection, mut conversions) =
            (database.acquire_connection(Access::Read).await?, Vec::new());
        for column in key_indexes.iter().map(|index| &table.columns[*index].column) {
            conversions.push(
                database.url().backend().get_conversion(&mut connection, table, column).await?,
            );
        }
        drop(connection);
        let table = Relation::from_table(table);
        let nulls = vec![Value::Null; key_indexes.len()];
        let lookup =
            Self { database: database.clone(), table, key_indexes, output_indexes, conversions };
        lookup.find(&[nulls]).await?;
        Ok(lookup)
    }

    /// Returns the maximum number of lookup keys per query.
    pub fn capacity(&self) -> usize {
        (MAX_ARGUMENTS_PER_QUERY / self.key_indexes.len()).max(1)
    }

    /// Returns one result for each key in `lookup_keys`, whose values must have their columns' types.
    pub async fn find(&self, lookup_keys: &[Row]) -> Result<Vec<LookupResult>> {
        let matches = self.build_matches(lookup_keys);
        let rows = self.database.fetch_rows(&matches.select(0..matches.columns.len())).await?;
        Self::collect_results(&matches, rows, lookup_keys.len())
    }

    /// Like [`Self::find`], but runs the query in `transaction`.
    pub async fn find_in_transaction(
        &self,
        transaction: &mut Transaction,
        lookup_keys: &[Row],
    ) -> Result<Vec<LookupResult>> {
        let matches = self.build_matches(lookup_keys);
        let rows = transaction.fetch_rows(&matches.select(0..matches.columns.len())).await?;
        Self::collect_results(&matches, rows, lookup_keys.len())
    }

    /// Groups the `rows` of `matches` by the index of their key.
    fn collect_results(
        matches: &Relation,
        rows: Vec<Row>,
        key_count: usize,
    ) -> Result<Vec<LookupResult>> {
        let mut results = vec![LookupResult::NoMatch; key_count];
        for mut row in rows {
            matches.restore_types(&mut row);
            let Some(Value::Integer(index)) = row.pop() else {
                return Err(Error::fatal("the lookup query returned a row with no key index"));
            };
            let result = &mut results[index as usize];
            *result = if *result == LookupResult::NoMatch {
                LookupResult::One(row)
            } else {
                LookupResult::Multiple
            };
        }
        Ok(results)
    }

    /// Selects the columns at `output_indexes` and the index in `lookup_keys`. Two matches per key suffice to detect
    /// ambiguity.
    fn build_matches(&self, lookup_keys: &[Row]) -> Relation {
        // In `list`, `column1` is the index in `lookup_keys`, and the key's values start at `column2`.
        let (list, arguments) = self.table.dialect.build_value_list(lookup_keys, &self.conversions);
        let mut equalities = self.key_indexes.iter().zip(2..).map(|(index, number)| {
            self.table.compare_expression(*index, "=", &format!("requested.column{number}"))
        });
        let (mut select_list, mut columns) = (Vec::new(), Columns::default());
        for (number, index) in self.output_indexes.iter().enumerate() {
            let name = format!("taken_{number}");
            select_list.push(format!("{} AS {name}", self.table.format_zone_independent(*index)));
            columns.0.push(Column { name, ..self.table.columns[*index].clone() });
        }
        columns.0.push(Column::new("column1", Type::Integer));
        let sql = format!(
            "(SELECT * FROM (SELECT {}, requested.column1, row_number() OVER (PARTITION BY requested.column1) AS nth
                             FROM ({list}) AS requested JOIN {} AS source ON {}) AS matches
              WHERE nth <= 2)",
            select_list.join(", "),
            self.table.sql,
            equalities.join(" AND "),
        );
        Relation { sql, arguments, columns, ..self.table.clone() }
    }
}
