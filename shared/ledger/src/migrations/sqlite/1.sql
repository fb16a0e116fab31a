-- The columns are described in postgres/1.sql.

CREATE TABLE chunkline_runs (
    run TEXT PRIMARY KEY,
    job TEXT NOT NULL,
    params TEXT NOT NULL,
    params_hash TEXT NOT NULL,
    ordinal BIGINT NOT NULL,
    run_key TEXT,
    sole_run_of TEXT,
    job_path TEXT NOT NULL,
    job_text TEXT NOT NULL,
    status TEXT NOT NULL,
    cause TEXT,
    epoch BIGINT NOT NULL,
    step BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    heartbeat_at BIGINT NOT NULL,
    ended_at BIGINT,
    pruned BIGINT NOT NULL DEFAULT 0,
    throughput BLOB,
    UNIQUE (job, params_hash, ordinal),
    UNIQUE (job, run_key),
    UNIQUE (sole_run_of)
);

CREATE INDEX chunkline_runs_by_status ON chunkline_runs (status);

CREATE TABLE chunkline_steps (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    name TEXT NOT NULL,
    definition BLOB,
    series TEXT,
    fingerprint BIGINT,
    chunks BIGINT NOT NULL,
    planned_through BLOB,
    plan_closed BIGINT NOT NULL,
    completed_at BIGINT,
    PRIMARY KEY (run, step)
);

CREATE INDEX chunkline_steps_by_series ON chunkline_steps (series, completed_at);

CREATE TABLE chunkline_chunks (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    bounds BLOB NOT NULL,
    items BIGINT NOT NULL,
    retries BIGINT,
    PRIMARY KEY (run, step, chunk)
);

CREATE INDEX chunkline_chunks_by_retried ON chunkline_chunks (run, step, retries) WHERE retries IS NOT NULL;

CREATE TABLE chunkline_completions (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    items_read BIGINT NOT NULL,
    items_retried BIGINT NOT NULL,
    items_done BIGINT NOT NULL,
    items_filtered BIGINT NOT NULL,
    items_failed BIGINT NOT NULL,
    rows_written BIGINT NOT NULL,
    digest BIGINT,
    PRIMARY KEY (run, step, chunk)
);

CREATE TABLE chunkline_tallies (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    block BIGINT NOT NULL,
    retried_block BIGINT NOT NULL,
    chunks BIGINT NOT NULL,
    items_read BIGINT NOT NULL,
    items_retried BIGINT NOT NULL,
    items_done BIGINT NOT NULL,
    items_filtered BIGINT NOT NULL,
    items_failed BIGINT NOT NULL,
    rows_written BIGINT NOT NULL,
    PRIMARY KEY (run, step, block, retried_block)
);

CREATE TABLE chunkline_failures (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    position BIGINT NOT NULL,
    item_key BLOB NOT NULL,
    item TEXT NOT NULL,
    cause TEXT NOT NULL,
    PRIMARY KEY (run, step, chunk, position)
);

CREATE TABLE chunkline_cleanups (
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    item_keys BLOB NOT NULL,
    PRIMARY KEY (job, run, step, chunk)
);

CREATE TABLE chunkline_leases (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    holder BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    calls_api BIGINT NOT NULL,
    PRIMARY KEY (run, step, chunk)
);

CREATE TABLE chunkline_attempts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    items TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    PRIMARY KEY (run, step, items)
);

CREATE TABLE chunkline_answers (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    request BLOB NOT NULL,
    answer BLOB NOT NULL,
    PRIMARY KEY (run, step, chunk, request)
);

CREATE TABLE chunkline_limits (
    api TEXT PRIMARY KEY,
    state BLOB NOT NULL
);

CREATE TABLE chunkline_consumers (
    run TEXT NOT NULL,
    consumer TEXT NOT NULL,
    serves BIGINT NOT NULL,
    note TEXT,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (run, consumer)
);
