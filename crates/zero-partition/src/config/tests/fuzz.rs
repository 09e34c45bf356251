//! Seeded mutations of valid configs. `ZERO_FUZZ_ITERATIONS` runs more of them.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::config::keys::{ALIASES, HONOURED, unhonoured};
use crate::config::{Config, ConfigError, Fill, syntax};
use crate::lr::Schedule;

const SAMPLES: [&str; 3] = [
    r#"{"train_batch_size": "auto", "gradient_accumulation_steps": 2, "fp16": {"enabled": true, "loss_scale": 0},
        "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.9, 0.95]}}, "é": "\ud83d\ude00\n",
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": "auto", "warmup_num_steps": 3}}}"#,
    "\u{feff}/* ü */ optimizer: {type: 'SGD', params: {momentum: .9, nesterov: True}} # 語\r\n\
     scheduler: {\n type: OneCycle\n params: {cycle_min_lr: 0, cycle_max_lr: 'auto', cycle_first_step_size: 4}}\n\
     _note:\n  '''\n  two\n   lines\n  '''\ntensorboard: {enabled: 1, job_name: 'a'}",
    "{zero_optimization: {stage: '3', cpu_offload: true, offload_param: {device: 'nvme', nvme_path: '/a'},},\n\
     bfloat16: {enabled: 'auto'}, pipeline: {stages: 2}, scheduler: {type: 'LRRangeTest'}, // x\n}",
];
const TOKENS: &str = "{ } [ ] , : \" ' ''' \\ \\u \n \r # // /* */ - . e 0 9 1e999 null auto 語 \u{a0} \0";

fn iterations() -> u64 {
    std::env::var("ZERO_FUZZ_ITERATIONS").map_or(1500, |count| count.parse().expect("a number of iterations"))
}

fn damaged_bytes(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = rng.choice(SAMPLES).unwrap().as_bytes().to_vec();
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..=bytes.len());
        let end = if rng.u8(..8) == 0 { bytes.len() } else { bytes.len().min(start + rng.usize(..6)) };
        let insert = match rng.u8(..8) {
            0 => vec![rng.u8(..)],
            1 => bytes[start..end].repeat(rng.usize(..40)),
            _ => rng.choice(TOKENS.split(' ').collect::<Vec<_>>()).unwrap().into(),
        };
        bytes.splice(start..end, insert);
    }
    bytes
}

/// A sample in which some known keys or sections have been given awkward values.
fn damaged_values(rng: &mut Rng) -> Value {
    let values = json!([
        0,
        1,
        2,
        -1,
        0.5,
        1e-320,
        1e30,
        u64::MAX,
        "auto",
        "auto",
        "",
        "3",
        true,
        false,
        null,
        {},
        [],
        [0, 0],
        "nvme",
        "linear",
        "SGD",
        "Lion",
        "AdamW",
        "OneCycle",
        "WarmupLR",
        "WarmupDecayLR",
        "LRRangeTest",
    ]);
    let mut root = syntax::parse(rng.choice(SAMPLES).unwrap()).unwrap();
    for _ in 0..rng.usize(1..4) {
        let key = match rng.u8(..8) {
            0 => rng.choice(ALIASES).unwrap().0,
            1 => rng.choice(unhonoured().keys()).unwrap(),
            _ => rng.choice(HONOURED).unwrap().0,
        };
        let levels = if rng.u8(..16) == 0 { rng.usize(1..3) } else { usize::MAX };
        let slot = key.split('.').take(levels).fold(&mut root, |section, name| {
            if !section.is_object() {
                *section = json!({});
            }
            &mut section[name]
        });
        *slot = rng.choice(values.as_array().unwrap()).unwrap().clone();
    }
    root
}

/// Does all that a run does with a config, and checks that the report of it reads back as the same config.
fn exercise(json: Value, rng: &mut Rng) -> Result<(), ConfigError> {
    let ranks = rng.usize(1..3);
    let config = Config::from_json(json)?.on_ranks(ranks);
    config.to_json(ranks)?;
    let fills =
        [Fill::new().optimizer("SGD"), Fill::new().scheduler("OneCycle"), Fill::new().lr(0.5), Fill::new()];
    let config = config.fill(&rng.choice(fills).unwrap().hidden_size(8).steps(rng.u64(1..9)))?;
    let _ = (config.offload_param(), config.offload_optimizer(), config.loss_scale(), config.tensorboard());
    let schedule = Schedule::new(&config)?;
    for done in [0, 1, 2, 4, 8, 5000] {
        assert!(!schedule.lr(config.optimizer().lr(), done).is_nan(), "the rate of update {done}");
        assert!(schedule.betas(done).is_none_or(|(first, _)| (0.0..1.0).contains(&first)), "update {done}");
    }
    let report = config.to_json(ranks)?;
    let again: Config = format!("{report:#}").parse().expect("a report is a config");
    assert_eq!(again.to_json(ranks).unwrap(), report);
    Ok(())
}

#[test]
fn damaged_configs_are_read_or_refused_in_one_line() {
    let mut accepted = 0;
    for seed in 0..iterations() {
        let trial = std::panic::catch_unwind(|| {
            let rng = &mut Rng::with_seed(seed);
            let bytes = if rng.bool() { damaged_bytes(rng) } else { damaged_values(rng).to_string().into() };
            let parsed = syntax::decode(&bytes).and_then(|text| syntax::parse(&text));
            // Hjson includes JSON, but DeepSpeed refuses a repeated key, and we deep nesting.
            match (&parsed, serde_json::from_slice::<Value>(&bytes)) {
                (Ok(ours), Ok(theirs)) => assert_eq!(*ours, theirs),
                (Err(error), Ok(Value::Object(_))) => {
                    assert!(
                        ["twice", "nested"].iter().any(|word| error.to_string().contains(word)),
                        "{error}"
                    );
                }
                _ => {}
            }
            let outcome = parsed.and_then(|json| exercise(json, rng));
            outcome
                .map_err(|error| assert!(!error.to_string().contains(['\n', '\r', '\0']), "{error}"))
                .is_ok()
        });
        accepted += u64::from(trial.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    assert!((iterations() / 20..iterations() / 2).contains(&accepted), "{accepted} were accepted");
}
