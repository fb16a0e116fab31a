//! The statements of a `sql` step.

use std::collections::HashSet;

use chunkline_core::error::{Error, Result};
use chunkline_core::params::Params;
use sqlparser::tokenizer::Token;

use crate::query::{Query, tokenize};
use crate::{Connection, Dialect, TableName, Transaction};

/// The code of the error for a write that the database could not roll back.
pub const WRITE_NOT_ROLLED_BACK_CODE: &str = "write_not_rolled_back";

pub struct Task(pub(crate) Vec<Statement>);

pub(crate) struct Statement {
    pub query: Query,
    /// The statement's command in upper case: its first word, or the keyword that follows a WITH clause.
    verb: String,
    /// Every keyword and identifier of the statement, in upper case.
    pub all_words: HashSet<String>,
}

const DML_VERBS: &[&str] = &["INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE"];

impl Task {
    pub fn parse(sql: &str, params: &Params, dialect: &dyn Dialect) -> Result<Self> {
        let (tokens, get_offset) = tokenize(sql, dialect)?;
        let (mut statements, mut scanner, mut span) =
            (Vec::new(), StatementKeywords::default(), None);
        let mut tokens = tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_)));
        loop {
            let token = tokens.next();
            if let Some(token) = token.filter(|token| !scanner.is_ended_by(&token.token)) {
                scanner.push(&token.token);
                span = Some(span.map_or(token.span, |span| token.span.union(&span)));
                continue;
            }
            if let Some(span) = span.take() {
                let text = &sql[get_offset(span.start)..get_offset(span.end)];
                let statement = std::mem::take(&mut scanner).into_statement(text, params, dialect);
                statements.push(
                    statement.map_err(|error| add_statement_context(statements.len(), error))?,
                );
            }
            if token.is_none() {
                break;
            }
        }
        if statements.is_empty() {
            return Err(Error::fatal("there is no statement"));
        }
        Ok(Self(statements))
    }

    /// Whether a statement may remove or change rows of `table`, by naming it or by running a routine.
    pub fn may_remove_rows(&self, table: &TableName) -> bool {
        self.0.iter().any(|Statement { verb, all_words, .. }| {
            let names_table = all_words.contains(&table.name.to_uppercase());
            match verb.as_str() {
                "CALL" | "DO" | "SELECT" => true,
                "INSERT" | "CREATE" | "ANALYZE" => names_table && all_words.contains("DELETE"),
                _ => names_table,
            }
        })
    }

    pub fn uses_temporary_tables(&self) -> bool {
        self.0.iter().any(|statement| statement.all_words.contains("TEMPORARY"))
    }

    pub fn may_change_schema(&self) -> bool {
        let preserves_schema =
            |verb| DML_VERBS.contains(&verb) || matches!(verb, "TRUNCATE" | "ANALYZE");
        !self.0.iter().all(|statement| preserves_schema(statement.verb.as_str()))
    }
}

fn add_statement_context(index: usize, error: Error) -> Error {
    error.escalate_to_fatal().at(format!("statement {}", index + 1))
}

/// A statement's unquoted words in upper case, excluding those in parentheses. A `;` is kept, and any other token is
/// stored as an empty string.
#[derive(Default)]
struct StatementKeywords {
    words: Vec<String>,
    all_words: HashSet<String>,
    paren_depth: usize,
}

impl StatementKeywords {
    fn push(&mut self, token: &Token) {
        if let Token::Word(word) = token {
            self.all_words.insert(word.value.to_uppercase());
        }
        match token {
            Token::LParen => self.paren_depth += 1,
            Token::RParen => self.paren_depth = self.paren_depth.saturating_sub(1),
            _ if self.paren_depth > 0 => {}
            Token::Word(word) if word.quote_style.is_none() => {
                self.words.push(word.value.to_uppercase())
            }
            Token::SemiColon => self.words.push(";".to_owned()),
            _ => self.words.push(String::new()),
        }
    }

    fn words(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }

    /// Whether `token` ends the statement. In a SQLite trigger or a PostgreSQL function, only the `;` after the body's
    /// END does.
    fn is_ended_by(&self, token: &Token) -> bool {
        if *token != Token::SemiColon || self.paren_depth > 0 {
            return false;
        }
        let words = self.words();
        let has_body = match words[..] {
            ["CREATE", "TRIGGER", ..] | ["CREATE", _, "TRIGGER", ..] => {
                words.contains(&"BEGIN") && !words.contains(&"EXECUTE")
            }
            ["CREATE", ..] => words.windows(2).any(|pair| pair == ["BEGIN", "ATOMIC"]),
            _ => false,
        };
        !has_body || matches!(words[..], [.., ";" | "ATOMIC", "END"])
    }

    fn into_statement(
        self,
        text: &str,
        params: &Params,
        dialect: &dyn Dialect,
    ) -> Result<Statement> {
        let words = self.words();
        if let Some(keywords) = find_non_transactional_part(&words) {
            return Err(Error::fatal(format!(
                "{keywords} is not allowed in a task, which runs in one transaction with the step's completion"
            )).with_code("task_statement_not_transactional"));
        }
        let verb = match &words[..] {
            ["WITH", rest @ ..] => {
                rest.iter().find(|word| DML_VERBS.contains(word) || **word == "SELECT")
            }
            _ => words.first(),
        };
        let verb = verb.copied().unwrap_or_default().to_owned();
        dialect.check_task_statement(&words, &verb)?;
        Ok(Statement {
            all_words: self.all_words.clone(),
            query: Query::parse(text, params, dialect)?,
            verb,
        })
    }
}

/// Returns the keywords in `words` that would end a transaction or cannot take effect in one, if there are any.
fn find_non_transactional_part(words: &[&str]) -> Option<String> {
    let keyword_count = match words {
        ["ROLLBACK", rest @ ..] if rest.contains(&"TO") => return None,
        ["BEGIN" | "START" | "COMMIT" | "END" | "ROLLBACK" | "ABORT", ..]
        | ["VACUUM" | "ATTACH" | "DETACH" | "DISCARD", ..] => 1,
        ["PREPARE", "TRANSACTION", ..]
        | ["ALTER", "SYSTEM", ..]
        | ["CREATE" | "DROP", "DATABASE" | "TABLESPACE", ..]
        | ["PRAGMA", "FOREIGN_KEYS" | "JOURNAL_MODE", ..] => 2,
        ["CREATE" | "DROP" | "REINDEX" | "ALTER", ..] => {
            return words.contains(&"CONCURRENTLY").then(|| "CONCURRENTLY".to_owned());
        }
        ["COPY", ..] => {
            let stream = words.iter().find(|word| matches!(**word, "STDIN" | "STDOUT"));
            return stream.map(|stream| format!("COPY with {stream}"));
        }
        _ => return None,
    };
    Some(words[..keyword_count].join(" "))
}

impl Connection {
    /// Rejects `task` if the session lacks the job's time zone, or if one of its statements could not be rolled back.
    pub async fn check_task(&mut self, task: &Task) -> Result<()> {
        self.check_time_zone()?;
        let url = self.get_url();
        for (index, statement) in task.0.iter().enumerate() {
            let check_result = url.writer()?.check_task_query(self, &statement.query).await;
            check_result.map_err(|error| add_statement_context(index, error))?;
        }
        Ok(())
    }

    /// Whether the database has a table whose changes survive a rollback, or may have one that the account cannot see.
    pub async fn may_have_non_transactional_tables(&mut self) -> Result<bool> {
        self.get_url().writer()?.may_have_non_transactional_tables(self).await
    }
}

impl Transaction {
    /// Returns how many rows the statements inserted, updated or deleted.
    pub async fn run_task(&mut self, task: &Task) -> Result<u64> {
        self.check_task(task).await?;
        // Such a task may leave settings and temporary tables behind, so the session is closed instead of being reused.
        if task.may_change_schema() {
            self.unfinished_count += 1;
        }
        let (url, mut changed_count) = (self.get_url(), 0);
        for (index, Statement { verb, .. }) in task.0.iter().enumerate() {
            let row_count = url.writer()?.run_task_statement(self, task, index).await;
            let row_count = row_count.map_err(|error| add_statement_context(index, error))?;
            if DML_VERBS.contains(&verb.as_str()) {
                changed_count += row_count;
            }
        }
        let end_result = url.writer()?.end_task(self).await;
        end_result.map_err(|error| add_statement_context(task.0.len() - 1, error))?;
        Ok(changed_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backends::{Mysql, Postgres, Sqlite};

    fn parse_task(sql: &str, dialect: &dyn Dialect) -> Result<Task> {
        Task::parse(sql, &Params::new(), dialect)
    }

    #[test]
    fn only_top_level_semicolons_split_statements() {
        let postgres = [
            "SELECT ';', \";\", E'\\';' /* ; */ -- ;\n, 1",
            "DO $body$ BEGIN PERFORM 1; COMMIT; END $body$",
            "CREATE RULE r AS ON INSERT TO t DO (DELETE FROM a; DELETE FROM b)",
            "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; SELECT 2; END",
            "CREATE TRIGGER t BEFORE UPDATE OF begin ON a EXECUTE FUNCTION f()",
            "ROLLBACK TO SAVEPOINT s",
            "REFRESH MATERIALIZED VIEW CONCURRENTLY v",
        ];
        let sqlite = [
            "CREATE TEMP TRIGGER t AFTER INSERT ON a BEGIN UPDATE b SET n = CASE WHEN 1 THEN 2 END; DELETE FROM c; END",
            "SELECT [a;b], `c;d`, '날;'",
        ];
        for (dialect, statements) in
            [(&Postgres as &dyn Dialect, &postgres[..]), (&Sqlite, &sqlite)]
        {
            let task =
                parse_task(&format!(";{};; -- end", statements.join(";\n")), dialect).unwrap();
            let actual = task
                .0
                .iter()
                .map(|statement| statement.query.substitute_parameters(|_| String::new()));
            assert_eq!(Vec::from_iter(actual), statements);
        }
    }

    #[test]
    fn non_transactional_statements_are_rejected() {
        for statement in [
            "commit",
            "/* c */ END",
            "ROLLBACK AND CHAIN",
            "BEGIN",
            "VACUUM t",
            "PREPARE TRANSACTION 'x'",
            "CREATE UNIQUE INDEX CONCURRENTLY i ON t (a)",
            "COPY t FROM stdin",
            "PRAGMA foreign_keys = off",
        ] {
            let error =
                parse_task(&format!("DELETE FROM t; {statement}"), &Postgres).err().unwrap();
            let error = error.to_string();
            assert!(
                error.starts_with("statement 2: ")
                    && error.contains("[task_statement_not_transactional]"),
                "{error}"
            );
        }
        for statement in
            ["TRUNCATE t", "CREATE TABLE t (n INT)", "CALL p()", "SET @@autocommit = 1"]
        {
            let error = parse_task(statement, &Mysql).err().unwrap().to_string();
            assert!(error.contains("MySQL may commit"), "{error}");
        }
        assert!(parse_task("SET @n = 1; CREATE TEMPORARY TABLE t (n INT)", &Mysql).is_ok());
        assert!(parse_task(" ; -- nothing", &Sqlite).is_err());
    }

    #[test]
    fn only_dml_is_known_to_preserve_the_schema() {
        let may_change_schema = |sql| parse_task(sql, &Postgres).unwrap().may_change_schema();
        assert!(!may_change_schema(
            "TRUNCATE a; WITH n AS (SELECT 1) INSERT INTO a SELECT * FROM n; ANALYZE a"
        ));
        assert!(may_change_schema("DELETE FROM a; CREATE TABLE b (n int)"));
        assert!(may_change_schema("WITH n AS (DELETE FROM a RETURNING *) SELECT * INTO b FROM n"));
        assert!(may_change_schema("CALL make_tables()"));
    }
}
