//! Optimizers that need whole matrices, against recorded answers. `zero-pipe`'s tests run them on every layout.

#[path = "../../toy/lamb.rs"]
mod lamb;

use std::fs;
use std::path::Path;

use anyhow::Result;
use lamb::Lamb;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use zero_partition::device::SliceMut;
use zero_partition::*;

use crate::job;
use crate::offload::offloads;
use crate::toy::masters;

/// For each parameter of a recorded run, its distance from the recorded weights over the distance that those moved.
fn errors(run: &str) -> Result<Vec<(String, f64)>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/muon");
    let (runs, bytes) = (fs::read(folder.join("runs.json"))?, fs::read(folder.join("tensors.safetensors"))?);
    let (runs, tensors) = (serde_json::from_slice::<Value>(&runs)?, SafeTensors::deserialize(&bytes)?);
    let values = |key: String| bytemuck::pod_collect_to_vec::<_, f32>(tensors.tensor(&key).unwrap().data());
    let spec = |(key, tensor): (&str, safetensors::tensor::TensorView<'_>)| {
        Some(ParamSpec::new(key.strip_prefix(&format!("{run}/"))?, tensor.shape(), DType::F32))
    };
    let mut specs: Vec<_> = tensors.iter().filter_map(spec).collect();
    specs.sort_by(|left, right| left.name().cmp(right.name()));
    let initial = |spec: &ParamSpec, start: usize, out: SliceMut<'_>| {
        let out = out.typed::<f32>().unwrap();
        out.copy_from_slice(&values(format!("initial/{}", spec.name()))[start..][..out.len()]);
        anyhow::Ok(())
    };
    let config = Config::from_json(json!({"gradient_clipping": 0, "optimizer": runs[run]}))?;
    let all = job().threads(3, |comm| {
        let setup = Lamb::new(&config).into_iter().fold(Setup::new(&comm, &config), Setup::optimizer);
        let mut partition = setup.weights(&initial).partition(specs.clone())?;
        for step in 0..runs["steps"].as_u64().unwrap() {
            let gradient =
                |spec: &ParamSpec| Buffer::from_vec(values(format!("gradient-{step}/{}", spec.name())));
            let gradients = specs.iter().map(|spec| (comm.rank() == 0).then(|| gradient(spec)));
            partition.reduce_scatter((0..).map(ParamId::new).zip(gradients).collect())?;
            partition.step()?;
        }
        masters(&partition)
    })?;
    let distance = |left: &[f32], right: &[f32]| {
        left.iter().zip(right).map(|(left, right)| f64::from(left - right).powi(2)).sum::<f64>().sqrt()
    };
    let mut rest = &all[0][..];
    let error = |spec: &ParamSpec| {
        let (name, got) = (spec.name(), rest.split_off(..spec.numel()).unwrap());
        let want = values(format!("{run}/{name}"));
        (name.to_owned(), distance(got, &want) / distance(&values(format!("initial/{name}")), &want))
    };
    Ok(specs.iter().map(error).collect())
}

/// Element-wise arithmetic differs by fp32 roundings of weights that are some hundred times their updates.
const ROUNDING: f64 = 1e-4;

#[track_caller]
fn assert_follows(run: &str, count: usize, for_matrices: f64) {
    let errors = errors(run).unwrap();
    println!("{run}: {errors:?}");
    assert_eq!(errors.len(), count);
    for (name, error) in errors {
        assert!(
            error <= if name.starts_with("hidden") { for_matrices } else { ROUNDING },
            "{run}: {name} by {error}"
        );
    }
}

/// The iteration rounds to bf16 where PyTorch's does, but a sum in another order flips a rounding now and then.
#[test]
fn muon_follows_pytorch_with_adamw_for_the_rest() {
    assert_follows("torch", 6, 0.01);
}

/// With its defaults, its split, and its reading of three and four dimensions. Its iteration rounds elsewhere.
#[test]
fn muon_follows_deepspeed() {
    assert_follows("deepspeed", 8, 0.04);
}

#[test]
fn lamb_follows_its_formula() {
    assert_follows("lamb", 8, ROUNDING);
}

#[test]
fn an_unknown_optimizer_is_refused_unless_one_is_supplied() -> Result<()> {
    let config =
        Config::from_json(json!({"optimizer": {"type": "Lamb", "params": {"lr": 0.5, "max_coeff": 2}}}))?;
    assert_eq!((config.optimizer().lr(), config.notices()[0].key()), (0.5, "optimizer.params.max_coeff"));
    let refused =
        job().threads(2, |comm| Setup::new(&comm, &config).partition(Vec::new()).map(drop)).unwrap_err();
    assert!(
        refused.is_bad_input() && refused.to_string().contains("\"Lamb\", which is not supported"),
        "{refused}"
    );
    Ok(())
}

/// The masters after a step of Muon on a matrix, an embedding and a matrix in a group with a rate of its own.
fn stepped(ranks: usize, shape: [usize; 2], params: Value, zero: &Value) -> Result<Vec<f32>> {
    let optimizer = json!({"type": "Muon", "params": params});
    let config = Config::from_json(json!({"optimizer": optimizer, "zero_optimization": zero}))?;
    let specs = vec![
        ParamSpec::new("hidden", shape, DType::F32),
        ParamSpec::new("embed", [1, 1], DType::F32),
        ParamSpec::new("own", [1, 1], DType::F32).group("own"),
    ];
    let mut all = job().threads(ranks, |comm| {
        let setup = Setup::new(&comm, &config).group("own", Group::new().lr(0.125));
        let (mut partition, mut rng) = (setup.partition(specs.clone())?, fastrand::Rng::with_seed(0));
        let gradients =
            specs.iter().map(|spec| Buffer::from_vec((0..spec.numel()).map(|_| 1.0 + rng.f32()).collect()));
        let gradients = gradients.map(|gradient| (comm.rank() == 0).then_some(gradient));
        partition.reduce_scatter((0..).map(ParamId::new).zip(gradients).collect())?;
        partition.step()?;
        masters(&partition)
    })?;
    Ok(all.remove(0))
}

#[test]
fn a_groups_rate_wins_over_muon_lr_and_adam_lr_which_win_over_lr() -> Result<()> {
    let moved = |params| stepped(1, [1, 1], params, &json!({}));
    let unit = moved(json!({"lr": 1}))?;
    for (params, [muon, adam]) in [
        (json!({}), [0.02, 3e-4]),
        (json!({"lr": 0.5, "muon_lr": 0.25}), [0.25, 0.5]),
        (json!({"lr": 0.5, "adam_lr": 0.25}), [0.5, 0.25]),
        (json!({"lr": 0, "muon_lr": 0.25}), [0.25, 0.0]),
    ] {
        let (got, want) = (moved(params.clone())?, [muon * unit[0], adam * unit[1], unit[0] / 8.0]);
        assert!(
            got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-6 * want.abs()),
            "{params}: {got:?}"
        );
    }
    Ok(())
}

#[test]
fn setting_the_rate_that_a_group_has_changes_no_bit() -> Result<()> {
    let (comm, config) = (job().join()?, Config::from_json(json!({"optimizer": {"type": "Muon"}}))?);
    let moved = |sets: bool| {
        let specs = [("hidden", "plain"), ("embed", "plain"), ("lm_head", "own")];
        let specs = specs.map(|(name, group)| ParamSpec::new(name, [1, 1], DType::F32).group(group));
        let setup =
            Setup::new(&comm, &config).group("plain", Group::new()).group("own", Group::new().lr(0.125));
        let mut partition = setup.partition(specs.into())?;
        for group in [None, Some("plain"), Some("own")].into_iter().filter(|_| sets) {
            partition.set_lr(group, partition.last_lr(group)?)?;
        }
        partition.reduce_scatter(
            (0..3).map(|id| (ParamId::new(id), Some(Buffer::from_vec(vec![0.5f32])))).collect(),
        )?;
        partition.step()?;
        masters(&partition)
    };
    assert_eq!(moved(true)?, moved(false)?);
    Ok(())
}

#[test]
fn a_matrix_of_many_pieces_is_updated_whole_through_files() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let moved = |ranks, zero: &Value| stepped(ranks, [9, 120_001], json!({}), zero);
    let (want, files) = (moved(1, &json!({}))?, &offloads(scratch.path())[0]["zero_optimization"]);
    assert!(moved(1, files)? == want && moved(2, files)? == want);
    Ok(())
}
