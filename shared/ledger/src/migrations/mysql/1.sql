-- The columns are described in postgres/1.sql.
-- A column in a key needs a length. Three such columns fit in the 3,072 bytes of an index.

CREATE TABLE chunkline_runs (
    run VARCHAR(255) PRIMARY KEY,
    job VARCHAR(255) NOT NULL,
    params LONGTEXT NOT NULL,
    params_hash VARCHAR(255) NOT NULL,
    ordinal BIGINT NOT NULL,
    run_key VARCHAR(255),
    sole_run_of VARCHAR(255),
    job_path LONGTEXT NOT NULL,
    job_text LONGTEXT NOT NULL,
    status VARCHAR(255) NOT NULL,
    cause LONGTEXT,
    epoch BIGINT NOT NULL,
    step BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    heartbeat_at BIGINT NOT NULL,
    ended_at BIGINT,
    pruned BIGINT NOT NULL DEFAULT 0,
    throughput LONGBLOB,
    UNIQUE (job, params_hash, ordinal),
    UNIQUE (job, run_key),
    UNIQUE (sole_run_of)
) {table_options};

CREATE INDEX chunkline_runs_by_status ON chunkline_runs (status);

CREATE TABLE chunkline_steps (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    name LONGTEXT NOT NULL,
    definition LONGBLOB,
    series VARCHAR(255),
    fingerprint BIGINT,
    chunks BIGINT NOT NULL,
    planned_through LONGBLOB,
    plan_closed BIGINT NOT NULL,
    completed_at BIGINT,
    PRIMARY KEY (run, step)
) {table_options};

CREATE INDEX chunkline_steps_by_series ON chunkline_steps (series, completed_at);

CREATE TABLE chunkline_chunks (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    bounds LONGBLOB NOT NULL,
    items BIGINT NOT NULL,
    retries BIGINT,
    PRIMARY KEY (run, step, chunk)
) {table_options};

CREATE INDEX chunkline_chunks_by_retried ON chunkline_chunks (run, step, retries);

CREATE TABLE chunkline_completions (
    run VARCHAR(255) NOT NULL,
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
) {table_options};

CREATE TABLE chunkline_tallies (
    run VARCHAR(255) NOT NULL,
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
) {table_options};

CREATE TABLE chunkline_failures (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    position BIGINT NOT NULL,
    item_key LONGBLOB NOT NULL,
    item LONGTEXT NOT NULL,
    cause LONGTEXT NOT NULL,
    PRIMARY KEY (run, step, chunk, position)
) {table_options};

CREATE TABLE chunkline_cleanups (
    job VARCHAR(255) NOT NULL,
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    item_keys LONGBLOB NOT NULL,
    PRIMARY KEY (job, run, step, chunk)
) {table_options};

CREATE TABLE chunkline_leases (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    holder BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    calls_api BIGINT NOT NULL,
    PRIMARY KEY (run, step, chunk)
) {table_options};

CREATE TABLE chunkline_attempts (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    items VARCHAR(255) NOT NULL,
    attempts BIGINT NOT NULL,
    PRIMARY KEY (run, step, items)
) {table_options};

CREATE TABLE chunkline_answers (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    request VARBINARY(1000) NOT NULL,
    answer LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, chunk, request)
) {table_options};

CREATE TABLE chunkline_limits (
    api VARCHAR(255) PRIMARY KEY,
    state LONGBLOB NOT NULL
) {table_options};

CREATE TABLE chunkline_consumers (
    run VARCHAR(255) NOT NULL,
    consumer VARCHAR(255) NOT NULL,
    serves BIGINT NOT NULL,
    note LONGTEXT,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (run, consumer)
) {table_options};
