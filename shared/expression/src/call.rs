//! Overload resolution by argument type, following PostgreSQL's rules.

use std::borrow::Cow;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Type, Value};
use itertools::Itertools;
use smallvec::SmallVec;

use crate::functions::{FUNCTIONS, Function};
use crate::node::{Node, owned};
use crate::types;

/// A call's arguments, stored inline: no entry of `FUNCTIONS` takes more than four.
type Arguments<T> = SmallVec<T, 4>;

pub fn build_call(name: &'static str, operands: Vec<Node>) -> Result<Node> {
    let kinds = operands.iter().map(|node| node.kind).collect_vec();
    let candidates = find_overloads(name)
        .filter(|function| compute_overload_cost(function, &operands, &kinds).is_some())
        .collect_vec();
    let Some(best_overload) =
        candidates.iter().min_by_key(|function| compute_overload_cost(function, &operands, &kinds))
    else {
        return Err(no_overload_error(name, &kinds));
    };
    if types::has_unknown_type(&operands) {
        return build_dynamic_call(name, &candidates, operands);
    }
    if is_operator(name)
        && operands.iter().all(Node::is_untyped)
        && best_overload.parameter_types[0] != Type::Text
    {
        return Err(Error::fatal(format!(
            "`{name}` cannot infer the type of quoted text or a parameter here; \
             cast it, as in `:name::numeric`"
        )));
    }

    let coerced_operands = operands
        .into_iter()
        .zip(best_overload.parameter_types)
        .map(|(node, kind)| node.coerce_to(*kind));
    let operands: Vec<Node> = coerced_operands.try_collect()?;
    let body = (best_overload.prepare)(&operands)?;
    Ok(Node::eager(best_overload.return_type, operands, body))
}

/// Builds a call that resolves its overload for each row, because some operand types are known only at run time.
fn build_dynamic_call(
    name: &'static str,
    candidates: &[&'static Function],
    operands: Vec<Node>,
) -> Result<Node> {
    let kind = candidates.iter().map(|function| function.return_type).all_equal_value();
    let bodies =
        candidates.iter().map(|&function| (function, (function.prepare)(&operands))).collect_vec();
    if let Some((_, Err(error))) = bodies.iter().min_by_key(|(_, body)| body.is_err()) {
        return Err(error.clone());
    }
    Ok(Node::eager(kind.unwrap_or(Type::Any), operands, move |nodes, row| {
        let Some(values) = evaluate_arguments(nodes, row)? else { return owned(Value::Null) };
        let kinds: Arguments<Type> = values.iter().map(|value| value.kind()).collect();
        let (_, (function, body)) = bodies
            .iter()
            .filter_map(|candidate| {
                Some((compute_overload_cost(candidate.0, nodes, &kinds)?, candidate))
            })
            .min_by_key(|(cost, _)| *cost)
            .ok_or_else(|| no_overload_error(name, &kinds))?;
        let constants: Arguments<_> = itertools::izip!(nodes, values, function.parameter_types)
            .map(|(node, value, kind)| {
                Ok(Node::constant(node.coerce_value(value, *kind)?.into_owned()))
            })
            .collect::<Result<_>>()?;
        let body = body.as_ref().map_err(Error::clone)?;
        owned(body(&constants, &[])?.into_owned())
    }))
}

/// Evaluates `nodes`. Returns `None` if any value is null.
fn evaluate_arguments<'a>(
    nodes: &'a [Node],
    row: &'a [Value],
) -> Result<Option<Arguments<Cow<'a, Value>>>> {
    let mut values = Arguments::new();
    for node in nodes {
        values.push(node.evaluate(row)?);
    }
    Ok((!values.iter().any(|value| value.is_null())).then_some(values))
}

/// The cost of the implicit conversions that an overload needs for a call. Fields are compared in declaration order.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    widening_count: u8,
    non_preferred_widening_count: u8,
    inference_cost: u8,
}

/// Returns the cost of calling `function` with operands of the types `kinds`, or `None` if it does not accept them.
fn compute_overload_cost(function: &Function, operands: &[Node], kinds: &[Type]) -> Option<Cost> {
    if function.parameter_types.len() != operands.len() {
        return None;
    }
    let iter_typed_operands = || operands.iter().zip(kinds).filter(|(node, _)| !node.is_untyped());
    let mut cost = Cost::default();
    for (node, &kind, &parameter_type) in
        itertools::izip!(operands, kinds, function.parameter_types)
    {
        let is_preferred = matches!(parameter_type, Type::Float | Type::Instant);
        let is_decimal = node.is_untyped()
            && parameter_type.is_number()
            && iter_typed_operands().any(|(_, kind)| kind.is_number())
            && node.is_decimal_parameter();
        let kind = if is_decimal { Type::Decimal } else { kind };

        if node.is_untyped() && !is_decimal {
            let is_default_type = parameter_type == Type::Text
                || iter_typed_operands().any(|(_, kind)| *kind == parameter_type);
            cost.inference_cost += if is_default_type { 0 } else { 2 - u8::from(is_preferred) };
        } else if types::can_widen(kind, parameter_type) {
            cost.widening_count += 1;
            cost.non_preferred_widening_count += u8::from(!is_preferred);
        } else if kind != parameter_type && kind != Type::Any {
            return None;
        }
    }
    Some(cost)
}

fn find_overloads(name: &str) -> impl Iterator<Item = &'static Function> {
    FUNCTIONS.iter().filter(move |function| function.names.contains(&name))
}

fn is_operator(name: &str) -> bool {
    !name.starts_with(char::is_alphabetic)
}

fn no_overload_error(name: &str, kinds: &[Type]) -> Error {
    let format_types = |kinds: &[Type]| format!("({})", kinds.iter().format(", "));
    let signatures =
        find_overloads(name).map(|function| format_types(function.parameter_types)).join(", ");
    Error::item(format!("`{name}` does not take {}; it takes {signatures}", format_types(kinds)))
}
