package peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.github.resilience4j.ratelimiter.RateLimiter;
import io.github.resilience4j.ratelimiter.RateLimiterConfig;
import java.io.IOException;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.time.Duration;
import java.time.OffsetDateTime;
import java.time.format.DateTimeFormatter;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import javax.sql.DataSource;
import org.springframework.batch.core.job.parameters.JobParameters;
import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.core.step.Step;
import org.springframework.batch.core.step.builder.StepBuilder;
import org.springframework.batch.infrastructure.item.Chunk;
import org.springframework.batch.infrastructure.item.database.builder.JdbcCursorItemReaderBuilder;
import org.springframework.core.retry.RetryPolicy;
import org.springframework.core.task.VirtualThreadTaskExecutor;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.stereotype.Component;
import org.springframework.transaction.PlatformTransactionManager;
import tools.jackson.databind.json.JsonMapper;

/** The weather job: a call for each cell, at no more than PEER_RATE a second on each worker. */
@Component
record Weather(
    DataSource database, JobRepository repository, PlatformTransactionManager transactions) {
  /** A chunk waits for its slowest call, so few chunks are best. */
  private static final int CHUNK_SIZE = 1000;

  private static final List<String> CATEGORIES = List.of("TMP", "TMX", "REH", "UUU");

  /** KMA's sentinel for a missing value has at least this magnitude. */
  private static final int MISSING_THRESHOLD = 900;

  private static final String UPSERT =
      """
      INSERT INTO forecast VALUES (?, ?, ?, ?, ?, ?, ?, ?)
      ON CONFLICT (nx, ny, forecast_at) DO UPDATE
      SET (issued_at, temperature_c, max_temperature_c, humidity_pct, wind_east_ms) =
          (excluded.issued_at, excluded.temperature_c, excluded.max_temperature_c,
           excluded.humidity_pct, excluded.wind_east_ms)
      """;

  record Cell(int nx, int ny) {}

  Step createPartitionStep() {
    return execution -> {
      var cells =
          new JdbcCursorItemReaderBuilder<Cell>()
              .name("cells")
              .dataSource(database)
              .sql(
                  "SELECT nx, ny FROM cells WHERE "
                      + KeyRanges.buildCondition(execution)
                      + " ORDER BY id")
              .dataRowMapper(Cell.class);
      var retries =
          RetryPolicy.builder().maxRetries(100).multiplier(2).maxDelay(Duration.ofSeconds(4));
      var api = new Api(execution.getJobParameters());
      new StepBuilder("weather", repository)
          .<Cell, List<Object[]>>chunk(CHUNK_SIZE)
          .transactionManager(transactions)
          .reader(cells.build())
          .processor(api::fetchRows)
          .writer(this::writeChunk)
          .taskExecutor(new VirtualThreadTaskExecutor())
          .faultTolerant()
          .retryPolicy(retries.includes(IOException.class).build())
          .build()
          .execute(execution);
    };
  }

  private void writeChunk(Chunk<? extends List<Object[]>> cells) {
    var rows = cells.getItems().stream().flatMap(List::stream).toList();
    new JdbcTemplate(database).batchUpdate(UPSERT, rows);
  }

  private static final class Api {
    private final HttpClient http =
        HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
    private final JsonMapper json = new JsonMapper();
    private final RateLimiter limiter;
    private final String issue;
    private final String url;

    Api(JobParameters parameters) {
      // One permit at a time spaces the calls evenly; a second's worth would go out in a burst.
      var spacing = Duration.ofSeconds(1).dividedBy(Long.parseLong(System.getenv("PEER_RATE")));
      var limit = RateLimiterConfig.custom().limitForPeriod(1).limitRefreshPeriod(spacing);
      limiter = RateLimiter.of("kma", limit.timeoutDuration(Duration.ofHours(1)).build());
      issue = parameters.getString("issue");
      url =
          "%s/getVilageFcst?dataType=JSON&numOfRows=9999&serviceKey=%s&base_date=%s&base_time=%s"
              .formatted(
                  parameters.getString("api"),
                  URLEncoder.encode(parameters.getString("key"), UTF_8),
                  issue.substring(0, 8),
                  issue.substring(8));
    }

    /** Returns the values of {@link Weather#UPSERT} for each time. */
    List<Object[]> fetchRows(Cell cell) throws IOException, InterruptedException {
      var request = HttpRequest.newBuilder(URI.create(url + "&nx=" + cell.nx + "&ny=" + cell.ny));
      RateLimiter.waitForPermission(limiter);
      var response = http.send(request.build(), BodyHandlers.ofByteArray());
      if (response.statusCode() != 200) {
        throw new IOException("HTTP " + response.statusCode());
      }

      Map<String, Double[]> times = new TreeMap<>();
      for (var item : json.readTree(response.body()).requiredAt("/response/body/items/item")) {
        int column = CATEGORIES.indexOf(item.get("category").asString());
        if (column >= 0) {
          double value = Double.parseDouble(item.get("fcstValue").asString());
          var time = item.get("fcstDate").asString() + item.get("fcstTime").asString();
          var values = times.computeIfAbsent(time, _ -> new Double[CATEGORIES.size()]);
          values[column] = Math.abs(value) < MISSING_THRESHOLD ? value : null;
        }
      }
      return times.entrySet().stream()
          .map(entry -> buildRow(cell, entry.getKey(), entry.getValue()))
          .toList();
    }

    private Object[] buildRow(Cell cell, String time, Double[] values) {
      return new Object[] {
        cell.nx,
        cell.ny,
        parseKst(issue),
        parseKst(time),
        values[0],
        values[1],
        values[2],
        values[3]
      };
    }

    private static OffsetDateTime parseKst(String time) {
      return OffsetDateTime.parse(time + "+0900", DateTimeFormatter.ofPattern("uuuuMMddHHmmZ"));
    }
  }
}
