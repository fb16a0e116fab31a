package peer;

import java.io.Externalizable;
import java.io.IOException;
import java.io.ObjectInput;
import java.io.ObjectOutput;
import java.math.BigDecimal;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.Instant;
import java.time.OffsetDateTime;
import java.util.Locale;

/** An item of the copy job. It serializes itself, since reflection would cost more than the job. */
public final class Row implements Externalizable {
  long id;
  String name;
  BigDecimal amount;
  Instant createdAt;
  String note;
  String nameUpper;

  public Row() {}

  Row(ResultSet columns, int rowNumber) throws SQLException {
    id = columns.getLong(1);
    name = columns.getString(2);
    amount = columns.getBigDecimal(3);
    createdAt = columns.getObject(4, OffsetDateTime.class).toInstant();
    note = columns.getString(5);
  }

  Row process() {
    nameUpper = name.toUpperCase(Locale.ROOT);
    return this;
  }

  @Override
  public void writeExternal(ObjectOutput out) throws IOException {
    out.writeLong(id);
    out.writeUTF(name);
    out.writeLong(amount.movePointRight(2).longValueExact());
    out.writeLong(createdAt.getEpochSecond());
    out.writeInt(createdAt.getNano());
    out.writeBoolean(note != null);
    if (note != null) {
      out.writeUTF(note);
    }
  }

  @Override
  public void readExternal(ObjectInput in) throws IOException {
    id = in.readLong();
    name = in.readUTF();
    amount = BigDecimal.valueOf(in.readLong(), 2);
    createdAt = Instant.ofEpochSecond(in.readLong(), in.readInt());
    note = in.readBoolean() ? in.readUTF() : null;
  }
}
