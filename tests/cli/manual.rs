//! The manual's links lead somewhere, and the README shows the examples as they are.

use std::fs;
use std::path::{Path, PathBuf};

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let anchor_of = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    fs::read_to_string(page).unwrap().lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor)
}

#[test]
fn every_link_finds_its_file_and_heading() {
    let docs = fs::read_dir(project("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in
        docs.chain([project("README.md")]).filter(|page| page.extension().is_some_and(|end| end == "md"))
    {
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = link.split(')').next().unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(file.exists() && (anchor.is_empty() || has_heading(&file, anchor)), "{page:?}: {link}");
        }
    }
}

#[test]
fn the_readme_shows_the_plain_loop_and_the_sharded_one() {
    let readme = fs::read_to_string(project("README.md")).unwrap();
    let diff = readme.split("```diff\n").nth(1).unwrap().split("```").next().unwrap();
    for (file, other) in [("plain.rs", '+'), ("main.rs", '-')] {
        let lines = diff.lines().filter(|line| !line.starts_with(other));
        let shown: String = lines.map(|line| format!("    {}\n", &line[1..])).collect();
        let example =
            fs::read_to_string(project("crates/zero-candle/examples/candle_model").join(file)).unwrap();
        assert!(example.contains(&shown), "{file} does not have\n{shown}");
    }
}

#[test]
fn the_readmes_gather_is_in_a_doc_test() {
    let readme = fs::read_to_string(project("README.md")).unwrap();
    let shown = readme.split("```rust\n").nth(1).unwrap().split("```").next().unwrap();
    let tested = fs::read_to_string(project("crates/zero-partition/src/lib.rs")).unwrap();
    for line in shown.lines().filter(|line| !line.is_empty()) {
        assert!(tested.contains(&format!("//!     {line}\n")), "the doc-test does not have\n{line}");
    }
}
