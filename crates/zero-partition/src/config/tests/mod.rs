mod fuzz;
mod manual;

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

/// A config with only the key at this dotted path.
fn nested(path: &str, value: Value) -> Value {
    path.rsplit('.').fold(value, |inner, name| json!({name: inner}))
}

fn notices(text: &str) -> Vec<String> {
    text.parse::<Config>().unwrap().notices().iter().map(Notice::to_string).collect()
}

fn refusal(text: &str) -> String {
    text.parse::<Config>().and_then(|config| config.check_optimizer()).expect_err(text).to_string()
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
    for (section, rows) in recorded.as_object().unwrap().iter().filter(|(section, _)| *section != "probes") {
        for (name, row) in rows.as_object().unwrap() {
            let key = if section == "top_level" { name.clone() } else { format!("{section}.{name}") };
            // A null would count as left out.
            let off = if name == "nvme_path" { json!("") } else { json!(false) };
            let default = if row["default"].is_null() { &off } else { &row["default"] };
            for spelling in [Some(name.as_str()), row["alias"].as_str()].into_iter().flatten() {
                let path =
                    if section == "top_level" { spelling.into() } else { keys::join(section, spelling) };
                let config = Config::from_json(nested(&path, default.clone())).unwrap();
                assert!(!config.notices().iter().any(Notice::is_unknown), "{key}");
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
            // An unknown key is a warning, and a removed feature that is switched off is harmless.
            let noted = given.get("amp").is_some() || given.to_string().contains("no_such_key");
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
fn deprecated_switches_may_be_quoted_or_auto() {
    let (optimizer, param) = (keys::OFFLOAD_OPTIMIZER[0], keys::OFFLOAD_PARAM[0]);
    for (name, key) in
        [("cpu_offload", optimizer), ("cpu_offload_param", param), ("cpu_offload_params", param)]
    {
        for (value, want) in
            [(json!(true), "cpu"), (json!("true"), "cpu"), (json!("False"), "none"), (json!("auto"), "none")]
        {
            let config = Config::from_json(json!({"zero_optimization": {name: value}})).unwrap();
            assert_entry(&config, key, &json!(want));
        }
    }
    assert_eq!("{zero_optimization: 'true'}".parse::<Config>().unwrap().zero().stage(), 1);
}

#[test]
fn refusals_name_the_cause() {
    let deep = "[".repeat(100_000);
    for (text, want) in [
        ("", "the config is empty"),
        ("```json\n{}\n```", "line 1, column 1: this is a Markdown fence"),
        ("[1]", "must be an object"),
        (&deep, "nested more than"),
        ("{\n\"fp16\": {\n\"enabled\": true\n}", "line 4"),
        (r#"{"fp16": {}, "fp16": {}}"#, "`fp16` appears twice"),
        (r#"{"bf16": {}, "bfloat16": {}}"#, "`bf16` and `bfloat16`"),
        ("{“fp16”: {“enabled”: true}}", "line 1, column 2: this quote is typographic"),
        (
            r#"{"optimizer": {"params": {"weight_decy": 0.1}}}"#,
            "did you mean `optimizer.params.weight_decay`",
        ),
        (r#"{"optimizer": {"type": "OneBitAdam"}}"#, "the nearest is Adam;"),
        (r#"{"optimizer": {"type": "SGD", "params": {"nesterov": true}}}"#, "`momentum` is above 0"),
        (r#"{"scheduler": {"type": "WarmupCosine"}}"#, "the nearest is WarmupCosineLR"),
        (r#"{"scheduler": {"type": "OneCycle"}}"#, "`scheduler.params.cycle_min_lr` is not set"),
        (r#"{"scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": 0}}}"#, "a checkpoint"),
        (r#"{"Gradient-Clipping": 0, "amp": true}"#, "2 problems: (1) unknown key `Gradient-Clipping`"),
        ("{\n é: 1\n é: 2}", "line 3, column 2: the key `é` appears twice"),
        ("{'語': 'a, \n}", "line 1, column 7: this `'` is not closed"),
        (r#"{"a": "C:\logs"}"#, "column 10: unknown escape"),
        ("{\"a\": off, \"gradient_clipping\": 0\n}", "column 7: this value runs into the next key"),
        ("{\"gradient_clipping\": 0,5}", "column 25: expected a key and then `:`"),
        ("{a: 1}}", "column 7: the config has already ended"),
        ("{a: 1,, b: 2}", "column 7: expected a key, not `,`"),
        ("{a: [1}", "column 7: expected a value, not `}`"),
        ("{} /*/", "column 4: this `/*` has no closing `*/`"),
        (r#"{"gradient_allreduce_op": "sum"}"#, "gradients are always averaged"),
        (r#"{"expert_parallel": {"enabled": true}}"#, "`expert_parallel`"),
        ("{expert_parallel: {autoep_size: 1, expert_tensor_parallel_size: 2}}", "`expert_parallel`"),
        ("{compression_training: {a: {enabled: false}, b: {c: {enabled: true}}}}", "`compression_training`"),
        ("{sparse_attention: {mode: 'fixed', size: 0}}", "`sparse_attention`"),
        ("{zero_optimization: {mics_hierarchical_params_gather: 1}}", "hybrid sharding"),
        ("{zero_optimization: {cpu_offload: 'maybe'}}", "true or false"),
        (r#"{"fp16": true}"#, "`fp16` is true, but must be a section"),
        (r#"{"zero_optimisation": {}}"#, "did you mean `zero_optimization`"),
        (
            r#"{"optimizer": {"params": {"max_coeff": 1}, "type": "Lamb"}}"#,
            "\"Lamb\", which is not supported",
        ),
        ("{optimizer: {type: 'Muon', params: {momentum: 1}}}", "below 1 for Muon"),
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
fn bare_and_quoted_values_read_as_in_hjson() {
    let text = r#"
        digits: 7b-run # all of the line
        path: /nvme/*
        word: trueish,
        ratio: 1/2
        list: [1, -2.5e1 /* a */ , null // b
               'it\'s', "\ud83d\ude00\t"]
        block:
          '''
          one
            two
          '''
        python: [True, False, None, .5, 1.e-3]"#;
    let want = json!({
        "digits": "7b-run # all of the line", "path": "/nvme/*", "word": "trueish,", "ratio": "1/2",
        "list": [1, -25.0, null, "it's", "😀\t"], "block": "one\n  two", "python": [true, false, null, 0.5, 1e-3],
    });
    for line_end in ["\n", "\r\n"] {
        assert_eq!(syntax::parse(&text.replace('\n', line_end)).unwrap(), want);
    }
}

#[test]
fn files_are_utf8_or_utf16_and_bounded() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        Config::read(&file).map(|config| config.zero().stage()).map_err(|error| error.to_string())
    };
    let text = "\u{feff}{zero_optimization: {stage: 2}} # é";
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(read(&text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()), Ok(2));
    }
    let mut largest = text.as_bytes().to_vec();
    largest.resize(MAX_FILE_BYTES as usize, b' ');
    assert_eq!(read(&largest), Ok(2));
    largest.push(b' ');
    assert!(read(&largest).unwrap_err().contains("over 1 MiB"));
    assert!(read(b"{\n# caf\xe9\n}").unwrap_err().contains("line 2, column 6: this is not UTF-8"));

    let deep = |levels| format!("{}1{}", "{a:".repeat(levels), "}".repeat(levels));
    assert!(read(deep(32).as_bytes()).is_ok() && read(deep(33).as_bytes()).is_err());
    let wide = |keys| (0..keys).map(|key| format!("_{key}: 1\n")).collect::<String>();
    assert_eq!(read(wide(2000).as_bytes()), Ok(0));
    assert!(read(wide(2001).as_bytes()).unwrap_err().contains("over 2000 keys"));
}

#[test]
fn keys_with_no_effect_are_noted_once() {
    for (text, want) in [
        ("{my_epochs: 3}", "`my_epochs` has no effect: unknown key"),
        ("{_scheduler: {}}", "it is a remark"),
        (r#"{"a\nb": 1}"#, r"`a\nb` has no effect: unknown key"),
        ("{stage: 3}", "it belongs in `zero_optimization`"),
        ("{optimizer: {lr: 0.1}}", "it belongs in `optimizer.params`"),
        ("{fp16: {gradient_clipping: 1}}", "it belongs at the top level"),
        ("{zero_optimization: {overlap_com: true}}", "did you mean `zero_optimization.overlap_comm`?"),
        ("{optimizer: {params: {momentum: 0.9}}}", "AdamW does not read it"),
        ("{optimizer: {type: 'AdamW', params: {adam_w_mode: false}}}", "AdamW does not read it"),
        ("{scheduler: {type: 'WarmupLR', params: {total_num_steps: 9}}}", "WarmupLR does not read it"),
        ("{scheduler: {type: 'WarmupLR', params: {last_batch_iteration: '-1'}}}", "it is switched off"),
        (
            "optimizer: {type: 'SGD'}
             scheduler: {type: 'OneCycle', params: {cycle_min_lr: 0, cycle_max_lr: 1, cycle_min_mom: 0.5}}",
            "SGD has no betas to cycle",
        ),
        ("{tensor_parallel: {autotp_size: 1}}", "it is switched off"),
        ("{zero_optimization: {mics_shard_size: 1}}", "it is switched off"),
        ("{expert_parallel: {enabled: true, autoep_size: 1}}", "it is switched off"),
        ("{expert_parallel: {enabled: false, autoep_size: 8}}", "it is switched off"),
        (
            "compression_training: {
                 weight_quantization: {shared_parameters: {enabled: false}, different_groups: {wq1: {bits: 8}}}
                 layer_reduction: {enabled: 'false'}
             }",
            "it is switched off",
        ),
        ("{gradient_allreduce_op: 'Mean'}", "it is what is always done"),
        ("{communication_data_type: 'fp16'}", "are summed in fp32"),
        ("{data_types: {grad_accum_dtype: 'bf16'}}", "optimizer state are fp32"),
        ("{fp16: {fp16_master_weights_and_grads: true}}", "optimizer state are fp32"),
        ("{bfloat16: {bf16_optimizer_states: true}}", "optimizer state are fp32"),
        ("{torch_autocast: {enabled: true, dtype: 'bfloat16'}}", "else in fp32"),
    ] {
        assert!(matches!(&notices(text)[..], [only] if only.ends_with(want)), "{text}: {:?}", notices(text));
        let config = text.parse::<Config>().unwrap();
        assert_eq!(config.fill(&Fill::new().steps(5)).unwrap().notices(), config.notices());
    }
}

#[test]
fn notices_do_not_depend_on_the_files_order() {
    let [forward, backward] = ["wandb: {}, aio: {}, mine: 1", "mine: 1, aio: {}, wandb: {}"].map(notices);
    assert!(forward == backward && forward.len() == 3 && forward.is_sorted(), "{forward:?} {backward:?}");
}

#[test]
fn the_caller_names_a_missing_optimizer_and_its_parameters_come_alive() {
    let config: Config = "{optimizer: {params: {momentum: 0.5, eps: 0.1}}}".parse().unwrap();
    let sgd = config.fill(&Fill::new().weight_decay(0.25).optimizer("sgd")).unwrap();
    assert_eq!(sgd.optimizer().rule(), UpdateRule::Sgd { momentum: 0.5, dampening: 0.0, nesterov: false });
    assert_eq!(sgd.notices(), [Notice::new(keys::EPS, "SGD does not read it")]);
    for (fill, want) in [
        (Fill::new().optimizer("Lion"), "is SGD in the config, but Lion was asked for"),
        (Fill::new().betas((0.9, 0.99)), "SGD does not read it"),
        (Fill::new().warmup_steps(3), "there is no scheduler"),
    ] {
        assert!(sgd.fill(&fill).unwrap_err().to_string().contains(want), "{want}");
    }
}

#[test]
fn stale_pipeline_stages_become_a_notice() {
    let config: Config = "{pipeline: {stages: 4}}".parse().unwrap();
    assert_eq!(config.clone().on_ranks(8).pipeline_stages(), Some(4));
    let config = config.on_ranks(2).fill(&Fill::new()).unwrap();
    assert_eq!((config.pipeline_stages(), config.notices()[0].key()), (None, keys::STAGES));
}

#[test]
fn adam_decouples_its_decay_unless_told_not_to() {
    for (name, mode, want) in
        [("Adam", json!(null), true), ("Adam", json!(false), false), ("AdamW", json!(false), true)]
    {
        let config =
            Config::from_json(json!({"optimizer": {"type": name, "params": {"adam_w_mode": mode}}})).unwrap();
        let optimizer = config.optimizer();
        let rule =
            UpdateRule::Adam { betas: (0.9, 0.999), eps: 1e-8, decoupled: want, bias_correction: true };
        assert_eq!((optimizer.rule(), optimizer.lr(), optimizer.weight_decay()), (rule, 1e-3, 0.0));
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

#[test]
fn a_folder_for_tensorboard_replaces_the_section() {
    for text in ["{}", "{tensorboard: {enabled: false, output_path: 'logs', job_name: 'a'}}"] {
        let config = text.parse::<Config>().unwrap().fill(&Fill::new().tensorboard("auto")).unwrap();
        assert_eq!((config.tensorboard(), config.csv_monitor()), (Some("auto".into()), None));
        assert_eq!(config.to_json(1).unwrap()["tensorboard"]["output_path"], "auto");
    }
}

#[test]
fn a_parameter_that_python_takes_as_true_is_on_with_a_remark() {
    let read = |value| {
        let json = json!({"zero_optimization": true, "bf16": {"enabled": true},
                          "optimizer": {"params": {"torch_adam": value}}});
        Config::from_json(json).map(|config| (config.optimizer().weight_decay(), config.remarks())).ok()
    };
    for value in [json!("torch_impl"), json!(2)] {
        let remark =
            format!("`optimizer.params.torch_adam` is {value}, which is read as true, as in DeepSpeed");
        assert_eq!(read(value), Some((0.01, vec![remark])));
    }
    assert_eq!([json!("true"), json!("false")].map(read), [Some((0.01, vec![])), Some((0.0, vec![]))]);
    assert!(refusal("{bf16: {enabled: 'torch_impl'}}").contains("true or false"));
}

#[test]
fn a_missing_stage_or_precision_is_remarked_on() {
    let config: Config = "{bf16: {enabled: 'auto'}}".parse().unwrap();
    assert!(
        matches!(&config.remarks()[..], [stage, fp32] if stage.contains("stage 0") && fp32.contains("fp32"))
    );
    assert_eq!(config.fill(&Fill::new().precision(DType::F32)).unwrap().remarks().len(), 1);
    assert!(Config::default().remarks().is_empty());
}

#[test]
fn a_global_batch_alone_keeps_the_default_micro_batch() {
    let fill = || Fill::new().default_micro_batch(1).global_batch(24);
    for (text, fill, want) in [
        ("{}", fill(), (1, 12)),
        ("{train_batch_size: 'auto', gradient_accumulation_steps: 'auto'}", fill(), (1, 12)),
        ("{}", fill().accumulation(4), (3, 4)),
        ("{}", fill().micro_batch(2), (2, 6)),
        ("{train_batch_size: 24}", fill(), (12, 1)),
        ("{gradient_accumulation_steps: 2}", fill(), (6, 2)),
    ] {
        let batch = text.parse::<Config>().unwrap().fill(&fill).unwrap().batch(2).unwrap();
        assert_eq!((batch.micro(), batch.accumulation()), want, "{text} {fill:?}");
    }
}

#[test]
fn a_kept_batch_has_each_sample_once_on_any_ranks() {
    let stated = "{train_batch_size: 12, train_micro_batch_size_per_gpu: 3, gradient_accumulation_steps: 2}";
    for config in [Config::default(), stated.parse().unwrap()] {
        for ranks in 1..=14 {
            let kept = config.keep_batch(12, 3, ranks).unwrap().fill(&Fill::new().steps(3)).unwrap();
            let batch = kept.batch(ranks).unwrap();
            let mut samples: Vec<_> = (0..ranks).flat_map(|rank| batch.samples(rank)).flatten().collect();
            samples.sort();
            assert!(samples.into_iter().eq(0..12) && batch.global() == 12, "{batch:?}");
            assert_eq!(batch.samples(0).count(), batch.accumulation(), "{batch:?}");
            assert!(batch.micro() == 3 || [6, 12].contains(&ranks), "{batch:?}");
        }
    }
}

#[test]
fn a_warm_up_ratio_waits_for_the_steps() {
    let fill = |share| Fill::new().scheduler("WarmupLR").warmup_ratio(share);
    let config = Config::default().fill(&fill(0.1)).unwrap();
    assert_eq!(config.left_to_the_run()[0].0, keys::WARMUP_STEPS);
    let config = config.fill(&Fill::new().steps(41)).unwrap();
    assert_entry(&config, keys::WARMUP_STEPS, &json!(5));
    assert!(Config::default().fill(&fill(10.0)).unwrap_err().to_string().contains("from 0 to 1"));
}
