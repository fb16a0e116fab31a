//! Compares a sink in another PostgreSQL database with a sink in the ledger's database, and a MongoDB sink with the
//! driver's bulk insert.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};
use mongodb::Client;
use mongodb::bson::{Document, doc};
use mongodb::options::WriteConcern;

use crate::checksum::compute_checksum;
use crate::orders::formats::{generate_orders, to_document};
use crate::orders::{assert_copied, create_orders_environment, create_orders_table};
use crate::timing::{ROUND_COUNT, compute_medians, time_future, time_run};
use crate::{Figure, Scale};

const ROW_COUNT: u64 = 1_000_000;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let row_count = scale.apply_to(ROW_COUNT);
    let mut env = create_orders_environment(row_count).await;
    let sink_env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let mongo_url = env.mongodb_url();
    env.set_variable("CHUNKLINE_SECRET_SINK", sink_env.get_variable("CHUNKLINE_DATABASE_URL"));
    env.set_variable("CHUNKLINE_SECRET_MONGO", &mongo_url);
    let _consumers = env.start_consumers(2).await;
    let mongo = Client::with_uri_str(&mongo_url).await.unwrap().database(&env.name);
    let collection = mongo.collection::<Document>("dst");
    let time_copy = |sink: &str| {
        env.write_job(&format!("[[steps]]\nname = 'copy'\nsource = {{ type = 'sql', table = 'src' }}\nsink = {{ {sink} }}"));
        time_run(&env)
    };

    let mut rounds = Vec::new();
    for _ in 0..ROUND_COUNT {
        create_orders_table(&env, "dst").await;
        let local_seconds = time_copy("type = 'sql', table = 'dst'");
        assert_copied(&env, row_count).await;
        create_orders_table(&sink_env, "dst").await;
        let remote_seconds = time_copy("type = 'sql', url = '${secrets.sink}', table = 'dst'");
        assert_eq!(compute_checksum(&sink_env, "dst").await, compute_checksum(&env, "src").await);

        let documents: Vec<_> = generate_orders(row_count).map(to_document).collect();
        let write_concern = WriteConcern::builder().journal(true).build();
        let insert = collection.insert_many(&documents).ordered(false).write_concern(write_concern);
        let bulk_seconds = time_future(async { insert.await.unwrap() }).await;
        collection.drop().await.unwrap();
        let mongo_seconds = time_copy(
            "type = 'mongodb', url = '${secrets.mongo}', collection = 'dst', truncate_timestamps = true",
        );
        assert_eq!(collection.count_documents(doc! {}).await.unwrap(), row_count);
        collection.drop().await.unwrap();
        rounds.push([local_seconds, remote_seconds, bulk_seconds, mongo_seconds]);
    }
    let [local_seconds, remote_seconds, bulk_seconds, mongo_seconds] = compute_medians(&rounds);
    vec![
        Figure::new(
            format!(
                "url: {remote_seconds:.2} s, ratio to {local_seconds:.2} s in the ledger's database"
            ),
            remote_seconds / local_seconds,
        )
        .at_most(1.15),
        Figure::new(
            format!(
                "MongoDB: {mongo_seconds:.2} s, ratio to the bulk insert's {bulk_seconds:.2} s"
            ),
            mongo_seconds / bulk_seconds,
        )
        .at_most(1.5),
    ]
}
