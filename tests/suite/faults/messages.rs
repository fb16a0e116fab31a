//! Lost, duplicated, reordered and corrupt messages delay a run, but do not change its result.

use chunkline_tests::{DatabaseKind, Process, TestEnvironment, TransportKind, wait_until};
use chunkline_transport::{Amqp, ChunkMetadata, Transport};
use lapin::options::{BasicAckOptions, BasicGetOptions, QueuePurgeOptions};
use rand::prelude::*;

use crate::fixtures::*;

/// Starts a run of `chunk_count` chunks of 100 rows, with no consumer.
async fn start_unconsumed_run(chunk_count: u32) -> (TestEnvironment, Process) {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, chunk_count * 100).await;
    env.write_job(&build_copy_job("chunk_size = 100"));
    let producer = env.start_run(&[]);
    env.wait_for_row_count(chunk_count.into(), "chunkline_chunks").await;
    (env, producer)
}

/// Removes at least `count` messages that satisfy `predicate` from `queue`, and returns their bodies.
async fn dequeue_messages(
    env: &TestEnvironment,
    queue: &str,
    count: usize,
    predicate: impl Fn(&lapin::BasicProperties) -> bool,
) -> Vec<Vec<u8>> {
    let mut messages = Vec::new();
    wait_until("the messages are queued", async || {
        let (connection, channel) = env.open_channel().await;
        while let Some(message) =
            channel.basic_get(queue.into(), BasicGetOptions::default()).await.unwrap()
        {
            if predicate(&message.delivery.properties) {
                message.delivery.ack(BasicAckOptions::default()).await.unwrap();
                messages.push(message.delivery.data);
            }
        }
        connection.close(200, "done".into()).await.unwrap();
        messages.len() >= count
    })
    .await;
    messages
}

async fn publish_messages(
    env: &TestEnvironment,
    messages: Vec<Vec<u8>>,
) -> chunkline_core::error::Result<()> {
    let broker = Amqp::new(env.get_variable("CHUNKLINE_BROKER_URL"))?;
    let metadata = ChunkMetadata { job: &env.name, run: "none", step: "none", chunk: 0 };
    for message in messages {
        broker.publish(&metadata, message).await?.await?;
    }
    Ok(())
}

#[tokio::test]
async fn messages_may_be_duplicated_reordered_and_dropped() {
    let (env, producer) = start_unconsumed_run(40).await;
    let mut messages = dequeue_messages(&env, &env.queue_name(), 40, |_| true).await;
    let rng = &mut StdRng::seed_from_u64(1);
    messages.shuffle(rng);
    messages.truncate(35);
    messages.extend_from_within(..);
    messages.shuffle(rng);

    // Two consumers race for the duplicates as they arrive, and one also receives the backlog in a burst.
    publish_messages(&env, messages[..40].to_vec()).await.unwrap();
    let _consumers = env.start_consumers(2).await;
    publish_messages(&env, messages).await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn invalid_messages_are_dead_lettered() {
    let (env, producer) = start_unconsumed_run(1).await;
    let valid_message = dequeue_messages(&env, &env.queue_name(), 1, |_| true).await.remove(0);
    let [ledger_id] = env.fetch_texts("SELECT id FROM chunkline_ledger").await.try_into().unwrap();
    let find_offset =
        |part: &[u8]| valid_message.windows(part.len()).position(|window| window == part).unwrap();
    let replace_byte = |index: usize, byte: u8| {
        [&valid_message[..index], &[byte], &valid_message[index + 1..]].concat()
    };
    // An array of 100 items follows the header, and the first item's key is 10.
    let header = &valid_message[..find_offset(b"\xdc\x00\x64\x93\x91\x0a")];
    let build_message = |row: &[u8]| [header, b"\x91\x93\x91\x0a\x00", row].concat();

    let mut invalid_messages = vec![
        Vec::new(),
        b"{\"chunk\": 1}".to_vec(),
        vec![0xc0; 15 << 20],
        valid_message[..valid_message.len() / 2].to_vec(),
        // A newer format version, and a different ledger id.
        replace_byte(1, 99),
        replace_byte(find_offset(ledger_id.as_bytes()), b'_'),
        // An array length of 2^32 - 1 items, and a string length of 2^32 - 1 bytes.
        [header, b"\xdd\xff\xff\xff\xff"].concat(),
        build_message(b"\x92\x01\xdb\xff\xff\xff\xff"),
        // A million nested arrays, under an unknown key of the header.
        [&b"\x93\x01\x81\xa1x"[..], &vec![0x91; 1_000_000]].concat(),
        // The decimal 1 with a scale of -2^63, and with a scale of 2^63 - 1.
        build_message(b"\x92\x01\x93\x00\x01\xd3\x80\x00\x00\x00\x00\x00\x00\x00"),
        build_message(b"\x92\x01\x93\x00\x01\xd3\x7f\xff\xff\xff\xff\xff\xff\xff"),
        // Too few columns.
        build_message(b"\x91\x01"),
    ];
    publish_messages(&env, invalid_messages.clone()).await.unwrap();
    let mut consumer = env.start_consumers(1).await.remove(0);
    let are_all_rejected = async || {
        consumer.read_log().matches("dead-lettering a message").count() == invalid_messages.len()
    };
    wait_until("every invalid message is dead-lettered", are_all_rejected).await;
    for error_code in
        ["[chunk_format_unsupported]", "[chunk_ledger_mismatch]", "[chunk_columns_mismatch]"]
    {
        consumer.wait_for_log(error_code).await;
    }
    publish_messages(&env, vec![valid_message]).await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
    assert!(consumer.is_running());

    let is_from_job_queue = |properties: &lapin::BasicProperties| {
        let queue = &properties.headers().as_ref().unwrap().inner()["x-first-death-queue"];
        queue.as_long_string().unwrap().to_string() == env.queue_name()
    };
    let mut dead_letters =
        dequeue_messages(&env, "chunkline-dead-letters", invalid_messages.len(), is_from_job_queue)
            .await;
    dead_letters.sort();
    invalid_messages.sort();
    assert!(dead_letters == invalid_messages);
}

#[tokio::test]
async fn a_queue_may_be_purged_and_deleted_while_it_has_consumers() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 1200).await;
    block_inserts_above(&env, 0).await;
    // More chunks than a consumer's prefetch limit.
    env.write_job(&build_copy_job("chunk_size = 1"));
    let _consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    let (_connection, channel) = env.open_channel().await;
    wait_for_blocked_statement(&env).await;
    wait_until("some chunks are purged", async || {
        channel.queue_purge(env.queue_name().into(), QueuePurgeOptions::default()).await.unwrap()
            > 0
    })
    .await;
    env.delete_queue().await;
    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn a_chunk_that_reaches_no_queue_is_not_confirmed() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Rabbit).await;
    let error = publish_messages(&env, vec![Vec::new()]).await.unwrap_err();
    assert_eq!(error.to_string(), "the job's queue no longer exists [queue_not_found]");
}

#[tokio::test]
async fn messages_of_a_cancelled_run_write_nothing_and_do_not_affect_the_next_run() {
    let (env, producer) = start_unconsumed_run(200).await;
    let stale_messages = dequeue_messages(&env, &env.queue_name(), 200, |_| true).await;
    env.run_command(&["cancel", &get_only_run_id(&env).await]).await.assert_exit_code(0);
    producer.wait_for_exit().await.assert_exit_code(1);
    publish_messages(&env, stale_messages).await.unwrap();

    let next_producer = env.start_run(&["--again"]);
    let _consumers = env.start_consumers(1).await;
    build_copy_oracle()
        .check_run(&env, &next_producer.wait_for_exit().await.assert_exit_code(0).run_id())
        .await;
    assert_eq!(env.count_rows("chunkline_completions").await, 200);
}

#[tokio::test]
async fn a_replaced_producers_chunks_write_nothing() {
    let (env, producer) = start_unconsumed_run(5).await;
    let stale_messages = dequeue_messages(&env, &env.queue_name(), 5, |_| true).await;
    producer.kill();
    expire_heartbeats(&env).await;
    env.execute_sql("UPDATE src SET name = 'mended ' || id").await;

    publish_messages(&env, stale_messages).await.unwrap();
    let producer = env.start_run(&[]);
    producer.wait_for_log("resuming run").await;
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn step_completion_is_determined_by_the_ledger_not_by_in_memory_state() {
    let (env, producer) = start_unconsumed_run(2).await;
    // Publishes only one message, so that the two chunks do not share a commit.
    let mut messages = dequeue_messages(&env, &env.queue_name(), 2, |_| true).await;
    publish_messages(&env, vec![messages.remove(0)]).await.unwrap();
    block_inserts_above(&env, 1000).await;
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_log("100 of 200 items").await;

    // Simulates the lost commits of a database that crashes with `synchronous_commit` off.
    env.execute_sql("DELETE FROM chunkline_completions; DELETE FROM dst").await;
    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}
