//! Implicit type conversions.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Type;

use crate::node::Node;

pub fn can_widen(from: Type, to: Type) -> bool {
    use Type::*;
    matches!(
        (from, to),
        (Integer, Decimal | Float)
            | (Decimal, Float)
            | (Date, Timestamp)
            | (Date | Timestamp, Instant)
    )
}

/// Returns the wider of `left` and `right`. Fails if they differ and neither converts implicitly to the other.
pub fn get_wider_type(left: Type, right: Type) -> Result<Type> {
    if left == right || can_widen(right, left) {
        Ok(left)
    } else if can_widen(left, right) {
        Ok(right)
    } else {
        Err(Error::item(format!("the types {left} and {right} are incompatible; cast one of them")))
    }
}

/// Infers the type of an untyped `node` whose other operand has the type `kind`.
pub fn infer_type(node: &Node, kind: Type) -> Type {
    if kind == Type::Integer && node.is_decimal_parameter() { Type::Decimal } else { kind }
}

/// Returns the common type of `nodes`, or `None` if none of their types is known at compile time.
pub fn find_common_type<'a>(nodes: impl Iterator<Item = &'a Node> + Clone) -> Result<Option<Type>> {
    let mut typed_nodes = nodes.clone().filter(|node| !node.is_untyped() && node.kind != Type::Any);
    let Some(first) = typed_nodes.next() else { return Ok(None) };
    let widest_type =
        typed_nodes.try_fold(first.kind, |kind, node| get_wider_type(kind, node.kind))?;
    Ok(Some(nodes.fold(widest_type, |kind, node| infer_type(node, kind))))
}

/// Coerces the branches `nodes` to their common type. Returns the result type and the coerced nodes.
pub fn unify_types(nodes: Vec<Node>) -> Result<(Type, Vec<Node>)> {
    let kind = find_common_type(nodes.iter())?.unwrap_or(Type::Text);
    let result_type = if has_unknown_type(&nodes) { Type::Any } else { kind };
    Ok((result_type, coerce_all(nodes, kind)?))
}

pub fn coerce_all(nodes: Vec<Node>, kind: Type) -> Result<Vec<Node>> {
    nodes.into_iter().map(|node| node.coerce_to(kind)).collect()
}

pub fn has_unknown_type(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| node.kind == Type::Any)
}

pub fn build_type_mismatch_error(found: Type, expected: Type) -> Error {
    Error::item(format!("expected {expected}, found {found}"))
}
