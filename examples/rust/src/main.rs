mod numbers;
mod score;
#[cfg(test)]
mod tests;
mod tickets;

use chunkline::Registry;

fn registry() -> Registry {
    Registry::default()
        .source("numbers", numbers::open)
        .source("tickets", tickets::open)
        .processor("score", score::build)
}

fn main() {
    chunkline::main(registry())
}
