//! The compiled form of an expression: a tree of typed nodes.

use std::borrow::Cow;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Type, Value};

use crate::zone::Zone;
use crate::{cast, types};

/// The result of evaluating a node. Fields and constants are borrowed, so only a computed value is allocated.
pub type EvaluationResult<'a> = Result<Cow<'a, Value>>;

pub struct Node {
    /// The type of every value that the node produces, unless this is [`Type::Any`].
    pub kind: Type,
    /// The time zone in which the node's values are converted to and from `timestamptz`.
    pub zone: Zone,
    variant: NodeVariant,
}

enum NodeVariant {
    Constant(Value),
    /// A quoted literal, a `NULL` or a parameter. It is text until its context determines its type.
    Untyped {
        value: Value,
        parameter: Option<String>,
    },
    Field {
        position: usize,
        name: String,
    },
    Operation {
        operands: Vec<Node>,
        run: Box<dyn EvaluateFn>,
    },
    /// A constant expression that fails, such as `1 / 0`. It is allowed in a branch that is never taken.
    Failed(Error),
}

/// Computes a value from an operation's operands and a row.
pub trait EvaluateFn:
    for<'a> Fn(&'a [Node], &'a [Value]) -> EvaluationResult<'a> + Send + Sync + 'static
{
}

impl<F> EvaluateFn for F where
    F: for<'a> Fn(&'a [Node], &'a [Value]) -> EvaluationResult<'a> + Send + Sync + 'static
{
}

#[inline]
pub fn owned<'a>(value: impl Into<Value>) -> EvaluationResult<'a> {
    Ok(Cow::Owned(value.into()))
}

impl Node {
    fn new(kind: Type, variant: NodeVariant) -> Self {
        Self { kind, zone: Zone::UTC, variant }
    }

    pub fn with_zone(self, zone: Zone) -> Self {
        Self { zone, ..self }
    }

    pub fn constant(value: impl Into<Value>) -> Self {
        let value = value.into();
        Self::new(value.kind(), NodeVariant::Constant(value))
    }

    pub fn untyped(value: impl Into<Value>, parameter: Option<&str>) -> Self {
        let variant =
            NodeVariant::Untyped { value: value.into(), parameter: parameter.map(Into::into) };
        Self::new(Type::Text, variant)
    }

    pub fn field(column_index: usize, column: &Column) -> Self {
        Self::new(
            column.kind,
            NodeVariant::Field { position: column_index, name: column.name.clone() },
        )
    }

    /// Builds an operation that evaluates all of its `operands`, and so always fails if one of them does.
    pub fn eager(kind: Type, operands: Vec<Self>, run: impl EvaluateFn) -> Self {
        match operands.iter().find_map(Self::failure) {
            Some(error) => Self::new(kind, NodeVariant::Failed(error.clone())),
            None => Self::lazy(kind, operands, run),
        }
    }

    /// Builds an operation that may skip some `operands`. It is constant-folded if it reads no field.
    pub fn lazy(kind: Type, operands: Vec<Self>, run: impl EvaluateFn) -> Self {
        let variant =
            if operands.iter().all(|node| node.value().is_some() || node.failure().is_some()) {
                run(&operands, &[])
                    .map(Cow::into_owned)
                    .map_or_else(NodeVariant::Failed, NodeVariant::Constant)
            } else {
                NodeVariant::Operation { operands, run: Box::new(run) }
            };
        Self::new(kind, variant)
    }

    /// The value, if it is the same for every row.
    pub fn value(&self) -> Option<&Value> {
        match &self.variant {
            NodeVariant::Constant(value) | NodeVariant::Untyped { value, .. } => Some(value),
            _ => None,
        }
    }

    /// The column index, if the node is a plain field reference.
    pub fn column_index(&self) -> Option<usize> {
        match self.variant {
            NodeVariant::Field { position, .. } => Some(position),
            _ => None,
        }
    }

    /// Returns the column index of each field reference in the node, including duplicates.
    pub fn list_fields(&self) -> Vec<usize> {
        match &self.variant {
            NodeVariant::Operation { operands, .. } => {
                operands.iter().flat_map(Self::list_fields).collect()
            }
            _ => Vec::from_iter(self.column_index()),
        }
    }

    fn failure(&self) -> Option<&Error> {
        match &self.variant {
            NodeVariant::Failed(error) => Some(error),
            _ => None,
        }
    }

    pub fn into_result(self) -> Result<Self> {
        self.failure().cloned().map_or(Ok(self), Err)
    }

    pub fn is_untyped(&self) -> bool {
        matches!(self.variant, NodeVariant::Untyped { .. })
    }

    /// Whether the node is a parameter whose text is a decimal number but not a valid `i64`.
    pub fn is_decimal_parameter(&self) -> bool {
        let NodeVariant::Untyped { value: Value::Text(text), parameter: Some(_) } = &self.variant
        else {
            return false;
        };
        text.trim().parse::<i64>().is_err() && Value::parse(text, Type::Decimal).is_ok()
    }

    /// Coerces the node to the type `kind`. A node of type `Any` is unchanged, and is checked for each row.
    pub fn coerce_to(self, kind: Type) -> Result<Self> {
        if kind == Type::Any {
            return Ok(self);
        }
        if let NodeVariant::Untyped { value, .. } = &self.variant {
            let value = self.coerce_value(Cow::Borrowed(value), kind)?.into_owned();
            return Ok(Self { kind, zone: self.zone, variant: NodeVariant::Constant(value) });
        }
        if self.kind == kind || self.kind == Type::Any {
            return Ok(self);
        }
        if !types::can_widen(self.kind, kind) {
            return Err(types::build_type_mismatch_error(self.kind, kind));
        }
        let zone = self.zone;
        let widened = Self::eager(kind, vec![self], move |nodes, row| {
            nodes[0].coerce_value(nodes[0].evaluate(row)?, kind)
        });
        Ok(widened.with_zone(zone))
    }

    /// Coerces `value`, which this node produced, to the type `kind`.
    pub fn coerce_value<'a>(&self, value: Cow<'a, Value>, kind: Type) -> EvaluationResult<'a> {
        if value.is_null() || value.kind() == kind {
            return Ok(value);
        }
        let converted = match &self.variant {
            NodeVariant::Untyped { parameter: Some(name), .. } => {
                cast::convert(&value, kind, self.zone)
                    .map_err(|error| error.at(format_args!(":{name}")))
            }
            _ if self.is_untyped() || types::can_widen(value.kind(), kind) => {
                cast::convert(&value, kind, self.zone)
            }
            _ => Err(types::build_type_mismatch_error(value.kind(), kind)),
        };
        converted.map(Cow::Owned)
    }

    /// Evaluates the node for `row`. It is inlined because most operands are fields or constants, whose evaluation only
    /// takes a reference.
    #[inline(always)]
    pub fn evaluate<'a>(&'a self, row: &'a [Value]) -> EvaluationResult<'a> {
        if let NodeVariant::Field { position, name } = &self.variant
            && let Some(value) = row.get(*position)
            && value.kind() != self.kind
            && !(value.is_null() || self.kind == Type::Any)
        {
            return Err(field_type_error(name, value, self.kind));
        }
        self.evaluate_unchecked(row)
    }

    /// Like [`Self::evaluate`], but does not check a field's value against its column type. For callers that accept any
    /// type.
    #[inline(always)]
    pub fn evaluate_unchecked<'a>(&'a self, row: &'a [Value]) -> EvaluationResult<'a> {
        match &self.variant {
            NodeVariant::Constant(value) | NodeVariant::Untyped { value, .. } => {
                Ok(Cow::Borrowed(value))
            }
            NodeVariant::Field { position, name } => {
                row.get(*position).map(Cow::Borrowed).ok_or_else(|| missing_field_error(name))
            }
            NodeVariant::Operation { operands, run } => run(operands, row),
            NodeVariant::Failed(error) => Err(error.clone()),
        }
    }

    /// Evaluates the node as a boolean. Returns `None` for null.
    #[inline]
    pub fn evaluate_bool(&self, row: &[Value]) -> Result<Option<bool>> {
        match &*self.evaluate(row)? {
            Value::Null => Ok(None),
            Value::Bool(boolean) => Ok(Some(*boolean)),
            other => Err(types::build_type_mismatch_error(other.kind(), Type::Bool)),
        }
    }
}

#[cold]
fn field_type_error(name: &str, actual: &Value, kind: Type) -> Error {
    Error::item(format!("`{name}` holds {}, which is not a valid {kind}", actual.excerpt()))
}

#[cold]
fn missing_field_error(name: &str) -> Error {
    Error::item(format!("the row has no value for `{name}`"))
}
