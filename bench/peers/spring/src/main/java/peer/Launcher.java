package peer;

import java.util.UUID;
import org.springframework.batch.core.BatchStatus;
import org.springframework.batch.core.job.JobExecution;
import org.springframework.batch.core.job.parameters.JobParameters;
import org.springframework.batch.core.job.parameters.JobParametersBuilder;
import org.springframework.batch.core.launch.JobOperator;
import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.integration.chunk.ChunkMessageChannelItemWriter;
import org.springframework.batch.integration.chunk.ChunkResponse;
import org.springframework.integration.channel.DirectChannel;
import org.springframework.messaging.support.GenericMessage;
import org.springframework.stereotype.Component;
import peer.Broker.Queue;

/** Runs a job for each line of standard input, and prints its duration or its exit status. */
@Component
record Launcher(Broker broker, Jobs jobs, JobOperator operator, JobRepository repository) {
  private static final int REPLY_TIMEOUT_SECONDS = 60;

  /** The workers are idle at a restart, so a reply that does not arrive soon is lost. */
  private static final int RESTART_REPLY_TIMEOUT_SECONDS = 5;

  void serveRequests() throws Exception {
    for (String line; (line = IO.readln()) != null; ) {
      long startNanos = System.nanoTime();
      var execution = runRequest(parse(line));
      double seconds = (System.nanoTime() - startNanos) / 1e9;
      boolean completed = execution.getStatus() == BatchStatus.COMPLETED;
      System.err.println("result: " + (completed ? seconds : execution.getExitStatus()));
    }
  }

  private static JobParameters parse(String line) {
    var request = new JobParametersBuilder().addString("run", UUID.randomUUID().toString());
    for (var setting : line.split(" ")) {
      var parts = setting.split("=", 2);
      request.addString(parts[0], parts[1]);
    }
    return request.toJobParameters();
  }

  private JobExecution runRequest(JobParameters request) throws Exception {
    var restart = request.getString("restart");
    if (restart == null) {
      return startJob(request, REPLY_TIMEOUT_SECONDS);
    }
    var previous =
        repository.getLastJobExecution(repository.getLastJobInstance(request.getString("mode")));
    if (restart.equals("recover")) {
      operator.recover(previous);
      return startJob(previous.getJobParameters(), RESTART_REPLY_TIMEOUT_SECONDS);
    }
    clearPendingReplies(previous);
    return startJob(previous.getJobParameters(), REPLY_TIMEOUT_SECONDS);
  }

  /** Edits the repository so that the manager does not wait for replies lost in the crash. */
  private void clearPendingReplies(JobExecution previous) {
    var manager = repository.getLastStepExecution(previous.getJobInstance(), "manager");
    for (var suffix : new String[] {".EXPECTED", ".ACTUAL"}) {
      manager.getExecutionContext().remove(ChunkMessageChannelItemWriter.class.getName() + suffix);
    }
    repository.updateExecutionContext(manager);
    broker.purge(Queue.REPLIES);
  }

  private JobExecution startJob(JobParameters parameters, int timeoutSeconds) throws Exception {
    var replies = new DirectChannel();
    var job = jobs.buildJob(parameters, replies, timeoutSeconds);
    if (!job.getName().equals("chunking")) {
      return operator.start(job, parameters);
    }
    var listener =
        broker.<ChunkResponse>listen(
            Queue.REPLIES, 100, reply -> replies.send(new GenericMessage<>(reply)));
    try {
      return operator.start(job, parameters);
    } finally {
      listener.destroy();
    }
  }
}
