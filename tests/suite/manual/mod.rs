//! The manual's examples, links and tutorial.

mod code;
mod error_codes;
mod jobs;
mod links;
mod tutorial;

use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Reads the file at `path`, relative to the repository root.
pub fn read_repository_file(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(get_repository_root().join(path)).unwrap()
}

fn list_pages() -> Vec<PathBuf> {
    let directories = ["", "docs", "tests"].map(|name| get_repository_root().join(name));
    let files = directories.iter().flat_map(|directory| directory.read_dir().unwrap());
    let paths = files.map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

struct Example {
    heading: String,
    language: String,
    text: String,
}

#[derive(Default)]
struct Page {
    headings: Vec<String>,
    examples: Vec<Example>,
    links: Vec<String>,
}

impl Page {
    fn load(path: impl AsRef<Path>) -> Self {
        let (markdown, mut page) = (read_repository_file(path), Self::default());
        let (mut text, mut language) = (String::new(), String::new());
        for event in Parser::new(&markdown) {
            match event {
                Event::Text(fragment) | Event::Code(fragment) => text.push_str(&fragment),
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info_string))) => {
                    (text, language) = (String::new(), info_string.into_string());
                }
                Event::End(TagEnd::CodeBlock) => page.examples.push(Example {
                    heading: page.headings.last().cloned().unwrap_or_default(),
                    language: std::mem::take(&mut language),
                    text: text.clone(),
                }),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                _ => {}
            }
        }
        page
    }
}

/// Returns the first code block under `heading` in `page`.
pub fn get_example(page: &str, heading: &str) -> String {
    let matching_example =
        Page::load(page).examples.into_iter().find(|example| example.heading == heading);
    matching_example.unwrap_or_else(|| panic!("{page} has no example under {heading:?}")).text
}
