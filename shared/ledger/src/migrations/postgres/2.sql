CREATE INDEX chunkline_runs_by_job ON chunkline_runs (job, started_at);

-- A JSON array of the names of the parameters that were computed rather than given.
ALTER TABLE chunkline_runs ADD COLUMN computed_params TEXT;

-- The earlier steps that this one depends on, each with the number of rows it had written when this one started.
ALTER TABLE chunkline_steps ADD COLUMN upstream BYTEA;
-- Orders the steps of a series by their windows.
ALTER TABLE chunkline_steps ADD COLUMN cursor_ordinal BIGINT;
CREATE INDEX chunkline_steps_by_cursor ON chunkline_steps (series, cursor_ordinal);
-- For a time window: when the run started that first had it, which ranks its writes.
ALTER TABLE chunkline_steps ADD COLUMN order_rank BIGINT;
-- What the next run of an incremental step needs besides this one's window.
ALTER TABLE chunkline_steps ADD COLUMN cursor_state BYTEA;

-- Items that a completion neither wrote nor failed, and that a later chunk processes.
CREATE TABLE chunkline_deferrals (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    item_keys BYTEA NOT NULL,
    -- That later chunk, once it is planned.
    planned_as BIGINT,
    PRIMARY KEY (run, step, chunk)
);

-- Values of some of the first rows that a step wrote, which show whether its sink still has them.
CREATE TABLE chunkline_sink_samples (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    sample BYTEA NOT NULL,
    PRIMARY KEY (run, step, sink)
);

-- The state in which a later step left the sink of this one.
CREATE TABLE chunkline_sink_baselines (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (run, step, sink)
);

-- Hashes of the keys that a time window held when its step started.
CREATE TABLE chunkline_window_keys (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    page BIGINT NOT NULL,
    series TEXT NOT NULL,
    -- In page 0, once all pages are written: the window and the checksum of its keys.
    summary BYTEA,
    -- Bounds of a value that is derived from each key. They are null if the page is empty.
    min_rank TEXT,
    max_rank TEXT,
    content BYTEA NOT NULL,
    PRIMARY KEY (run, step, page)
);

CREATE INDEX chunkline_window_keys_by_page ON chunkline_window_keys (series, page);
CREATE INDEX chunkline_window_keys_by_rank ON chunkline_window_keys (series, max_rank);

-- The sink keys that one commit wrote, and the source position of the item that wrote each.
CREATE TABLE chunkline_order_records (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    -- A hash of the job, the step's name, and the sink's table and key.
    scope TEXT NOT NULL,
    run_started_at BIGINT NOT NULL,
    -- The major part of the greatest position in `entries`.
    last_position BIGINT NOT NULL,
    id BIGINT NOT NULL,
    job TEXT NOT NULL,
    -- Bounds of a number that is derived from the first key field.
    min_key BIGINT NOT NULL,
    max_key BIGINT NOT NULL,
    entries BYTEA NOT NULL,
    PRIMARY KEY (scope, run_started_at, last_position, id)
);

CREATE INDEX chunkline_order_records_by_job ON chunkline_order_records (job, run_started_at);

-- The source positions that a chunk's number does not give: those of split chunks, and of failed or deferred items.
CREATE TABLE chunkline_positions (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    -- A hash of a chunk's number or of an item's key.
    subject TEXT NOT NULL,
    major BIGINT NOT NULL,
    minor BIGINT NOT NULL,
    width BIGINT NOT NULL,
    PRIMARY KEY (run, step, subject)
);

-- The pending clean-ups that a producer has started, and that may therefore have taken effect.
CREATE TABLE chunkline_cleanup_attempts (
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    PRIMARY KEY (job, run, step, chunk)
);

-- Items that changed in another database between their read and their clean-up. A row stays until it is accepted.
CREATE TABLE chunkline_conflicts (
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    position BIGINT NOT NULL,
    item TEXT NOT NULL,
    PRIMARY KEY (job, run, step, chunk, position)
);

-- The hashes of the records of a step's input. Page 0 has the names of the hashed columns.
CREATE TABLE chunkline_input_hashes (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    page BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (run, step, page)
);
