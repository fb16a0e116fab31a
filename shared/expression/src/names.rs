//! Resolution of function names and operator symbols.

use std::cmp::Ordering;

use chunkline_core::error::{Error, Result, format_name_suggestion};
use itertools::{Itertools, chain};

use crate::call::build_call;
use crate::functions::FUNCTIONS;
use crate::node::Node;
use crate::syntax::build_unsupported_error;
use crate::{clock, compare, concat, logic};

type BuildFn = fn(Vec<Node>) -> Result<Node>;

/// Special forms that the function table cannot express: most of them accept arguments of any type, or do not return
/// null for a null argument.
const SPECIAL_FORMS: &[(&str, BuildFn)] = &[
    ("coalesce", logic::build_coalesce),
    ("nullif", compare::build_nullif),
    ("greatest", |operands| compare::build_extremum(operands, Ordering::Greater)),
    ("least", |operands| compare::build_extremum(operands, Ordering::Less)),
    ("concat", concat::build_concat),
    ("concat_ws", concat::build_concat_ws),
    ("AND", |operands| logic::build_connective(false, operands)),
    ("OR", |operands| logic::build_connective(true, operands)),
    ("=", |operands| compare::build_comparison(operands, [Ordering::is_eq])),
    ("<>", |operands| compare::build_comparison(operands, [Ordering::is_ne])),
    ("<", |operands| compare::build_comparison(operands, [Ordering::is_lt])),
    ("<=", |operands| compare::build_comparison(operands, [Ordering::is_le])),
    (">", |operands| compare::build_comparison(operands, [Ordering::is_gt])),
    (">=", |operands| compare::build_comparison(operands, [Ordering::is_ge])),
    ("||", concat::build_concat_operator),
    ("!~", |operands| logic::build_not(build_call("~", operands)?)),
    ("!~*", |operands| logic::build_not(build_call("~*", operands)?)),
];

pub fn build_named_operation(name: &str, operands: Vec<Node>) -> Result<Node> {
    match (
        find_by_name(SPECIAL_FORMS, name),
        list_function_names().find(|function_name| *function_name == name),
    ) {
        _ if operands.is_empty() => Err(Error::fatal(format!("`{name}` needs arguments"))),
        (Some(build), _) => build(operands),
        (_, Some(name)) => build_call(name, operands),
        _ => Err(build_unsupported_error(format_args!("the operator `{name}`"))),
    }
}

pub fn check_function(name: &str) -> Result<()> {
    let special_form_names = SPECIAL_FORMS.iter().map(|entry| entry.0);
    let clock_function_names = clock::FUNCTIONS.iter().map(|entry| entry.0);
    let function_names = chain!(list_function_names(), special_form_names, clock_function_names)
        .filter(|known_name| known_name.starts_with(char::is_lowercase));
    if function_names.clone().any(|function_name| function_name == name) {
        return Ok(());
    }
    let hint = format_name_suggestion(name, function_names.sorted().dedup());
    Err(Error::fatal(format!("unknown function `{name}`; {hint}")))
}

pub fn find_by_name<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
}

fn list_function_names() -> impl Iterator<Item = &'static str> + Clone {
    FUNCTIONS.iter().flat_map(|function| function.names).copied()
}
