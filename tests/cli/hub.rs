//! Downloading a model, from a stand-in for the Hub on the loopback interface.

mod server;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use self::server::{Fault, Hub, ID, TOKEN};
use crate::support::*;

const TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

impl Hub {
    fn run(&self, train: Train, token: &str) -> Run {
        self.run_with(train, &[("HF_TOKEN", token)])
    }

    fn run_with(&self, train: Train, variables: &[(&str, &str)]) -> Run {
        let train = train.set("--model", ID);
        let mut command = train.command();
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", TOKEN);
        train.run_as(command.envs(variables.iter().copied()))
    }
}

fn quick(scratch: &Scratch) -> Train {
    scratch.train().with("--steps 1 --seq-len 8 --ranks 1 --lora 1")
}

/// The model's folder in the cache that `scratch`'s runs use.
fn cache(scratch: &Scratch) -> PathBuf {
    scratch.fresh("").with_file_name("hf").join("hub/models--someone--tiny")
}

fn snapshot(scratch: &Scratch) -> PathBuf {
    cache(scratch).join("snapshots").join("a".repeat(40))
}

fn with_template(scratch: &Scratch) -> PathBuf {
    let model = scratch.copy("model");
    fs::create_dir(model.join("additional_chat_templates")).unwrap();
    fs::write(model.join(TEMPLATE), "{{ messages }}").unwrap();
    model
}

#[track_caller]
fn assert_holds(snapshot: &Path, model: &Path, names: &[&str]) {
    for name in names {
        assert!(fs::read(snapshot.join(name)).unwrap() == fs::read(model.join(name)).unwrap(), "{name}");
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

    hub.state().commit = "b".repeat(40);
    hub.run(train(), TOKEN).succeeded();
    assert!(cache(&scratch).join("snapshots").join("b".repeat(40)).join("model.safetensors").exists());
    assert_eq!(hub.downloads_of("model.safetensors"), 1, "the two commits share the file");

    hub.state().down = true;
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
    assert_eq!(hub.state().downloads.len(), 1);

    hub.run(scratch.train(), TOKEN).succeeded();
    hub.state().commit = "b".repeat(40);
    assert_eq!(plan("0"), Some(0));
    assert!(cache(&scratch).join("snapshots").join("b".repeat(40)).join("config.json").exists());
    scratch.train().set("--model", ID).succeeds();
}

#[test]
fn errors_and_dropped_connections_are_retried_and_a_download_goes_on_where_it_stopped() {
    let scratch = Scratch::new();
    let model = with_template(&scratch);
    let hub = Hub::serve(model.clone());
    hub.plan("tokenizer_config.json", &[Fault::Status(503), Fault::Status(429), Fault::Page]);
    hub.plan("tokenizer.json", &[Fault::Cut(100), Fault::NoRanges]);
    hub.plan(TEMPLATE, &[Fault::Flip]);
    hub.plan("model.safetensors", &[Fault::Cut(1000), Fault::Stall(500), Fault::Status(502), Fault::Cut(1)]);
    hub.run_with(quick(&scratch), &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).succeeded();

    let names = ["tokenizer_config.json", "tokenizer.json", TEMPLATE, "model.safetensors"];
    assert_holds(&snapshot(&scratch), &model, &names);
    assert_eq!(hub.starts_of("model.safetensors"), [0, 1000, 1500, 1500, 1501]);
    for name in names {
        let blob = cache(&scratch).join("blobs").join(hub.state().etag(name)).canonicalize().unwrap();
        assert_eq!(snapshot(&scratch).join(name).canonicalize().unwrap(), blob);
    }
    assert_eq!(fs::read_dir(cache(&scratch).join("blobs")).unwrap().count(), 6, "nothing else is left");
    assert!(!hub.state().store_saw_token, "the token went to another origin");
}

#[test]
fn a_download_that_failed_is_not_taken_for_whole_and_the_next_run_completes_it() {
    let scratch = Scratch::new();
    let model = with_template(&scratch);
    let hub = Hub::serve(model.clone());
    hub.plan(TEMPLATE, &[Fault::Status(503); 6]);
    hub.run(quick(&scratch), TOKEN).failed(1, &[TEMPLATE, "503"]);
    assert!(!snapshot(&scratch).join(TEMPLATE).exists());
    hub.plan("model.safetensors", &[Fault::Flip; 2]);
    hub.run(quick(&scratch), TOKEN).failed(1, &["model.safetensors", "hash"]);
    hub.plan("model.safetensors", &[Fault::Cut(777), Fault::Status(400)]);
    hub.run(quick(&scratch), TOKEN).failed(1, &["model.safetensors", "400"]);

    let pinned = || quick(&scratch).set("--revision", "a".repeat(40));
    hub.run_with(pinned(), &[("TRANSFORMERS_OFFLINE", "1")])
        .failed(2, &["model.safetensors", "TRANSFORMERS_OFFLINE"]);
    hub.run(pinned(), TOKEN).succeeded();
    assert_eq!(hub.starts_of("model.safetensors"), [0, 0, 0, 777, 777]);

    fs::remove_file(snapshot(&scratch).join(TEMPLATE)).unwrap();
    pinned().set("--model", ID).is_refused(&[TEMPLATE, "HF_HUB_OFFLINE"]);
    hub.run(pinned(), TOKEN).succeeded();
    assert_holds(&snapshot(&scratch), &model, &[TEMPLATE, "model.safetensors"]);
}

#[test]
fn a_cache_that_another_client_left_damaged_or_partial_is_repaired() {
    let scratch = Scratch::new();
    let model = with_template(&scratch);
    let hub = Hub::serve(model.clone());
    hub.run(quick(&scratch), TOKEN).succeeded();
    let pinned = || quick(&scratch).set("--revision", "a".repeat(40));
    let forget = || fs::remove_dir_all(cache(&scratch).join(".zero")).unwrap();

    forget();
    fs::write(snapshot(&scratch).join("tokenizer_config.json"), r#"{"error": "unavailable"}"#).unwrap();
    pinned().set("--model", ID).is_refused(&["tokenizer_config.json", "damaged"]);
    assert!(hub.run(pinned(), TOKEN).succeeded().log.contains("will be replaced"));

    forget();
    fs::remove_file(snapshot(&scratch).join(TEMPLATE)).unwrap();
    assert!(pinned().set("--model", ID).succeeds().log.contains("does not say whether the Hub has"));
    hub.run(pinned(), TOKEN).succeeded();
    assert_holds(&snapshot(&scratch), &model, &[TEMPLATE, "tokenizer_config.json"]);
    assert_eq!(hub.downloads_of("model.safetensors"), 1);
}

#[test]
fn a_download_needs_neither_locks_nor_links_and_takes_the_proxy_and_the_saved_token() {
    let (scratch, hub) = (Scratch::new(), Hub::serve(tiny("model")));
    let all = cache(&scratch).with_file_name("");
    fs::create_dir_all(&all).unwrap();
    fs::write(all.join(".locks"), "no lock can be made in here").unwrap();
    let token = scratch.file("token", format!("{TOKEN}\n"));
    let variables = [
        ("HF_HUB_DISABLE_SYMLINKS", "1"),
        ("HF_HUB_DISABLE_XET", "1"),
        ("HF_TOKEN", ""),
        ("HF_TOKEN_PATH", token.to_str().unwrap()),
        ("http_proxy", &hub.endpoint),
    ];
    hub.plan("model.safetensors", &[Fault::Cut(9)]);
    hub.run_with(quick(&scratch).with("--ranks 2"), &variables).succeeded();
    assert!(hub.state().tunnels > 0);
    assert!(!snapshot(&scratch).join("model.safetensors").is_symlink());
    assert_eq!(hub.starts_of("model.safetensors"), [0, 9]);
    assert_eq!(fs::read_dir(cache(&scratch).join("blobs")).unwrap().count(), 0);
    quick(&scratch).set("--model", ID).succeeds();
}
