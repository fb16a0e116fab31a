//! `mode = "replace"` and `delete_missing`, which change the table in one transaction when the step ends.

use async_trait::async_trait;
use chunkline_connector::sink::{
    Commit, Publication, PublishContext, Publisher, Setup, SinkBatch, UnwrittenItems,
};
use chunkline_connector::source::{Incremental, Source};
use chunkline_core::error::{Error, Result};
use chunkline_core::params::Params;
use chunkline_database::{Connection, RowScope};
use chunkline_job::Spanned;
use chunkline_ledger::ScopeEvent;

use super::settings::{SinkMode, SinkSettings};
use super::{SinkTable, SqlSink};

pub(super) struct PublishSettings {
    /// `false` for `delete_missing`.
    pub is_replace: bool,
    pub(super) condition: Option<Spanned<String>>,
    pub(super) params: Params,
    pub(super) allows_empty: bool,
    pub(super) is_incremental: bool,
    /// Whether the source's keys are values of its columns, so that they can be converted to the sink's keys.
    pub(super) has_sql_source: bool,
}

impl PublishSettings {
    /// Returns `None` if the sink publishes nothing.
    pub fn new(options: &SinkSettings, setup: &Setup<'_>) -> Result<Option<Self>> {
        let (Setup { job, step, settings, .. }, is_replace) =
            (setup, options.mode == SinkMode::Replace);
        if options.delete_missing && options.mode != SinkMode::Upsert {
            return Err(settings
                .table_error("`delete_missing` requires mode = \"upsert\"")
                .with_code("sink_delete_missing_not_allowed"));
        }
        if !is_replace && !options.delete_missing {
            return match options.condition.is_some() || options.allow_empty {
                true => Err(settings
                    .table_error(
                        "`where` and `allow_empty` require mode = \"replace\" or `delete_missing`",
                    )
                    .with_code("sink_where_not_allowed")),
                false => Ok(None),
            };
        }
        if options.url.is_some() {
            return Err(settings
                .table_error(
                    "mode = \"replace\" and `delete_missing` change the table in a transaction of the ledger's database, so they \
                     cannot have a `url`",
                )
                .with_code("sink_url_not_supported"));
        }
        match &options.condition {
            Some(condition) => _ = settings.validate_sql(condition)?,
            None if options.delete_missing && has_parameterized_filter(setup)? => {
                return Err(settings.table_error(
                    "the source selects its items by a parameter, so `delete_missing` would delete the rows of every \
                     other value; give the sink a `where` that selects the same rows, or where = \"true\"",
                ).with_code("sink_where_missing"));
            }
            None => {}
        }
        Ok(Some(Self {
            is_replace,
            condition: options.condition.clone(),
            params: job.params.clone(),
            allows_empty: options.allow_empty,
            is_incremental: step.is_incremental(),
            has_sql_source: step.source.has_type("sql"),
        }))
    }
}

/// Whether the source's `where` or `query`, or a `filter` processor, has a `:name` parameter.
pub(super) fn has_parameterized_filter(Setup { job, step, .. }: &Setup<'_>) -> Result<bool> {
    let filters = step.processors.iter().filter(|processor| processor.has_type("filter"));
    for settings in filters.chain([&step.source]) {
        let settings: toml::Table = settings.parse()?;
        let texts = ["where", "query", "keep"].map(|name| settings.get(name)?.as_str());
        let mut references = texts.into_iter().flatten().flat_map(|text| {
            let segments = text.split("::").flat_map(|segment| segment.split(':').skip(1));
            segments
                .filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next())
        });
        if references.any(|name| job.params.contains_key(name)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A [`SqlSink`] that publishes, with its table.
pub(super) struct PublishingSink<'a> {
    pub(super) sink: &'a SqlSink,
    pub(super) settings: &'a PublishSettings,
    pub(super) table: &'a SinkTable,
    pub(super) scope: RowScope,
}

impl<'a> PublishingSink<'a> {
    pub(super) fn new(
        sink: &'a SqlSink,
        table: &'a SinkTable,
        connection: &Connection,
    ) -> Result<Self> {
        let settings = sink.get_publish_settings();
        let condition = settings.condition.as_ref().map(|condition| condition.get_ref().as_str());
        let scope =
            RowScope::new(connection, &table.write_plan.table, condition, &settings.params)?;
        Ok(Self { sink, settings, table, scope })
    }

    /// Identifies the rows for which the runs of the job compete.
    pub(super) fn get_scope_names(&self) -> Vec<String> {
        self.scope.get_identity().into_iter().chain([self.sink.job_name.clone()]).collect()
    }

    pub(super) fn build_empty_error(&self) -> Error {
        let rows =
            if self.settings.condition.is_some() { "that matches `where` from" } else { "of" };
        Error::fatal(format!(
            "the step has no rows to write, so it would delete every row {rows} `{}`; the table is unchanged. Repeat the \
             command when the source has items, or set allow_empty = true on the sink",
            self.table.name
        ))
        .with_code("sink_would_be_emptied")
    }
}

impl SqlSink {
    pub(super) fn get_publish_settings(&self) -> &PublishSettings {
        self.publish_settings.as_ref().expect("only a sink with these settings publishes")
    }

    /// Fails if the producer's account or the table would not allow the publication.
    pub(super) async fn validate_publication(
        &self,
        connection: &mut Connection,
        table: &SinkTable,
    ) -> Result<()> {
        let add_span = |error| self.settings.attach_span_unless_transient(&self.table_name, error);
        let sink = PublishingSink::new(self, table, connection).map_err(add_span)?;
        connection.validate_scope(&sink.scope, &table.write_plan).await.map_err(add_span)?;
        if sink.settings.is_replace {
            sink.plan_merge(connection).await.map_err(add_span)?;
        }
        Ok(())
    }

    /// Implements `Sink::write`.
    pub(super) async fn write_and_stage(
        &self,
        batch: &SinkBatch<'_>,
        commit: &mut Commit<'_>,
    ) -> Result<UnwrittenItems> {
        let (writer, table) = self.get_writer()?;
        let sink = PublishingSink::new(self, table, &commit.transaction)?;
        match sink.settings.is_replace {
            true => sink.stage_rows(batch, commit).await.map(|()| UnwrittenItems::new()),
            false => sink.upsert_and_stage_keys(writer, batch, commit).await,
        }
    }
}

#[async_trait]
impl Publisher for SqlSink {
    fn is_staged(&self) -> bool {
        self.get_publish_settings().is_replace
    }

    fn needs_source_keys(&self) -> bool {
        self.get_publish_settings().is_incremental
    }

    fn validate_source(&self, source: &dyn Source) -> Result<()> {
        let key_name = source.key_name();
        let has_source_key = self
            .map_source_key(&self.policy.key, &key_name, source.columns())
            .is_some_and(|indexes| indexes.len() == key_name.split(", ").count());
        let reason = match source.incremental() {
            None => return Ok(()),
            Some(_) if self.is_staged() => {
                "an incremental source reads only some of the items, so mode = \"replace\" would delete the rows of the others"
            }
            Some(Incremental::Version { .. }) if has_source_key => return Ok(()),
            Some(Incremental::Version { .. }) => {
                "`delete_missing` compares the keys of an incremental source with the table's, so it needs an `sql` \
                 source whose key is copied unchanged to the sink's `key`"
            }
            Some(_) => {
                "`delete_missing` needs a source that is read in full, or is incremental by version; it would delete the \
                 rows of the items that earlier runs have read"
            }
        };
        Err(self.settings.table_error(reason).with_code("sink_needs_full_read"))
    }

    async fn publish(
        &self,
        commit: &mut Commit<'_>,
        context: &PublishContext<'_>,
    ) -> Result<Publication> {
        let table = self.find_table(&mut commit.transaction).await?.ok_or_else(|| {
            self.table_error(format!("the table `{}` no longer exists", self.table_name))
                .with_code("sink_table_missing")
        })?;
        let sink = PublishingSink::new(self, &table, &commit.transaction)?;
        // Publications of one table are serialized, since their conditions may overlap.
        commit.lock_scope(&sink.scope.get_identity()[..1]).await?;
        let scope_names = sink.get_scope_names();
        let newer_runs = commit.lock_scope(&scope_names).await?;
        if newer_runs.have_published || newer_runs.have_written && !sink.settings.is_replace {
            let action = if sink.settings.is_replace { "replaces" } else { "deletes" };
            let warning = format!(
                "a newer run of the job has written to `{}`, so this run {action} no rows",
                table.name
            );
            return Ok(Publication { warning: Some(warning), ..Publication::default() });
        }

        commit.transaction.execute_script("SAVEPOINT unpublished").await?;
        let publication = match sink.settings.is_replace {
            true => sink.replace_rows(commit, context).await?,
            false => sink.delete_missing_rows(commit, context).await?,
        };
        if publication.error.is_some() || publication.count_failures() > context.max_failures {
            commit.transaction.execute_script("ROLLBACK TO unpublished").await?;
        } else {
            commit.record_scope_event(&scope_names, ScopeEvent::Publication).await?;
        }
        Ok(publication)
    }
}
