CREATE TABLE IF NOT EXISTS chunkline_ledger (id VARCHAR(255) PRIMARY KEY, version BIGINT NOT NULL) {table_options};
