//! Relative links within the repository.

use std::path::Path;

use url::Url;

use super::{Page, list_pages};

/// Returns the anchor of `heading`, as GitHub and most other viewers generate it.
fn to_anchor(heading: &str) -> String {
    let is_dropped = |character: char| !character.is_alphanumeric() && !" -_".contains(character);
    heading.to_lowercase().replace(is_dropped, "").replace(' ', "-")
}

fn is_link_valid(page: &Path, link: &str) -> bool {
    let target = Url::from_file_path(page).unwrap().join(link).unwrap();
    let Ok(path) = target.to_file_path() else { return true };
    let has_anchor =
        |name| Page::load(&path).headings.iter().any(|heading| to_anchor(heading) == name);
    path.exists() && target.fragment().is_none_or(has_anchor)
}

#[test]
fn relative_links_resolve() {
    let links = list_pages()
        .into_iter()
        .flat_map(|page| Page::load(&page).links.into_iter().map(move |link| (page.clone(), link)));
    let (valid_links, broken_links): (Vec<_>, Vec<_>) =
        links.partition(|(page, link)| is_link_valid(page, link));
    assert_eq!(broken_links, []);
    assert!(!valid_links.is_empty());
}
