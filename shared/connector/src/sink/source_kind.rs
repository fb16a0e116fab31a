//! What a sink can assume about the key of its step's source.

use chunkline_database::TableName;
use chunkline_job::ConfigTable;
use chunkline_ledger::ChunkStepDefinition;
use serde::Deserialize;

#[derive(PartialEq)]
pub enum SourceKind {
    File,
    /// The source key consists of source columns. `table` is set for a table in the ledger's database.
    Database {
        table: Option<TableName>,
    },
    Custom,
}

impl SourceKind {
    pub fn from_settings(source: &ConfigTable) -> Self {
        #[derive(Deserialize)]
        struct SourceSettings {
            r#type: String,
            table: Option<TableName>,
        }
        match source.parse() {
            Ok(SourceSettings { r#type, table }) => match &*r#type {
                "file" => Self::File,
                "sql" | "mongodb" => {
                    Self::Database { table: table.filter(|_| !source.has_key("url")) }
                }
                _ => Self::Custom,
            },
            Err(_) => Self::Custom,
        }
    }

    /// Returns the indexes of the source's key columns, if they are known.
    pub fn find_key_columns(&self, definition: &ChunkStepDefinition) -> Option<Vec<usize>> {
        let Self::Database { .. } = self else { return None };
        let find_column =
            |name| definition.columns.names().position(|column_name| column_name == name);
        definition.key_name.split(", ").map(find_column).collect()
    }
}
