-- The columns are described in postgres/3.sql.

CREATE INDEX chunkline_answers_by_request ON chunkline_answers (request);

CREATE TABLE chunkline_cache (
    request VARBINARY(1000) PRIMARY KEY,
    holder BIGINT,
    stored_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    response LONGBLOB
) {table_options};

CREATE INDEX chunkline_cache_by_expiry ON chunkline_cache (expires_at);

CREATE TABLE chunkline_rows_to_remove (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    content LONGBLOB NOT NULL,
    PRIMARY KEY (run, step)
) {table_options};

CREATE TABLE chunkline_chunk_samples (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    sample LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, sink, chunk)
) {table_options};

CREATE TABLE chunkline_sink_counts (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    shard BIGINT NOT NULL,
    row_count BIGINT NOT NULL,
    PRIMARY KEY (run, step, sink, shard)
) {table_options};

CREATE TABLE chunkline_task_attempts (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    PRIMARY KEY (run, step)
) {table_options};

CREATE TABLE chunkline_api_usage (
    run VARCHAR(255) NOT NULL,
    api VARCHAR(255) NOT NULL,
    content LONGBLOB NOT NULL,
    PRIMARY KEY (run, api)
) {table_options};

CREATE TABLE chunkline_progress (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    items_finished BIGINT NOT NULL,
    items_failed BIGINT NOT NULL,
    PRIMARY KEY (run, step, chunk)
) {table_options};

CREATE TABLE chunkline_pages (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    start_position BIGINT NOT NULL,
    page BIGINT NOT NULL,
    end_position BIGINT NOT NULL,
    state LONGBLOB NOT NULL,
    hashes LONGBLOB NOT NULL,
    records LONGBLOB,
    PRIMARY KEY (run, step, start_position, page)
) {table_options};

CREATE TABLE chunkline_staged_parts (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    part BIGINT NOT NULL,
    row_count BIGINT NOT NULL,
    content LONGBLOB NOT NULL,
    PRIMARY KEY (run, step, chunk, part)
) {table_options};

CREATE TABLE chunkline_sink_scopes (
    scope VARCHAR(255) PRIMARY KEY,
    writer_started_at BIGINT NOT NULL,
    publisher_started_at BIGINT NOT NULL
) {table_options};

CREATE TABLE chunkline_remote_sinks (
    run VARCHAR(255) NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    job VARCHAR(255) NOT NULL,
    url LONGTEXT NOT NULL,
    base_count BIGINT NOT NULL,
    is_closed BIGINT NOT NULL,
    PRIMARY KEY (run, step, epoch)
) {table_options};
