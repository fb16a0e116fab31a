-- The columns are described in postgres/remote.sql.

CREATE TABLE chunkline_receipts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    content BLOB,
    PRIMARY KEY (run, step, epoch, chunk)
);

CREATE TABLE chunkline_remote_order_records (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    scope TEXT NOT NULL,
    run_started_at BIGINT NOT NULL,
    last_position BIGINT NOT NULL,
    id BIGINT NOT NULL,
    job TEXT NOT NULL,
    min_key BIGINT NOT NULL,
    max_key BIGINT NOT NULL,
    entries BLOB NOT NULL,
    PRIMARY KEY (scope, run_started_at, last_position, id)
);

CREATE INDEX chunkline_remote_order_records_by_job ON chunkline_remote_order_records (job, run_started_at);

CREATE TABLE chunkline_remote_locks (
    scope TEXT PRIMARY KEY
);

CREATE TABLE chunkline_fences (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    is_open BIGINT NOT NULL,
    PRIMARY KEY (run, step, epoch)
);
