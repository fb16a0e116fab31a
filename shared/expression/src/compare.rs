//! Value ordering, and the operators and functions that are built on it.

use std::borrow::Cow;
use std::cmp::Ordering;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};

use crate::node::{Node, owned};
use crate::{logic, types};

/// Checks that `nodes` are comparable, and coerces the untyped ones to the common type if it is known at compile time.
pub fn coerce_for_comparison(nodes: Vec<Node>) -> Result<Vec<Node>> {
    let Some(kind) = types::find_common_type(nodes.iter())? else { return Ok(nodes) };
    if matches!(kind, Type::Json | Type::Other) {
        return Err(not_comparable_error(kind));
    }
    nodes
        .into_iter()
        .map(|node| if node.is_untyped() { node.coerce_to(kind) } else { Ok(node) })
        .collect()
}

fn not_comparable_error(kind: Type) -> Error {
    Error::item(format!("values of type {kind} cannot be compared; cast them, as in `field::text`"))
}

/// One operand of a comparison: the node, which may be untyped, and the value that it produced.
#[derive(Clone, Copy)]
struct Operand<'a>(&'a Node, &'a Value);

/// Returns the type to which both operands are coerced for comparison.
fn get_comparison_type(
    Operand(left, a): Operand<'_>,
    Operand(right, b): Operand<'_>,
) -> Result<Type> {
    match (left.is_untyped(), right.is_untyped()) {
        (true, false) => Ok(types::infer_type(left, b.kind())),
        (false, true) => Ok(types::infer_type(right, a.kind())),
        _ => types::get_wider_type(a.kind(), b.kind()),
    }
}

/// Returns the ordering of `left` and `right`, or `None` if either value is null.
#[inline]
fn compare_operands(left: Operand<'_>, right: Operand<'_>) -> Result<Option<Ordering>> {
    match left.1.order(right.1) {
        None if !left.1.is_null() && !right.1.is_null() => {
            compare_across_types(left, right).map(Some)
        }
        order => Ok(order),
    }
}

fn compare_across_types(left: Operand<'_>, right: Operand<'_>) -> Result<Ordering> {
    let kind = get_comparison_type(left, right)?;
    let a = left.0.coerce_value(Cow::Borrowed(left.1), kind)?;
    let b = right.0.coerce_value(Cow::Borrowed(right.1), kind)?;
    a.order(&b).ok_or_else(|| not_comparable_error(kind))
}

/// Yields, for each of `nodes[1..]`, whether it equals `nodes[0]`, which is evaluated once.
pub fn evaluate_equalities<'a>(
    nodes: &'a [Node],
    row: &'a [Value],
) -> Result<impl Iterator<Item = Result<Option<bool>>>> {
    let subject = nodes[0].evaluate(row)?;
    Ok(nodes[1..].iter().map(move |node| {
        let order =
            compare_operands(Operand(&nodes[0], &subject), Operand(node, &*node.evaluate(row)?))?;
        Ok(order.map(Ordering::is_eq))
    }))
}

/// Builds a node that is true if, for each `i`, `predicates[i]` accepts the ordering of `operands[0]` and `operands[i +
/// 1]`.
pub fn build_comparison<const N: usize>(
    operands: Vec<Node>,
    predicates: [fn(Ordering) -> bool; N],
) -> Result<Node> {
    let mut operands = coerce_for_comparison(operands)?;
    // With exactly two operands of known types, the common type is fixed, so a constant is converted once instead of
    // for each row.
    if let (1, false, Some(kind)) =
        (N, types::has_unknown_type(&operands), types::find_common_type(operands.iter())?)
    {
        operands = types::coerce_all(operands, kind)?;
    }
    Ok(Node::eager(Type::Bool, operands, move |nodes, row| {
        let (subject, mut result) = (nodes[0].evaluate(row)?, Some(true));
        for (node, predicate) in nodes[1..].iter().zip(predicates) {
            match compare_operands(
                Operand(&nodes[0], &subject),
                Operand(node, &*node.evaluate(row)?),
            )?
            .map(predicate)
            {
                Some(true) => {}
                Some(false) => return owned(false),
                None => result = None,
            }
        }
        owned(result)
    }))
}

/// Builds `IN`: whether `operands[0]` equals any other operand.
pub fn build_in_list(operands: Vec<Node>) -> Result<Node> {
    Ok(Node::eager(Type::Bool, coerce_for_comparison(operands)?, |nodes, row| {
        owned(logic::evaluate_connective(true, evaluate_equalities(nodes, row)?)?)
    }))
}

pub fn build_is_distinct(operands: Vec<Node>) -> Result<Node> {
    Ok(Node::eager(Type::Bool, coerce_for_comparison(operands)?, |nodes, row| {
        let (a, b) = (nodes[0].evaluate(row)?, nodes[1].evaluate(row)?);
        let order = compare_operands(Operand(&nodes[0], &a), Operand(&nodes[1], &b))?;
        owned(order.map_or(a.is_null() != b.is_null(), Ordering::is_ne))
    }))
}

pub fn build_nullif(operands: Vec<Node>) -> Result<Node> {
    if operands.len() != 2 {
        return Err(Error::fatal("`nullif` takes two arguments"));
    }
    let mut operands = coerce_for_comparison(operands)?;
    // PostgreSQL widens a number to compare it, and returns the widened value. It does not widen a date.
    if let Some(kind) = types::find_common_type(operands.iter())?.filter(|kind| kind.is_number()) {
        operands = types::coerce_all(operands, kind)?;
    }
    Ok(Node::eager(operands[0].kind, operands, |nodes, row| {
        let (a, b) = (nodes[0].evaluate(row)?, nodes[1].evaluate(row)?);
        match compare_operands(Operand(&nodes[0], &a), Operand(&nodes[1], &b))? {
            Some(Ordering::Equal) => owned(Value::Null),
            _ => Ok(a),
        }
    }))
}

/// Builds `greatest` or `least`, which ignore nulls.
pub fn build_extremum(operands: Vec<Node>, preferred_ordering: Ordering) -> Result<Node> {
    let operands = coerce_for_comparison(operands)?;
    let (kind, mut operands) = if types::has_unknown_type(&operands) {
        (Type::Any, operands)
    } else {
        types::unify_types(operands)?
    };
    // Untyped operands go last, so that they take the type of an earlier value.
    operands.sort_by_key(Node::is_untyped);
    Ok(Node::eager(kind, operands, move |nodes, row| {
        let (mut extremum_node, mut extremum) = (&nodes[0], Cow::Borrowed(&Value::Null));
        for node in nodes {
            let value = node.evaluate(row)?;
            if extremum.is_null() {
                (extremum_node, extremum) = (node, value);
            } else if !value.is_null() {
                let (old, new) = (Operand(extremum_node, &extremum), Operand(node, &value));
                let kind = get_comparison_type(old, new)?;
                let is_new_extremum = compare_operands(new, old)? == Some(preferred_ordering);
                extremum = if is_new_extremum {
                    node.coerce_value(value, kind)?
                } else {
                    extremum_node.coerce_value(extremum, kind)?
                };
            }
        }
        Ok(extremum)
    }))
}
