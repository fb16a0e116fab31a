package peer;

import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.core.step.Step;
import org.springframework.batch.core.step.StepContribution;
import org.springframework.batch.infrastructure.item.Chunk;
import org.springframework.batch.integration.chunk.ChunkProcessorChunkRequestHandler;
import org.springframework.batch.integration.chunk.ChunkRequest;
import org.springframework.batch.integration.partition.StepExecutionRequest;
import org.springframework.batch.integration.partition.StepExecutionRequestHandler;
import org.springframework.stereotype.Component;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.transaction.support.TransactionTemplate;
import org.springframework.util.function.ThrowingConsumer;
import peer.Broker.Queue;

/** The worker side of remote chunking and of remote partitioning. */
@Component
record Worker(
    Broker broker,
    Copy copy,
    Weather weather,
    JobRepository repository,
    PlatformTransactionManager transactions) {
  void listen() {
    for (var queue : Queue.values()) {
      broker.declare(queue);
    }
    var chunks = new ChunkProcessorChunkRequestHandler<Row>();
    chunks.setChunkProcessor(this::writeChunk);
    broker.<ChunkRequest<Row>>listen(
        Queue.CHUNKS, 2, chunk -> broker.send(Queue.REPLIES, chunks.handle(chunk)));
    servePartitions(Queue.PARTITIONS, copy.createPartitionStep());
    servePartitions(Queue.WEATHER, weather.createPartitionStep());
  }

  private void writeChunk(Chunk<Row> rows, StepContribution contribution) {
    var writer = copy.createWriter(contribution.getStepExecution().getJobParameters());
    rows.getItems().forEach(Row::process);
    new TransactionTemplate(transactions)
        .executeWithoutResult(ThrowingConsumer.of(_ -> writer.write(rows)));
    contribution.incrementWriteCount(rows.size());
  }

  private void servePartitions(Queue queue, Step step) {
    var partitions = new StepExecutionRequestHandler();
    partitions.setJobRepository(repository);
    partitions.setStepLocator(_ -> step);
    broker.<StepExecutionRequest>listen(queue, 1, partitions::handle);
  }
}
