//! Each kind of adapter and config against the loss and the gradient that PEFT and transformers recorded.

use std::fs;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::safetensors::{load, save};
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use zero_models::{Export, Llama, Lora, Sample, micro_batch};
use zero_partition::config::Fill;
use zero_partition::{Config, Job, Setup};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn reference(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference").join(path)
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn family(case: &Value) -> PathBuf {
    reference("families").join(case["model"].as_str().unwrap())
}

/// A copy of a model or an adapter, with `changes` to its settings and an `edit` of its weights.
fn copy(
    from: &Path,
    changes: Value,
    edit: impl FnOnce(&mut std::collections::HashMap<String, Tensor>),
) -> Result<TempDir> {
    let is_adapter = from.join("adapter_config.json").exists();
    let (prefix, copy) = (if is_adapter { "adapter_" } else { "" }, tempdir()?);
    let [settings, weights] = ["config.json", "model.safetensors"].map(|name| format!("{prefix}{name}"));
    let mut entries = read_json(from.join(&settings));
    entries.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(copy.path().join(settings), entries.to_string())?;
    let mut tensors = load(from.join(&weights), &Device::Cpu)?;
    edit(&mut tensors);
    save(&tensors, copy.path().join(weights))?;
    Ok(copy)
}

/// The loss and the gradient's norm of each of `steps` steps on a family's recorded tokens, and the result.
fn train(llama: &Llama, family: &Path, steps: usize) -> Result<(Vec<[f64; 2]>, TempDir)> {
    let ids = &load(family.join("answers.safetensors"), &Device::Cpu)?["input_ids"];
    let (config, out) = (Config::default().fill(&Fill::new().micro_batch(1))?, tempdir()?);
    let mut ranks = Job::new().threads(2, |comm| {
        let mut engine =
            Setup::new(&comm, &config).weights(llama).engine(llama.chain(DType::F32, &Device::Cpu)?)?;
        let sample = Sample::new(ids.get(comm.rank())?.to_vec1()?, None, llama.config().vocab_size())?;
        let batch = [micro_batch(&[sample], &Device::Cpu)?];
        let step =
            |_| engine.train_batch(&batch).map(|(loss, step)| [loss.mean(), step.grad_norm().unwrap()]);
        let figures = (0..steps).map(step).collect::<Result<Vec<_>, _>>()?;
        llama.save(engine.partition(), out.path(), "base")?;
        anyhow::Ok(figures)
    })?;
    Ok((ranks.swap_remove(0), out))
}

#[track_caller]
fn assert_close(got: f64, want: f64, what: &str) {
    assert!((got / want - 1.0).abs() <= 1e-5, "{what}: {got}, but the reference has {want}");
}

#[track_caller]
fn assert_recorded([loss, norm]: [f64; 2], case: &Value, what: &str) {
    assert_close(loss, case["loss"].as_f64().unwrap(), what);
    assert_close(norm, case["grad_norm"].as_f64().unwrap(), what);
}

fn merge(llama: &Llama) -> Result<TempDir> {
    let merged = tempdir()?;
    Export::merged(llama).write(merged.path(), "")?;
    Ok(merged)
}

fn refusal(llama: zero_models::Result<Llama>) -> String {
    llama.and_then(|llama| llama.chain(DType::F32, &Device::Cpu)).expect_err("it was accepted").to_string()
}

#[test]
fn each_kind_of_adapter_trains_as_in_peft_and_is_saved_and_merged_as_it_trained() -> Result<()> {
    for (kind, case) in read_json(reference("adapters/results.json"))["adapters"].as_object().unwrap() {
        let (family, theirs) = (family(case), reference("adapters").join(kind));
        let open = |adapter: &Path| Llama::open(&family)?.with_adapter(adapter);
        let (two_steps, _) = train(&open(&theirs)?, &family, 2)?;
        assert_recorded(two_steps[0], case, kind);

        let (_, ours) = train(&open(&theirs)?, &family, 1)?;
        assert!(open(ours.path())?.check_base()? && !open(&theirs)?.check_base()?);
        assert_eq!(train(&open(ours.path())?, &family, 1)?.0[0], two_steps[1], "{kind}");
        for (adapter, [want, _]) in [&*theirs, ours.path()].into_iter().zip(two_steps) {
            let merged = Llama::open(merge(&open(adapter)?)?)?;
            assert_close(train(&merged, &family, 1)?.0[0][0], want, kind);
        }
    }
    Ok(())
}

#[test]
fn keys_that_an_architecture_does_not_read_change_nothing_and_are_named() -> Result<()> {
    let results = read_json(reference("adapters/results.json"));
    let mut unread = Vec::new();
    for case in results["configs"].as_array().unwrap() {
        let llama = Llama::open(copy(&family(case), case["changes"].clone(), |_| ())?)?;
        assert_recorded(train(&llama, &family(case), 1)?.0[0], case, &case["changes"].to_string());
        unread.extend_from_slice(llama.config().unread_keys());
    }
    for key in ["sliding_window", "rope_scaling.factor", "partial_rotary_factor", "mlp_bias"] {
        assert!(unread.iter().any(|name| name == key), "{key}");
    }
    let partial = copy(&reference("families/linear-rope"), json!({"partial_rotary_factor": 0.5}), |_| ())?;
    assert!(refusal(Llama::open(partial)).contains("partial_rotary_factor"));
    Ok(())
}

#[test]
fn a_tied_table_may_have_either_name_and_two_are_compared_to_their_last_value() -> Result<()> {
    let family = reference("families/qwen2");
    let head_only = copy(&family, json!({}), |weights| {
        let table = weights.remove(EMBEDDING).unwrap();
        weights.insert(HEAD.to_owned(), table);
    })?;
    assert_recorded(
        train(&Llama::open(head_only)?, &family, 1)?.0[0],
        &read_json(family.join("results.json")),
        "head",
    );

    const ROWS: usize = 20_000;
    let with_last = |last: f32| {
        copy(&family, json!({"vocab_size": ROWS}), |weights| {
            for (name, last) in [(EMBEDDING, 1.0), (HEAD, last)] {
                let values = [vec![1.0; ROWS * 16 - 1], vec![last]].concat();
                weights.insert(name.to_owned(), Tensor::from_vec(values, (ROWS, 16), &Device::Cpu).unwrap());
            }
        })
    };
    Llama::open(with_last(1.0)?)?.chain(DType::F32, &Device::Cpu)?;
    assert!(refusal(Llama::open(with_last(1.5)?)).contains("a different `lm_head.weight`"));
    Ok(())
}

#[test]
fn a_new_adapter_keeps_a_saved_table_tied_and_stores_it_under_both_names() -> Result<()> {
    let family = reference("families/qwen2");
    let lora = Lora::new(2.try_into()?).targets(&["1.mlp.up_proj"])?.modules_to_save(&["embed_tokens"]);
    let (_, out) = train(&Llama::open(&family)?.with_lora(&lora, 0), &family, 1)?;
    let settings = read_json(out.path().join("adapter_config.json"));
    assert_eq!(settings["modules_to_save"], json!(["embed_tokens", "lm_head"]));
    assert_eq!(settings["ensure_weight_tying"], true);
    let saved = load(out.path().join("adapter_model.safetensors"), &Device::Cpu)?;
    let [embedding, head] =
        [EMBEDDING, HEAD].map(|name| saved[&format!("base_model.model.{name}")].to_vec2::<f32>().unwrap());
    let before = load(family.join("model.safetensors"), &Device::Cpu)?[EMBEDDING].to_vec2::<f32>()?;
    assert!(saved.len() == 4 && embedding == head && embedding != before);

    for (lora, word) in
        [(lora.clone().modules_to_save(&["embed"]), "\"embed\""), (lora.layers(&[7]), "no linear")]
    {
        assert!(refusal(Ok(Llama::open(&family)?.with_lora(&lora, 0))).contains(word), "{word}");
    }
    Ok(())
}

#[test]
fn an_adapter_that_grew_the_vocabulary_merges_but_one_that_changes_frozen_weights_does_not_train()
-> Result<()> {
    let (family, adapter) = (reference("families/llama3"), reference("adapters/orthogonal"));
    let edited = |edit: fn(&Tensor) -> Tensor| -> Result<_> {
        let copy = copy(&adapter, json!({}), |weights| {
            weights
                .iter_mut()
                .filter(|(name, _)| !name.contains("lora_"))
                .for_each(|(_, table)| *table = edit(table))
        })?;
        Ok(Llama::open(&family)?.with_adapter(copy)?)
    };
    assert!(refusal(Ok(edited(|table| (table * 2.0).unwrap())?)).contains("add `model.embed_tokens` to"));
    let merged = Llama::open(merge(&edited(|table| table.pad_with_same(0, 0, 3).unwrap())?)?)?;
    assert_eq!(merged.config().vocab_size(), 26);
    merged.chain(DType::F32, &Device::Cpu)?;
    Ok(())
}

#[test]
fn what_an_adapter_cannot_do_here_is_refused_by_name() -> Result<()> {
    for (changes, word) in [
        (json!({"init_lora_weights": "olora"}), "olora"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "path_initial_model_for_weight_conversion"),
        (json!({"target_modules": ".*(_proj|head)", "modules_to_save": null}), "only a block's linears"),
        (json!({"target_modules": "q_proj"}), "no linear"),
        (json!({"target_modules": "(q_proj"}), "not a pattern"),
        (json!({"rank_pattern": {"q_proj": 0}}), "rank_pattern"),
        (json!({"layers_to_transform": "all"}), "layers_to_transform"),
        (json!({"bias": "all"}), "bias"),
        (json!({"trainable_token_indices": [1]}), "trainable_token_indices"),
        (json!({"ensure_weight_tying": true}), "two that differ"),
    ] {
        let adapter = copy(&reference("adapters/tied-apart"), changes, |_| ())?;
        let refusal = refusal(Llama::open(reference("families/qwen2"))?.with_adapter(adapter));
        assert!(refusal.contains(word), "{word} in {refusal}");
    }
    Ok(())
}

#[test]
fn a_split_model_with_frozen_weights_is_saved_whole() -> Result<()> {
    let family = reference("families/llama3");
    let open = || anyhow::Ok(Llama::open(&family)?.with_frozen([EMBEDDING]));
    let (two_steps, _) = train(&open()?, &family, 2)?;
    let (_, out) = train(&open()?.with_shard_size(2500.try_into()?), &family, 1)?;
    let index = read_json(out.path().join("model.safetensors.index.json"));
    let first = load(out.path().join(index["weight_map"][EMBEDDING].as_str().unwrap()), &Device::Cpu)?;
    let before = load(family.join("model.safetensors"), &Device::Cpu)?;
    assert_eq!(first[EMBEDDING].to_vec2::<f32>()?, before[EMBEDDING].to_vec2::<f32>()?);
    assert_eq!(
        index["metadata"]["total_size"],
        before.values().map(|weight| 4 * weight.elem_count()).sum::<usize>()
    );
    assert_eq!(train(&Llama::open(&out)?, &family, 1)?.0[0][0], two_steps[1][0]);
    assert!(refusal(Ok(open()?.with_frozen(["absent"]))).contains("absent"));
    Ok(())
}

const _: fn() = || {
    fn is_plain<T: Send + Sync + UnwindSafe + RefUnwindSafe>() {}
    is_plain::<(Llama, Lora)>();
};
