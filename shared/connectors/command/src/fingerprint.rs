//! A hash of a program's code and arguments. Saved responses are reused only while it is unchanged.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use chunkline_connector::commands::Program;
use chunkline_core::hash::compute_stable_hash;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_128;

const CODE_EXTENSIONS: [&str; 12] =
    ["py", "js", "mjs", "cjs", "ts", "rb", "pl", "php", "sh", "R", "lua", "jar"];

/// The modules that are loaded when their directory is imported.
const PACKAGE_MODULES: [&str; 3] = ["__init__", "__main__", "index"];

/// Hashes the arguments, the scripts on the command line, and the local modules that those scripts refer to. The
/// executable is hashed only if it is a code file or there is no script, so that upgrading an interpreter does not
/// cause calls to be repeated. Script paths are not hashed, since they may differ between consumers.
pub fn compute_fingerprint(program: &Program) -> u128 {
    let (scripts, arguments): (Vec<_>, Vec<_>) =
        program.arguments.iter().partition(|argument| is_code_file(Path::new(argument)));
    let mut code_hashes = CodeHashes::default();
    scripts.iter().for_each(|script| code_hashes.add_file(Path::new(script)));
    if scripts.is_empty() {
        // `python3 -m NAME` finds its module in the working directory.
        code_hashes.add_modules(Path::new("."), &split_words(&program.arguments.join(" ")));
    }
    if scripts.is_empty() || is_code_file(Path::new(&program.path)) {
        find_executable(&program.path).iter().for_each(|path| code_hashes.add_file(path));
    }
    compute_stable_hash(&(arguments, code_hashes.0.into_values().sorted().collect_vec()))
}

/// The content hash of each file, by canonical path.
#[derive(Default)]
struct CodeHashes(BTreeMap<PathBuf, u128>);

impl CodeHashes {
    fn add_file(&mut self, path: &Path) {
        if let Ok(path) = path.canonicalize()
            && !self.0.contains_key(&path)
            && let Ok(content) = fs::read(&path)
        {
            self.0.insert(path.clone(), xxh3_128(&content));
            if let (Some(directory), Ok(text)) = (path.parent(), str::from_utf8(&content)) {
                self.add_modules(directory, &split_words(text));
            }
        }
    }

    /// Adds the code files below `directory` for which each path component, without its extension, is among `words`.
    fn add_modules(&mut self, directory: &Path, words: &HashSet<&str>) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let path = entry.path();
            if !path
                .file_stem()
                .and_then(|stem| stem.to_str())
                .is_some_and(|stem| words.contains(stem))
            {
                continue;
            }
            // `file_type` does not follow symbolic links, which could form a cycle.
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                self.add_modules(&path, &words.iter().copied().chain(PACKAGE_MODULES).collect());
            } else if is_code_file(&path) {
                self.add_file(&path);
            }
        }
    }
}

fn split_words(text: &str) -> HashSet<&str> {
    text.split(|character: char| !character.is_alphanumeric() && !"_-".contains(character))
        .collect()
}

fn is_code_file(path: &Path) -> bool {
    let extension = path.extension().and_then(|extension| extension.to_str());
    extension.is_some_and(|extension| CODE_EXTENSIONS.contains(&extension)) && path.is_file()
}

fn find_executable(name: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    let search_path = env::var_os("PATH")?;
    env::split_paths(&search_path).map(|directory| directory.join(name)).find(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use chunkline_connector::commands::Commands;
    use tempfile::TempDir;

    use super::*;

    const FILES: [(&str, &str); 7] = [
        ("main.py", "import helpers, model.scoring"),
        ("helpers.py", "import main"),
        ("model/__init__.py", ""),
        ("model/scoring.py", "import weights"),
        ("model/weights.py", ""),
        ("tool", "#!/bin/sh"),
        ("unrelated.py", ""),
    ];

    /// Writes `FILES` to a temporary directory, with a line appended to `changed_file`, and returns the fingerprint of
    /// `command_line`. `DIRECTORY` in `command_line` is replaced by the directory's path.
    fn compute_fingerprint_with_change(command_line: &str, changed_file: &str) -> u128 {
        let directory = TempDir::new().unwrap();
        fs::create_dir(directory.path().join("model")).unwrap();
        for (name, text) in FILES {
            let suffix = if name == changed_file { "\n# changed" } else { "" };
            fs::write(directory.path().join(name), format!("{text}{suffix}")).unwrap();
        }
        let command_line = command_line.replace("DIRECTORY", directory.path().to_str().unwrap());
        let mut commands = Commands::default();
        commands.allow_command("it", &command_line, &[]).unwrap();
        compute_fingerprint(commands.get("it").unwrap())
    }

    #[test]
    fn only_the_code_that_a_program_runs_changes_its_fingerprint() {
        for (command_line, expected_files) in
            [("python3 DIRECTORY/main.py", &FILES[..5]), ("DIRECTORY/tool", &FILES[5..6])]
        {
            let original_fingerprint = compute_fingerprint_with_change(command_line, "");
            let changes_fingerprint = |(name, _): &(&str, &str)| {
                compute_fingerprint_with_change(command_line, name) != original_fingerprint
            };
            assert_eq!(FILES.into_iter().filter(changes_fingerprint).collect_vec(), expected_files);
        }
    }

    #[test]
    fn an_argument_changes_the_fingerprint_and_an_interpreter_does_not() {
        let original_fingerprint =
            compute_fingerprint_with_change("python3 DIRECTORY/main.py small", "");
        assert_ne!(
            compute_fingerprint_with_change("python3 DIRECTORY/main.py large", ""),
            original_fingerprint
        );
        assert_eq!(
            compute_fingerprint_with_change("/bin/sh DIRECTORY/main.py small", ""),
            original_fingerprint
        );
    }
}
