//! Reading PostgreSQL's catalog metadata for a write.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Type;
use itertools::Itertools;

use super::catalog::get_transfer_type;
use super::sequence::find_sequences;
use crate::generated_keys::{GeneratedKey, KeyStrategy};
use crate::write_catalog::{Comparison, Normalization, WriteCatalog, find_self_references};
use crate::{Connection, Table, TableColumn, WritePlan, arguments};

/// The relation `$1`, its partitions and inheritance children, and the relations that it selects from if it is a view.
pub(super) const RELATION_TREE: &str = "WITH RECURSIVE tree (oid) AS (
    SELECT $1::regclass::oid
    UNION
    SELECT child FROM tree, LATERAL (
        SELECT inhrelid FROM pg_inherits WHERE inhparent = tree.oid
        UNION ALL
        SELECT refobjid FROM pg_rewrite JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
        WHERE ev_class = tree.oid AND ev_type = '1' AND refclassid = 'pg_class'::regclass) AS children (child))";

pub async fn read_write_catalog(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<WriteCatalog> {
    let arguments = arguments![&write.table.sql];
    // The bits of `tgtype`: 1 is FOR EACH ROW, 2 BEFORE, 4 INSERT, 16 UPDATE and 64 INSTEAD OF.
    let sql = format!(
        "{RELATION_TREE}
         SELECT oid::regclass::text, relkind = 'r' AND relpersistence = 'u',
                relkind = 'v' AND oid = $1::regclass,
                EXISTS (SELECT FROM pg_trigger WHERE tgrelid = tree.oid
                        AND tgtype & 1 <> 0 AND tgtype & 66 <> 0 AND tgtype & 20 <> 0)
                OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = tree.oid AND ev_type <> '1' AND is_instead)
         FROM tree JOIN pg_class USING (oid) ORDER BY 1"
    );
    let relations: Vec<(String, bool, bool, bool)> = connection.fetch(&sql, &arguments).await?;
    let unlogged_tables =
        relations.iter().filter(|relation| relation.1).map(|relation| &relation.0).join("`, `");
    if !unlogged_tables.is_empty() {
        return Err(Error::fatal(format!(
            "`{unlogged_tables}` is UNLOGGED, so a crash of the server would delete rows that the ledger records as \
             written; use ALTER TABLE … SET LOGGED"
        )).with_code("table_unlogged"));
    }

    let sql = "SELECT conname::text, child.attname::text, parent.attname::text
               FROM pg_constraint, unnest(conkey, confkey) AS pair (child_number, parent_number)
               JOIN pg_attribute child ON child.attrelid = $1::regclass AND child.attnum = child_number
               JOIN pg_attribute parent ON parent.attrelid = $1::regclass AND parent.attnum = parent_number
               WHERE contype = 'f' AND conrelid = $1::regclass AND confrelid = conrelid
                 AND EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = pg_constraint.oid AND tgenabled <> 'D')
               ORDER BY conname";
    Ok(WriteCatalog {
        can_discard: relations.iter().any(|relation| relation.3),
        is_view: relations.iter().any(|relation| relation.2),
        self_references: find_self_references(
            write,
            &connection.fetch(sql, &arguments).await?,
            false,
        ),
        sequences: find_sequences(connection, write).await?,
        ..WriteCatalog::default()
    })
}

pub async fn get_comparison(
    connection: &mut Connection,
    table: &Table,
    target: &TableColumn,
) -> Result<Comparison> {
    let sql = "SELECT (SELECT oid::regcollation::text FROM pg_collation WHERE oid = attcollation AND NOT collisdeterministic),
                      greatest(atttypmod, typtypmod) BETWEEN 0 AND 5
               FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid WHERE attrelid = $1::regclass AND attname = $2";
    let arguments = arguments![&table.sql, &target.column.name];
    let (collation, rounds_seconds): (Option<String>, bool) =
        connection.fetch(sql, &arguments).await?.pop().unwrap_or_default();
    let has_equality_class =
        matches!(&*target.storage, "citextsend" | "interval_send" | "jsonb_send");
    let normalization = match target.column.kind {
        _ if collation.is_some() || has_equality_class => {
            Normalization::Sql("hash_array_extended(ARRAY[{}], 0)::text".to_owned())
        }
        Type::Text if target.storage == "bpcharsend" => Normalization::TrimTrailingSpaces,
        Type::Time | Type::Timestamp | Type::Instant if rounds_seconds => {
            Normalization::Sql("extract(epoch FROM {})::text".to_owned())
        }
        Type::Other => Normalization::Sql("{}::text".to_owned()),
        _ => Normalization::Numeric,
    };
    let collate_clause = collation.as_ref().map_or_default(|name| format!(" COLLATE {name}"));
    Ok(Comparison {
        conversion: format!("{}{collate_clause}", get_transfer_type(&target.column)),
        collation,
        normalization,
    })
}

/// Finds an identity or serial column, or a `uuid` column of the primary key that has a default. A column of the
/// primary key is preferred.
pub async fn find_generated_key(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<Option<GeneratedKey>> {
    let sql = "SELECT attname::text, coalesce(expression, format('nextval(%L)', sequence)),
                      CASE WHEN attidentity <> '' AND NOT has_sequence_privilege(sequence, 'USAGE, UPDATE') THEN sequence END
               FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum,
                    LATERAL (SELECT pg_get_expr(adbin, adrelid),
                                    CASE WHEN attidentity <> '' THEN pg_get_serial_sequence($1, attname::text) END,
                                    EXISTS (SELECT FROM pg_constraint
                                            WHERE conrelid = attrelid AND contype = 'p' AND attnum = ANY (conkey))
                    ) AS facts (expression, sequence, is_in_key)
               WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                 AND (sequence IS NOT NULL OR expression ~ '^nextval\\([^()]*\\)$'
                      OR is_in_key AND atttypid = 'uuid'::regtype AND expression IS NOT NULL)
               ORDER BY is_in_key DESC, attnum";
    let records: Vec<(String, String, Option<String>)> =
        connection.fetch(sql, &arguments![&write.table.sql]).await?;
    for (name, expression, denied_sequence) in records {
        let query =
            format!("SELECT string_agg(({expression})::text, ',') FROM generate_series(1, $1)");
        let Some(key) = GeneratedKey::for_column(write, &name, KeyStrategy::Preallocated { query })
        else {
            continue;
        };
        return match denied_sequence {
            None => Ok(Some(key)),
            Some(sequence) => Err(Error::fatal(format!(
                "`returning` takes the values of `{name}` from its sequence; GRANT USAGE ON SEQUENCE {sequence}"
            ))),
        };
    }
    Ok(None)
}
