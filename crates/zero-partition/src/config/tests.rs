use super::*;

fn from_root(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(from_root("tests/reference").join(name)).unwrap()).unwrap()
}

/// The `cases` of a recorded table.
pub(crate) fn cases(name: &str) -> Vec<Value> {
    let cases = reference(name)["cases"].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases
}

fn refusal(text: &str) -> String {
    text.parse::<Config>().expect_err(text).to_string()
}

fn assert_entry(config: &Config, key: &str, want: &Value) {
    let (_, kind, _) = keys::HONOURED.iter().find(|row| row.0 == key).unwrap();
    assert_eq!(config.resolved.0.get(key).copied(), kind.convert(want), "{key}");
}

#[test]
fn batch_sizes_match_deepspeed() {
    for case in cases("batch.json") {
        // DeepSpeed cannot read "auto" by itself; we can.
        if case["given"].as_object().unwrap().values().any(|value| value == "auto") {
            continue;
        }
        let ranks = case["world"].as_u64().unwrap() as usize;
        let got = Config::from_json(case["given"].clone()).and_then(|config| config.batch(ranks)).ok().map(
            |batch| {
                json!({
                    "train_batch_size": batch.global(),
                    "train_micro_batch_size_per_gpu": batch.micro(),
                    "gradient_accumulation_steps": batch.accumulation(),
                })
            },
        );
        assert_eq!(got.as_ref(), case.get("resolved"), "{case}");
    }
}

#[test]
fn every_key_of_deepspeed_is_known_and_has_its_default() {
    let recorded = reference("defaults.json");
    let fp16 = Config::from_json(json!({"fp16": {"enabled": true}})).unwrap();
    for section in ["zero_optimization", "fp16", "bf16", "pipeline", "top_level"] {
        for (name, row) in recorded[section].as_object().unwrap() {
            let key = if section == "top_level" { name.clone() } else { format!("{section}.{name}") };
            let default = if row["default"].is_null() { &json!(false) } else { &row["default"] };
            for spelling in [Some(name.as_str()), row["alias"].as_str()].into_iter().flatten() {
                let inner = json!({spelling: default});
                let config =
                    Config::from_json(if section == "top_level" { inner } else { json!({section: inner}) });
                let config = config.unwrap();
                assert!(
                    config.notices().iter().all(|notice| !notice.reason().contains("not a DeepSpeed")),
                    "{key}"
                );
                assert_eq!(
                    config.notices().is_empty(),
                    keys::HONOURED.iter().any(|row| row.0 == key)
                        || name.starts_with("offload_")
                        || ["cpu_offload", "cpu_offload_param"].contains(&name.as_str()),
                    "{key}"
                );
            }
            if fp16.resolved.0.contains_key(key.as_str()) && key != keys::FP16 {
                assert_entry(&fp16, &key, default);
            }
        }
    }
}

#[test]
fn probes_match_deepspeed() {
    for probe in reference("defaults.json")["probes"].as_array().unwrap() {
        let (given, result) = (&probe["given"], Config::from_json(probe["given"].clone()));
        if let Some(changed) = probe["changed"].as_object() {
            let config = result.unwrap();
            let honoured = changed.iter().filter(|(key, _)| keys::HONOURED.iter().any(|row| row.0 == *key));
            honoured.for_each(|(key, want)| assert_entry(&config, key, want));
            for (section, want) in changed.iter().filter(|(key, _)| key.contains(".offload_")) {
                for key in ["device", "buffer_count"] {
                    assert_entry(&config, &format!("{section}.{key}"), &want[key]);
                }
            }
        } else {
            // A removed feature that is switched off is harmless.
            let noted = given.get("amp").is_some();
            assert_eq!(result.ok().map(|config| config.notices().len()), noted.then_some(1), "{given}");
        }
    }
}

#[test]
fn hjson_and_loose_values_read_as_the_plain_file() {
    let plain = r#"{"train_batch_size": 8, "bf16": {"enabled": true}, "optimizer": {"type": "AdamW"},
                    "zero_optimization": {"stage": 3, "max_live_parameters": 1000}}"#;
    let loose = "\u{feff}/* größe */ // note\r\n\"train_batch_size\": \"8\"\r\nbfloat16: {enabled: \"true\",},\r\n\
                 # note\r\noptimizer: {type: \" adamw\", remarks: 1}\r\n\
                 zero_optimization: {stage: \"3\", stage3_max_live_parameters: 1e3, offload_param: null}";
    assert_eq!(loose.parse::<Config>().unwrap().entries(), plain.parse::<Config>().unwrap().entries());
}

#[test]
fn refusals_name_the_cause() {
    let deep = "[".repeat(100_000);
    for (text, want) in [
        ("", "must be an object"),
        ("[1]", "must be an object"),
        (&deep, "nested more than"),
        ("{\n\"fp16\": {\n\"enabled\": true\n}", "line 4"),
        (r#"{"fp16": {}, "fp16": {}}"#, "`fp16` appears twice"),
        (r#"{"bf16": {}, "bfloat16": {}}"#, "`bf16` and `bfloat16`"),
        ("{“fp16”: {“enabled”: true}}", "did you mean `fp16`"),
        (r#"{"optimizer": {"lr": 0.1}}"#, "did you mean `optimizer.params.lr`"),
        (r#"{"optimizer": {"params": {"momentum": 0.9}}}"#, "unknown key `optimizer.params.momentum`"),
        (r#"{"fp16": true}"#, "`fp16` is true, but must be a section"),
        (r#"{"zero_optimisation": {}}"#, "did you mean `zero_optimization`"),
        (
            r#"{"optimizer": {"params": {"max_coeff": 1}, "type": "Lamb"}}"#,
            "\"Lamb\", which is not supported",
        ),
        (r#"{"optimizer": {"params": {"amsgrad": true}}}"#, "`optimizer.params.amsgrad`"),
        (r#"{"optimizer": {"params": {"betas": [0.9, 1]}}}"#, "below 1"),
        (r#"{"optimizer": {"params": {"lr": "nan"}}}"#, "finite"),
        (r#"{"scheduler": {"params": {"warmup_num_steps": 3}}}"#, "`scheduler.type` is not set"),
        (r#"{"tensor_parallel": {"autotp_size": 2}}"#, "`tensor_parallel.autotp_size`"),
        (r#"{"amp": {"enabled": true}}"#, "use `fp16` or `bf16`"),
    ] {
        assert!(refusal(text).contains(want), "{}", refusal(text));
    }
}

#[test]
fn damaged_text_never_panics() {
    let text = "{a: 'é', /* ü */ \"fp16\": {\"loss_scale\": -1.5e3, b: [true, null, '''\n x\n''']}, c: \"\\u00e9\" # 語\n}";
    let (mut rng, original) = (fastrand::Rng::with_seed(1), text.chars().collect::<Vec<_>>());
    let mut refused = 0;
    for _ in 0..5000 {
        let mut chars = original[..rng.usize(1..=original.len())].to_vec();
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..chars.len());
            chars[at] = original[rng.usize(..original.len())];
        }
        refused += usize::from(String::from_iter(chars).parse::<Config>().is_err());
    }
    assert!(refused > 2500);
}

#[test]
fn adam_decouples_its_decay_unless_told_not_to() {
    for (name, mode, want) in
        [("Adam", json!(null), true), ("Adam", json!(false), false), ("AdamW", json!(false), true)]
    {
        let config =
            Config::from_json(json!({"optimizer": {"type": name, "params": {"adam_w_mode": mode}}})).unwrap();
        let optimizer = config.optimizer();
        assert_eq!((optimizer.decoupled(), optimizer.lr(), optimizer.weight_decay()), (want, 1e-3, 0.0));
    }
}

#[test]
fn the_caller_fills_what_is_open_and_cannot_contradict_the_rest() {
    let config = Config::from_json(json!({
        "train_batch_size": "auto", "gradient_accumulation_steps": 3, "bf16": {"enabled": "auto"},
        "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
        "zero_optimization": {"stage3_prefetch_bucket_size": "auto", "reduce_bucket_size": 7},
    }))
    .unwrap();
    assert_eq!(
        (config.batch(2).unwrap().global(), config.optimizer().lr(), config.half_dtype()),
        (6, 5e-5, None)
    );

    let fill = Fill::new().hidden_size(100).micro_batch(4).default_lr(0.5).precision(DType::BF16);
    let filled = config.fill(&fill).unwrap();
    assert_eq!((filled.batch(2).unwrap().global(), filled.optimizer().lr()), (24, 0.5));
    assert_eq!(filled.half_dtype(), Some(DType::BF16));
    let zero = filled.zero();
    let sizes = [zero.prefetch_bucket_size(), zero.reduce_bucket_size(), zero.param_persistence_threshold()];
    assert_eq!(sizes, [9000, 7, 100_000]);

    let error = config.fill(&Fill::new().accumulation(2)).unwrap_err().to_string();
    assert!(error.contains("is 3 in the config, but 2"), "{error}");
    assert!(config.fill(&Fill::new().lr(f64::NAN)).is_err());
    assert!(config.fill(&Fill::new().micro_batch(0)).is_err());
}

#[test]
fn the_default_frees_weights_and_prefetches_a_block() {
    let config = Config::default().fill(&Fill::new().hidden_size(10).lr(0.1)).unwrap();
    let zero = config.zero();
    assert_eq!((zero.stage(), zero.max_reuse_distance(), zero.prefetch_bucket_size()), (3, 0, 1200));
    assert_eq!((config.batch(3).unwrap().global(), config.optimizer().lr()), (3, 0.1));
    assert!(config.notices().is_empty());
}

#[test]
fn real_configs_load_or_are_refused_for_their_reason() {
    let Ok(folder) = std::fs::read_dir(from_root("../shared/configs")) else {
        return eprintln!("skipped: the collection of real configs is not beside the repository");
    };
    let refused = [
        ("axolotl-onecycle", "OneCycle"),
        ("csc-sgd", "SGD"),
        ("dsexamples-lamb", "Lamb"),
        ("gdgpt-comments", "Lion"),
        ("gpt-neox-missing-brace", "line "),
        ("gpt-neox-missing-comma", "OneBitAdam"),
        ("llamafactory-z2-autotp", "autotp_size"),
        ("llava-next-zeropp", "zero_quantized_weights"),
    ];
    for path in folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "json") {
        let reason = refused.iter().find(|row| path.file_stem().unwrap() == row.0).map(|row| row.1);
        match (Config::read(&path), reason) {
            (Ok(_), None) => {}
            (Err(error), Some(reason)) if error.to_string().contains(reason) => {}
            (result, _) => panic!("{}: {:?}", path.display(), result.err()),
        }
    }
}

#[test]
fn an_enabled_monitor_has_a_folder() {
    for (section, want) in [
        (json!({"enabled": true, "output_path": "logs/", "job_name": "a"}), Some("logs/a")),
        (json!({"enabled": "true", "output_path": ""}), Some("DeepSpeedJobName")),
        (json!({"enabled": true, "job_name": ""}), Some(".")),
        (json!({"output_path": "logs"}), None),
    ] {
        let config = Config::from_json(json!({"tensorboard": section, "csv_monitor": section})).unwrap();
        let want = want.map(PathBuf::from);
        assert_eq!([config.tensorboard(), config.csv_monitor()], [want.clone(), want]);
    }
}
