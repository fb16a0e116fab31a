//! The flags that select a consumer's jobs and its concurrency.

use clap::Args;

#[derive(Args, Default)]
pub struct SubscriptionOptions {
    /// Serve only these jobs, by name [default: every job]
    #[arg(long, env = "CHUNKLINE_JOBS", value_delimiter = ',', value_name = "JOB,...", value_parser = parse_job_name)]
    jobs: Vec<String>,

    /// The maximum number of chunks of each job to process concurrently [default: derived from the step]
    #[arg(long, env = "CHUNKLINE_CONCURRENCY", value_name = "CHUNKS", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub(crate) concurrency: Option<u16>,
}

impl SubscriptionOptions {
    pub(crate) fn includes_job(&self, job: &str) -> bool {
        self.jobs.is_empty() || self.jobs.iter().any(|name| name == job)
    }
}

fn parse_job_name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        name if name.is_empty() || name.contains(char::is_whitespace) => {
            Err("expected the names of jobs, with commas between")
        }
        name => Ok(name.to_owned()),
    }
}
