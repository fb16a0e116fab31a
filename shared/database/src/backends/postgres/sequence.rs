//! Advancing the sequences of serial and identity columns past the values that are written to them.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Row, Type, Value};
use itertools::Itertools;

use crate::write_catalog::Sequence;
use crate::{Connection, WriteMode, WritePlan, arguments, record};

pub async fn find_sequences(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<Vec<Sequence>> {
    let sql = "SELECT attname::text AS column_name, seqrelid::regclass::text AS name, seqincrement > 0 AS is_ascending,
                      seqmin AS min_value, seqmax AS max_value,
                      has_sequence_privilege(seqrelid, 'SELECT, USAGE') AS is_readable,
                      has_sequence_privilege(seqrelid, 'UPDATE') AS is_updatable
               FROM pg_attribute JOIN pg_sequence ON NOT seqcycle AND seqrelid IN (
                   SELECT objid FROM pg_depend
                   WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype = 'i'
                     AND refobjid = attrelid AND refobjsubid = attnum
                   UNION ALL
                   SELECT refobjid FROM pg_attrdef JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = pg_attrdef.oid
                   WHERE adrelid = attrelid AND adnum = attnum AND refclassid = 'pg_class'::regclass
                     AND pg_get_expr(adbin, adrelid) ~ '^nextval\\([^()]*\\)$')
               WHERE attrelid = $1::regclass AND attnum > 0 ORDER BY seqrelid";
    record! {
        struct SequenceRow {
            column_name: String,
            name: String,
            is_ascending: bool,
            min_value: i64,
            max_value: i64,
            is_readable: bool,
            is_updatable: bool,
        }
    }
    let records: Vec<SequenceRow> = connection.fetch(sql, &arguments![&write.table.sql]).await?;
    let mut sequences = Vec::new();
    for record in records {
        let SequenceRow {
            column_name: column,
            name,
            is_ascending,
            min_value,
            max_value,
            is_readable,
            is_updatable,
        } = record;
        let field_index = write.columns().position(|target| target.column.name == column);
        let is_written = |field_index: &usize| {
            write.policy.mode != WriteMode::Update || !write.policy.key.contains(field_index)
        };
        let Some(field_index) = field_index.filter(is_written) else { continue };
        // In modes other than `Insert` every key may already exist, so the UPDATE privilege is not required in advance
        // if the sequence is readable.
        if !is_updatable && (write.policy.mode == WriteMode::Insert || !is_readable) {
            return Err(Error::fatal(format!(
                "the sequence {name} must be advanced past the values written to `{column}`; \
                 GRANT UPDATE ON SEQUENCE {name}, or `drop` the field in a map"
            )));
        }
        sequences.push(Sequence {
            name,
            field: field_index,
            is_ascending,
            min_value,
            max_value,
            is_readable,
        });
    }
    Ok(sequences)
}

/// Advances `sequence` past its field's values in `rows`. `setval` is not transactional, so it takes effect before the
/// rows are committed.
pub async fn advance_sequence(
    connection: &mut Connection,
    sequence: &Sequence,
    rows: &[&Row],
) -> Result<()> {
    let get_integer = |row: &&Row| match row[sequence.field].clone().convert(Type::Integer) {
        Ok(Value::Integer(value)) => Some(value),
        _ => None,
    };
    let values = rows
        .iter()
        .filter_map(get_integer)
        .filter(|value| (sequence.min_value..=sequence.max_value).contains(value));
    let Some((min, max)) = values.minmax().into_option() else { return Ok(()) };
    let (value, operator) = if sequence.is_ascending { (max, "<") } else { (min, ">") };

    // The last value is null until the sequence is first used, or restarted.
    let last_value =
        if sequence.is_readable { "pg_sequence_last_value($1::regclass)" } else { "NULL::bigint" };
    // The lock keeps another commit from setting a higher value between the comparison and `setval`.
    let sql = format!(
        "SELECT CASE WHEN NOT {last_value} {operator} $2 THEN NULL
                     WHEN pg_advisory_xact_lock('pg_sequence'::regclass::int, $1::regclass::int) IS NULL THEN NULL
                     WHEN coalesce({last_value}, nextval($1::regclass)) {operator} $2 THEN setval($1::regclass, $2) END"
    );
    let result = connection.execute(&sql, &arguments![&sequence.name, value]).await;
    result.map(drop).map_err(|error| {
        error.at(format!("cannot advance the sequence {} to {value}", sequence.name))
    })
}
