use async_trait::async_trait;
use chunkline_core::message::CompletionNotification;
use chunkline_database::Database;
use chunkline_job::JobFile;
use chunkline_transport::{ChunkMetadata, Confirm, Delivery, QueueStats};
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};

use super::*;

/// A broker that rejects every chunk in its publisher confirm, and reports each method call on the channel.
struct RejectingBroker(UnboundedSender<&'static str>);

#[async_trait]
impl Transport for RejectingBroker {
    async fn declare(&self, _job_name: &str) -> Result<()> {
        self.0.unbounded_send("declare").map_err(Error::fatal)
    }

    async fn publish(&self, _metadata: &ChunkMetadata<'_>, _message: Vec<u8>) -> Result<Confirm> {
        self.0.unbounded_send("publish").map_err(Error::fatal)?;
        Ok(Box::pin(future::err(Error::transient("refused"))))
    }

    async fn get_queue_stats(&self, _job_name: &str) -> Result<QueueStats> {
        Ok(QueueStats::default())
    }

    async fn subscribe(
        &self,
        _job_name: &str,
        _prefetch: u16,
    ) -> Result<BoxStream<'static, Delivery>> {
        Ok(stream::pending().boxed())
    }

    fn notify_producer(&self, _run_id: &str, _notification: CompletionNotification) {}

    async fn subscribe_to_notifications(
        &self,
        _run_id: &str,
    ) -> Result<BoxStream<'static, CompletionNotification>> {
        Ok(stream::pending().boxed())
    }
}

/// Without the immediate republish, the lost chunk would be detected only after the republish timeout.
#[tokio::test]
async fn negative_confirm_triggers_immediate_republish() {
    let temp_directory = tempfile::tempdir().unwrap();
    std::fs::write(temp_directory.path().join("in.csv"), "name\na\n").unwrap();
    let job_text = "name = 'job'\n[[steps]]\nname = 'step'\n\
                source = { type = 'file', path = 'in.csv', header = true }\nsink = { type = 'sql', table = 'dst' }";
    let file = JobFile { path: temp_directory.path().join("job.toml"), text: job_text.to_owned() };
    let url = format!("sqlite://{}", temp_directory.path().join("results.db").display());
    let (sender, requests) = unbounded();
    let ledger = Ledger::open(&Database::open(&url).await.unwrap()).await.unwrap();
    let producer = Producer {
        broker: Some(Arc::new(RejectingBroker(sender))),
        ..Producer::new(ledger, Registry::default(), Secrets::Environment, CancellationToken::new())
    };
    let selector = RunSelector::Latest { again: false };
    tokio::select! {
        result = producer.run(Job::new(file, &[]).unwrap(), &selector) => panic!("the run ended: {:?}", result.err()),
        requests = requests.take(4).collect::<Vec<_>>() => {
            assert_eq!(requests, ["declare", "publish", "declare", "publish"]);
        }
    }
}
