-- A saved response is found by its request, since an item may move to another chunk or run.
CREATE INDEX chunkline_answers_by_request ON chunkline_answers (request);

-- The responses of APIs with a `cache_ttl`. A row with no response is a claim on a call that is under way.
CREATE TABLE chunkline_cache (
    request BYTEA PRIMARY KEY,
    -- A claim is valid while this holder has a lease.
    holder BIGINT,
    stored_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    response BYTEA
);

CREATE INDEX chunkline_cache_by_expiry ON chunkline_cache (expires_at);

-- Rows that a task must remove from the sink before this step repeats their input.
CREATE TABLE chunkline_rows_to_remove (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (run, step)
);

-- Values of some rows of each commit of a step. They are merged into chunk 0 when the step ends.
CREATE TABLE chunkline_chunk_samples (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    sample BYTEA NOT NULL,
    PRIMARY KEY (run, step, sink, chunk)
);

-- The rows that a step with a sink group wrote to each sink. The total is the sum over the shards.
CREATE TABLE chunkline_sink_counts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    sink BIGINT NOT NULL,
    shard BIGINT NOT NULL,
    row_count BIGINT NOT NULL,
    PRIMARY KEY (run, step, sink, shard)
);

-- Incomplete tasks that may have written to a table without transactions.
CREATE TABLE chunkline_task_attempts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    PRIMARY KEY (run, step)
);

-- The calls, cache hits and cost of each of a run's steps.
CREATE TABLE chunkline_api_usage (
    run TEXT NOT NULL,
    api TEXT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (run, api)
);

-- How far the calls of an incomplete chunk are. A row with failed items stays after the commit, for `skip_limit`.
CREATE TABLE chunkline_progress (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    items_finished BIGINT NOT NULL,
    items_failed BIGINT NOT NULL,
    PRIMARY KEY (run, step, chunk)
);

-- The pages that a listing has fetched. A page holds the records above `start_position` and up to `end_position`.
CREATE TABLE chunkline_pages (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    start_position BIGINT NOT NULL,
    page BIGINT NOT NULL,
    end_position BIGINT NOT NULL,
    -- The listing's state after this page, with the cursor of the next one.
    state BYTEA NOT NULL,
    -- The hashes of the keys and the cursor that the listing first saw in this page.
    hashes BYTEA NOT NULL,
    -- Null once their items are written.
    records BYTEA,
    PRIMARY KEY (run, step, start_position, page)
);

-- What the chunks of a step have stored for its publication: rows, or keys.
CREATE TABLE chunkline_staged_parts (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    chunk BIGINT NOT NULL,
    part BIGINT NOT NULL,
    row_count BIGINT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (run, step, chunk, part)
);

-- A part is read once, so it is not worth compressing.
ALTER TABLE chunkline_staged_parts ALTER COLUMN content SET STORAGE EXTERNAL;

-- For a sink's table, or a job's rows in it: a lock, and the start of the newest run that wrote or published there.
CREATE TABLE chunkline_sink_scopes (
    scope TEXT PRIMARY KEY,
    writer_started_at BIGINT NOT NULL,
    publisher_started_at BIGINT NOT NULL
);

-- The fences that step executions have opened in the databases of sinks that have a `url`.
CREATE TABLE chunkline_remote_sinks (
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    job TEXT NOT NULL,
    -- The setting, with placeholders for its secrets.
    url TEXT NOT NULL,
    -- The number of chunks that the step had written when the fence was opened.
    base_count BIGINT NOT NULL,
    is_closed BIGINT NOT NULL,
    PRIMARY KEY (run, step, epoch)
);
