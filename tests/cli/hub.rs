//! Downloading a model, from a stand-in for the Hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;

use crate::support::*;

const ID: &str = "someone/tiny";
const TOKEN: &str = "made-up-token";

struct State {
    folder: PathBuf,
    /// What `main` names. Files are served by commit only.
    commit: String,
    down: bool,
    downloads: Vec<String>,
}

struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn serve(folder: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State {
            folder,
            commit: "a".repeat(40),
            down: false,
            downloads: Vec::new(),
        }));
        let shared = state.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|stream| shared.lock().unwrap().answer(stream.unwrap()))
        });
        Self { endpoint, state }
    }

    fn run(&self, train: Train, token: &str) -> Run {
        let train = train.set("--model", ID);
        let mut command = train.command();
        train.run_as(
            command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", token),
        )
    }

    fn downloads_of(&self, name: &str) -> usize {
        self.state.lock().unwrap().downloads.iter().filter(|file| *file == name).count()
    }
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
        let file = path.strip_prefix(&format!("/{ID}/resolve/{}/", self.commit));
        let (status, body) = if self.down {
            return;
        } else if !head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}"))) {
            (401, Vec::new())
        } else if path.starts_with(&format!("/api/models/{ID}/revision/main")) {
            let names = fs::read_dir(&self.folder).unwrap().map(|file| file.unwrap().file_name());
            let files: Vec<_> = names.map(|name| json!({"rfilename": name.to_str()})).collect();
            (200, json!({"id": ID, "sha": self.commit, "siblings": files}).to_string().into_bytes())
        } else {
            file.and_then(|file| fs::read(self.folder.join(file)).ok())
                .map_or((404, Vec::new()), |body| (200, body))
        };
        let (commit, length, name) = (&self.commit, body.len(), file.unwrap_or_default());
        let headers =
            format!("ETag: \"{commit}{name}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}");
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
        if method == "GET" {
            stream.write_all(&body).unwrap();
            self.downloads.push(name.to_owned());
        }
    }
}

#[test]
fn a_model_is_downloaded_once_and_then_serves_without_the_hub() {
    let (scratch, hub) = (Scratch::new(), Hub::serve(tiny("model")));
    let train = || scratch.train().with("--ranks 3 --lora 2");
    train().set("--model", ID).is_refused(&[ID, "HF_HUB_OFFLINE"]);
    let local = train().succeeds();

    for _ in 0..2 {
        let run = hub.run(train(), TOKEN).succeeded();
        run.assert_same_bits(&local, "downloaded");
        assert_eq!(read_json(run.result().join("adapter_config.json"))["base_model_name_or_path"], ID);
        assert_eq!(["model.safetensors", "tokenizer.json"].map(|name| hub.downloads_of(name)), [1, 1]);
    }
    train().set("--model", ID).succeeds().assert_same_bits(&local, "offline");

    hub.state.lock().unwrap().commit = "b".repeat(40);
    hub.run(train(), TOKEN).succeeded();
    assert_eq!(hub.downloads_of("model.safetensors"), 2);

    hub.state.lock().unwrap().down = true;
    assert!(hub.run(train(), TOKEN).succeeded().log.contains("using the cached copy"));
    hub.run(train().set("--revision", "a".repeat(40)), TOKEN).succeeded().assert_same_bits(&local, "pinned");
    let empty = Scratch::new();
    hub.run(empty.train(), TOKEN).failed(1, &[ID, "cannot be downloaded"]);
}

#[test]
fn an_adapter_and_its_export_record_the_revision_that_they_trained_on() {
    let (scratch, hub) = (Scratch::new(), Hub::serve(tiny("model")));
    let revisions = |run: &Run| {
        let exported = crate::export::export(&scratch, &run.out, &[]).succeeded().out;
        [run.result(), exported]
            .map(|folder| read_json(folder.join("adapter_config.json"))["revision"].clone())
    };
    let train = || scratch.train().with("--steps 1 --seq-len 8 --save-every 1");
    let first = hub.run(train().with("--lora 2 --revision main"), TOKEN).succeeded();
    assert_eq!(revisions(&first), ["main"; 2]);

    let (go_on, commit) = (|| train().set("--adapter", first.result()), "a".repeat(40));
    assert_eq!(revisions(&hub.run(go_on().set("--revision", &commit), TOKEN).succeeded()), [&*commit; 2]);
    assert_eq!(revisions(&go_on().succeeds()), [json!(null), json!(null)]);
}

#[test]
fn a_model_that_cannot_be_used_is_refused_before_its_weights_are_fetched() {
    let scratch = Scratch::new();
    let model = scratch.copy("model");
    edit_json(&model.join("config.json"), json!({"model_type": "bert"}));
    let hub = Hub::serve(model);
    let train = || scratch.train().with("--ranks 2");
    hub.run(train(), "wrong").failed(2, &[ID, "HF_TOKEN"]);
    hub.run(train().with("--revision absent"), TOKEN).failed(2, &[ID, "revision"]);
    hub.run(train(), TOKEN).failed(2, &["bert"]);
    assert_eq!(hub.downloads_of("model.safetensors"), 0);
}

#[test]
fn a_plan_fetches_only_the_config_and_leaves_the_cache_fit_for_training() {
    let (scratch, hub) = (Scratch::new(), Hub::serve(tiny("model")));
    let plan = |offline| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_zero"));
        command
            .env_clear()
            .envs(scratch.train().command().get_envs().filter_map(|(key, value)| Some((key, value?))));
        command.env("HF_HUB_OFFLINE", offline).env("HF_ENDPOINT", &hub.endpoint).env("HF_TOKEN", TOKEN);
        command.args(["plan", "--model", ID]).output().unwrap().status.code()
    };
    assert_eq!(["1", "0", "1"].map(plan), [2, 0, 0].map(Some));
    assert_eq!(hub.state.lock().unwrap().downloads.iter().filter(|name| !name.is_empty()).count(), 1);

    hub.run(scratch.train(), TOKEN).succeeded();
    hub.state.lock().unwrap().commit = "b".repeat(40);
    assert_eq!(plan("0"), Some(0));
    assert_eq!(hub.downloads_of("config.json"), 2);
    scratch.train().set("--model", ID).succeeds();
}
