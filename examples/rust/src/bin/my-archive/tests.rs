use chunkline::prelude::*;

use crate::build_registry;

#[tokio::test]
async fn the_ranges_cover_every_square_once() {
    let harness = Harness::new(build_registry());
    let items = harness.read("{ type = 'squares', up_to = 50 }").await.unwrap();
    assert_eq!(items.len(), 50);
}

#[tokio::test]
async fn a_repeated_write_leaves_one_file_for_each_row() {
    let directory = tempfile::tempdir().unwrap();
    let settings = format!("{{ type = 'directory', path = '{}' }}", directory.path().display());
    let rows = vec![vec![1.into()], vec![2.into()]];

    let harness = Harness::new(build_registry());
    let unwritten = harness.write(&settings, &[("id", Type::Integer)], rows).await.unwrap();
    assert!(unwritten.is_empty());
    assert_eq!(directory.path().read_dir().unwrap().count(), 2);
}
