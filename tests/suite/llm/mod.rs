//! The `llm` and `embedding` processors, against the simulator.

mod budgets;
mod embeddings;
mod outputs;
