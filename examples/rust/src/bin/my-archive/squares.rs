use chunkline::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(crate = "chunkline::prelude::serde", deny_unknown_fields)]
pub struct Options {
    /// The last number to square.
    up_to: u16,
}

pub struct SquareSource {
    last_key: i64,
    columns: Columns,
}

pub async fn open_source(options: Options, _: &SourceSetup<'_>) -> Result<SquareSource> {
    let columns = ["number", "square"].map(|name| Column::new(name, Type::Integer));
    Ok(SquareSource { last_key: options.up_to.into(), columns: Columns(columns.into()) })
}

#[async_trait]
impl PagedSource for SquareSource {
    type Key = i64;

    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn identity(&self) -> String {
        "the squares from 1".to_owned()
    }

    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        Some(self)
    }

    fn is_countable(&self) -> bool {
        false
    }

    async fn page(&self, after: Option<i64>) -> Result<Vec<(i64, Row)>> {
        let keys = after.unwrap_or(0) + 1..=self.last_key;
        Ok(keys.take(1000).map(|key| (key, vec![key.into(), (key * key).into()])).collect())
    }
}

#[async_trait]
impl Partitioned for SquareSource {
    async fn get_next_boundary(
        &self,
        after: Option<&Key>,
        item_count: u64,
    ) -> Result<Option<Boundary>> {
        let start = match after.map(|key| &key.0[..]) {
            Some([Value::Integer(key)]) => *key,
            _ => 0,
        };
        let end = start.saturating_add_unsigned(item_count).min(self.last_key);
        Ok((end > start).then(|| Boundary { through: end.into(), is_last: end == self.last_key }))
    }
}
