//! A scratch folder in which to run `zero train` on tiny-llama, and readers for what it leaves.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

pub type Weights = HashMap<String, Tensor>;

/// A path inside the recorded tiny-llama folder.
pub fn tiny(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/tiny-llama").join(path)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn read_lines(path: impl AsRef<Path>) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Replaces top-level keys of a JSON file.
pub fn edit_json(path: &Path, changes: Value) {
    let mut json = read_json(path);
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
}

pub fn load(path: impl AsRef<Path>) -> Weights {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// The L2 distance between two sets of weights with the same names and shapes.
pub fn distance(left: &Weights, right: &Weights) -> f64 {
    assert_eq!(left.len(), right.len());
    let squares = left.iter().map(|(name, tensor)| {
        assert_eq!(tensor.dims(), right[name].dims(), "{name}");
        values(tensor).iter().zip(values(&right[name])).map(|(a, b)| (a - b).powi(2)).sum::<f64>()
    });
    squares.sum::<f64>().sqrt()
}

pub struct Scratch {
    folder: TempDir,
    names: Cell<usize>,
}

impl Scratch {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), names: Cell::new(0) }
    }

    /// A path that has not been handed out before.
    pub fn fresh(&self, suffix: &str) -> PathBuf {
        self.folder.path().join(format!("{}-{suffix}", self.names.replace(self.names.get() + 1)))
    }

    pub fn file(&self, suffix: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.fresh(suffix);
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn data(&self, lines: &[Value]) -> PathBuf {
        self.file("data.jsonl", lines.iter().map(|line| format!("{line}\n")).collect::<String>())
    }

    /// A copy of tiny-llama's `model` or `adapter` folder.
    pub fn copy(&self, name: &str) -> PathBuf {
        let copy = self.fresh(name);
        fs::create_dir(&copy).unwrap();
        for file in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
            fs::write(copy.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        copy
    }

    /// A recorded run's config, with accumulation left to follow the number of ranks.
    pub fn config(&self, run: &str) -> PathBuf {
        let path = self.file("config.json", fs::read(tiny(run).join("ds_config.json")).unwrap());
        edit_json(&path, json!({"gradient_accumulation_steps": null}));
        path
    }

    /// Two steps on tiny-llama and its recorded lines, with no way to reach a hub.
    pub fn train(&self) -> Train {
        let train = Train { flags: Vec::new(), home: self.folder.path().join("hf") };
        let train = train.set("--model", tiny("model")).set("--data", tiny("batches.jsonl"));
        train
            .set("--out", self.fresh("out"))
            .set("--threads", "1")
            .set("--steps", "2")
            .set("--timeout", "120")
    }
}

/// A `zero train` command line.
#[must_use]
pub struct Train {
    flags: Vec<(&'static str, Option<PathBuf>)>,
    home: PathBuf,
}

impl Train {
    pub fn set(self, flag: &'static str, value: impl AsRef<OsStr>) -> Self {
        let mut train = self.without(flag);
        train.flags.push((flag, Some(value.as_ref().into())));
        train
    }

    /// Adds flags written as on a command line.
    pub fn with(mut self, flags: &'static str) -> Self {
        let mut words = flags.split_whitespace().peekable();
        while let Some(flag) = words.next() {
            self = self.without(flag);
            self.flags.push((flag, words.next_if(|word| !word.starts_with("--")).map(PathBuf::from)));
        }
        self
    }

    pub fn without(mut self, flag: &str) -> Self {
        self.flags.retain(|given| given.0 != flag);
        self
    }

    pub fn out(&self) -> PathBuf {
        self.flags.iter().find(|given| given.0 == "--out").unwrap().1.clone().unwrap()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
        command.env_clear().env("HF_HOME", &self.home).env("HF_HUB_OFFLINE", "1").arg("train");
        for (flag, value) in &self.flags {
            command.arg(flag).args(value);
        }
        command
    }

    pub fn run(&self) -> Run {
        self.run_as(&mut self.command())
    }

    pub fn run_as(&self, command: &mut Command) -> Run {
        let output = command.output().unwrap();
        Run { out: self.out(), status: output.status.code(), log: String::from_utf8(output.stderr).unwrap() }
    }

    #[track_caller]
    pub fn succeeds(&self) -> Run {
        self.run().succeeded()
    }

    /// Asserts bad input: status 2, one message with all of `words`, and no output folder.
    #[track_caller]
    pub fn is_refused(&self, words: &[&str]) {
        self.run().failed(2, words);
        assert!(!self.out().exists());
    }
}

/// A finished run.
pub struct Run {
    pub out: PathBuf,
    pub status: Option<i32>,
    pub log: String,
}

impl Run {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.log);
        self
    }

    #[track_caller]
    pub fn failed(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, Some(status), "{}", self.log);
        let errors: Vec<_> = self.log.lines().filter(|line| line.starts_with("error")).collect();
        assert!(errors.len() == 1 && !self.log.contains("panicked"), "{}", self.log);
        assert!(words.iter().all(|word| errors[0].contains(word)), "{words:?} in {}", self.log);
    }

    /// One field of each line of `metrics.jsonl`.
    pub fn column(&self, field: &str) -> Vec<f64> {
        read_lines(self.out.join("metrics.jsonl")).iter().map(|line| line[field].as_f64().unwrap()).collect()
    }

    pub fn result(&self) -> PathBuf {
        self.out.join("final")
    }

    pub fn weights_file(&self) -> PathBuf {
        let adapter = self.result().join("adapter_model.safetensors");
        if adapter.exists() { adapter } else { self.result().join("model.safetensors") }
    }

    #[track_caller]
    pub fn assert_same_bits(&self, other: &Run, what: &str) {
        for field in ["loss", "grad_norm", "tokens"] {
            assert_eq!(self.column(field), other.column(field), "{what}: {field}");
        }
        let same = fs::read(self.weights_file()).unwrap() == fs::read(other.weights_file()).unwrap();
        assert!(same, "{what}: the final weights differ");
    }
}

/// Lines of 2 to 40 random tokens, some with labels that ignore a prompt.
pub fn uneven_lines(count: usize) -> Vec<Value> {
    let mut rng = fastrand::Rng::with_seed(5);
    let line = |at: usize| {
        let ids: Vec<_> = (0..rng.usize(2..=40)).map(|_| rng.i64(0..256)).collect();
        let labels = [vec![-100; ids.len() / 2], ids[ids.len() / 2..].to_vec()].concat();
        if at.is_multiple_of(3) {
            json!({"input_ids": ids, "labels": labels})
        } else {
            json!({"input_ids": ids})
        }
    };
    (0..count).map(line).collect()
}

#[track_caller]
pub fn assert_close(got: &[f64], want: &[f64], tolerance: impl Fn(f64) -> f64, what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance(*want), "{what} {at}: {got}, but the reference has {want}");
    }
}
