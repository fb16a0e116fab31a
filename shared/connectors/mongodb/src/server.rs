//! MongoDB commands. Each runs in its own task with a liveness check, and every error is classified.

use std::fmt;
use std::time::Duration;

use bson::raw::{RawArrayBuf, cstr};
use bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use chrono::{DateTime, Utc};
use chunkline_core::error::{Error, Result, format_name_suggestion};
use futures::TryStreamExt;
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::options::{ClientOptions, FindOptions, ReadPreference};
use mongodb::{Client, Cursor, Database};
use tokio::time::timeout;

/// The timeout of server selection and of a ping. An unresponsive server is detected within twice this duration.
const SERVER_TIMEOUT: Duration = Duration::from_secs(10);

/// The server's error codes for an election, a shutdown, a network error, a lost cursor, or a timeout.
const TRANSIENT_CODES: &[i32] = &[
    6, 7, 24, 43, 50, 64, 89, 91, 112, 134, 175, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436,
];

/// The server's error codes for an accumulator over its memory limit, and a document over 16 MiB.
const TOO_LARGE_CODES: &[i32] = &[146, 10334, 17419];

pub(crate) async fn connect(url: &str) -> Result<Database> {
    // The driver's error is discarded, because its message may quote part of the URL, including the password.
    let create_invalid_url_error = || {
        Error::fatal(
            "the URL is not valid; write mongodb://HOST:PORT/DATABASE, with `USER:PASSWORD@` before \
             the host if it needs them, and any : / ? # % or @ in those percent-encoded",
        ).with_code("mongodb_invalid_url")
    };
    let mut options = ClientOptions::parse(url).await.map_err(|error| match *error.kind {
        ErrorKind::InvalidArgument { .. } => create_invalid_url_error(),
        _ => classify_error(error),
    })?;
    options.app_name.get_or_insert_with(|| "chunkline".to_owned());
    options.server_selection_timeout.get_or_insert(SERVER_TIMEOUT);
    // A secondary may still show documents that a run has consumed.
    options.selection_criteria = Some(ReadPreference::Primary.into());
    Client::with_options(options).map_err(classify_error)?.default_database().ok_or_else(|| {
        Error::fatal("the URL names no database; add it after the host: mongodb://HOST/DATABASE")
            .with_code("mongodb_url_without_database")
    })
}

pub(crate) struct Collection {
    database: Database,
    documents: mongodb::Collection<RawDocumentBuf>,
    /// The default collation, by which queries and the `_id` index compare strings.
    pub collation: Option<Document>,
    /// Whether the server is a router of a sharded cluster.
    pub may_be_sharded: bool,
    /// Identifies the server process that responded when the collection was opened.
    pub process_id: String,
}

impl Collection {
    /// Returns a handle on a collection that need not exist. Unlike [`Self::open`], this leaves the public fields unset.
    pub fn new(database: &Database, name: &str) -> Self {
        Self {
            database: database.clone(),
            documents: database.collection(name),
            collation: None,
            may_be_sharded: false,
            process_id: String::new(),
        }
    }

    pub async fn open(database: &Database, name: &str) -> Result<Self> {
        let mut collection = Self::new(database, name);
        let Some(catalog_entry) = collection.find_catalog_entry().await? else {
            let catalog_entries = collection
                .run_cursor_command(doc! { "listCollections": 1, "nameOnly": true })
                .await?;
            let hint = format_name_suggestion(
                name,
                catalog_entries.iter().filter_map(|entry| entry.get_str("name").ok()),
            );
            return Err(Error::fatal(format!(
                "there is no collection `{name}` in the database `{}`; {hint}",
                database.name()
            ))
            .with_code("mongodb_collection_not_found"));
        };
        if catalog_entry.get_str("type").is_ok_and(|kind| kind != "collection") {
            return Err(Error::fatal(format!(
                "`{name}` is a view or a time series, which has no unique key; read a plain collection"
            )).with_code("mongodb_not_a_collection"));
        }
        let options = catalog_entry.get_document("options");
        collection.collation =
            options.and_then(|options| options.get_document("collation")).ok().cloned();
        let hello = collection.run_with_liveness_check(collection.send_hello()).await?;
        collection.may_be_sharded = hello.get_str("msg").is_ok_and(|role| role == "isdbgrid");
        let process_id = hello
            .get_document("topologyVersion")
            .and_then(|version| version.get_object_id("processId"));
        collection.process_id = process_id.map_or_default(|id| id.to_hex());
        Ok(collection)
    }

    pub async fn find_catalog_entry(&self) -> Result<Option<Document>> {
        let command = doc! { "listCollections": 1, "filter": { "name": self.documents.name() } };
        Ok(self.run_cursor_command(command).await?.pop())
    }

    /// Returns a value that changes when the collection is dropped or replaced.
    pub async fn get_uuid(&self) -> Result<String> {
        let entry = self.find_catalog_entry().await?.unwrap_or_default();
        let uuid = entry.get_document("info").ok().and_then(|info| info.get("uuid"));
        Ok(uuid.map_or_default(ToString::to_string))
    }

    pub async fn list_indexes(&self) -> Result<Vec<Document>> {
        self.run_cursor_command(doc! { "listIndexes": self.documents.name() }).await
    }

    async fn run_cursor_command(&self, command: Document) -> Result<Vec<Document>> {
        let database = self.database.clone();
        self.run_with_liveness_check(async move {
            database.run_cursor_command(command).await?.try_collect().await
        })
        .await
    }

    /// Returns at most `limit` documents and 16 MiB, in a single reply that leaves no open cursor.
    pub async fn find(
        &self,
        filter: Document,
        mut options: FindOptions,
        limit: u32,
    ) -> Result<Vec<RawDocumentBuf>> {
        (options.limit, options.batch_size) = (Some(-i64::from(limit)), Some(limit));
        let documents = self.documents.clone();
        self.run_with_liveness_check(async move {
            collect_raw_documents(documents.find(filter).with_options(options).await?).await
        })
        .await
    }

    pub async fn find_one(&self, filter: Document) -> Result<Option<RawDocumentBuf>> {
        Ok(self.find(filter, FindOptions::default(), 1).await?.pop())
    }

    /// Returns `None` if a result exceeds the server's size limits.
    pub async fn aggregate(&self, stages: Vec<Document>) -> Result<Option<Vec<RawDocumentBuf>>> {
        let documents = self.documents.clone();
        self.run_with_liveness_check(async move {
            match async { collect_raw_documents(documents.aggregate(stages).await?).await }.await {
                Err(error)
                    if get_error_code(&error)
                        .is_some_and(|code| TOO_LARGE_CODES.contains(&code)) =>
                {
                    Ok(None)
                }
                outcome => outcome.map(Some),
            }
        })
        .await
    }

    /// With an empty `filter`, returns the server's estimate, since an exact count takes nearly as long as grouping.
    pub async fn count_documents(&self, filter: Document) -> Result<u64> {
        let documents = self.documents.clone();
        self.run_with_liveness_check(async move {
            if filter.is_empty() {
                documents.estimated_document_count().await
            } else {
                documents.count_documents(filter).await
            }
        })
        .await
    }

    /// Durably applies `update` to the documents that match any of `filters`, or deletes them if `update` is `None`.
    /// Returns the number of matched documents. The command is raw BSON, because the driver's helpers would alter a
    /// document in `filters` that has invalid UTF-8 or a repeated field.
    pub async fn delete_or_update(
        &self,
        filters: Vec<RawDocumentBuf>,
        update: Option<&Document>,
    ) -> Result<usize> {
        let (name, filters) = (self.documents.name(), filters.into_iter());
        let command = match update.map(to_raw_document).transpose()? {
            None => {
                let deletes: RawArrayBuf =
                    filters.map(|filter| rawdoc! { "q": filter, "limit": 0 }).collect();
                rawdoc! { "delete": name, "deletes": deletes }
            }
            Some(update) => {
                let updates: RawArrayBuf = filters
                    .map(|filter| rawdoc! { "q": filter, "u": update.clone(), "multi": true })
                    .collect();
                rawdoc! { "update": name, "updates": updates }
            }
        };
        let reply = self.run_write_command(command).await?;
        match reply.errors.into_iter().next() {
            Some(error) => Err(Error::fatal(error.message)),
            None => Ok(reply.matched_count),
        }
    }

    /// Runs `command`, and waits until its writes are in the journal of a majority of the servers. A transient error of
    /// any statement fails the call.
    pub async fn run_write_command(&self, mut command: RawDocumentBuf) -> Result<WriteReply> {
        let timeout_millis = 2 * SERVER_TIMEOUT.as_millis() as i64;
        command.append(
            cstr!("writeConcern"),
            rawdoc! { "w": "majority", "j": true, "wtimeout": timeout_millis },
        );
        let database = self.database.clone();
        let reply = self
            .run_with_liveness_check(async move { database.run_raw_command(command).await })
            .await?;

        let statement_errors = reply.get_array("writeErrors").into_iter().flatten();
        let errors: Vec<_> =
            statement_errors.filter_map(Bson::as_document).map(WriteError::new).collect();
        let concern_error = reply.get_document("writeConcernError").ok().map(WriteError::new);
        if let Some(error) =
            errors.iter().chain(&concern_error).find(|error| TRANSIENT_CODES.contains(&error.code))
        {
            return Err(Error::transient(&error.message));
        }
        match concern_error {
            Some(error) => Err(Error::fatal(error.message)),
            None => Ok(WriteReply {
                matched_count: reply.get_i32("n").unwrap_or_default() as usize,
                errors,
            }),
        }
    }

    /// Creates the collection unless it exists, and a unique index on the fields in `key`.
    pub async fn create_with_index(&self, key: RawDocumentBuf, index_name: &str) -> Result<()> {
        let index =
            match key.get("_id").is_ok_and(|field| field.is_some()) && key.iter().count() == 1 {
                // The index on `_id` is unique, and rejects that option.
                true => rawdoc! { "key": key, "name": "_id_" },
                false => rawdoc! { "key": key, "name": index_name, "unique": true },
            };
        self.run_write_command(rawdoc! { "createIndexes": self.name(), "indexes": [index] })
            .await
            .map(drop)
    }

    pub fn name(&self) -> &str {
        self.documents.name()
    }

    pub async fn get_server_time(&self) -> Result<DateTime<Utc>> {
        let hello = self.run_with_liveness_check(self.send_hello()).await?;
        let time = hello.get_datetime("localTime").map_err(Error::fatal)?;
        DateTime::from_timestamp_millis(time.timestamp_millis())
            .ok_or_else(|| Error::fatal(format!("MongoDB's `localTime` is out of range: {time}")))
    }

    fn send_hello(&self) -> impl Future<Output = mongodb::error::Result<Document>> + use<> {
        let database = self.database.clone();
        async move { database.run_command(doc! { "hello": 1 }).await }
    }

    /// Spawns `future`, because the driver's futures are not cancel-safe. A command may legitimately be slow, as with a
    /// selective filter, so it is abandoned only if the server also fails to respond to a ping.
    async fn run_with_liveness_check<T: Send + 'static>(
        &self,
        future: impl Future<Output = mongodb::error::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let liveness_check = async {
            loop {
                tokio::time::sleep(SERVER_TIMEOUT).await;
                if !matches!(
                    timeout(SERVER_TIMEOUT, tokio::spawn(self.send_hello())).await,
                    Ok(Ok(Ok(_)))
                ) {
                    return Error::transient(format!(
                        "MongoDB did not respond to a ping within {:?}",
                        SERVER_TIMEOUT
                    ));
                }
                tracing::info!("waiting for MongoDB to finish a command on {self}");
            }
        };
        tokio::select! {
            outcome = tokio::spawn(future) => outcome.map_err(Error::fatal)?.map_err(classify_error),
            error = liveness_check => Err(error),
        }
    }
}

pub(crate) struct WriteReply {
    /// The number of documents that were inserted, matched or deleted.
    pub matched_count: usize,
    pub errors: Vec<WriteError>,
}

pub(crate) struct WriteError {
    /// The index of the statement in its command.
    pub index: usize,
    pub code: i32,
    pub message: String,
}

impl WriteError {
    fn new(error: &Document) -> Self {
        let code = error.get_i32("code").unwrap_or_default();
        // The server omits the messages of a reply's later errors.
        let message = match error.get_str("errmsg").unwrap_or_default() {
            "" => format!("MongoDB: error {code}"),
            message => format!("MongoDB: {message}"),
        };
        Self { index: error.get_i32("index").unwrap_or_default() as usize, code, message }
    }
}

impl fmt::Display for Collection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.documents.namespace())
    }
}

pub(crate) fn to_raw_document(document: &Document) -> Result<RawDocumentBuf> {
    RawDocumentBuf::try_from(document).map_err(Error::fatal)
}

/// Collects the documents without decoding them, so that an invalid document fails only its own item.
async fn collect_raw_documents<T>(
    mut cursor: Cursor<T>,
) -> mongodb::error::Result<Vec<RawDocumentBuf>> {
    let mut documents = Vec::new();
    while cursor.advance().await? {
        documents.push(cursor.current().to_owned());
    }
    Ok(documents)
}

fn get_error_code(error: &mongodb::error::Error) -> Option<i32> {
    match &*error.kind {
        ErrorKind::Command(failure) => Some(failure.code),
        ErrorKind::Write(WriteFailure::WriteError(failure)) => Some(failure.code),
        ErrorKind::Write(WriteFailure::WriteConcernError(failure)) => Some(failure.code),
        _ => None,
    }
}

fn classify_error(error: mongodb::error::Error) -> Error {
    let message = format!("MongoDB: {}", error.kind);
    let classified_error = match *error.kind {
        ErrorKind::Io(_)
        | ErrorKind::DnsResolve { .. }
        | ErrorKind::ServerSelection { .. }
        | ErrorKind::ConnectionPoolCleared { .. } => Error::transient(message),
        ErrorKind::Authentication { .. } => Error::fatal(format!(
            "{message}; correct the URL's user and password, or add ?authSource=admin if the user is kept there"
        )).with_code("mongodb_authentication_failed"),
        _ if get_error_code(&error).is_some_and(|code| TRANSIENT_CODES.contains(&code)) => {
            Error::transient(message)
        }
        _ => Error::fatal(message),
    };
    classified_error.with_source(error)
}
