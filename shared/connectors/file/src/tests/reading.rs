//! Reading by bounds, and detection of a modified file.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

fn create_bounds(after: i64, through: i64) -> Bounds {
    Bounds::range(Some(after.into()), Some(through.into()))
}

#[tokio::test]
async fn a_digest_depends_only_on_the_line_and_the_selected_fields() {
    let read_digests = async |content: &str, settings: &str| {
        TestFile::new(content)
            .read_items(settings)
            .await
            .iter()
            .map(|item| item.digest)
            .collect_vec()
    };
    let selection = "columns = { a = 'a', b = 'b' }";
    let baseline_digests = read_digests("a,b,c\n1,23,x\n1,23,x\n", selection).await;
    assert_ne!(baseline_digests[0], baseline_digests[1]);
    assert_eq!(read_digests("A,b\n1,\"23\"\n1,23\n", "types.b = 'date'").await, baseline_digests);
    assert_eq!(read_digests("b;a\n23;1\n23;1\n", "").await, baseline_digests);
    assert_ne!(read_digests("b,a\n1,23\n1,23\n", "").await, baseline_digests);
    let edited_digests = read_digests("a,b,c\n1,23,y\n12,3,x\n", selection).await;
    assert!(edited_digests[0] == baseline_digests[0] && edited_digests[1] != baseline_digests[1]);

    let compute_fingerprint =
        async |content| TestFile::new(content).open("").await.unwrap().fingerprint();
    assert_ne!(compute_fingerprint("a\n1\n2\n").await, compute_fingerprint("a\n1\n3\n").await);
}

#[tokio::test]
async fn distinct_keeps_only_the_first_duplicate_regardless_of_read_bounds() {
    let file = TestFile::new("n,note\n1.5,a\n2,b\n1.50,c\nbad,d\nbad,e\n02,f\n3,g\n");
    let settings = "columns.n = 'n'\ntypes.n = 'decimal'\ndistinct = true";
    assert_eq!(format_line_numbers(&file.read_items(settings).await), "2 3 5 6 8");
    let source = file.open(settings).await.unwrap();
    assert_eq!(format_line_numbers(&read_source(&*source, &create_bounds(6, 8)).await), "8");
    assert_eq!(format_line_numbers(&read_source(&*source, &create_bounds(3, 5)).await), "5");
}

#[tokio::test]
async fn reads_in_any_order_return_only_items_within_their_bounds() {
    let file = TestFile::new(format!("id\n{}", (0..100).format("\n\n")));
    let source = file.open("").await.unwrap();
    let all_items = read_source(&*source, &FULL_RANGE).await;
    let get_expected_items = |after: i64, through: i64| {
        &all_items[(after as usize / 2).min(100)..(through as usize / 2).min(100)]
    };
    let mut rng = StdRng::seed_from_u64(11);
    for _ in 0..200 {
        let after = rng.random_range(0..210);
        let through = after + rng.random_range(0..20);
        assert_eq!(
            read_source(&*source, &create_bounds(after, through)).await,
            get_expected_items(after, through)
        );
    }
    let keys = Bounds::Keys([50, 2, 3, 200, 900].map(Key::from).into());
    assert_eq!(format_line_numbers(&read_source(&*source, &keys).await), "2 50 200");
}

#[test]
fn a_read_continues_from_the_nearest_cached_cursor() {
    let file = TestFile::new(generate_id_csv(100));
    let input = Input::new(file.path.clone(), None, encoding_rs::UTF_8).unwrap();
    let layout = Layout::detect(input, &toml::from_str("path = ''").unwrap()).unwrap();
    let cursors = CursorCache::default();
    for last_line in [10, 40, 70] {
        let mut cursor = Cursor::new(&layout).unwrap();
        while cursor.read_record_through(last_line).unwrap().is_some() {}
        cursors.insert(cursor);
    }
    assert!(cursors.take_before(10).is_none());
    assert_eq!(cursors.take_before(70).unwrap().read_record_through(99).unwrap().unwrap().line, 41);
}

#[tokio::test]
async fn batches_are_capped_in_items_and_in_bytes() {
    let long_records = format!("text\n{}", format!("{}\n", "x".repeat(400_000)).repeat(7));
    for (content, expected_batch_sizes) in
        [(generate_id_csv(1_200), [500, 500, 200]), (long_records, [3, 3, 1])]
    {
        let file = TestFile::new(content);
        let (_, batches) =
            read_batches(&*file.open("header = true").await.unwrap(), &FULL_RANGE).await;
        assert_eq!(batches.iter().map(Vec::len).collect_vec(), expected_batch_sizes);
    }
}

#[tokio::test]
async fn a_read_succeeds_when_the_receiver_is_dropped() {
    let file = TestFile::new(generate_id_csv(10_000));
    let (sender, _) = mpsc::channel(1);
    assert_eq!(file.open("").await.unwrap().read(&FULL_RANGE, sender).await, Ok(()));
}

#[tokio::test]
async fn nothing_is_sent_from_a_file_that_has_changed() {
    let changes: [fn(&PathBuf); 4] = [
        |path| fs::write(path, generate_id_csv(11)).unwrap(),
        |path| fs::write(path, "").unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| {
            fs::write(path.with_extension("new"), generate_id_csv(10).replace('7', "8")).unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        },
    ];
    for modify_file in changes {
        let file = TestFile::new(generate_id_csv(10));
        let source = file.open("").await.unwrap();
        read_source(&*source, &create_bounds(0, 3)).await;
        modify_file(&file.path);
        let (result, batches) = read_batches(&*source, &create_bounds(3, 20)).await;
        assert_contains_all(
            &result.unwrap_err().to_string(),
            &["in.csv changed while it was being read"],
        );
        assert!(batches.is_empty());
    }
}
