-- The columns are described in postgres/3.sql.

CREATE INDEX chunkline_answers_by_request ON chunkline_answers (request);

CREATE TABLE chunkline_cache (
    request BLOB PRIMARY KEY,
    holder BIGINT,
    stored_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    response BLOB
);

CREATE INDEX chunkline_cache_by_expiry ON chunkline_cache (expires_at);

CREATE TABLE chunkline_rows_to_remove (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (run, step)
);

CREATE TABLE chunkline_chunk_samples (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    sample BLOB NOT NULL,
    PRIMARY KEY (run, step, sink, chunk)
);

CREATE TABLE chunkline_sink_counts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    shard BIGINT NOT NULL,
    row_count BIGINT NOT NULL,
    PRIMARY KEY (run, step, sink, shard)
);

CREATE TABLE chunkline_task_attempts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    PRIMARY KEY (run, step)
);

CREATE TABLE chunkline_api_usage (
    run TEXT NOT NULL,
    api TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (run, api)
);

CREATE TABLE chunkline_progress (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    items_finished BIGINT NOT NULL,
    items_failed BIGINT NOT NULL,
    PRIMARY KEY (run, step, chunk)
);

CREATE TABLE chunkline_pages (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    start_position BIGINT NOT NULL,
    page BIGINT NOT NULL,
    end_position BIGINT NOT NULL,
    state BLOB NOT NULL,
    hashes BLOB NOT NULL,
    records BLOB,
    PRIMARY KEY (run, step, start_position, page)
);

CREATE TABLE chunkline_staged_parts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    part BIGINT NOT NULL,
    row_count BIGINT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (run, step, chunk, part)
);

CREATE TABLE chunkline_sink_scopes (
    scope TEXT PRIMARY KEY,
    writer_started_at BIGINT NOT NULL,
    publisher_started_at BIGINT NOT NULL
);

CREATE TABLE chunkline_remote_sinks (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    job TEXT NOT NULL,
    url TEXT NOT NULL,
    base_count BIGINT NOT NULL,
    is_closed BIGINT NOT NULL,
    PRIMARY KEY (run, step, epoch)
);
