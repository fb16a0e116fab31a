//! Three-valued logic and conditional expressions.

use chunkline_core::error::Result;
use chunkline_core::item::{Type, Value};
use itertools::Itertools;

use crate::node::{Node, owned};
use crate::{compare, types};

/// Evaluates SQL's `OR` if `short_circuit_value` is true, and `AND` if it is false. Stops at the first operand that
/// equals it.
pub fn evaluate_connective(
    short_circuit_value: bool,
    operand_values: impl Iterator<Item = Result<Option<bool>>>,
) -> Result<Option<bool>> {
    let mut result = Some(!short_circuit_value);
    for operand_value in operand_values {
        match operand_value? {
            Some(operand_value) if operand_value == short_circuit_value => {
                return Ok(Some(short_circuit_value));
            }
            Some(_) => {}
            None => result = None,
        }
    }
    Ok(result)
}

pub fn build_connective(short_circuit_value: bool, operands: Vec<Node>) -> Result<Node> {
    Ok(Node::lazy(Type::Bool, types::coerce_all(operands, Type::Bool)?, move |nodes, row| {
        owned(evaluate_connective(
            short_circuit_value,
            nodes.iter().map(|node| node.evaluate_bool(row)),
        )?)
    }))
}

pub fn build_not(operand: Node) -> Result<Node> {
    Ok(Node::eager(Type::Bool, vec![operand.coerce_to(Type::Bool)?], |nodes, row| {
        owned(nodes[0].evaluate_bool(row)?.map(|boolean| !boolean))
    }))
}

/// Builds `IS TRUE`, `IS FALSE` or `IS UNKNOWN`.
pub fn build_truth_test(operand: Node, expected: Option<bool>) -> Result<Node> {
    Ok(Node::eager(Type::Bool, vec![operand.coerce_to(Type::Bool)?], move |nodes, row| {
        owned(nodes[0].evaluate_bool(row)? == expected)
    }))
}

pub fn build_is_null(operand: Node) -> Node {
    Node::eager(Type::Bool, vec![operand], |nodes, row| {
        owned(nodes[0].evaluate_unchecked(row)?.is_null())
    })
}

pub fn build_coalesce(operands: Vec<Node>) -> Result<Node> {
    let (kind, operands) = types::unify_types(operands)?;
    Ok(Node::lazy(kind, operands, |nodes, row| {
        let mut values = nodes.iter().map(|node| node.evaluate(row));
        values
            .find(|value| !matches!(value.as_deref(), Ok(Value::Null)))
            .unwrap_or(owned(Value::Null))
    }))
}

/// Builds `CASE`. `results` has one entry for each of the `conditions`, followed by the result of `ELSE`.
pub fn build_case(
    subject: Option<Node>,
    conditions: Vec<Node>,
    results: Vec<Node>,
) -> Result<Node> {
    let (kind, results) = types::unify_types(results)?;
    let (has_subject, branch_count) = (subject.is_some(), results.len());
    let conditions = match subject {
        Some(subject) => {
            compare::coerce_for_comparison([subject].into_iter().chain(conditions).collect())?
        }
        None => types::coerce_all(conditions, Type::Bool)?,
    };
    Ok(Node::lazy(kind, results.into_iter().chain(conditions).collect_vec(), move |nodes, row| {
        let (results, conditions) = nodes.split_at(branch_count);
        let is_true_or_error = |condition_result: &Result<Option<bool>>| {
            !matches!(condition_result, Ok(None | Some(false)))
        };
        let first_match = if has_subject {
            compare::evaluate_equalities(conditions, row)?.find_position(is_true_or_error)
        } else {
            conditions
                .iter()
                .map(|condition| condition.evaluate_bool(row))
                .find_position(is_true_or_error)
        };
        let (branch_index, condition_result) = first_match.unwrap_or((branch_count - 1, Ok(None)));
        condition_result?;
        results[branch_index].evaluate(row)
    }))
}
