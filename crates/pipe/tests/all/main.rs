//! Schedules and splits against DeepSpeed's, and pipelines of a toy model on ranks that are threads.

#[cfg(feature = "cuda")]
mod gpu;
mod layouts;
mod optimizers;
mod own_loop;
mod schedules;
mod sequences;
#[path = "../../../zero-partition/tests/toy/mod.rs"]
mod toy;
mod training;

use serde_json::Value;

/// The cases under `key` in a file of recorded answers.
fn recorded(file: &str, key: &str) -> Vec<Value> {
    let path = format!("{}/../../tests/reference/{file}", env!("CARGO_MANIFEST_DIR"));
    let table: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    table[key].as_array().filter(|cases| !cases.is_empty()).unwrap().clone()
}

fn field<T: serde::de::DeserializeOwned>(case: &Value, key: &str) -> T {
    serde_json::from_value(case[key].clone()).unwrap()
}
