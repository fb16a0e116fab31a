//! Concatenation of values of any type as text.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};

use crate::cast::format_value;
use crate::node::{Node, owned};
use crate::text;
use crate::zone::Zone;

/// Builds the `||` operator.
pub fn build_concat_operator(operands: Vec<Node>) -> Result<Node> {
    check_operand_types(operands[0].kind, operands[1].kind)?;
    Ok(Node::eager(Type::Text, operands, |nodes, row| {
        let (left, right) = (nodes[0].evaluate(row)?, nodes[1].evaluate(row)?);
        if left.is_null() || right.is_null() {
            return owned(Value::Null);
        }
        check_operand_types(left.kind(), right.kind())?;
        let mut joined = match left.into_owned() {
            Value::Text(text) => text,
            other => format_value(&other, nodes[0].zone)?,
        };
        append_value(&mut joined, &right, nodes[1].zone)?;
        owned(joined)
    }))
}

/// Rejects operands for which PostgreSQL's `||` is not text concatenation: bytes, JSON and arrays.
fn check_operand_types(left: Type, right: Type) -> Result<()> {
    let kinds = [left, right];
    let has_text = kinds.iter().any(|kind| matches!(kind, Type::Text | Type::Any));
    if !has_text || kinds.iter().any(|kind| matches!(kind, Type::Bytes | Type::Json | Type::Other))
    {
        return Err(Error::item(format!(
            "`||` does not take ({left}, {right}); cast them, as in `field::text`"
        )));
    }
    Ok(())
}

pub fn build_concat(operands: Vec<Node>) -> Result<Node> {
    build_concat_ws([Node::constant("")].into_iter().chain(operands).collect())
}

/// Builds `concat_ws`: `operands[0]` is the separator, and null values are skipped.
pub fn build_concat_ws(mut operands: Vec<Node>) -> Result<Node> {
    if operands.len() < 2 {
        return Err(Error::fatal("`concat_ws` takes a separator and at least one value"));
    }
    let separator = operands.remove(0).coerce_to(Type::Text)?;
    operands.insert(0, separator);
    Ok(Node::eager(Type::Text, operands, |nodes, row| {
        let separator = nodes[0].coerce_value(nodes[0].evaluate(row)?, Type::Text)?;
        let mut joined: Option<String> = None;
        for node in &nodes[1..] {
            let value = node.evaluate(row)?;
            if value.is_null() {
                continue;
            }
            if let Some(joined) = &mut joined {
                append_value(joined, &separator, node.zone)?;
            }
            let joined = joined.get_or_insert_default();
            match &*value {
                // PostgreSQL uses the boolean's output format here, which differs from its cast to text.
                Value::Bool(boolean) => {
                    text::append_checked(joined, if *boolean { "t" } else { "f" })?
                }
                value => append_value(joined, value, node.zone)?,
            }
        }
        owned((!separator.is_null()).then(|| joined.unwrap_or_default()))
    }))
}

fn append_value(joined: &mut String, value: &Value, zone: Zone) -> Result<()> {
    match value {
        Value::Text(suffix) => text::append_checked(joined, suffix),
        other => text::append_checked(joined, &format_value(other, zone)?),
    }
}
