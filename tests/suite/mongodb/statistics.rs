//! The statistics job counts each document once, and deletes only the documents that it counted.

use std::cell::Cell;
use std::time::Duration;

use bson::doc;
use bson::oid::ObjectId;
use chunkline_tests::on_each;

use super::*;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    statistics_count_each_document_once_under_crashes,
);

const STATISTICS_JOB: &str = include_str!("../../jobs/statistics.toml");
const MBTI_TYPES: [&str; 4] = ["INTJ", "ENFP", "ISTP", "ESFJ"];

/// The state transitions at which the producer is crashed. Its in-process consumer, if any, crashes with it.
const PRODUCER_TRANSITIONS: [&str; 6] =
    ["plan-write:2", "confirm:2", "plan-close", "cleanup", "cleanup:2", "step-end"];
const CONSUMER_TRANSITIONS: [&str; 3] = ["commit:2", "reply", "ack"];

fn list_crash_points(transitions: &[&str]) -> Vec<String> {
    transitions
        .iter()
        .flat_map(|transition| [format!("before-{transition}"), format!("after-{transition}")])
        .collect()
}

/// Generates quiz results and checks their expected totals.
struct QuizFixture {
    mongo: MongoFixture,
    result_count: Cell<u32>,
}

impl QuizFixture {
    async fn new(env: TestEnvironment) -> Self {
        let profiles = (0..).zip(MBTI_TYPES).map(|(id, name)| format!("({id}, '{name}')"));
        env
            .execute_sql(&format!(
                "CREATE TABLE profile (id bigint PRIMARY KEY, mbti_type text UNIQUE);
                 CREATE TABLE statistic (profile_id bigint PRIMARY KEY, count bigint, match_count bigint);
                 INSERT INTO profile VALUES {}",
                profiles.collect::<Vec<_>>().join(", ")
            ))
            .await;
        // With range partitioning the plan is written once per range, so the crash point `plan-write:2` is reached.
        let settings = "chunk_size = 50\n[steps.source]\npartition = 'range'";
        env.write_job(&STATISTICS_JOB.replace("[steps.source]", settings));
        Self { mongo: MongoFixture::with_environment(env).await, result_count: Cell::new(0) }
    }

    /// Inserts `document_count` documents. Every second id is out of order, as from a client whose clock is behind.
    async fn insert_results(&self, document_count: u32) {
        let first_number = self.result_count.replace(self.result_count.get() + document_count);
        let build_document = |n: u32| {
            let seconds = if n.is_multiple_of(2) { n } else { n.wrapping_mul(2_654_435_761) % n };
            let id = ObjectId::from_parts(
                seconds,
                [0; 5],
                [0, 1, 2].map(|index| n.to_le_bytes()[index]),
            );
            doc! { "_id": id, "mbtiType": MBTI_TYPES[n as usize % 4], "match": n.is_multiple_of(3) }
        };
        self.mongo
            .insert_documents((first_number..first_number + document_count).map(build_document))
            .await;
    }

    async fn assert_all_counted(&self) {
        let totals = (0..4).map(|profile| {
            let results = (profile..self.result_count.get()).step_by(4);
            format!("{profile} {} {}", results.len(), results.filter(|n| n % 3 == 0).count())
        });
        let totals_query = "SELECT profile_id || ' ' || count || ' ' || match_count FROM statistic";
        assert_eq!(self.mongo.env.fetch_texts(totals_query).await, totals.collect::<Vec<_>>());
    }
}

async fn statistics_count_each_document_once_under_crashes(env: TestEnvironment) {
    let quiz = QuizFixture::new(env).await;
    let env = &quiz.mongo.env;
    let is_finished = Cell::new(false);
    let insert_continuously = async {
        while !is_finished.get() {
            quiz.insert_results(2).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let run_two_producers = async || {
        for run in [env.start_run(&[]), env.start_run(&[])] {
            run.wait_for_exit().await.assert_exit_code(0);
        }
    };
    let inject_faults = async {
        for crash_point in list_crash_points(&CONSUMER_TRANSITIONS) {
            quiz.insert_results(400).await;
            if env.transport_kind == TransportKind::Memory {
                crash_run_at(env, &crash_point).await;
                run_two_producers().await;
                continue;
            }
            let (run, consumer) =
                (env.start_run(&[]), env.start_consumer_with_crash_point(&crash_point));
            consumer
                .wait_for_exit()
                .await
                .assert_crashed_at(crash_point.split(':').next().unwrap());
            let _consumers = env.start_consumers(1).await;
            run.wait_for_exit().await.assert_exit_code(0);
        }
        let consumers = env.start_consumers(2).await;
        for crash_point in list_crash_points(&PRODUCER_TRANSITIONS) {
            quiz.insert_results(400).await;
            crash_run_at(env, &crash_point).await;
            run_two_producers().await;
        }
        is_finished.set(true);
        consumers
    };
    let ((), _consumers) = tokio::join!(insert_continuously, inject_faults);
    env.run_job(&[]).await.assert_exit_code(0);
    quiz.assert_all_counted().await;
    assert_eq!(quiz.mongo.count_documents(doc! {}).await, 0);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
}

#[tokio::test]
async fn failed_documents_are_kept_until_they_are_counted() {
    let quiz =
        QuizFixture::new(TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await)
            .await;
    let env = &quiz.mongo.env;
    env.write_job(&STATISTICS_JOB.replace("[steps.source]", "skip_limit = 30\n[steps.source]"));
    env.execute_sql("DELETE FROM profile WHERE id = 0").await;
    quiz.insert_results(100).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([75, 0, 25]);
    assert_eq!(quiz.mongo.count_documents(doc! {}).await, 25);

    env.execute_sql("INSERT INTO profile VALUES (0, 'INTJ')").await;
    env.run_job(&[]).await.assert_exit_code(0);
    quiz.assert_all_counted().await;
    assert_eq!(quiz.mongo.count_documents(doc! {}).await, 0);
}

#[tokio::test]
async fn a_misspelt_field_deletes_nothing() {
    let quiz =
        QuizFixture::new(TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await)
            .await;
    let env = &quiz.mongo.env;
    quiz.insert_results(10).await;
    env.write_job(&STATISTICS_JOB.replace("= \"match\"", "= \"mtach\""));
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("did you mean `match`?");
    assert_eq!(quiz.mongo.count_documents(doc! {}).await, 10);

    env.write_job(&STATISTICS_JOB.replace("= \"match\"", "= \"MATCH\""));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([10, 0, 0]);
    quiz.assert_all_counted().await;
}
