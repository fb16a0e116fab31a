//! The statistics job, compared with MongoDB's own `$group` and `deleteMany`.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};
use futures::TryStreamExt;
use mongodb::bson::{DateTime, Document, doc};
use mongodb::{Client, Collection};

use crate::timing::{ROUND_COUNT, compute_medians, time_future, time_run};
use crate::{Figure, Scale};

const DOCUMENT_COUNT: u64 = 1_000_000;
const TYPE_COUNT: u64 = 16;
const JOB: &str = include_str!("../jobs/statistics.toml");

struct QuizFixture {
    env: TestEnvironment,
    results: Collection<Document>,
}

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let url = env.mongodb_url();
    env.set_variable("CHUNKLINE_SECRET_MONGO_URL", &url);
    let database = Client::with_uri_str(&url).await.unwrap().database(&env.name);
    env
        .execute_sql(&format!(
            "CREATE TABLE profile (id bigint PRIMARY KEY, mbti_type text UNIQUE);
             CREATE TABLE statistic (profile_id bigint PRIMARY KEY, count bigint, match_count bigint);
             INSERT INTO profile SELECT n, 'type ' || n FROM generate_series(0, {TYPE_COUNT}) AS n"
        ))
        .await;
    let _consumers = env.start_consumers(2).await;
    let quiz = QuizFixture { env, results: database.collection("test_result") };

    let (document_count, mut rounds) = (scale.apply_to(DOCUMENT_COUNT), Vec::new());
    let job_without_cleanup = JOB.replace("incremental = { by = \"delete\" }", "");
    quiz.fill_collection(document_count).await;
    for _ in 0..ROUND_COUNT {
        rounds.push([
            time_future(quiz.run_group_stage()).await,
            quiz.time_job(&job_without_cleanup, document_count).await,
        ]);
    }
    let [group_seconds, job_seconds] = compute_medians(&rounds);

    // Filling the collection takes far longer than anything that is timed, so each deletion is timed only once.
    let cleanup_job_seconds = quiz.time_job(JOB, document_count).await;
    assert_eq!(quiz.results.count_documents(doc! {}).await.unwrap(), 0);
    quiz.fill_collection(document_count).await;
    let delete_seconds =
        time_future(async { quiz.results.delete_many(doc! {}).await.unwrap() }).await;

    rounds.clear();
    for _ in 0..3 * ROUND_COUNT {
        let time_small_job = async |document_count| {
            quiz.fill_collection(document_count).await;
            quiz.time_job(JOB, document_count).await
        };
        rounds.push([time_small_job(1).await, time_small_job(800).await]);
    }
    let [single_document_seconds, small_batch_seconds] = compute_medians(&rounds);
    database.drop().await.unwrap();
    vec![
        Figure::new(
            format!("seconds for $group alone on {document_count} documents"),
            group_seconds,
        ),
        Figure::new("seconds for the job, without clean-up", job_seconds),
        Figure::new("  ratio to $group", job_seconds / group_seconds).at_most(2.0),
        Figure::new("seconds for deleteMany alone", delete_seconds),
        Figure::new("seconds for the job, with clean-up", cleanup_job_seconds),
        Figure::new("seconds for the job on 1 document", single_document_seconds),
        Figure::new("seconds for the job on 800 documents", small_batch_seconds),
        Figure::new("  ratio to 1 document", small_batch_seconds / single_document_seconds)
            .at_most(1.5),
    ]
}

impl QuizFixture {
    async fn fill_collection(&self, document_count: u64) {
        let build_document = |n: u64| doc! { "mbtiType": format!("type {}", n % TYPE_COUNT), "match": n.is_multiple_of(3), "createdAt": DateTime::now() };
        self.results.drop().await.unwrap();
        self.results.insert_many((0..document_count).map(build_document)).await.unwrap();
    }

    async fn run_group_stage(&self) {
        let group = doc! { "$group": { "_id": "$mbtiType", "count": { "$sum": 1 }, "matches": { "$sum": { "$cond": ["$match", 1, 0] } } } };
        let groups: Vec<_> =
            self.results.aggregate([group]).await.unwrap().try_collect().await.unwrap();
        assert_eq!(groups.len() as u64, TYPE_COUNT);
    }

    async fn time_job(&self, job: &str, document_count: u64) -> f64 {
        self.env.execute_sql("DELETE FROM statistic").await;
        self.env.write_job(job);
        let elapsed_seconds = time_run(&self.env);
        let totals = self
            .env
            .fetch_texts("SELECT sum(count) || ' ' || sum(match_count) FROM statistic")
            .await;
        assert_eq!(totals, [format!("{document_count} {}", document_count.div_ceil(3))]);
        elapsed_seconds
    }
}
