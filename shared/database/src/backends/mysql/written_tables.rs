//! Finding the tables that a statement writes to, also through views, triggers and stored routines.

use std::collections::HashSet;

use chunkline_core::error::Result;
use itertools::Itertools;
use sqlparser::tokenizer::Token;

use super::dialect::Mysql;
use super::schema::create_engine_error;
use crate::query::tokenize;
use crate::{Connection, TableName, arguments};

const MODIFIERS: [&str; 6] =
    ["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "IGNORE", "QUICK", "INTO"];

/// A table that a statement writes to, or a routine that it calls.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Reference {
    /// A table and the event that fires its triggers, or `None` if several may fire.
    Table(TableName, Option<&'static str>),
    Routine(TableName),
}

/// Rejects `sql` if it would write to a table whose changes cannot be rolled back.
pub async fn check_statement_engines(connection: &mut Connection, sql: &str) -> Result<()> {
    check_references(connection, list_references(&split_terms(sql)?, None)).await
}

/// Rejects the table `name` if one of its triggers writes to a table whose changes cannot be rolled back.
pub(super) async fn check_trigger_engines(
    connection: &mut Connection,
    name: &TableName,
) -> Result<()> {
    check_references(connection, vec![Reference::Table(name.clone(), None)]).await
}

async fn check_references(connection: &mut Connection, mut pending: Vec<Reference>) -> Result<()> {
    let mut visited = Vec::new();
    while let Some(reference) = pending.pop() {
        if visited.contains(&reference) {
            continue;
        }
        let (sql, name, event) = match &reference {
            Reference::Table(name, event) => (TABLE_DEFINITIONS_QUERY, name, *event),
            Reference::Routine(name) => (ROUTINE_DEFINITIONS_QUERY, name, None),
        };
        let arguments = arguments![name.schema.as_ref(), &name.name, event];
        for (kind, schema, definition) in
            connection.fetch::<(String, String, Option<String>)>(sql, &arguments).await?
        {
            let definition = definition.unwrap_or_default();
            // A definition that cannot be tokenized is treated as referencing no tables.
            let terms = split_terms(&definition).unwrap_or_default();
            match kind.as_str() {
                "engine" => {
                    return Err(create_engine_error(&format!("the {definition} table `{name}`")));
                }
                "view" => {
                    let from_index = terms
                        .iter()
                        .position(|term| term.is_keyword("FROM"))
                        .map_or(0, |index| index + 1);
                    let tables = list_tables(&terms[from_index..], Some(&schema)).into_iter();
                    pending.extend(tables.map(|(table, _)| Reference::Table(table, event)));
                }
                _ => pending.extend(list_references(&terms, Some(&schema))),
            }
        }
        visited.push(reference);
    }
    Ok(())
}

const TABLE_DEFINITIONS_QUERY: &str = "
    SELECT 'engine', CAST(table_schema AS CHAR), CAST(engine AS CHAR) FROM information_schema.tables
    WHERE table_schema = coalesce($1, database()) AND table_name = $2
      AND engine IN (SELECT engine FROM information_schema.engines WHERE transactions <> 'YES')
    UNION ALL
    SELECT 'view', CAST(table_schema AS CHAR), CAST(view_definition AS CHAR) FROM information_schema.views
    WHERE table_schema = coalesce($1, database()) AND table_name = $2
    UNION ALL
    SELECT 'body', CAST(trigger_schema AS CHAR), CAST(action_statement AS CHAR) FROM information_schema.triggers
    WHERE event_object_schema = coalesce($1, database()) AND event_object_table = $2
      AND ($3 IS NULL OR event_manipulation = $3)";

const ROUTINE_DEFINITIONS_QUERY: &str = "
    SELECT 'body', CAST(routine_schema AS CHAR), CAST(routine_definition AS CHAR) FROM information_schema.routines
    WHERE routine_schema = coalesce($1, database()) AND routine_name = $2";

/// A token, or the words of a dotted name.
#[derive(Debug)]
enum Term {
    Name { parts: Vec<String>, is_quoted: bool },
    Other(Token),
}

impl Term {
    fn is_keyword(&self, keyword: &str) -> bool {
        matches!(self, Self::Name { parts, is_quoted: false } if parts.len() == 1 && parts[0].eq_ignore_ascii_case(keyword))
    }

    fn is_any_keyword(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is_keyword(keyword))
    }

    fn is_token(&self, token: &Token) -> bool {
        matches!(self, Self::Other(other) if other == token)
    }

    fn get_parts(&self) -> &[String] {
        match self {
            Self::Name { parts, .. } => parts,
            Self::Other(_) => &[],
        }
    }

    fn to_table_name(&self, default_schema: Option<&str>) -> Option<TableName> {
        let mut parts = self.get_parts().iter().rev().cloned();
        Some(TableName {
            name: parts.next()?,
            schema: parts.next().or(default_schema.map(str::to_owned)),
        })
    }
}

fn split_terms(sql: &str) -> Result<Vec<Term>> {
    let mut terms = Vec::new();
    for token in tokenize(sql, &Mysql)?.0 {
        match (token.token, &mut terms[..]) {
            (Token::Whitespace(_), _) => {}
            (Token::Word(word), [.., Term::Name { parts, .. }, Term::Other(Token::Period)]) => {
                parts.push(word.value);
                terms.pop();
            }
            (Token::Word(word), _) => {
                terms.push(Term::Name {
                    is_quoted: word.quote_style.is_some(),
                    parts: vec![word.value],
                });
            }
            (token, _) => terms.push(Term::Other(token)),
        }
    }
    Ok(terms)
}

/// Returns the tables that the statements in `terms` write to and the routines that they call. It scans tokens, because
/// sqlparser cannot parse the body of a trigger.
fn list_references(terms: &[Term], schema: Option<&str>) -> Vec<Reference> {
    let mut references = Vec::new();
    for statement in terms.split(|term| term.is_token(&Token::SemiColon)) {
        for (index, term) in statement.iter().enumerate() {
            let rest = &statement[index + 1..];
            let follows_keyword =
                |keywords| index > 0 && statement[index - 1].is_any_keyword(keywords);
            // INSERT and REPLACE are also string functions.
            if follows_keyword(&["CALL"])
                || rest.first().is_some_and(|next| next.is_token(&Token::LParen))
                    && !term.is_keyword("UPDATE")
            {
                references.extend(term.to_table_name(schema).map(Reference::Routine));
                continue;
            }
            let rest =
                &rest[rest.iter().take_while(|term| term.is_any_keyword(&MODIFIERS)).count()..];
            let (tables, event) = if term.is_any_keyword(&["INSERT", "REPLACE"]) {
                let is_plain_insert = term.is_keyword("INSERT")
                    && !rest.iter().any(|term| term.is_keyword("DUPLICATE"));
                let table = rest.first().and_then(|name| name.to_table_name(schema));
                (Vec::from_iter(table), is_plain_insert.then_some("INSERT"))
            } else if term.is_keyword("UPDATE") && !follows_keyword(&["KEY", "FOR", "ON"]) {
                (list_updated_tables(rest, schema), Some("UPDATE"))
            } else if term.is_keyword("DELETE") && !follows_keyword(&["ON"]) {
                (list_deleted_tables(rest, schema), Some("DELETE"))
            } else {
                continue;
            };
            references.extend(tables.into_iter().map(|table| Reference::Table(table, event)));
        }
    }
    references
}

/// Returns the tables that an UPDATE writes to, given the `terms` after that keyword. A column without a qualifier may
/// belong to any table of a join.
fn list_updated_tables(terms: &[Term], schema: Option<&str>) -> Vec<TableName> {
    let terms = remove_subqueries(terms);
    let set_index = terms.iter().position(|term| term.is_keyword("SET")).unwrap_or_default();
    let assignments =
        terms[set_index..].iter().take_while(|term| !term.is_keyword("WHERE")).tuple_windows();
    let qualifiers = assignments
        .filter(|(before, _, after)| {
            (before.is_keyword("SET") || before.is_token(&Token::Comma))
                && after.is_token(&Token::Eq)
        })
        .map(|(_, column, _): (_, &&Term, _)| column.get_parts().iter().nth_back(1));
    let aliases: Option<HashSet<&String>> = qualifiers.collect();
    let tables = list_tables(terms[..set_index].iter().copied(), schema).into_iter();
    let is_assigned =
        |alias: &String| aliases.as_ref().is_none_or(|aliases| aliases.contains(alias));
    tables.filter(|(_, alias)| is_assigned(alias)).map(|(table, _)| table).collect()
}

/// Returns the tables that a DELETE writes to, given the `terms` after that keyword: `FROM table`, `targets FROM
/// tables` or `FROM targets USING tables`.
fn list_deleted_tables(terms: &[Term], schema: Option<&str>) -> Vec<TableName> {
    let start = usize::from(terms.first().is_some_and(|term| term.is_keyword("FROM")));
    let separator =
        terms[start..].iter().position(|term| term.is_any_keyword(&["FROM", "USING", "WHERE"]));
    let (targets, rest) = terms[start..].split_at(separator.unwrap_or(terms.len() - start));
    let targets = list_tables(targets, schema).into_iter().map(|(table, _)| table);
    let tables = match rest {
        [separator, tables @ ..] if !separator.is_keyword("WHERE") => list_tables(tables, schema),
        _ => Vec::new(),
    };
    let resolve_alias = |target: TableName| {
        let table = tables.iter().find(|(_, alias)| *alias == target.name);
        table.map_or(target, |(table, _)| table.clone())
    };
    targets.map(resolve_alias).collect()
}

/// Returns each table in a list of table references, with its alias or else its name.
fn list_tables<'a>(
    terms: impl IntoIterator<Item = &'a Term>,
    schema: Option<&str>,
) -> Vec<(TableName, String)> {
    const JOINS: [&str; 2] = ["JOIN", "STRAIGHT_JOIN"];
    const KEYWORDS_AFTER_TABLE: [&str; 11] = [
        "ON",
        "USING",
        "INNER",
        "CROSS",
        "LEFT",
        "RIGHT",
        "NATURAL",
        "PARTITION",
        "USE",
        "FORCE",
        "IGNORE",
    ];
    let terms = remove_subqueries(terms);
    let end = terms
        .iter()
        .position(|term| term.is_any_keyword(&["WHERE", "ORDER", "LIMIT"]))
        .unwrap_or(terms.len());
    let references =
        terms[..end].split(|term| term.is_token(&Token::Comma) || term.is_any_keyword(&JOINS));
    let parse_reference = |reference: &[&Term]| {
        let mut names = reference
            .iter()
            .filter(|term| !term.is_token(&Token::LParen) && !term.is_keyword("AS"));
        let table = names.next()?.to_table_name(schema)?;
        let alias = names.next().filter(|term| !term.is_any_keyword(&KEYWORDS_AFTER_TABLE));
        let alias =
            alias.and_then(|alias| alias.get_parts().first()).unwrap_or(&table.name).clone();
        Some((table, alias))
    };
    references.filter_map(parse_reference).collect()
}

/// Returns `terms` with the contents of each subquery removed. Its parentheses are kept.
fn remove_subqueries<'a>(terms: impl IntoIterator<Item = &'a Term>) -> Vec<&'a Term> {
    let (mut outer_terms, mut depth) = (Vec::<&Term>::new(), 0);
    for term in terms {
        if depth > 0 {
            depth +=
                i32::from(term.is_token(&Token::LParen)) - i32::from(term.is_token(&Token::RParen));
        } else if term.is_any_keyword(&["SELECT", "WITH"])
            && outer_terms.last().is_some_and(|last| last.is_token(&Token::LParen))
        {
            depth = 1;
        }
        if depth == 0 {
            outer_terms.push(term);
        }
    }
    outer_terms
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_written_tables_are_listed() {
        for (sql, expected) in [
            (
                "INSERT IGNORE INTO s.`a` (n) SELECT replace(n, 1, 2) FROM b ON DUPLICATE KEY UPDATE n = 1",
                "s.a",
            ),
            ("REPLACE a SET n = 1", "a"),
            ("UPDATE a SET n = (SELECT n FROM b FOR UPDATE), m = 2", "a"),
            ("UPDATE a AS x JOIN b y ON x.n = y.n, (SELECT n FROM c, d) e SET y.n = x.n", "b"),
            ("UPDATE a JOIN b USING (n) SET m = 1", "a b"),
            ("DELETE FROM a WHERE n IN (SELECT n FROM b)", "a"),
            ("DELETE x FROM a x LEFT JOIN b ON true", "a"),
            ("DELETE FROM y USING a JOIN b AS y", "b"),
            ("BEGIN IF true THEN DELETE FROM a; END IF; UPDATE b SET n = 1; END", "a b"),
        ] {
            let references = list_references(&split_terms(sql).unwrap(), None);
            let mut tables = references.iter().filter_map(|reference| match reference {
                Reference::Table(table, _) => Some(table),
                Reference::Routine(_) => None,
            });
            assert_eq!(tables.join(" "), expected, "{sql}");
        }
    }
}
