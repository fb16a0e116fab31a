use chunkline_consumer::Registry;

use super::{Exit, output};

pub fn print_schema(registry: &Registry) -> anyhow::Result<Exit> {
    output::print_verbatim(&serde_json::to_string_pretty(&registry.schema())?);
    Ok(Exit::Success)
}
