//! A user's SQL, and the `:name` parameters in it.

use chunkline_core::error::{Error, Result};
use chunkline_core::params::{Params, build_unknown_parameter_error};
use itertools::Itertools;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use crate::Dialect;

/// A user's query, split at its parameters.
pub(crate) struct Query {
    /// The SQL before each parameter, followed by the SQL after the last parameter.
    segments: Vec<String>,
    pub values: Vec<String>,
}

/// The tokens of a user's SQL, and a function from their locations to byte offsets.
pub(crate) fn tokenize<'a>(
    sql: &'a str,
    dialect: &dyn Dialect,
) -> Result<(Vec<TokenWithSpan>, impl Fn(Location) -> usize + use<'a>)> {
    let tokenizer = Tokenizer::new(dialect.grammar(), sql);
    let tokens = tokenizer.with_unescape(false).tokenize_with_location().map_err(Error::fatal)?;
    let line_offsets = sql
        .split_inclusive('\n')
        .scan(0, |end, line| Some(std::mem::replace(end, *end + line.len())));
    let line_offsets = line_offsets.collect_vec();
    let get_offset = move |location: Location| {
        let start = line_offsets.get(location.line as usize - 1).copied().unwrap_or(sql.len());
        start
            + sql[start..]
                .chars()
                .take(location.column as usize - 1)
                .map(char::len_utf8)
                .sum::<usize>()
    };
    Ok((tokens, get_offset))
}

impl Query {
    pub fn parse(sql: &str, params: &Params, dialect: &dyn Dialect) -> Result<Self> {
        let (tokens, get_offset) = tokenize(sql, dialect)?;
        let (mut segments, mut values, mut consumed_bytes, mut bracket_depth) =
            (Vec::new(), Vec::new(), 0, 0);
        for (token, next) in tokens.iter().tuple_windows() {
            match (&token.token, &next.token) {
                (Token::LBracket, _) => bracket_depth += 1,
                (Token::RBracket, _) => bracket_depth -= 1,
                (Token::Colon, Token::Word(word)) => match params.get(&word.value) {
                    Some(value) => {
                        segments.push(sql[consumed_bytes..get_offset(token.span.start)].to_owned());
                        values.push(value.clone());
                        consumed_bytes = get_offset(next.span.end);
                    }
                    // An array's slice, as in `tags[1:n]`.
                    None if bracket_depth > 0 => {}
                    None => return Err(build_unknown_parameter_error(&word.value, params)),
                },
                _ => {}
            }
        }
        let last_token = tokens
            .iter()
            .rfind(|token| !matches!(token.token, Token::Whitespace(_) | Token::SemiColon));
        segments.push(
            sql[consumed_bytes..last_token.map_or(0, |last_token| get_offset(last_token.span.end))]
                .to_owned(),
        );
        Ok(Self { segments, values })
    }

    /// Returns the SQL with the nth parameter, counted from 1, replaced by `format_parameter(n)`.
    pub fn substitute_parameters(&self, format_parameter: impl Fn(usize) -> String) -> String {
        let parameters = (1..=self.values.len()).map(format_parameter);
        self.segments.iter().cloned().interleave(parameters).join("")
    }

    /// Like [`Self::substitute_parameters`], but in parentheses for use as a subquery.
    pub fn format_subquery(&self, format_parameter: impl Fn(usize) -> String) -> String {
        format!("({})", self.substitute_parameters(format_parameter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backends::Postgres;

    #[test]
    fn only_parameters_are_substituted() {
        let params = Params::from([("a".to_owned(), "x'; --".to_owned())]);
        let sql = "SELECT ':a', E'\\':a', $$:a$$, '날'::text, t[1:n] -- :a\r\nFROM t WHERE k > :a; -- end";
        let query = Query::parse(sql, &params, &Postgres).unwrap();
        assert_eq!(
            query.format_subquery(|number| format!("${number}")),
            "(SELECT ':a', E'\\':a', $$:a$$, '날'::text, t[1:n] -- :a\r\nFROM t WHERE k > $1)"
        );
        assert_eq!(query.values, ["x'; --"]);
    }
}
