package peer;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.DataOutputStream;
import java.io.IOException;
import java.sql.SQLException;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import javax.sql.DataSource;
import org.postgresql.PGConnection;
import org.postgresql.copy.PGCopyOutputStream;
import org.postgresql.util.ByteConverter;
import org.springframework.batch.infrastructure.item.Chunk;
import org.springframework.batch.infrastructure.item.ItemWriter;
import org.springframework.jdbc.datasource.DataSourceUtils;

/** Writes a chunk by binary COPY, in the chunk's transaction. */
record CopyWriter(DataSource database) implements ItemWriter<Row> {
  private static final String COPY = "COPY dst FROM STDIN (FORMAT binary)";
  private static final byte[] HEADER = "PGCOPY\n\377\r\n\0\0\0\0\0\0\0\0\0".getBytes(ISO_8859_1);
  private static final Instant POSTGRES_EPOCH = Instant.parse("2000-01-01T00:00:00Z");
  private static final int COLUMNS = 6;

  @Override
  public void write(Chunk<? extends Row> rows) throws IOException, SQLException {
    var connection = DataSourceUtils.getConnection(database).unwrap(PGConnection.class);
    try (var out = new DataOutputStream(new PGCopyOutputStream(connection, COPY))) {
      out.write(HEADER);
      for (Row row : rows.getItems()) {
        out.writeShort(COLUMNS);
        writeField(out, row.id);
        writeField(out, row.name);
        writeField(out, ByteConverter.numeric(row.amount));
        writeField(out, ChronoUnit.MICROS.between(POSTGRES_EPOCH, row.createdAt));
        writeField(out, row.note);
        writeField(out, row.nameUpper);
      }
      out.writeShort(-1);
    }
  }

  private static void writeField(DataOutputStream out, long value) throws IOException {
    out.writeInt(Long.BYTES);
    out.writeLong(value);
  }

  private static void writeField(DataOutputStream out, String value) throws IOException {
    if (value == null) {
      out.writeInt(-1);
    } else {
      writeField(out, value.getBytes(UTF_8));
    }
  }

  private static void writeField(DataOutputStream out, byte[] value) throws IOException {
    out.writeInt(value.length);
    out.write(value);
  }
}
