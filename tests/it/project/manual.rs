//! The manual's links, and the tests that it names, all exist.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages(dir: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let files = fs::read_dir(Path::new(ROOT).join(dir)).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

/// A page's text, without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The targets of a page's links, apart from those to the web.
fn links(page: &Path) -> Vec<String> {
    let text = prose(page);
    let targets = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).map(str::to_owned).collect()
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    let spell = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    prose(page).lines().any(|line| line.starts_with('#') && spell(line) == anchor)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in ["", "docs", "examples"].into_iter().flat_map(pages) {
        for link in links(&page) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !(target.exists() && (anchor.is_empty() || has_anchor(&target, anchor))) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

/// Every Rust file under `dir`.
fn sources(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let paths = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

#[test]
fn every_test_that_the_page_on_faults_names_exists() {
    let sources = ["crates", "tests"].map(|dir| sources(&Path::new(ROOT).join(dir))).concat();
    let exists = |name: &str| {
        let (module, _) = name.split_once("::").unwrap();
        let (_, prefix) = name.rsplit_once("::").unwrap();
        let mut files = sources.iter().filter(|path| path.with_extension("").iter().any(|part| part == module));
        files.any(|path| fs::read_to_string(path).unwrap().contains(&format!("fn {prefix}")))
    };
    let page = prose(&Path::new(ROOT).join("docs/faults.md"));
    let names: Vec<_> = page.split('`').skip(1).step_by(2).filter(|quoted| quoted.contains("::")).collect();
    assert!(!names.is_empty());
    assert_eq!(Vec::from_iter(names.into_iter().filter(|name| !exists(name))), [""; 0]);
}

#[test]
fn the_readme_lists_every_page() {
    let listed = links(&Path::new(ROOT).join("README.md"));
    let unlisted = pages("docs").filter(|page| !listed.iter().any(|link| page.ends_with(link)));
    assert_eq!(unlisted.collect::<Vec<_>>(), Vec::<PathBuf>::new());
}

#[test]
fn every_path_that_the_architecture_names_exists() {
    let text = prose(&Path::new(ROOT).join("ARCHITECTURE.md"));
    let is_path = |code: &&str| ["crates/", "docs/", "src/", "tests/"].iter().any(|top| code.starts_with(top));
    let paths: Vec<_> =
        text.split('`').skip(1).step_by(2).filter(is_path).filter(|path| !path.contains("NAME")).collect();
    assert!(paths.len() > 20, "{paths:?}");
    let missing: Vec<_> = paths.into_iter().filter(|path| !Path::new(ROOT).join(path).exists()).collect();
    assert_eq!(missing, [""; 0]);
}
