package peer;

import java.util.HashMap;
import java.util.Map;
import javax.sql.DataSource;
import org.springframework.batch.core.partition.Partitioner;
import org.springframework.batch.core.step.StepExecution;
import org.springframework.batch.infrastructure.item.ExecutionContext;
import org.springframework.jdbc.core.JdbcTemplate;

/** Splits a table into equal ranges of its {@code id}. */
record KeyRanges(DataSource database, String table) implements Partitioner {
  static String buildCondition(StepExecution partition) {
    var range = partition.getExecutionContext();
    return "id BETWEEN " + range.getLong("first") + " AND " + range.getLong("last");
  }

  @Override
  public Map<String, ExecutionContext> partition(int count) {
    var keys = new JdbcTemplate(database).queryForMap("SELECT min(id), max(id) FROM " + table);
    long minId = (long) keys.get("min");
    long maxId = (long) keys.get("max");
    long width = (maxId - minId) / count + 1;
    var partitions = new HashMap<String, ExecutionContext>();
    for (long first = minId; first <= maxId; first += width) {
      var range = Map.<String, Object>of("first", first, "last", first + width - 1);
      partitions.put("from" + first, new ExecutionContext(range));
    }
    return partitions;
  }
}
