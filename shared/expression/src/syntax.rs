//! Parses text to a syntax tree of bounded size, and matches patterns in that tree.

use std::fmt::Display;

use chunkline_core::error::{Error, Result};
use sqlparser::ast::{
    self, CastKind, DataType, DateTimeField, Expr, FunctionArg, FunctionArgExpr, FunctionArguments,
};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

/// The maximum nesting depth. Compilation and evaluation are recursive, and this depth fits a 2 MiB stack even in a
/// debug build.
pub const MAX_DEPTH: usize = 100;

/// Large enough for a long `IN` list. A token limit is needed because the parser builds `a+a+a+…` iteratively, which
/// bypasses its recursion limit, and dropping that tree is recursive.
const MAX_TOKENS: usize = 10_000;

pub fn parse(text: &str) -> Result<Expr> {
    let dialect = PostgreSqlDialect {};
    let mut tokens = Tokenizer::new(&dialect, text)
        .tokenize_with_location()
        .map_err(|error| convert_parser_error(error.into()))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    if tokens.len() > MAX_TOKENS {
        return Err(Error::fatal(format!(
            "the expression has more than {MAX_TOKENS} tokens; split it"
        )));
    }
    quote_field_names(&mut tokens);

    let mut parser =
        Parser::new(&dialect).with_recursion_limit(MAX_DEPTH).with_tokens_with_locations(tokens);
    let expression = parser.parse_expr().map_err(convert_parser_error)?;
    match parser.next_token() {
        TokenWithSpan { token: Token::EOF, .. } => Ok(expression),
        trailing_token => {
            parser.expected("an operator or the end", trailing_token).map_err(convert_parser_error)
        }
    }
}

/// Quotes `EXISTS`, `INTERVAL`, `TRIM` and `USER` where they are field names, because the parser would read them as
/// keywords. It already accepts most other keywords as field names where that is unambiguous.
fn quote_field_names(tokens: &mut [TokenWithSpan]) {
    use Keyword::{AS, EXISTS, INTERVAL, TRIM, USER};
    for index in 0..tokens.len() {
        let is_type_or_parameter = index > 0
            && match &tokens[index - 1].token {
                Token::Word(word) => word.keyword == AS,
                previous_token => matches!(previous_token, Token::DoubleColon | Token::Colon),
            };
        let has_operand = tokens.get(index + 1).is_some_and(|next| {
            matches!(next.token, Token::SingleQuotedString(_) | Token::Colon | Token::LParen)
        });
        if let Token::Word(word) = &mut tokens[index].token
            && matches!(word.keyword, EXISTS | INTERVAL | TRIM | USER)
            && !(is_type_or_parameter || has_operand)
        {
            (word.keyword, word.quote_style) = (Keyword::NoKeyword, Some('"'));
        }
    }
}

/// An interval's text, and its unit if that is written outside the quotes.
pub type IntervalSyntax<'a> = (&'a Expr, Option<&'a DateTimeField>);

pub fn as_interval(syntax: &Expr) -> Option<IntervalSyntax<'_>> {
    match syntax {
        Expr::Nested(inner) => as_interval(inner),
        Expr::Interval(ast::Interval {
            value,
            leading_field,
            leading_precision: None,
            last_field: None,
            fractional_seconds_precision: None,
        }) => Some((value, leading_field.as_ref())),
        Expr::Cast {
            kind: CastKind::Cast | CastKind::DoubleColon,
            expr,
            data_type: DataType::Interval { fields: None, precision: None },
            format: None,
        } => Some((expr, None)),
        _ => None,
    }
}

/// Returns `None` if the call has anything but positional arguments, such as `DISTINCT` or `OVER`.
pub fn get_positional_arguments(function: &ast::Function) -> Option<Vec<&Expr>> {
    let ast::Function {
        parameters: FunctionArguments::None,
        filter: None,
        null_treatment: None,
        over: None,
        ..
    } = function
    else {
        return None;
    };
    match &function.args {
        _ if !function.within_group.is_empty() => None,
        FunctionArguments::None => Some(Vec::new()),
        FunctionArguments::List(list)
            if list.duplicate_treatment.is_none() && list.clauses.is_empty() =>
        {
            let positional = list.args.iter().map(|argument| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Some(argument),
                _ => None,
            });
            positional.collect()
        }
        _ => None,
    }
}

pub fn build_depth_limit_error() -> Error {
    Error::fatal(format!(
        "the expression nests or chains more than {MAX_DEPTH} operations; \
         split it, or use IN for a list of values"
    ))
}

pub fn build_unsupported_error(construct: impl Display) -> Error {
    Error::fatal(format!("{construct} is not supported in an expression"))
}

fn convert_parser_error(error: ParserError) -> Error {
    match error {
        ParserError::RecursionLimitExceeded => build_depth_limit_error(),
        ParserError::TokenizerError(cause) | ParserError::ParserError(cause) => {
            Error::fatal(format!("not an SQL expression: {cause}"))
        }
    }
}
