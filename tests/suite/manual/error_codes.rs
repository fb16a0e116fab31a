//! The error codes in `docs/errors.md` match those in the source code.

use std::collections::BTreeSet;
use std::path::Path;

use regex::Regex;

use super::{get_repository_root, read_repository_file};

/// Appends the text of each Rust file under `directory` to `sources`, without its unit tests.
fn collect_sources(directory: &Path, sources: &mut Vec<String>) {
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.ends_with("tests") || path.ends_with("tests.rs") {
            continue;
        }
        if path.is_dir() {
            collect_sources(&path, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = read_repository_file(&path);
            let end_index = text.find("#[cfg(test)]\nmod tests {").unwrap_or(text.len());
            sources.push(text[..end_index].to_owned());
        }
    }
}

/// Returns the first capture group of each match of `pattern` in `text`.
fn find_captures(pattern: &str, text: &str) -> BTreeSet<String> {
    let regex = Regex::new(pattern).unwrap();
    regex.captures_iter(text).map(|captures| captures[1].to_owned()).collect()
}

/// Returns the codes that the product passes to `with_code`: as a literal, as a constant named `*_CODE`, or as a
/// variable named `code`. In a file that passes such a variable, every `snake_case` literal counts as a code.
fn list_source_codes() -> BTreeSet<String> {
    let mut sources = Vec::new();
    for directory in ["consumer", "producer", "shared"] {
        collect_sources(&get_repository_root().join(directory), &mut sources);
    }
    let all_text = sources.concat();
    let mut codes = find_captures(r#"\.with_code\(\s*"([^"]+)""#, &all_text);
    codes.extend(find_captures(r#"const \w+_CODE: &str =\s*"([^"]+)""#, &all_text));
    for source in sources.iter().filter(|source| source.contains(".with_code(code)")) {
        codes.extend(find_captures(r#""([a-z]+(?:_[a-z]+)+)""#, source));
    }
    codes
}

#[test]
fn documented_error_codes_match_the_source() {
    let source_codes = list_source_codes();
    let page_codes =
        find_captures(r"(?m)^\| `([a-z0-9_]+)` \|", &read_repository_file("docs/errors.md"));
    assert!(!source_codes.is_empty());
    let undocumented: Vec<&String> = source_codes.difference(&page_codes).collect();
    assert!(undocumented.is_empty(), "docs/errors.md does not list {undocumented:?}");
    let unused: Vec<&String> = page_codes.difference(&source_codes).collect();
    assert!(unused.is_empty(), "no source file passes {unused:?} to `with_code`");
}
