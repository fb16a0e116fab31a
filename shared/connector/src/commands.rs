//! The programs that an operator allows the `command` processor to run. A job can only refer to them by name.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

use chunkline_core::error::{Error, Result};
use chunkline_core::secret::detection::is_credential_variable;
use chunkline_core::secret::{EchoMask, Secret};
use clap::Args;

const VARIABLE_PREFIX: &str = "CHUNKLINE_COMMAND_";

/// The environment variables that programs need in order to start. Any other variable may hold a password.
const INHERITED_VARIABLES: [&str; 8] =
    ["PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH"];

#[derive(Args, Clone)]
pub struct CommandFlags {
    /// Allow jobs to run this program as the command NAME; may be repeated [env: CHUNKLINE_COMMAND_<NAME>]
    #[arg(long = "command", global = true, value_name = "NAME=PROGRAM ARGS")]
    commands: Vec<String>,

    /// Environment variables to pass to commands, comma-separated
    #[arg(
        long,
        global = true,
        env = "CHUNKLINE_PASS_ENV",
        value_delimiter = ',',
        value_name = "NAMES"
    )]
    pass_env: Vec<String>,
}

impl CommandFlags {
    /// Returns the commands that the flags and environment variables allow. A flag takes precedence over an environment
    /// variable for the same command.
    pub fn commands(&self) -> Result<Commands> {
        let mut commands = Commands::default();
        for (variable, command_line) in env::vars_os() {
            // Deployment templates leave a variable empty to unset it.
            if let Some(name) =
                variable.to_str().and_then(|variable| variable.strip_prefix(VARIABLE_PREFIX))
                && !command_line.is_empty()
            {
                commands.allow_command(name, &command_line.to_string_lossy(), &self.pass_env)?;
            }
        }
        for flag in &self.commands {
            let (name, command_line) = flag.split_once('=').ok_or_else(|| {
                Error::fatal("--command takes a name and a program, as in 'clean=python3 clean.py'")
            })?;
            commands.allow_command(name, command_line, &self.pass_env)?;
        }
        Ok(commands)
    }
}

#[derive(Clone, Default)]
pub struct Commands(BTreeMap<String, Program>);

#[derive(Clone)]
pub struct Program {
    pub path: String,
    pub arguments: Vec<String>,
    /// The complete environment: nothing else is inherited.
    pub environment: Vec<(OsString, OsString)>,
    /// Masks credentials in the program's output: the values of those `--pass-env` variables that hold credentials.
    pub echo_mask: EchoMask,
}

impl Commands {
    /// Registers the command `name`. `command_line` is split into words, which may be quoted. Nothing in it is
    /// expanded.
    pub fn allow_command(
        &mut self,
        name: &str,
        command_line: &str,
        pass_env: &[String],
    ) -> Result<()> {
        let build_command_error = |reason| Error::fatal(format!("the command `{name}` {reason}"));
        let words = shlex::split(command_line)
            .ok_or_else(|| build_command_error("has a quote that is not closed"))?;
        let (path, arguments) =
            words.split_first().ok_or_else(|| build_command_error("names no program"))?;
        let passed_names = pass_env.iter().map(|name| name.trim());
        // Register the values for redaction: they may be API keys, and the program's output reaches logs and the
        // ledger.
        let values: Vec<_> = passed_names
            .clone()
            .filter_map(|name| Some((name, Secret::new(env::var(name).ok()?))))
            .collect();
        // Only credentials are masked in output data, since a program may legitimately return its region or model name.
        let credentials =
            values.iter().filter(|(name, value)| is_credential_variable(name, value.expose()));
        let echo_mask = EchoMask::from_values(credentials.map(|(_, value)| value.expose()));
        let inherited_names = INHERITED_VARIABLES.into_iter().chain(passed_names);
        let environment =
            inherited_names.filter_map(|name| Some((name.into(), env::var_os(name)?))).collect();
        let program =
            Program { path: path.clone(), arguments: arguments.to_vec(), environment, echo_mask };
        self.0.insert(format_variable_name(name), program);
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<&Program> {
        let variable = format_variable_name(name);
        self.0.get(&variable).ok_or_else(|| {
            Error::fatal(format!(
                "the command `{name}` is not allowed here; add --command '{name}=PROGRAM ARGS', or set {variable}"
            )).with_code("command_not_allowed")
        })
    }
}

fn format_variable_name(name: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", name.to_uppercase().replace('-', "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_split_into_words_without_shell_expansion() {
        let mut commands = Commands::default();
        commands.allow_command("MY_TOOL", "python3 'my tool.py' $HOME *; ls", &[]).unwrap();
        let Program { path, arguments, .. } = commands.get("my-tool").unwrap();
        assert_eq!(path, "python3");
        assert_eq!(arguments, &["my tool.py", "$HOME", "*;", "ls"]);
        assert!(commands.get("python3").is_err());
        assert!(commands.allow_command("open", "python3 'tool.py", &[]).is_err());
        assert!(commands.allow_command("empty", " ", &[]).is_err());
    }
}
