mod archives;
mod dialect;
mod errors;
mod header;
mod json;
mod layout;
mod reading;
mod values;
mod xlsx;

use std::fs;
use std::path::PathBuf;

use chunkline_core::error::Class;
use chunkline_job::JobFile;
use tempfile::TempDir;

use super::*;

const FULL_RANGE: Bounds = Bounds::Range { after: None, through: None, residue: None };
const TYPES_SETTING: &str = r#"types = { id = "integer", amount = "decimal", day = "date" }"#;
const BASELINE_CSV: &str = "id,name,zip,amount,day\n\
                     1,\"Kim, \"\"J\"\"\",01234,1234.50,2026-03-25\n\
                     2,\"이\n서연\",,-0.10,2026-12-31\n";
const BASELINE_ROWS: [&str; 2] =
    ["1|Kim, \"J\"|01234|1234.50|2026-03-25", "2|이\n서연|null|-0.10|2026-12-31"];

struct TestFile {
    _directory: TempDir,
    path: PathBuf,
}

impl TestFile {
    fn new(content: impl AsRef<[u8]>) -> Self {
        Self::with_name("in.csv", content)
    }

    fn with_name(name: &str, content: impl AsRef<[u8]>) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join(name);
        fs::write(&path, content).unwrap();
        Self { _directory: directory, path }
    }

    /// Opens the file as a source, with `settings` inserted at line 8 of the job file.
    async fn open(&self, settings: &str) -> Result<Box<dyn Source>> {
        let text = format!(
            "name = 'job'\n[[steps]]\nname = 'step'\nsink = {{}}\n[steps.source]\n\
             type = 'file'\npath = {:?}\n{settings}",
            self.path.file_name().unwrap()
        );
        let job = Job::new(JobFile { path: self.path.with_file_name("job.toml"), text }, &[])?;
        let (_, settings) =
            job.steps[0].as_chunk_step().unwrap().source.select_by_type(&[("file", ())])?;
        open_with_step_names(&job, &settings, StepNames::default()).await
    }

    async fn read_items(&self, settings: &str) -> Vec<Item> {
        let source = self.open(settings).await.unwrap();
        let items = read_source(&*source, &FULL_RANGE).await;
        assert_eq!(source.count().await.unwrap(), items.len() as u64);
        items
    }

    async fn read_rows(&self, settings: &str) -> Vec<String> {
        let format_item =
            |item: Item| item.row.map_or_else(|error| error, |row| row.iter().join("|"));
        self.read_items(settings).await.into_iter().map(format_item).collect()
    }

    async fn get_open_error(&self, settings: &str) -> String {
        let error =
            self.open(settings).await.err().expect("expected an error, but the file was accepted");
        assert_eq!(error.class(), Class::Fatal);
        error.to_string()
    }
}

async fn read_batches(source: &dyn Source, bounds: &Bounds) -> (Result<()>, Vec<Vec<Item>>) {
    let (sender, mut receiver) = mpsc::channel(1);
    let stream = futures::stream::poll_fn(|context| receiver.poll_recv(context));
    tokio::join!(source.read(bounds, sender), futures::StreamExt::collect(stream))
}

async fn read_source(source: &dyn Source, bounds: &Bounds) -> Vec<Item> {
    let (result, batches) = read_batches(source, bounds).await;
    result.unwrap();
    batches.concat()
}

fn format_line_numbers(items: &[Item]) -> String {
    items.iter().map(|item| &item.key).join(" ")
}

fn generate_id_csv(row_count: usize) -> String {
    format!("id\n{}\n", (0..row_count).format("\n"))
}

fn encode_utf16(text: &str, encode_unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(encode_unit).collect()
}

#[track_caller]
fn assert_contains_all(message: &str, substrings: &[&str]) {
    for substring in substrings {
        assert!(message.contains(substring), "{substring:?} is not in {message:?}");
    }
}
