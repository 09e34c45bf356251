use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use zero_data::{Dataset, Encoder, Options, Result, Sample};

/// Each turn is its role's first letter, its content and its calls, and ends in `</s>`.
pub const PLAIN: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}\
                         {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endfor %}";

pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/chat").join(name)
}

pub fn recorded(name: &str) -> String {
    fs::read_to_string(reference(name)).unwrap()
}

pub fn recorded_json(name: &str) -> Value {
    serde_json::from_str(&recorded(name)).unwrap()
}

/// The template with its `generation` tags turned into blocks that do nothing.
pub fn unmarked(name: &str) -> String {
    recorded(&format!("{name}.jinja"))
        .replace(" endgeneration ", " endif ")
        .replace(" generation ", " if true ")
}

pub fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub fn samples(data: &Dataset) -> Vec<Sample> {
    (0..data.len()).map(|index| data.sample(index).unwrap()).collect()
}

/// A model's folder, which also takes the data files.
pub struct Model(TempDir);

impl Model {
    /// With the recorded byte-level tokenizer, and this `chat_template` in its settings.
    pub fn new(template: impl Into<Value>) -> Self {
        let model = Self(TempDir::new().unwrap());
        let settings =
            json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template.into()});
        model.file("tokenizer_config.json", settings.to_string());
        model.file("tokenizer.json", recorded("tokenizer.json"));
        model
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn encoder(&self) -> Encoder {
        Encoder::new(self.path(), 1000, 2048)
    }

    /// Opens an array's samples, or the one sample, as JSON Lines.
    pub fn open_with(&self, samples: &Value, options: &Options) -> Result<Dataset> {
        let all = samples.as_array().map_or(std::slice::from_ref(samples), Vec::as_slice);
        let lines: String = all.iter().map(|sample| format!("{sample}\n")).collect();
        Dataset::open(&[self.file("data.jsonl", lines)], options, &self.encoder())
    }

    pub fn open(&self, samples: &Value) -> Result<Dataset> {
        self.open_with(samples, &Options::new())
    }

    /// Each sample's text, with what is learned in «».
    pub fn shown(&self, data: &Dataset) -> Vec<String> {
        let encoder = self.encoder();
        let show = |sample: &Sample| {
            let tokens: Vec<_> =
                encoder.spell(sample.ids()).unwrap().into_iter().zip(sample.labels()).collect();
            let runs = tokens.chunk_by(|left, right| (*left.1 < 0) == (*right.1 < 0)).map(|run| {
                let text: String = run.iter().map(|token| token.0.as_str()).collect();
                if *run[0].1 < 0 { text } else { format!("«{text}»") }
            });
            runs.collect::<String>().replace('Ġ', " ").replace('Ċ', "\n")
        };
        samples(data).iter().map(show).collect()
    }

    #[track_caller]
    pub fn trains(&self, sample: &Value, want: &str) {
        let data = self.open(sample).unwrap_or_else(|error| panic!("{sample}: {error}"));
        assert_eq!(self.shown(&data), [want], "{sample}");
    }

    /// The sample follows a good one, so that its line must be named.
    #[track_caller]
    pub fn refuses(&self, sample: &Value, words: &str) {
        let Err(error) = self.open(&json!([{"input_ids": [1, 2]}, sample])) else {
            panic!("{sample} is accepted")
        };
        let error = error.to_string();
        assert!(error.contains("data.jsonl, line 2: ") && error.contains(words), "{sample}: {error}");
    }
}
