-- The columns are described in postgres/2.sql.

CREATE INDEX chunkline_runs_by_job ON chunkline_runs (job, started_at);

ALTER TABLE chunkline_runs ADD COLUMN computed_params TEXT;

ALTER TABLE chunkline_steps ADD COLUMN upstream BLOB;
ALTER TABLE chunkline_steps ADD COLUMN cursor_ordinal BIGINT;
CREATE INDEX chunkline_steps_by_cursor ON chunkline_steps (series, cursor_ordinal);
ALTER TABLE chunkline_steps ADD COLUMN order_rank BIGINT;
ALTER TABLE chunkline_steps ADD COLUMN cursor_state BLOB;

CREATE TABLE chunkline_deferrals (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    item_keys BLOB NOT NULL,
    planned_as BIGINT,
    PRIMARY KEY (run, step, chunk)
);

CREATE TABLE chunkline_sink_samples (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    sample BLOB NOT NULL,
    PRIMARY KEY (run, step, sink)
);

CREATE TABLE chunkline_sink_baselines (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (run, step, sink)
);

CREATE TABLE chunkline_window_keys (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    page BIGINT NOT NULL,
    series TEXT NOT NULL,
    summary BLOB,
    min_rank TEXT,
    max_rank TEXT,
    content BLOB NOT NULL,
    PRIMARY KEY (run, step, page)
);

CREATE INDEX chunkline_window_keys_by_page ON chunkline_window_keys (series, page);
CREATE INDEX chunkline_window_keys_by_rank ON chunkline_window_keys (series, max_rank);

CREATE TABLE chunkline_order_records (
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

CREATE INDEX chunkline_order_records_by_job ON chunkline_order_records (job, run_started_at);

CREATE TABLE chunkline_positions (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    subject TEXT NOT NULL,
    major BIGINT NOT NULL,
    minor BIGINT NOT NULL,
    width BIGINT NOT NULL,
    PRIMARY KEY (run, step, subject)
);

CREATE TABLE chunkline_cleanup_attempts (
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    PRIMARY KEY (job, run, step, chunk)
);

CREATE TABLE chunkline_conflicts (
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    position BIGINT NOT NULL,
    item TEXT NOT NULL,
    PRIMARY KEY (job, run, step, chunk, position)
);

CREATE TABLE chunkline_input_hashes (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    page BIGINT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (run, step, page)
);
