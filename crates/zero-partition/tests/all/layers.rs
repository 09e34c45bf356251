//! Imports inside the crate run one way, and name the module that they come from.

use std::fs;
use std::path::Path;

/// Each may import only from those before it.
const LAYERS: &str = "buckets config param_id error param declarations finite agreement topology layout lr scaler trouble \
                      optimizer storage source files quantise checkpoint setup partition checkpoints engine plan \
                      deepspeed testing";

/// The code of a file or a folder's files, without comments and tests.
fn code(path: &Path) -> String {
    if path.ends_with("tests") {
        return String::new();
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

#[test]
fn modules_import_only_from_earlier_ones() {
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if name == "lib" {
            continue;
        }
        let place = layers.iter().position(|layer| *layer == name).expect("every module has a layer");
        for rest in code(&path).split("crate::").skip(1) {
            let used = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(layers[..=place].contains(&used), "{name} uses crate::{rest:.40}");
        }
    }
}
