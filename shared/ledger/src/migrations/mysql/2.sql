-- The columns are described in postgres/2.sql.

CREATE INDEX chunkline_runs_by_job ON chunkline_runs (job, started_at);

ALTER TABLE chunkline_runs ADD COLUMN computed_params LONGTEXT;

ALTER TABLE chunkline_steps ADD COLUMN upstream LONGBLOB;
ALTER TABLE chunkline_steps ADD COLUMN cursor_ordinal BIGINT;
CREATE INDEX chunkline_steps_by_cursor ON chunkline_steps (series, cursor_ordinal);
ALTER TABLE chunkline_steps ADD COLUMN order_rank BIGINT;
ALTER TABLE chunkline_steps ADD COLUMN cursor_state LONGBLOB;

CREATE TABLE chunkline_deferrals (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    item_keys LONGBLOB NOT NULL,
    planned_as BIGINT,
    PRIMARY KEY (run, step, chunk)
) {table_options};

CREATE TABLE chunkline_sink_samples (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    sample LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, sink)
) {table_options};

CREATE TABLE chunkline_sink_baselines (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    content LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, sink)
) {table_options};

CREATE TABLE chunkline_window_keys (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    page BIGINT NOT NULL,
    series VARCHAR(255) NOT NULL,
    summary LONGBLOB,
    min_rank LONGTEXT,
    max_rank VARCHAR(255),
    content LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, page)
) {table_options};

CREATE INDEX chunkline_window_keys_by_page ON chunkline_window_keys (series, page);
CREATE INDEX chunkline_window_keys_by_rank ON chunkline_window_keys (series, max_rank);

CREATE TABLE chunkline_order_records (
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

CREATE INDEX chunkline_order_records_by_job ON chunkline_order_records (job, run_started_at);

CREATE TABLE chunkline_positions (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    subject VARCHAR(255) NOT NULL,
    major BIGINT NOT NULL,
    minor BIGINT NOT NULL,
    width BIGINT NOT NULL,
    PRIMARY KEY (run, step, subject)
) {table_options};

CREATE TABLE chunkline_cleanup_attempts (
    job VARCHAR(255) NOT NULL,
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    PRIMARY KEY (job, run, step, chunk)
) {table_options};

CREATE TABLE chunkline_conflicts (
    job VARCHAR(255) NOT NULL,
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    position BIGINT NOT NULL,
    item LONGTEXT NOT NULL,
    PRIMARY KEY (job, run, step, chunk, position)
) {table_options};

CREATE TABLE chunkline_input_hashes (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    page BIGINT NOT NULL,
    content LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, page)
) {table_options};
