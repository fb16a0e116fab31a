//! Last-write-wins ordering: if several items have the same sink key, the last in source order determines the row.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_retried_item_keeps_its_position_in_every_mode,
    keys_are_equal_by_the_collation_of_the_table,
    a_retried_older_run_does_not_overwrite_a_newer_run,
    keep_existing_does_not_depend_on_commit_order,
    keep_existing_follows_newer_in_any_commit_order,
    keep_existing_applies_to_a_not_null_column,
    keep_existing_compares_instants_in_any_time_zone,
    the_last_group_of_an_aggregate_replaces_the_other_fields,
    a_retried_item_keeps_its_position_under_an_aggregate,
    many_retried_commits_do_not_overwrite_later_items,
);
on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory]:
    a_slow_chunk_does_not_overwrite_a_later_chunk,
);
on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Rabbit, sqlite = Sqlite + Rabbit]:
    the_last_item_wins_across_consumers_and_partitions,
);

/// A processor that fails the items whose `stage` is not in the table `stages`.
const STAGE_LOOKUP: &str =
    "{ type = 'lookup', table = 'stages', on = { stage = 'stage' }, take = { stage = 'stage' } }";

/// Runs a step whose items commit in the order of their `stage` field. The first attempt writes only stage 0, and each
/// `resume` writes the next stage, up to `last_stage`.
async fn run_in_stages(env: &TestEnvironment, source: &str, sink: &str, last_stage: u32) {
    let step = format!(
        "chunk_size = 3\nsource = {{ {source} }}
         processors = [{STAGE_LOOKUP}, {{ type = 'map', drop = ['stage'] }}]
         sink = {{ type = 'sql', table = 'dst', {sink} }}"
    );
    run_step_in_stages(env, &step, last_stage).await;
}

/// Like [`run_in_stages`], for a `step` whose processors include [`STAGE_LOOKUP`].
async fn run_step_in_stages(env: &TestEnvironment, step: &str, last_stage: u32) {
    env.execute_sql("DROP TABLE IF EXISTS stages; CREATE TABLE stages (stage BIGINT); INSERT INTO stages VALUES (0)").await;
    env.write_job(&format!("[[steps]]\nname = 'load'\nskip_limit = 99\n{step}"));
    let run_id = env.run_job(&["--again"]).await.assert_exit_code(3).run_id();
    for stage in 1..=last_stage {
        env.execute_sql(&format!("INSERT INTO stages VALUES ({stage})")).await;
        env.run_command(&["resume", &run_id]).await.assert_exit_code(if stage == last_stage {
            0
        } else {
            3
        });
    }
    assert_eq!(
        env.count_rows("chunkline_order_records").await
            + env.count_rows("chunkline_positions").await,
        0
    );
}

const FILE_SOURCE: &str = "type = 'file', path = 'in.csv', header = true";

async fn a_retried_item_keeps_its_position_in_every_mode(env: TestEnvironment) {
    env
        .execute_sql(
            "CREATE TABLE src (id VARCHAR(9) PRIMARY KEY, stage BIGINT, k BIGINT, n BIGINT, version BIGINT);
             INSERT INTO src VALUES ('a', 2, 1, 1, 7), ('b', 0, 2, 2, 7), ('c', 1, 2, 4, 7), ('d', 0, 1, 8, 7),
                 ('e', 1, 1, 16, 7), ('f', 2, 3, 32, 7), ('g', 1, 3, 64, 7)",
        )
        .await;
    env.write_file(
        "in.csv",
        "id,stage,k,n,version\na,2,1,1,7\nb,0,2,2,7\nc,1,2,4,7\nd,0,1,8,7\ne,1,1,16,7\nf,2,3,32,7\ng,1,3,64,7\n",
    );
    let last_items = ["1e16", "2c4", "3g64"];
    for (mode, expected) in [
        ("'upsert'", last_items),
        ("'upsert', newer = 'version'", last_items),
        ("'update'", last_items),
        ("'accumulate', add = 'n'", ["1e25", "2c6", "3g96"]),
    ] {
        for source in [FILE_SOURCE, "type = 'sql', table = 'src'"] {
            env
                .execute_sql(
                    "DROP TABLE IF EXISTS dst; CREATE TABLE dst (k BIGINT PRIMARY KEY, id TEXT, n BIGINT, version BIGINT)",
                )
                .await;
            if mode == "'update'" {
                env.execute_sql("INSERT INTO dst (k) VALUES (1), (2), (3)").await;
            }
            run_in_stages(&env, source, &format!("key = 'k', mode = {mode}"), 2).await;
            assert_eq!(
                env.fetch_texts("SELECT k || id || n FROM dst").await,
                expected,
                "{mode} from {source}"
            );
        }
    }
}

async fn keys_are_equal_by_the_collation_of_the_table(env: TestEnvironment) {
    let key_types: &[(&str, [&str; 2])] = match env.database_kind {
        DatabaseKind::Sqlite => &[
            ("TEXT COLLATE NOCASE", ["a", "A"]),
            ("TEXT COLLATE RTRIM", ["a", "\"a \""]),
            ("NUMERIC", ["1.0", "1.00"]),
        ],
        DatabaseKind::Mysql => &[
            ("VARCHAR(9) COLLATE utf8mb4_general_ci", ["é", "\"E \""]),
            ("VARCHAR(9) CHARACTER SET latin1", ["a", "A"]),
            ("DECIMAL(5,2)", ["1.0", "1.00"]),
            ("DATETIME", ["2026-01-01 00:00:00.1", "2026-01-01 00:00:00.2"]),
        ],
        DatabaseKind::Postgres => {
            env
                .execute_sql(
                    "CREATE EXTENSION citext;
                     CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level1', deterministic = false)",
                )
                .await;
            &[
                ("citext", ["a", "A"]),
                ("text COLLATE caseless", ["é", "E"]),
                ("char(3)", ["a", "\"a \""]),
                ("numeric", ["1.0", "1.00"]),
                ("timestamp(0)", ["2026-01-01 00:00:00.1", "2026-01-01 00:00:00.2"]),
            ]
        }
    };
    for (key_type, [first_key, second_key]) in key_types {
        env.execute_sql(&format!("DROP TABLE IF EXISTS dst; CREATE TABLE dst (k {key_type} PRIMARY KEY, v TEXT, n BIGINT)")).await;
        env.write_file(
            "in.csv",
            format!("stage,k,v,n\n1,{second_key},1st,1\n1,{second_key},2nd,2\n1,{second_key},3rd,4\n0,{first_key},4th,8\n0,{second_key},5th,16\n0,{first_key},last,32\n"),
        );
        run_in_stages(&env, FILE_SOURCE, "mode = 'accumulate', key = 'k', add = 'n'", 1).await;
        assert_eq!(env.fetch_texts("SELECT v || n FROM dst").await, ["last63"], "{key_type}");
    }
}

async fn a_retried_older_run_does_not_overwrite_a_newer_run(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (stage BIGINT PRIMARY KEY); INSERT INTO src VALUES (1), (2), (3);
             CREATE TABLE stages (stage BIGINT); INSERT INTO stages VALUES (1)",
    )
    .await;
    env.write_job(&format!(
        "params.label.default = 'old'
         [[steps]]\nname = 'load'\nskip_limit = 9\nsource = {{ type = 'sql', table = 'src' }}
         processors = [
             {{ type = 'filter', keep = \"stage < 3 OR :label = 'old'\" }},
             {{ type = 'map', set = {{ id = 'stage', label = ':label' }} }},
             {STAGE_LOOKUP},
         ]
         sink = {{ type = 'sql', table = 'dst', mode = 'upsert', key = 'id' }}"
    ));
    let older_run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    assert_eq!(
        env.count_rows("chunkline_order_records").await,
        0,
        "the sink key is the source key"
    );
    env.execute_sql("INSERT INTO stages VALUES (2), (3)").await;
    env.run_job(&["--param", "label=new"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("chunkline_order_records").await, 1);

    env.run_command(&["resume", &older_run_id]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT id || label FROM dst").await, ["1new", "2new", "3old"]);
    assert_eq!(env.count_rows("chunkline_order_records").await, 0);
}

/// Writes `in.csv` with one key for each of the 24 orders in which four items with these `values` can commit.
fn write_permutations(env: &TestEnvironment, header: &str, values: [&str; 4]) {
    let tuples = (0..256).map(|number| [0, 2, 4, 6].map(|shift| number >> shift & 3));
    let permutations = tuples.filter(|stages| (0..4).all(|stage| stages.contains(&stage)));
    let lines = permutations.enumerate().flat_map(|(key, stages)| {
        stages.into_iter().zip(values).map(move |(stage, value)| format!("{key},{stage},{value}\n"))
    });
    env.write_file("in.csv", format!("k,stage,{header}\n{}", lines.collect::<String>()));
}

/// Creates `dst` with a row of these `values` for each key of [`write_permutations`].
async fn create_stored_rows(env: &TestEnvironment, values: &str) {
    let rows = (0..24).map(|key| format!("({key}, {values})")).collect::<Vec<_>>().join(", ");
    env
        .execute_sql(&format!(
            "DROP TABLE IF EXISTS dst;
             CREATE TABLE dst (k BIGINT PRIMARY KEY, version BIGINT, name TEXT, a TEXT, b TEXT, c TEXT);
             INSERT INTO dst VALUES {rows}"
        ))
        .await;
}

async fn keep_existing_does_not_depend_on_commit_order(env: TestEnvironment) {
    write_permutations(&env, "version,name,a,b,c", ["1,w,a1,b1,", "1,x,a2,,", "1,y,,,", "1,,,,"]);
    for mode in ["'upsert'", "'update'", "'accumulate', add = 'version'"] {
        create_stored_rows(&env, "0, 'stored', 'a0', NULL, 'c0'").await;
        run_in_stages(
            &env,
            FILE_SOURCE,
            &format!("key = 'k', keep_existing = ['a', 'b', 'c'], mode = {mode}"),
            3,
        )
        .await;
        assert_eq!(
            env.count_rows("dst WHERE name IS NULL AND a || b || c = 'a2b1c0'").await,
            24,
            "{mode}"
        );
    }
}

async fn keep_existing_follows_newer_in_any_commit_order(env: TestEnvironment) {
    write_permutations(
        &env,
        "version,name,a,b,c",
        ["9,newest,,,", "7,x,a7,,", "6,y,a6,,", "3,z,a3,b3,c3"],
    );
    for mode in ["upsert", "update"] {
        create_stored_rows(&env, "5, 'stored', 'a5', 'b5', NULL").await;
        let sink = format!(
            "mode = '{mode}', key = 'k', newer = 'version', keep_existing = ['a', 'b', 'c']"
        );
        run_in_stages(&env, FILE_SOURCE, &sink, 3).await;
        let rows = env.fetch_texts("SELECT DISTINCT version || name || a || b || c FROM dst").await;
        assert_eq!(rows, ["9newesta7b5c3"], "{mode}");
    }
}

async fn keep_existing_applies_to_a_not_null_column(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE dst (k BIGINT PRIMARY KEY, name TEXT, a TEXT NOT NULL);
             INSERT INTO dst VALUES (1, '', 'stored'), (2, '', 'stored')",
    )
    .await;
    env.write_file("in.csv", "k,name,a\n1,x,\n2,x,given\n2,y,\n3,x,given\n3,y,\n4,x,\n");
    let build_job = |settings: &str| {
        format!(
            "[[steps]]\nname = 'load'\nskip_limit = 1\nsource = {{ {FILE_SOURCE} }}
             sink = {{ type = 'sql', table = 'dst', {settings} }}"
        )
    };
    for settings in ["keep_existing = 'a'", "mode = 'upsert', key = 'k', keep_existing = 'k'"] {
        env.write_job(&build_job(settings));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("`keep_existing`");
    }
    env.write_job(&build_job("mode = 'upsert', key = 'k', keep_existing = 'a'"));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([5, 0, 1]);
    assert_eq!(
        env.fetch_texts("SELECT k || name || a FROM dst").await,
        ["1xstored", "2ygiven", "3ygiven"]
    );
}

async fn keep_existing_compares_instants_in_any_time_zone(env: TestEnvironment) {
    let instant_type =
        if env.database_kind == DatabaseKind::Mysql { "TIMESTAMP" } else { "TIMESTAMPTZ" };
    env.execute_sql(&format!(
        "CREATE TABLE dst (k {instant_type} PRIMARY KEY, issued_at {instant_type}, low TEXT)"
    ))
    .await;
    env.write_job(&format!(
        "time_zone = 'Asia/Seoul'
         [[steps]]\nname = 'load'\nsource = {{ {FILE_SOURCE} }}
         sink = {{ type = 'sql', table = 'dst', mode = 'upsert', key = 'k', newer = 'issued_at', keep_existing = 'low' }}"
    ));
    for (hour, low, expected) in
        [("02", "a", "a"), ("05", "", "a"), ("04", "b", "a"), ("06", "c", "c")]
    {
        env.write_file(
            "in.csv",
            format!("k,issued_at,low\n2026-03-26 00:00Z,2026-03-25 {hour}:00Z,{low}\n"),
        );
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(env.fetch_texts("SELECT low FROM dst").await, [expected], "after {hour}:00");
    }
}

async fn the_last_group_of_an_aggregate_replaces_the_other_fields(env: TestEnvironment) {
    env
        .execute_sql(
            "CREATE TABLE src (id BIGINT PRIMARY KEY, k BIGINT, label BIGINT);
             INSERT INTO src VALUES (1, 1, 5), (2, 1, 6), (3, 1, 5), (4, 2, 8), (5, 2, 7), (6, 2, 9), (7, 2, 8)",
        )
        .await;
    for chunk_size in [1, 3, 100] {
        env.execute_sql("DROP TABLE IF EXISTS dst").await;
        env.write_job(&format!(
            "[[steps]]\nname = 'sum'\nchunk_size = {chunk_size}\nsource = {{ type = 'sql', table = 'src' }}
             processors = [{{ type = 'aggregate', group_by = ['k', 'label'], count = 'n' }}]
             sink = {{ type = 'sql', table = 'dst', mode = 'accumulate', key = 'k', add = 'n' }}"
        ));
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(
            env.fetch_texts("SELECT k || ' ' || label || ' ' || n FROM dst").await,
            ["1 5 3", "2 8 4"]
        );
    }
}

async fn a_retried_item_keeps_its_position_under_an_aggregate(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (id VARCHAR(9) PRIMARY KEY, stage BIGINT, k BIGINT, label BIGINT);
             INSERT INTO src VALUES ('a', 1, 1, 1), ('b', 0, 1, 2), ('c', 0, 2, 3), ('d', 1, 2, 4),
                 ('e', 1, 3, 5), ('f', 0, 4, 6), ('g', 0, 3, 7)",
    )
    .await;
    let aggregate = "{ type = 'aggregate', group_by = ['k', 'label', 'stage'], count = 'n' }";
    // A lookup before the aggregate fails single items, and one after it fails whole groups.
    for processors in
        [format!("{STAGE_LOOKUP}, {aggregate}"), format!("{aggregate}, {STAGE_LOOKUP}")]
    {
        env.execute_sql("DROP TABLE IF EXISTS dst").await;
        let step = format!(
            "chunk_size = 3\nsource = {{ type = 'sql', table = 'src' }}\nprocessors = [{processors}]
             sink = {{ type = 'sql', table = 'dst', mode = 'accumulate', key = 'k', add = 'n' }}"
        );
        run_step_in_stages(&env, &step, 1).await;
        let rows = env.fetch_texts("SELECT k || ' ' || label || ' ' || n FROM dst").await;
        assert_eq!(rows, ["1 2 2", "2 4 2", "3 7 2", "4 6 1"], "{processors}");
    }
}

/// Each chunk's groups commit separately, so the retry reads some order records often enough to trigger their indexing.
async fn many_retried_commits_do_not_overwrite_later_items(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE src (id BIGINT PRIMARY KEY, stage BIGINT, k BIGINT)").await;
    // Items 0 to 79 are retried. The later items overwrite only the even values of `k`, alternating between the two
    // halves of its range.
    let retried_items = (0..80).map(|id| format!("({id}, 1, {id})"));
    let later_items =
        (0..40).map(|index| format!("({}, 0, {})", 100 + index, index % 2 * 40 + index / 2 * 2));
    let items: Vec<_> = retried_items.chain(later_items).collect();
    env.execute_sql(&format!("INSERT INTO src VALUES {}", items.join(", "))).await;
    let step = format!(
        "chunk_size = 2\nsource = {{ type = 'sql', table = 'src' }}
         processors = [{STAGE_LOOKUP}, {{ type = 'aggregate', group_by = ['k', 'id'], count = 'n' }}]
         sink = {{ type = 'sql', table = 'dst', mode = 'accumulate', key = 'k', add = 'n' }}"
    );
    run_step_in_stages(&env, &step, 1).await;
    let expected = "SELECT k || ' ' || max(id) || ' ' || count(*) FROM src GROUP BY k";
    env.assert_same_rows("SELECT k || ' ' || id || ' ' || n FROM dst", expected).await;
}

async fn a_slow_chunk_does_not_overwrite_a_later_chunk(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE dst (k BIGINT PRIMARY KEY, id BIGINT, v TEXT)").await;
    block_inserts_above(&env, 0).await;
    // A chunk of 20,000 rows never shares a transaction. The first chunk blocks at the barrier on its first key.
    let lines: String = (1..39_999).map(|key| format!("{key},0,first\n")).collect();
    env.write_file("in.csv", format!("k,id,v\n0,1,first\n{lines}9,0,last\n"));
    env.write_job(&format!(
        "[[steps]]\nname = 'load'\nsource = {{ {FILE_SOURCE} }}
         sink = {{ type = 'sql', table = 'dst', mode = 'upsert', key = 'k' }}"
    ));
    let producer = env.start_run(&[]);
    env.wait_for_row_count(1, "dst").await;
    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([40_000, 0, 0]);
    assert_eq!(env.fetch_texts("SELECT v FROM dst WHERE k = 9").await, ["last"]);
}

async fn the_last_item_wins_across_consumers_and_partitions(env: TestEnvironment) {
    create_copy_tables(&env, 2000).await;
    let _consumers = env.start_consumers(2).await;
    for partition in ["'range'", "{ modulo = 3 }"] {
        env.execute_sql("DROP TABLE dst").await;
        env.write_job(&format!(
            "[[steps]]\nname = 'load'\nchunk_size = 20\nsource = {{ type = 'sql', table = 'src', partition = {partition} }}
             processors = [{{ type = 'map', set = {{ k = 'id % 70' }} }}]
             sink = {{ type = 'sql', table = 'dst', mode = 'upsert', key = 'k' }}"
        ));
        env.run_job(&["--again"]).await.assert_exit_code(0);
        env.assert_same_rows(
            "SELECT id || '' FROM dst",
            "SELECT max(id) || '' FROM src GROUP BY id % 70",
        )
        .await;
    }
}

#[tokio::test]
async fn the_parts_of_a_split_chunk_are_ordered_before_the_next_chunk() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env
        .execute_sql(
            "CREATE TABLE src AS SELECT to_char(n, 'FM00') AS id, CASE WHEN n < 21 THEN 1 + n / 20 ELSE 2 END AS k, '' AS padding
             FROM generate_series(1, 21) AS n;
             CREATE TABLE dst (k int PRIMARY KEY, id text)",
        )
        .await;
    env.write_job(
        "[[steps]]\nname = 'load'\nchunk_size = 20\nsource = { type = 'sql', table = 'src', key = 'id' }
         processors = [{ type = 'map', drop = ['padding'] }]
         sink = { type = 'sql', table = 'dst', mode = 'upsert', key = 'k' }",
    );
    env.start_run_with_crash_point("after-plan-close", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-plan-close");
    env.execute_sql("UPDATE src SET padding = repeat('x', 1000000) WHERE id <= '20'").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        env.count_rows("chunkline_completions WHERE digest IS NULL").await,
        1,
        "the first chunk was split"
    );
    assert_eq!(env.fetch_texts("SELECT k || ' ' || id FROM dst").await, ["1 19", "2 21"]);
}
