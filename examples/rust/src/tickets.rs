use chunkline::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(crate = "chunkline::prelude::serde", deny_unknown_fields)]
pub struct Options {
    /// The API that lists the tickets.
    api: Spanned<String>,
    incremental: Option<Incremental>,
}

struct TicketSource {
    api: Api,
    key: Secret,
    incremental: Option<Incremental>,
    columns: Columns,
}

pub async fn open(options: Options, setup: &SourceSetup<'_>) -> Result<Listing> {
    let columns = [("id", Type::Integer), ("subject", Type::Text), ("updated_at", Type::Instant)];
    let source = TicketSource {
        api: setup.job.api(&options.api)?.clone(),
        key: setup.secrets.get("crm_key")?,
        incremental: options.incremental,
        columns: columns.into_iter().map(|(name, kind)| Column::new(name, kind)).collect(),
    };
    Listing::new(source, setup)
}

#[derive(Deserialize)]
#[serde(crate = "chunkline::prelude::serde")]
struct TicketPage {
    data: Vec<serde_json::Value>,
    next_cursor: Option<String>,
}

#[async_trait]
impl ListingSource for TicketSource {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn identity(&self) -> String {
        format!("the tickets of {}", self.api.base_url)
    }

    fn list_key_fields(&self) -> Vec<String> {
        vec!["id".to_owned()]
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.api)
    }

    fn incremental(&self) -> Option<&Incremental> {
        self.incremental.as_ref()
    }

    async fn fetch_page(&self, page: PageRequest<'_>) -> Result<PageResponse> {
        let since = page.since.map(|time| time.to_json().replace('"', ""));
        let mut query = Vec::from_iter(page.cursor.map(|cursor| ("cursor", cursor)));
        query.extend(since.as_deref().map(|since| ("updated_since", since)));
        let request = Request::get(0, &self.api, &["tickets"], &query)?
            .header("authorization", &format!("Bearer {}", self.key.expose()))?;
        let TicketPage { data, next_cursor } =
            page.calls.call(&self.api, request, Answer::json).await?;
        let records = data.iter().map(ToString::to_string).collect();
        Ok(PageResponse::Page(Page { records, next_cursor, ..Page::default() }))
    }

    fn parse_record(&self, record: &str) -> Vec<Result<Value>> {
        let ticket: serde_json::Value = serde_json::from_str(record).unwrap_or_default();
        self.columns.names().map(|name| Value::from_json(&ticket[name].to_string())).collect()
    }
}
