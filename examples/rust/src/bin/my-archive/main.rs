//! A program with a partitioned source and a sink outside the ledger's database.

mod directory;
mod squares;
#[cfg(test)]
mod tests;

use chunkline::Registry;

fn build_registry() -> Registry {
    Registry::default()
        .source("squares", squares::open_source)
        .sink("directory", directory::build_sink)
}

fn main() {
    chunkline::main(build_registry())
}
