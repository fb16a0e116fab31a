package peer;

import javax.sql.DataSource;
import org.springframework.batch.core.job.Job;
import org.springframework.batch.core.job.builder.JobBuilder;
import org.springframework.batch.core.job.parameters.JobParameters;
import org.springframework.batch.core.partition.PartitionHandler;
import org.springframework.batch.core.partition.support.TaskExecutorPartitionHandler;
import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.core.step.Step;
import org.springframework.batch.core.step.builder.StepBuilder;
import org.springframework.batch.integration.chunk.ChunkMessageChannelItemWriter;
import org.springframework.batch.integration.partition.MessageChannelPartitionHandler;
import org.springframework.core.task.SimpleAsyncTaskExecutor;
import org.springframework.messaging.SubscribableChannel;
import org.springframework.stereotype.Component;
import org.springframework.transaction.PlatformTransactionManager;
import peer.Broker.Queue;

/** A job for each value of the parameter {@code mode}. */
@Component
record Jobs(
    Broker broker,
    Copy copy,
    DataSource database,
    JobRepository repository,
    PlatformTransactionManager transactions) {
  private static final int CHUNKS_IN_FLIGHT = 8;

  /** Each reply also counts as a wait, so this limit must be well above CHUNKS_IN_FLIGHT. */
  private static final int MAX_WAIT_TIMEOUTS = 100;

  private static final int POLL_MILLIS = 20;

  Job buildJob(JobParameters parameters, SubscribableChannel replies, int timeoutSeconds)
      throws Exception {
    var mode = parameters.getString("mode");
    int workers = Integer.parseInt(parameters.getString("workers"));
    var step =
        switch (mode) {
          case "chunking" -> buildChunkingStep(parameters, replies, timeoutSeconds);
          case "partitioning" ->
              buildPartitionedStep("src", createRemoteHandler(Queue.PARTITIONS, workers));
          case "local" -> buildPartitionedStep("src", createLocalHandler(workers));
          case "weather" ->
              buildPartitionedStep("cells", createRemoteHandler(Queue.WEATHER, workers));
          default -> throw new IllegalArgumentException("no such mode: " + mode);
        };
    return new JobBuilder(mode, repository).start(step).build();
  }

  private Step buildChunkingStep(
      JobParameters parameters, SubscribableChannel replies, int timeoutSeconds) {
    var requests = broker.createTemplate(Queue.CHUNKS);
    requests.setReceiveTimeout(1000L * timeoutSeconds / MAX_WAIT_TIMEOUTS);
    var writer = new ChunkMessageChannelItemWriter<Row>();
    writer.setMessagingOperations(requests);
    writer.setReplyChannel(replies);
    writer.setThrottleLimit(CHUNKS_IN_FLIGHT);
    writer.setMaxWaitTimeouts(MAX_WAIT_TIMEOUTS);
    return new StepBuilder("manager", repository)
        .<Row, Row>chunk(Copy.getChunkSize(parameters))
        .transactionManager(transactions)
        .reader(copy.createReader(parameters, null))
        .writer(writer)
        .build();
  }

  private Step buildPartitionedStep(String table, PartitionHandler handler) {
    return new StepBuilder("manager", repository)
        .partitioner("worker", new KeyRanges(database, table))
        .partitionHandler(handler)
        .build();
  }

  private PartitionHandler createRemoteHandler(Queue queue, int partitions) throws Exception {
    var handler = new MessageChannelPartitionHandler();
    handler.setMessagingOperations(broker.createTemplate(queue));
    handler.setStepName("worker");
    handler.setGridSize(partitions);
    handler.setJobRepository(repository);
    handler.setPollInterval(POLL_MILLIS);
    handler.afterPropertiesSet();
    return handler;
  }

  private PartitionHandler createLocalHandler(int partitions) {
    var handler = new TaskExecutorPartitionHandler();
    handler.setStep(copy.createPartitionStep());
    handler.setGridSize(partitions);
    handler.setTaskExecutor(new SimpleAsyncTaskExecutor());
    return handler;
  }
}
