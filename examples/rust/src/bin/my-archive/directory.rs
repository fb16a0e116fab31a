use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use chunkline::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(crate = "chunkline::prelude::serde", deny_unknown_fields)]
pub struct Options {
    /// The output directory, relative to the job file.
    path: PathBuf,
}

/// Writes each row to a file that is named after its row ID.
pub struct DirectorySink {
    path: PathBuf,
}

pub async fn build_sink(options: Options, setup: &SinkSetup<'_>) -> Result<DirectorySink> {
    Ok(DirectorySink { path: setup.job.file.resolve(&options.path) })
}

#[async_trait]
impl Sink for DirectorySink {
    fn identity(&self) -> Option<String> {
        Some(format!("the directory {}", self.path.display()))
    }

    async fn write(&self, batch: &SinkBatch<'_>, _: &mut Commit<'_>) -> Result<UnwrittenItems> {
        let mut files = Vec::new();
        for item in batch.list_items() {
            for (row, row_id) in item.rows.iter().zip(item.row_ids) {
                let values: Vec<_> = row.iter().map(Value::to_string).collect();
                files.push((format!("{row_id:032x}.txt"), values.join(" ")));
            }
        }
        let path = self.path.clone();
        let result = spawn_blocking(move || write_files(&path, &files)).await;
        result.map_err(Error::fatal)?.map_err(Error::fatal)?;
        Ok(UnwrittenItems::new())
    }
}

/// Writes and syncs `files`, so they are durable before the chunk is completed. A repeated write replaces them.
fn write_files(directory: &Path, files: &[(String, String)]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    for (name, content) in files {
        let mut file = File::create(directory.join(name))?;
        file.write_all(content.as_bytes())?;
        file.sync_all()?;
    }
    File::open(directory)?.sync_all()
}
