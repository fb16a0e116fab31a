//! Mapping between MySQL's types and Chunkline's.

use chunkline_core::item::{Column, Type};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde::de::value::{Error, StrDeserializer};

/// In a column comment, this prefix is followed by the name of a Chunkline type that MySQL lacks.
const TYPE_COMMENT_PREFIX: &str = "chunkline:";

/// The maximum precision of a DECIMAL. It is also used for a decimal of unknown precision.
pub const MAX_DIGITS: i64 = 65;
pub(super) const MAX_SCALE: i64 = 30;

/// The maximum total length of a key's text columns, in characters. At four bytes per character, it fits the index key
/// size limit.
const MAX_KEY_CHARACTERS: usize = 760;

/// The first word of a type such as `decimal(12,2) unsigned`.
pub(super) fn get_base_type(storage: &str) -> &str {
    storage.split(['(', ' ']).next().unwrap_or_default()
}

/// The precision and scale in a type such as `decimal(12,2)`.
pub(super) fn parse_precision_and_scale(declared: &str) -> Option<(i64, i64)> {
    let (precision, scale) = declared.split(['(', ')']).nth(1)?.split_once(',')?;
    Some((precision.parse().ok()?, scale.parse().ok()?))
}

pub(super) fn parse_type(storage: &str) -> Type {
    match get_base_type(storage) {
        "bigint" if storage.contains("unsigned") => Type::Decimal,
        "bit" if storage == "bit(64)" => Type::Decimal,
        // BOOLEAN is an alias of TINYINT(1), which can hold values other than 0 and 1.
        "boolean" | "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "year" | "bit" => {
            Type::Integer
        }
        "float" | "double" => Type::Float,
        "decimal" => Type::Decimal,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "enum" | "set"
        | "inet4" | "inet6" | "null" => Type::Text,
        "date" => Type::Date,
        "time" => Type::Time,
        "datetime" => Type::Timestamp,
        "timestamp" => Type::Instant,
        "uuid" => Type::Uuid,
        "json" => Type::Json,
        // Also geometries and vectors, whose bytes round-trip unchanged.
        _ => Type::Bytes,
    }
}

pub(super) fn build_column(name: String, storage: &str, comment: &str) -> Column {
    let comment_type = comment.strip_prefix(TYPE_COMMENT_PREFIX).and_then(|name| {
        let name: StrDeserializer<Error> = name.into_deserializer();
        Type::deserialize(name).ok()
    });
    let kind = match (parse_type(storage), comment_type) {
        (Type::Integer, Some(comment_type @ Type::Bool))
        | (Type::Timestamp, Some(comment_type @ Type::Instant))
        | (Type::Text, Some(comment_type @ (Type::Uuid | Type::Json))) => comment_type,
        (storage_type, _) => storage_type,
    };
    let declared = match (kind, get_base_type(storage)) {
        (Type::Decimal, "decimal") => parse_precision_and_scale(storage),
        (Type::Decimal, _) => Some((20, 0)),
        _ => None,
    };
    let declared = declared.map(|(precision, scale)| format!("numeric({precision},{scale})"));
    Column { name, kind, declared }
}

/// Returns the SQL type of `column`. `key_column_count` is the number of key columns, or `None` if `column` is not one
/// of them.
pub(super) fn format_column_type(column: &Column, key_column_count: Option<usize>) -> String {
    let format_sized_type = |sized_type: &str, unbounded_type: &str| {
        key_column_count.map_or(unbounded_type.to_owned(), |count| {
            format!("{sized_type}({})", MAX_KEY_CHARACTERS / count)
        })
    };
    let add_type_comment =
        |storage: &str| format!("{storage} COMMENT '{TYPE_COMMENT_PREFIX}{}'", column.kind);
    match column.kind {
        Type::Bool => add_type_comment("BOOLEAN"),
        Type::Integer => "BIGINT".to_owned(),
        Type::Float => "DOUBLE".to_owned(),
        Type::Decimal => {
            let is_supported = |(precision, scale): &(i64, i64)| {
                *precision <= MAX_DIGITS && (0..=MAX_SCALE.min(*precision)).contains(scale)
            };
            let declared =
                column.declared.as_deref().and_then(parse_precision_and_scale).filter(is_supported);
            let (precision, scale) = declared.unwrap_or((MAX_DIGITS, MAX_SCALE));
            format!("DECIMAL({precision},{scale})")
        }
        Type::Text | Type::Other | Type::Any => format_sized_type("VARCHAR", "LONGTEXT"),
        Type::Bytes => format_sized_type("VARBINARY", "LONGBLOB"),
        Type::Date => "DATE".to_owned(),
        Type::Time => "TIME(6)".to_owned(),
        Type::Timestamp => "DATETIME(6)".to_owned(),
        // The range of TIMESTAMP ends in 2038.
        Type::Instant => add_type_comment("DATETIME(6)"),
        Type::Uuid => add_type_comment("CHAR(36)"),
        // MySQL's JSON type rounds a non-integer number to a float, so text is used. The JSON functions accept text
        // too.
        Type::Json => add_type_comment(&format_sized_type("VARCHAR", "LONGTEXT")),
    }
}

/// Whether ORDER BY agrees with `>` on a value that was read from the column, as paging needs.
pub fn is_pageable(storage: &str) -> bool {
    match get_base_type(storage) {
        "enum" | "set" | "float" | "bit" | "json" => false,
        // A DOUBLE with a scale is compared only to that many fractional digits.
        "double" => parse_precision_and_scale(storage).is_none(),
        base_type => {
            parse_type(storage) != Type::Bytes
                || base_type.ends_with("binary")
                || base_type.ends_with("blob")
        }
    }
}
