-- The columns are described in postgres/remote.sql.

CREATE TABLE chunkline_receipts (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    content LONGBLOB,
    PRIMARY KEY (run, step, epoch, chunk)
) {table_options};

CREATE TABLE chunkline_remote_order_records (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    scope VARCHAR(255) NOT NULL,
    run_started_at BIGINT NOT NULL,
    last_position BIGINT NOT NULL,
    id BIGINT NOT NULL,
    job VARCHAR(255) NOT NULL,
    min_key BIGINT NOT NULL,
    max_key BIGINT NOT NULL,
    entries LONGBLOB NOT NULL,
    PRIMARY KEY (scope, run_started_at, last_position, id)
) {table_options};

CREATE INDEX chunkline_remote_order_records_by_job ON chunkline_remote_order_records (job, run_started_at);

CREATE TABLE chunkline_remote_locks (
    scope VARCHAR(255) PRIMARY KEY
) {table_options};

CREATE TABLE chunkline_fences (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    is_open BIGINT NOT NULL,
    PRIMARY KEY (run, step, epoch)
) {table_options};
