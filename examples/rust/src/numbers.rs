use chunkline::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(crate = "chunkline::prelude::serde", deny_unknown_fields)]
pub struct Options {
    /// The last number.
    up_to: i64,
}

pub struct Numbers {
    up_to: i64,
    columns: Columns,
}

pub async fn open(options: Options, _: &SourceSetup<'_>) -> Result<Numbers> {
    Ok(Numbers { up_to: options.up_to, columns: Columns(vec![Column::new("id", Type::Integer)]) })
}

#[async_trait]
impl PagedSource for Numbers {
    type Key = i64;

    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn identity(&self) -> String {
        "the numbers from 1".to_owned()
    }

    async fn page(&self, after: Option<i64>) -> Result<Vec<(i64, Row)>> {
        let rest = after.unwrap_or(0) + 1..=self.up_to;
        Ok(rest.take(1000).map(|id| (id, vec![id.into()])).collect())
    }
}
