//! Describing PostgreSQL's tables and types.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Type};
use itertools::Itertools;
use sqlx::postgres::{PgStatement, PgTypeInfo};
use sqlx::{AssertSqlSafe, Column as _, Executor, PgConnection, SqlSafeStr, Statement};

use super::dialect::Postgres;
use super::error::convert_error;
use super::read::format_argument;
use crate::query::Query;
use crate::{Connection, Relation, Table, TableColumn, TableName, arguments, record};

/// The text of this type depends on `lc_monetary`, so it is read and written by casts to and from `numeric`.
pub(super) const MONEY: &str = "money";
const MONEY_SEND_FUNCTION: &str = "cash_send";

/// Identifies the type by its binary send function, which a domain shares with its base type.
fn build_column(name: String, declared: String, send_function: &str) -> Column {
    let kind = match send_function {
        "boolsend" => Type::Bool,
        "int2send" | "int4send" | "int8send" => Type::Integer,
        "float4send" | "float8send" => Type::Float,
        "numeric_send" | MONEY_SEND_FUNCTION => Type::Decimal,
        "textsend" | "varcharsend" | "bpcharsend" | "citextsend" => Type::Text,
        "byteasend" => Type::Bytes,
        "date_send" => Type::Date,
        "time_send" => Type::Time,
        "timestamp_send" => Type::Timestamp,
        "timestamptz_send" => Type::Instant,
        "uuid_send" => Type::Uuid,
        "json_send" | "jsonb_send" => Type::Json,
        _ => Type::Other,
    };
    let declared = if send_function == MONEY_SEND_FUNCTION { MONEY.to_owned() } else { declared };
    Column { name, kind, declared: Some(declared) }
}

pub(super) fn get_type_name(kind: Type) -> &'static str {
    match kind {
        Type::Bool => "boolean",
        Type::Integer => "bigint",
        Type::Float => "double precision",
        Type::Decimal => "numeric",
        Type::Text | Type::Other | Type::Any => "text",
        Type::Bytes => "bytea",
        Type::Date => "date",
        Type::Time => "time",
        Type::Timestamp => "timestamp",
        Type::Instant => "timestamptz",
        Type::Uuid => "uuid",
        Type::Json => "jsonb",
    }
}

/// PostgreSQL silently truncates a longer name.
const MAX_NAME_BYTES: usize = 63;

pub fn get_column_type(column: &Column) -> Result<&str> {
    if column.name.len() > MAX_NAME_BYTES {
        let name = &column.name;
        return Err(Error::fatal(format!(
            "`{name}` is over {MAX_NAME_BYTES} bytes; rename the field"
        )));
    }
    Ok(column.declared.as_deref().unwrap_or(get_type_name(column.kind)))
}

/// Returns the type of each of `columns` in a created table. An embedding, which is a JSON array that is declared as
/// `vector(N)`, is `real[]` in a database without the pgvector extension.
pub async fn list_column_types<'a>(
    connection: &mut Connection,
    columns: &'a Columns,
) -> Result<Vec<&'a str>> {
    let has_pgvector =
        connection.count_rows("SELECT 1 WHERE to_regtype('vector') IS NOT NULL").await? > 0;
    let get_type = |column: &'a Column| match get_column_type(column)? {
        name if column.kind == Type::Json && name.starts_with("vector(") && !has_pgvector => {
            Ok("real[]")
        }
        name => Ok(name),
    };
    columns.iter().map(get_type).collect()
}

/// The type in which a value for `column` is sent.
pub(super) fn get_transfer_type(column: &Column) -> &str {
    column
        .declared
        .as_deref()
        .filter(|declared| *declared != MONEY)
        .unwrap_or(get_type_name(column.kind))
}

/// Resolves `name` exactly as written or else, like an unquoted identifier, in lower case.
pub async fn describe_table(
    connection: &mut Connection,
    name: &TableName,
) -> Result<Option<Table>> {
    record! {
        struct ColumnRow {
            table_sql: String,
            has_children: bool,
            needs_insert: bool,
            name: String,
            declared: String,
            storage: String,
            required: bool,
            generated: bool,
            key_ordinal: Option<i64>,
            nullable: bool,
            scale: Option<i64>,
        }
    }
    let records: Vec<ColumnRow> = connection.fetch(
            "SELECT c.oid::regclass::text AS table_sql, c.relkind = 'r' AND c.relhassubclass AS has_children,
                    c.relrowsecurity OR c.relhasrules AS needs_insert,
                    a.attname::text AS name, format_type(a.atttypid, a.atttypmod) AS declared,
                    coalesce((SELECT proname::text FROM pg_proc WHERE oid = t.typsend), '') AS storage,
                    a.attnotnull AND NOT a.atthasdef AND a.attidentity = '' AND t.typdefault IS NULL AND NOT EXISTS (
                        SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal AND tgtype & 7 = 7) AS required,
                    a.attgenerated <> '' AS generated,
                    (SELECT array_position(conkey, a.attnum)::bigint FROM pg_constraint
                     WHERE conrelid = c.oid AND contype = 'p') AS key_ordinal,
                    NOT (a.attnotnull OR t.typnotnull) AS nullable,
                    CASE WHEN t.typsend = 'numeric_send'::regproc
                         THEN ((nullif(greatest(a.atttypmod, t.typtypmod), -1) - 4) & 2047 # 1024) - 1024::bigint
                         WHEN t.typsend = 'cash_send'::regproc THEN scale(0::money::numeric) END AS scale
             FROM pg_class c
             JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
             JOIN pg_type t ON t.oid = a.atttypid
             WHERE c.oid = coalesce(to_regclass($1), to_regclass(lower($1)))
             ORDER BY a.attnum",
            &arguments![name.quoted(&Postgres)],
        )
        .await?;
    let Some(first) = records.first() else { return Ok(None) };
    let (sql, has_children) = (first.table_sql.clone(), first.has_children);
    // Only an INSERT casts `numeric` to `money`.
    let needs_insert =
        first.needs_insert || records.iter().any(|record| record.storage == MONEY_SEND_FUNCTION);
    let key_order =
        records.iter().enumerate().filter_map(|(index, record)| Some((record.key_ordinal?, index)));
    let primary_key = key_order.sorted().map(|(_, index)| index).collect();
    let columns = records.into_iter().map(|record| TableColumn {
        is_array: record.storage == "array_send" && !record.declared.starts_with("json"),
        column: build_column(record.name, record.declared, &record.storage),
        required: record.required,
        nullable: record.nullable,
        scale: record.scale,
        generated: record.generated,
        is_single_precision: record.storage == "float4send",
        storage: record.storage,
    });
    Ok(Some(Table {
        dialect: &Postgres,
        name: name.clone(),
        sql,
        columns: columns.collect(),
        primary_key,
        key_is_enforced: !has_children,
        needs_insert,
    }))
}

/// Prepares `query` to get its column metadata and parameter types.
pub async fn describe_query(connection: &mut Connection, query: &Query) -> Result<Relation> {
    let sql =
        format!("SELECT * FROM {} AS source", query.format_subquery(|number| format!("${number}")));
    let statement = prepare_statement(connection, sql).await?;
    let mut columns = Columns::default();
    for result_column in statement.columns() {
        let origin = result_column
            .relation_id()
            .map(|table| table.0.into())
            .zip(result_column.relation_attribute_no());
        let (declared, send_function) =
            describe_type(connection, result_column.type_info(), origin).await?;
        columns.0.push(build_column(result_column.name().to_owned(), declared, &send_function));
    }
    let parameters = get_parameter_types(connection, &statement).await?;
    Ok(Relation {
        dialect: &Postgres,
        sql: query.format_subquery(|number| format_argument(number, &parameters[number - 1])),
        arguments: query.values.iter().map(|value| value.as_str().into()).collect(),
        columns,
        enforced_key: Vec::new(),
        constraints: crate::Constraints::default(),
        unordered_columns: Vec::new(),
        local_time_columns: Vec::new(),
    })
}

pub(super) async fn prepare_statement(
    connection: &mut Connection,
    sql: String,
) -> Result<PgStatement> {
    let prepare = async |session: &mut PgConnection| {
        session.prepare(AssertSqlSafe(sql).into_sql_str()).await.map_err(|error| match error {
            // sqlx cannot describe multirange types.
            sqlx::Error::ColumnDecode { .. } => {
                Error::fatal("cast the query's multirange columns to text")
            }
            error => convert_error(error),
        })
    };
    connection.run_watched(prepare).await
}

pub(super) async fn get_parameter_types(
    connection: &mut Connection,
    statement: &PgStatement,
) -> Result<Vec<String>> {
    let mut types = Vec::new();
    for parameter in
        statement.parameters().and_then(|parameter_info| parameter_info.left()).unwrap_or_default()
    {
        types.push(describe_type(connection, parameter, None).await?.0);
    }
    Ok(types)
}

/// Returns the type for comparing a value with `column`. A cast to the declared type would truncate or round it.
pub async fn get_unbounded_type(connection: &mut Connection, column: &Column) -> Result<String> {
    if column.kind == Type::Integer {
        return Ok(get_type_name(column.kind).to_owned());
    }
    if column.declared.as_deref() == Some(MONEY) {
        return Ok(format!("numeric::{MONEY}"));
    }
    let rows = connection
        .fetch(
            "WITH RECURSIVE bases (oid) AS (
                 SELECT $1::regtype::oid UNION SELECT typbasetype FROM pg_type JOIN bases USING (oid))
             SELECT format_type(oid, -1) FROM pg_type JOIN bases USING (oid) WHERE typbasetype = 0",
            &arguments![get_transfer_type(column)],
        )
        .await?;
    let create_error = || Error::fatal(format!("the type of `{}` no longer exists", column.name));
    rows.into_iter().next().map(|(name,)| name).ok_or_else(create_error)
}

/// Returns the declaration of the type `kind` and its binary send function. The length or precision is taken from the
/// table column `origin`.
async fn describe_type(
    connection: &mut Connection,
    kind: &PgTypeInfo,
    origin: Option<(i64, i16)>,
) -> Result<(String, String)> {
    let (table, column) = origin.unwrap_or_default();
    let rows = connection
        .fetch(
            "SELECT format_type(t.oid, coalesce(a.atttypmod, -1)),
                    coalesce((SELECT proname::text FROM pg_proc WHERE oid = t.typsend), '')
             FROM pg_type t
             LEFT JOIN pg_attribute a ON a.attrelid = $2::oid AND a.attnum = $3 AND a.atttypid = t.oid
             WHERE t.oid = $1::oid",
            &arguments![kind.oid().map(|oid| i64::from(oid.0)), table, i64::from(column)],
        )
        .await?;
    rows.into_iter().next().ok_or_else(|| Error::fatal(format!("unknown type {kind}")))
}
