//! The manual's code blocks match the tested examples, or run successfully themselves.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use super::{Page, get_repository_root};

/// Returns the code blocks of `page` that are in `language`.
fn list_code_blocks(page: &str, language: &str) -> Vec<String> {
    let examples = Page::load(page).examples.into_iter();
    examples.filter(|example| example.language == language).map(|example| example.text).collect()
}

#[test]
fn the_manuals_code_blocks_match_the_examples() {
    let directories = [
        "examples/python",
        "examples/rust",
        "examples/rust/src",
        "examples/rust/src/bin/my-archive",
        "producer/tests",
    ];
    let files = directories
        .iter()
        .flat_map(|directory| get_repository_root().join(directory).read_dir().unwrap());
    let examples: String =
        files.flat_map(|file| std::fs::read_to_string(file.unwrap().path())).collect();
    for language in ["rust", "python", "toml"] {
        let blocks = list_code_blocks("docs/extending.md", language);
        assert!(!blocks.is_empty());
        blocks
            .iter()
            .for_each(|block| assert!(examples.contains(block), "no example has:\n{block}"));
    }
}

#[tokio::test]
async fn the_job_for_spring_batch_users_runs() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    env
        .execute_sql(
            "CREATE TABLE orders (id BIGINT PRIMARY KEY, day DATE, amount NUMERIC);
             INSERT INTO orders VALUES (1, '2026-03-25', 10.05), (2, '2026-03-25', 0), (3, '2026-03-26', 7)",
        )
        .await;
    env.write_job(&list_code_blocks("docs/spring-batch.md", "toml")[0]);
    let _consumers = env.start_consumers(1).await;
    env.run_job(&["--param", "day=2026-03-25"])
        .await
        .assert_exit_code(0)
        .assert_item_counts([1, 1, 0]);
    assert_eq!(env.fetch_texts("SELECT id || ' ' || gross FROM invoices").await, ["1 11.06"]);
}
