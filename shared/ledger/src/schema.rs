//! The ledger's schema migrations.

use chunkline_core::error::{Class, Error, Result};
use chunkline_database::{Access, Database, Lock, TableName, arguments};

/// The version of the tables after every migration.
const LATEST_VERSION: i64 = 3;

/// The DDL of one dialect. A released migration is never edited; a change is a new one, for every dialect.
struct Migrations {
    dialect: &'static str,
    /// Creates the table that records the version, unless it exists.
    version_table: &'static str,
    scripts: [&'static str; LATEST_VERSION as usize],
    /// Creates the tables in the database of a sink that has a `url`.
    remote_script: &'static str,
}

macro_rules! include_migrations {
    ($($dialect:literal),*) => {
        &[$(Migrations {
            dialect: $dialect,
            version_table: include_str!(concat!("migrations/", $dialect, "/version.sql")),
            scripts: [
                include_str!(concat!("migrations/", $dialect, "/1.sql")),
                include_str!(concat!("migrations/", $dialect, "/2.sql")),
                include_str!(concat!("migrations/", $dialect, "/3.sql")),
            ],
            remote_script: include_str!(concat!("migrations/", $dialect, "/remote.sql")),
        }),*]
    };
}

const MIGRATIONS: &[Migrations] = include_migrations!("postgres", "mysql", "sqlite");

const SELECT_VERSION: &str = "SELECT id, version FROM chunkline_ledger";

/// Applies the pending migrations, and returns the ledger's id.
pub(crate) async fn migrate(database: &Database) -> Result<String> {
    database.check_ledger().await?;
    // An up-to-date ledger needs no lock and no privilege to create tables.
    match database.fetch::<(String, i64)>(SELECT_VERSION, &[]).await.as_deref() {
        Ok([(id, LATEST_VERSION)]) => return Ok(id.clone()),
        Err(error) if error.class() == Class::Transient => return Err(error.clone()),
        // Any permanent error other than a missing table recurs below.
        _ => {}
    }

    let mut transaction = database.begin(Lock::Exclusive("migrations")).await?;
    transaction.migrate(get_migrations(database)?.version_table).await.map_err(|error| {
        error.at("its tables are missing, outdated or inaccessible to this account, and cannot be created or migrated").with_code("ledger_migration_failed")
    })?;
    let version_row = transaction.fetch::<(String, i64)>(SELECT_VERSION, &[]).await?.pop();
    let (id, version) =
        version_row.unwrap_or_else(|| (format!("{:016x}", rand::random::<u64>()), 0));
    for migration in list_pending_migrations(database, version)? {
        transaction.migrate(migration).await?;
    }
    if version == 1 {
        crate::cursors::migrate_series(&mut transaction).await?;
    }
    let upsert = database.dialect().format_upsert_clause(&["id"], &["version"]);
    let sql = format!("INSERT INTO chunkline_ledger VALUES ($1, $2) {upsert}");
    transaction.execute(&sql, &arguments![&id, LATEST_VERSION]).await?;
    transaction.commit().await?;
    Ok(id)
}

/// Returns the ledger's id, or `None` if `database` has no ledger.
pub(crate) async fn find_ledger_id(database: &Database) -> Result<Option<String>> {
    let name = TableName::try_from("chunkline_ledger".to_owned()).map_err(Error::fatal)?;
    if database.acquire_connection(Access::Read).await?.describe_table(&name).await?.is_none() {
        return Ok(None);
    }
    let version_row = database.fetch::<(String, i64)>(SELECT_VERSION, &[]).await?.pop();
    let Some((id, version)) = version_row else { return Ok(None) };
    match list_pending_migrations(database, version)? {
        [] => Ok(Some(id)),
        _ => {
            Err(Error::fatal("its tables are of an older release; `chunkline runs` upgrades them"))
        }
    }
}

pub(crate) fn get_remote_script(database: &Database) -> Result<&'static str> {
    Ok(get_migrations(database)?.remote_script)
}

fn get_migrations(database: &Database) -> Result<&'static Migrations> {
    let dialect = database.dialect().name();
    let dialect_migrations = MIGRATIONS.iter().find(|migrations| migrations.dialect == dialect);
    dialect_migrations
        .ok_or_else(|| Error::fatal(format!("there are no migrations for the dialect {dialect}")))
}

fn list_pending_migrations(database: &Database, version: i64) -> Result<&'static [&'static str]> {
    get_migrations(database)?.scripts.get(version as usize..).ok_or_else(|| {
        Error::fatal(format!(
            "its tables are at version {version}, and this release supports up to version {LATEST_VERSION}; upgrade Chunkline"
        )).with_code("ledger_version_unsupported")
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use itertools::Itertools;

    use super::*;

    /// Returns the words of each statement of `script`, without the syntax that differs between dialects.
    fn normalize_script(script: &str) -> Vec<Vec<String>> {
        let script = script.lines().filter(|line| !line.trim_start().starts_with("--")).join(" ");
        let normalize_word = |word: &str| match word {
            "LONGTEXT" | "VARCHAR" => Some("TEXT".to_owned()),
            "{bytes}" | "BYTEA" | "LONGBLOB" | "VARBINARY" => Some("BLOB".to_owned()),
            "" | "255" | "1000" | "{table_options}" => None,
            _ => Some(word.to_owned()),
        };
        let normalize_statement = |statement: &str| {
            // MySQL has no partial index.
            let words = statement.split([' ', ',', '(', ')']).take_while(|word| *word != "WHERE");
            words.filter_map(normalize_word).collect()
        };
        // Only PostgreSQL has a storage setting for a column.
        let statements = script.split_terminator(';').filter(|sql| !sql.contains("SET STORAGE"));
        statements.map(normalize_statement).collect()
    }

    #[test]
    fn every_ledger_backend_has_migrations() {
        let implements_ledger = |directory: &Path| {
            let files = directory.read_dir().into_iter().flatten();
            let mut sources = files.flat_map(|file| fs::read_to_string(file.unwrap().path()));
            sources.any(|source| source.contains("impl LedgerBackend for"))
        };
        let backends = Path::new(env!("CARGO_MANIFEST_DIR")).join("../database/src/backends");
        let entries = backends.read_dir().unwrap().map(Result::unwrap);
        let expected = entries
            .filter(|entry| implements_ledger(&entry.path()))
            .map(|entry| entry.file_name().into_string().unwrap());
        assert_eq!(
            MIGRATIONS.iter().map(|migrations| migrations.dialect).sorted().collect_vec(),
            expected.sorted().collect_vec(),
            "MIGRATIONS must list each directory of `backends` that implements LedgerBackend"
        );
    }

    #[test]
    fn every_dialect_declares_the_same_tables_columns_and_indexes() {
        let normalize_all = |migrations: &Migrations| {
            let scripts = [migrations.version_table, migrations.remote_script]
                .into_iter()
                .chain(migrations.scripts);
            scripts.flat_map(normalize_script).collect_vec()
        };
        let expected = normalize_all(&MIGRATIONS[0]);
        assert!(expected.iter().any(|words| words[2] == "chunkline_completions"));
        for migrations in &MIGRATIONS[1..] {
            for (actual, expected) in normalize_all(migrations).iter().zip_eq(&expected) {
                assert_eq!(actual, expected, "{}", migrations.dialect);
            }
        }
    }
}
