-- The tables in the database of a sink that has a `url`.

-- Chunks that have committed. `run` starts with the ledger's id, here and in chunkline_fences.
CREATE TABLE chunkline_receipts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    -- What the ledger records for the chunk, as MessagePack. It is null for a chunk that is split.
    content BYTEA,
    PRIMARY KEY (run, step, epoch, chunk)
);

-- Like chunkline_order_records in the ledger. `job` starts with the ledger's id.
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
    entries BYTEA NOT NULL,
    PRIMARY KEY (scope, run_started_at, last_position, id)
);

CREATE INDEX chunkline_remote_order_records_by_job ON chunkline_remote_order_records (job, run_started_at);

-- Rows that commits lock to serialize their writes to a table.
CREATE TABLE chunkline_remote_locks (
    scope TEXT PRIMARY KEY
);

-- Step executions that may commit while `is_open` is 1. This table is created last, so it implies the others.
CREATE TABLE chunkline_fences (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    is_open BIGINT NOT NULL,
    PRIMARY KEY (run, step, epoch)
);
