//! A sink group: the `sql` sinks of one step, which share its transaction and each take some of its fields and rows.

mod member;
mod projection;
mod returning;
mod write;

use std::sync::Arc;

use async_trait::async_trait;
use chunkline_connector::processor::FieldOrigin;
use chunkline_connector::sink::{
    Commit, OpenContext, Setup, Sink, SinkBatch, SinkType, TableSink, UnwrittenItems,
};
use chunkline_core::error::{Error, Result};
use chunkline_job::{AggregateSettings, ChunkStep, ConfigTable};
use itertools::Itertools;

use super::SinkSettings;
use member::Member;

/// The settings of an `sql` sink that only a group implements.
const GROUP_SETTINGS: [&str; 4] = ["fields", "when", "distinct", "returning"];

/// Whether `step` has several sinks, or an `sql` sink that selects fields or rows.
pub fn is_sink_group(step: &ChunkStep) -> bool {
    match &step.sinks[..] {
        [sink] => sink.has_type("sql") && GROUP_SETTINGS.iter().any(|name| sink.has_key(name)),
        sinks => !sinks.is_empty(),
    }
}

/// Returns a type that builds one group for all sinks of a step that needs it, and otherwise uses `single_type`.
pub fn add_group_support(single_type: SinkType) -> SinkType {
    let SinkType { build, schema_fn } = single_type;
    let sink_type = SinkType::new::<SinkSettings>(move |setup| match is_sink_group(setup.step) {
        true => Box::pin(async { Ok(Arc::new(SinkGroup::new(setup).await?) as Arc<dyn Sink>) }),
        false => build(setup),
    });
    SinkType { schema_fn, ..sink_type }
}

struct SinkGroup {
    /// In the order in which they are written.
    members: Vec<Member>,
}

impl SinkGroup {
    async fn new(setup: &Setup<'_>) -> Result<Self> {
        let step = setup.step;
        if step.processors.iter().any(|processor| processor.has_type(AggregateSettings::TYPE)) {
            return Err(create_atomicity_error(
                setup.settings,
                "an aggregate yields partial totals for each chunk, so its step has one sink, without `fields`, `when`, \
                 `distinct` or `returning`; remove the aggregate, since a sink with mode = \"accumulate\" also adds up \
                 single rows",
            ));
        }
        let (mut columns, mut origins) = (setup.input.clone(), setup.origins.to_vec());
        let mut members = Vec::<Member>::new();
        for (index, settings) in step.sinks.iter().enumerate() {
            let (_, settings) = &settings.select_by_type(&[("sql", ())])?;
            check_transactional(settings)?;
            let member_setup = Setup { settings, input: &columns, origins: &origins, ..*setup };
            let member = Member::new(index, &member_setup, setup.input.len()).await?;
            if members.iter().any(|earlier| earlier.conflicts_with(&member)) {
                return Err(member
                    .sink
                    .table_error(
                        "an earlier sink writes to the same table, and one of the two replaces or keeps stored \
                         values, so the result might not follow source order; use one sink for the table",
                    )
                    .with_code("sinks_overlap"));
            }
            columns.0.extend(member.returning.iter_fields().cloned());
            origins.resize(columns.len(), FieldOrigin::Copied);
            members.push(member);
        }
        Ok(Self { members })
    }
}

/// Fails unless the sink with these `settings` writes its final rows in the commit's transaction.
fn check_transactional(settings: &ConfigTable) -> Result<()> {
    let table: toml::Table = settings.parse()?;
    let has_value = |name: &str, value: toml::Value| table.get(name) == Some(&value);
    let reason = if table.contains_key("url") {
        "a sink with `url` commits in a transaction of its own"
    } else if has_value("mode", "replace".into()) || has_value("delete_missing", true.into()) {
        "mode = \"replace\" and `delete_missing` take effect when the step ends, not in each item's transaction"
    } else {
        return Ok(());
    };
    Err(create_atomicity_error(
        settings,
        &format!(
            "{reason}, so this sink cannot be one of several or have `fields`, `when`, `distinct` or `returning`; \
             give it a step of its own, with a `map` or a `filter`"
        ),
    ))
}

fn create_atomicity_error(settings: &ConfigTable, message: &str) -> Error {
    settings.table_error(message).with_code("sinks_not_atomic")
}

#[async_trait]
impl Sink for SinkGroup {
    async fn write(
        &self,
        batch: &SinkBatch<'_>,
        commit: &mut Commit<'_>,
    ) -> Result<UnwrittenItems> {
        write::write_members(&self.members, &batch.chunks, commit).await
    }

    fn identity(&self) -> Option<String> {
        Some(self.members.iter().map(|member| member.sink.format_identity()).join("; "))
    }

    async fn open(&self, context: &OpenContext<'_>) -> Result<()> {
        for member in &self.members {
            member.open(context).await?;
        }
        Ok(())
    }

    fn list_tables(&self) -> Vec<&dyn TableSink> {
        self.members.iter().map(|member| &member.sink as &dyn TableSink).collect()
    }
}
