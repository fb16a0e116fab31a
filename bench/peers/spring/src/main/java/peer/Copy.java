package peer;

import java.time.ZoneOffset;
import java.util.Map;
import javax.sql.DataSource;
import org.springframework.batch.core.job.parameters.JobParameters;
import org.springframework.batch.core.repository.JobRepository;
import org.springframework.batch.core.step.Step;
import org.springframework.batch.core.step.builder.StepBuilder;
import org.springframework.batch.infrastructure.item.ItemReader;
import org.springframework.batch.infrastructure.item.ItemWriter;
import org.springframework.batch.infrastructure.item.database.Order;
import org.springframework.batch.infrastructure.item.database.builder.JdbcBatchItemWriterBuilder;
import org.springframework.batch.infrastructure.item.database.builder.JdbcPagingItemReaderBuilder;
import org.springframework.stereotype.Component;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.util.function.ThrowingSupplier;

/** The copy job's components, configured by the parameters {@code size} and {@code writer}. */
@Component
record Copy(
    DataSource database, JobRepository repository, PlatformTransactionManager transactions) {
  static int getChunkSize(JobParameters parameters) {
    return Integer.parseInt(parameters.getString("size"));
  }

  ItemReader<Row> createReader(JobParameters parameters, String where) {
    var reader =
        new JdbcPagingItemReaderBuilder<Row>()
            .name("src")
            .dataSource(database)
            .selectClause("id, name, amount, created_at, note")
            .fromClause("src")
            .whereClause(where)
            .sortKeys(Map.of("id", Order.ASCENDING))
            .pageSize(getChunkSize(parameters))
            .rowMapper(Row::new);
    return ThrowingSupplier.of(reader::build).get();
  }

  ItemWriter<Row> createWriter(JobParameters parameters) {
    if (parameters.getString("writer").equals("COPY")) {
      return new CopyWriter(database);
    }
    return new JdbcBatchItemWriterBuilder<Row>()
        .dataSource(database)
        .sql("INSERT INTO dst VALUES (?, ?, ?, ?, ?, ?)")
        .assertUpdates(false)
        .itemPreparedStatementSetter(
            (row, insert) -> {
              insert.setLong(1, row.id);
              insert.setString(2, row.name);
              insert.setBigDecimal(3, row.amount);
              insert.setObject(4, row.createdAt.atOffset(ZoneOffset.UTC));
              insert.setString(5, row.note);
              insert.setString(6, row.nameUpper);
            })
        .build();
  }

  /** Serves any partition of any job, since it builds its components per execution. */
  Step createPartitionStep() {
    return execution -> {
      var parameters = execution.getJobParameters();
      new StepBuilder("copy", repository)
          .<Row, Row>chunk(getChunkSize(parameters))
          .transactionManager(transactions)
          .reader(createReader(parameters, KeyRanges.buildCondition(execution)))
          .processor(Row::process)
          .writer(createWriter(parameters))
          .build()
          .execute(execution);
    };
  }
}
