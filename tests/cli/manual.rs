//! The manual's links lead somewhere, and the README shows the examples as they are.

use std::fs;
use std::path::{Path, PathBuf};

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn every_link_to_a_file_finds_it() {
    let docs = fs::read_dir(project("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in
        docs.chain([project("README.md")]).filter(|page| page.extension().is_some_and(|end| end == "md"))
    {
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let file = link.split([')', '#']).next().unwrap();
            assert!(file.contains("://") || page.with_file_name(".").join(file).exists(), "{page:?}: {file}");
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
