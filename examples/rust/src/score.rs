use chunkline::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(crate = "chunkline::prelude::serde", deny_unknown_fields)]
pub struct Options {
    /// The API that knows the scores.
    api: Spanned<String>,
    /// Items with a lower score are filtered out.
    least: i64,
}

pub struct Score {
    api: Api,
    key: Secret,
    least: i64,
    id_at: usize,
    score_at: usize,
    columns: Columns,
}

pub async fn build(options: Options, setup: &ProcessorSetup<'_>) -> Result<Score> {
    let mut columns = setup.input.clone();
    Ok(Score {
        api: setup.job.api(&options.api)?.clone(),
        key: setup.secrets.get("scoring_key")?,
        least: options.least,
        id_at: columns.position("id")?,
        score_at: columns.set(Column::new("score", Type::Integer))?,
        columns,
    })
}

#[derive(Deserialize)]
#[serde(crate = "chunkline::prelude::serde")]
struct Scored {
    score: i64,
}

#[async_trait]
impl Processor for Score {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.api)
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        let score_row = |mut row: Row, row_id| async move {
            let request =
                Request::get(row_id, &self.api, &["score", &row[self.id_at].to_string()], &[])?
                    .header("authorization", &format!("Bearer {}", self.key.expose()))?;
            let Scored { score } = context.calls()?.call(&self.api, request, Answer::json).await?;
            row.resize(self.columns.len(), Value::Null);
            row[self.score_at] = score.into();
            Ok(if score < self.least { Outcome::Skip } else { Outcome::Keep(row) })
        };
        context.each(rows, score_row).await
    }
}
