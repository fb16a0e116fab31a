use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Arguments, Exit, output};

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> anyhow::Result<Exit> {
        // Buffered, because the generator panics if it writes to a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "chunkline", &mut script);
        output::print_verbatim(String::from_utf8(script)?.trim_end());
        Ok(Exit::Success)
    }
}
