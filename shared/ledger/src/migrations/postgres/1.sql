-- Times are microseconds since 1970 on the database's clock. {bytes} columns hold MessagePack.

CREATE TABLE chunkline_runs (
    run TEXT PRIMARY KEY,
    job TEXT NOT NULL,
    params TEXT NOT NULL,
    params_hash TEXT NOT NULL,
    -- Counts the runs of this job with these parameters, so that two producers cannot both start the next.
    ordinal BIGINT NOT NULL,
    run_key TEXT,
    -- An incremental job's name, until the run is completed or cancelled: it has one such run at a time.
    sole_run_of TEXT,
    job_path TEXT NOT NULL,
    job_text TEXT NOT NULL,
    status TEXT NOT NULL,
    cause TEXT,
    epoch BIGINT NOT NULL,
    -- The step that this epoch has come to; 0 before any.
    step BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    heartbeat_at BIGINT NOT NULL,
    ended_at BIGINT,
    -- 1 once tallies stand for all of its completions, which may then be deleted.
    pruned BIGINT NOT NULL DEFAULT 0,
    -- Of that step, once its producer has measured it.
    throughput {bytes},
    UNIQUE (job, params_hash, ordinal),
    UNIQUE (job, run_key),
    UNIQUE (sole_run_of)
);

CREATE INDEX chunkline_runs_by_status ON chunkline_runs (status);

CREATE TABLE chunkline_steps (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    name TEXT NOT NULL,
    -- Null until the step starts.
    definition {bytes},
    -- Shared by the steps, one of each run, whose windows of time follow one another.
    series TEXT,
    fingerprint BIGINT,
    chunks BIGINT NOT NULL,
    planned_through {bytes},
    plan_closed BIGINT NOT NULL,
    completed_at BIGINT,
    PRIMARY KEY (run, step)
);

CREATE INDEX chunkline_steps_by_series ON chunkline_steps (series, completed_at);

CREATE TABLE chunkline_chunks (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    bounds {bytes} NOT NULL,
    items BIGINT NOT NULL,
    -- The earlier chunk whose failed items this one tries again.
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
    -- The sum of the digests of the items that did not fail; null for a chunk that was split.
    digest BIGINT,
    PRIMARY KEY (run, step, chunk)
);

-- The sums of the completions of a block of chunks, once all of them are complete.
CREATE TABLE chunkline_tallies (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    -- A block is named by its first chunk.
    block BIGINT NOT NULL,
    -- Where the items that these chunks retried had failed, or 0.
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
    item_key {bytes} NOT NULL,
    item TEXT NOT NULL,
    cause TEXT NOT NULL,
    PRIMARY KEY (run, step, chunk, position)
);

-- Items that a completion consumed, and that are still to be deleted or marked in another database.
CREATE TABLE chunkline_cleanups (
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    item_keys {bytes} NOT NULL,
    PRIMARY KEY (job, run, step, chunk)
);

CREATE TABLE chunkline_leases (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    holder BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    -- For an autoscaler: more consumers speed up a command, and only share an API's limit.
    calls_api BIGINT NOT NULL,
    PRIMARY KEY (run, step, chunk)
);

CREATE TABLE chunkline_attempts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    -- A hash of the first and the last item's key.
    items TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    PRIMARY KEY (run, step, items)
);

CREATE TABLE chunkline_answers (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    request {bytes} NOT NULL,
    answer {bytes} NOT NULL,
    PRIMARY KEY (run, step, chunk, request)
);

CREATE TABLE chunkline_limits (
    api TEXT PRIMARY KEY,
    state {bytes} NOT NULL
);

CREATE TABLE chunkline_consumers (
    run TEXT NOT NULL,
    consumer TEXT NOT NULL,
    serves BIGINT NOT NULL,
    note TEXT,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (run, consumer)
);
