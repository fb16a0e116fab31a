//! Compiles a syntax tree to typed nodes. Syntax that has no rule here is rejected.

use std::cmp::Ordering;

use chrono::{DateTime, Utc};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Type, Value};
use chunkline_core::params::{Params, build_unknown_parameter_error};
use itertools::chain;
use sqlparser::ast::{
    self, BinaryOperator, CastKind, CeilFloorKind, DateTimeField, Expr, InTarget, TrimWhereField,
    UnaryOperator,
};

use crate::call::build_call;
use crate::cast::cast;
use crate::node::Node;
use crate::syntax::{
    self, IntervalSyntax, as_interval, build_unsupported_error, get_positional_arguments,
};
use crate::zone::Zone;
use crate::{clock, compare, concat, logic, names};

/// What the names in an expression can refer to.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub columns: &'a Columns,
    pub params: &'a Params,
    pub now: Option<DateTime<Utc>>,
    pub zone: Zone,
}

impl Scope<'_> {
    pub fn compile(self, syntax: &Expr) -> Result<Node> {
        Compiler { scope: self, depth: 0 }.compile_node(syntax)
    }
}

#[derive(Clone, Copy)]
struct Compiler<'a> {
    scope: Scope<'a>,
    depth: usize,
}

impl Compiler<'_> {
    fn compile_node(mut self, syntax: &Expr) -> Result<Node> {
        self.depth += 1;
        if self.depth > syntax::MAX_DEPTH {
            return Err(syntax::build_depth_limit_error());
        }
        Ok(self.build_node(syntax)?.with_zone(self.scope.zone))
    }

    fn build_node(self, syntax: &Expr) -> Result<Node> {
        match syntax {
            Expr::Nested(inner) => self.compile_node(inner),
            Expr::Value(literal) => self.compile_literal(&literal.value),
            Expr::Identifier(name) => {
                let column_index = self.scope.columns.position(&name.value)?;
                Ok(Node::field(column_index, &self.scope.columns[column_index]))
            }
            Expr::UnaryOp { op, expr } => self.compile_unary(op, expr),
            Expr::BinaryOp { left, op, right } => self.compile_binary(left, op, right),
            Expr::Function(function) => self.compile_function(function),
            Expr::Case { operand, conditions, else_result, .. } => {
                let subject =
                    operand.as_ref().map(|subject| self.compile_node(subject)).transpose()?;
                let condition_nodes =
                    self.compile_nodes(conditions.iter().map(|when| &when.condition))?;
                let null = Expr::value(ast::Value::Null);
                let else_branch = else_result.as_deref().unwrap_or(&null);
                let results = conditions.iter().map(|when| &when.result).chain([else_branch]);
                logic::build_case(subject, condition_nodes, self.compile_nodes(results)?)
            }
            _ if let Some(interval) = as_interval(syntax) => {
                Err(build_unsupported_error(format_args!(
                    "the interval {}, unless it is added to or subtracted from a date or timestamp,",
                    interval.0
                )))
            }
            Expr::Cast {
                kind: CastKind::Cast | CastKind::DoubleColon,
                expr,
                data_type,
                format: None,
            } => cast(self.compile_node(expr)?, data_type),
            Expr::TypedString(typed) => cast(
                self.compile_literal(&typed.value.value)?.with_zone(self.scope.zone),
                &typed.data_type,
            ),
            _ => match self.compile_predicate(syntax)? {
                Some((node, true)) => logic::build_not(node),
                Some((node, false)) => Ok(node),
                None => self.compile_keyword_call(syntax),
            },
        }
    }

    fn compile_nodes<'e>(self, syntax: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Node>> {
        syntax.into_iter().map(|syntax| self.compile_node(syntax)).collect()
    }

    fn compile_literal(self, literal: &ast::Value) -> Result<Node> {
        match literal {
            ast::Value::Null => Ok(Node::untyped(Value::Null, None)),
            ast::Value::Boolean(boolean) => Ok(Node::constant(*boolean)),
            ast::Value::Number(digits, false) => parse_number(digits),
            ast::Value::SingleQuotedString(text)
            | ast::Value::EscapedStringLiteral(text)
            | ast::Value::DollarQuotedString(ast::DollarQuotedString { value: text, .. }) => {
                Ok(Node::untyped(text.as_str(), None))
            }
            ast::Value::Placeholder(name) if let Some(name) = name.strip_prefix(':') => {
                let params = self.scope.params;
                let value =
                    params.get(name).ok_or_else(|| build_unknown_parameter_error(name, params))?;
                Ok(Node::untyped(value.as_str(), Some(name)))
            }
            _ => Err(build_unsupported_error(format_args!("`{literal}`"))),
        }
    }

    fn compile_unary(self, operator: &UnaryOperator, operand: &Expr) -> Result<Node> {
        match (operator, operand) {
            (UnaryOperator::Not, _) => logic::build_not(self.compile_node(operand)?),
            // The sign is parsed as part of the literal; otherwise `i64::MIN` would overflow.
            (UnaryOperator::Minus, Expr::Value(literal))
                if let ast::Value::Number(digits, false) = &literal.value =>
            {
                parse_number(&format!("-{digits}"))
            }
            (UnaryOperator::Minus, _) => build_call("-", self.compile_nodes([operand])?),
            (UnaryOperator::Plus, _) => build_call("+", self.compile_nodes([operand])?),
            _ => Err(build_unsupported_error(format_args!("the operator `{operator}`"))),
        }
    }

    fn compile_binary(self, left: &Expr, operator: &BinaryOperator, right: &Expr) -> Result<Node> {
        match (as_interval(left), operator, as_interval(right)) {
            (_, BinaryOperator::Plus, Some(interval)) => {
                self.compile_interval_arithmetic("+ INTERVAL", left, interval)
            }
            (Some(interval), BinaryOperator::Plus, _) => {
                self.compile_interval_arithmetic("+ INTERVAL", right, interval)
            }
            (_, BinaryOperator::Minus, Some(interval)) => {
                self.compile_interval_arithmetic("- INTERVAL", left, interval)
            }
            _ => names::build_named_operation(
                &operator.to_string(),
                self.compile_nodes([left, right])?,
            ),
        }
    }

    fn compile_interval_arithmetic(
        self,
        name: &'static str,
        timestamp: &Expr,
        (interval, unit): IntervalSyntax<'_>,
    ) -> Result<Node> {
        let mut interval = self.compile_node(interval)?;
        if let Some(unit) = unit {
            let count = interval.coerce_to(Type::Integer)?;
            interval =
                concat::build_concat_operator(vec![count, Node::constant(format!(" {unit}"))])?;
        }
        build_call(name, vec![self.compile_node(timestamp)?, interval])
    }

    /// Compiles a predicate that has a `NOT` form. Returns the positive node, and whether `syntax` negates it.
    fn compile_predicate(self, syntax: &Expr) -> Result<Option<(Node, bool)>> {
        use Expr::*;
        let node = match syntax {
            IsNull(operand) | IsNotNull(operand) => {
                Ok(logic::build_is_null(self.compile_node(operand)?))
            }
            IsTrue(operand) | IsNotTrue(operand) => {
                logic::build_truth_test(self.compile_node(operand)?, Some(true))
            }
            IsFalse(operand) | IsNotFalse(operand) => {
                logic::build_truth_test(self.compile_node(operand)?, Some(false))
            }
            IsUnknown(operand) | IsNotUnknown(operand) => {
                logic::build_truth_test(self.compile_node(operand)?, None)
            }
            IsDistinctFrom(a, b) | IsNotDistinctFrom(a, b) => {
                compare::build_is_distinct(self.compile_nodes([&**a, b])?)
            }
            Between { expr, low, high, .. } => compare::build_comparison(
                self.compile_nodes([&**expr, low, high])?,
                [Ordering::is_ge, Ordering::is_le],
            ),
            In { expr, target: InTarget::List(list), global: false, .. } => {
                compare::build_in_list(self.compile_nodes(chain([&**expr], list))?)
            }
            Like { expr, pattern, escape_char, any: false, .. }
            | ILike { expr, pattern, escape_char, any: false, .. } => self.compile_like(
                expr,
                pattern,
                escape_char.as_deref(),
                matches!(syntax, ILike { .. }),
            ),
            _ => return Ok(None),
        };
        let negated = match syntax {
            IsNotNull(_) | IsNotTrue(_) | IsNotFalse(_) | IsNotUnknown(_) => true,
            IsNotDistinctFrom(..) => true,
            Between { negated, .. } | In { negated, .. } => *negated,
            Like { negated, .. } | ILike { negated, .. } => *negated,
            _ => false,
        };
        Ok(Some((node?, negated)))
    }

    fn compile_like(
        self,
        text: &Expr,
        pattern: &Expr,
        escape: Option<&Expr>,
        ignore_case: bool,
    ) -> Result<Node> {
        let pattern = match escape {
            Some(escape) => build_call("ESCAPE", self.compile_nodes([pattern, escape])?)?,
            None => self.compile_node(pattern)?,
        };
        let fold_case = |node: Node| match ignore_case {
            true => build_call("lower", vec![node.coerce_to(Type::Text)?]),
            false => Ok(node),
        };
        build_call("LIKE", vec![fold_case(self.compile_node(text)?)?, fold_case(pattern)?])
    }

    /// Compiles a function that has special SQL syntax, such as `substring(a FROM b)`.
    fn compile_keyword_call(self, syntax: &Expr) -> Result<Node> {
        const NO_DATE_TIME_FIELD: CeilFloorKind =
            CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        let default_start = Expr::value(ast::Value::Number("1".to_owned(), false));
        let (name, operands): (_, Vec<&Expr>) = match syntax {
            Expr::AtTimeZone { timestamp, time_zone } => {
                ("AT TIME ZONE", vec![timestamp, time_zone])
            }
            Expr::Ceil { expr, field } if *field == NO_DATE_TIME_FIELD => ("ceil", vec![expr]),
            Expr::Floor { expr, field } if *field == NO_DATE_TIME_FIELD => ("floor", vec![expr]),
            Expr::Position { expr, r#in } => ("position", vec![expr, r#in]),
            Expr::Substring { expr, substring_from: from, substring_for: count, .. } => {
                let from = from.as_deref().or(count.as_ref().map(|_| &default_start));
                ("substring", chain!([&**expr], from, count.as_deref()).collect())
            }
            Expr::Trim { expr, trim_where, trim_what, trim_characters: set } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    Some(TrimWhereField::Both) | None => "trim",
                };
                (name, chain!([&**expr], trim_what.as_deref(), set.iter().flatten()).collect())
            }
            Expr::Extract { field, expr, .. } => {
                let part = Node::constant(field.to_string().trim_matches('\''));
                return build_call("extract", vec![part, self.compile_node(expr)?]);
            }
            _ => return Err(build_unsupported_error(format_args!("`{syntax}`"))),
        };
        build_call(name, self.compile_nodes(operands)?)
    }

    fn compile_function(self, call: &ast::Function) -> Result<Node> {
        let name = call.name.to_string().to_lowercase();
        names::check_function(&name)?;
        let arguments = get_positional_arguments(call)
            .ok_or_else(|| build_unsupported_error(format_args!("`{call}`")))?;
        match (names::find_by_name(clock::FUNCTIONS, &name), self.scope.now) {
            (None, _) => names::build_named_operation(&name, self.compile_nodes(arguments)?),
            _ if !arguments.is_empty() => Err(Error::fatal(format!("`{name}` takes no arguments"))),
            (Some(read_clock), Some(now)) => Ok(Node::constant(read_clock(now, self.scope.zone))),
            (Some(_), None) => Err(clock::clock_not_allowed_error(call)),
        }
    }
}

fn parse_number(digits: &str) -> Result<Node> {
    Value::parse(digits, Type::Integer)
        .or_else(|_| Value::parse(digits, Type::Decimal))
        .map(Node::constant)
}
