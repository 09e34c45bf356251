//! Level 1.

use anyhow::Result;
use serde_json::{Value, json};
use zero_partition::device::SliceMut;
use zero_partition::*;

use crate::job;
use crate::toy::{config, masters};

const A: ParamId = ParamId::new(0);
const B: ParamId = ParamId::new(1);

fn ones(name: &str, len: usize, dtype: DType) -> ParamSpec {
    ParamSpec::new(name, [len], dtype).init(Init::Constant(1.0))
}

fn filled(value: f32, len: usize, dtype: DType) -> Option<Buffer> {
    Some(Device::host().cast(&Buffer::from_vec(vec![value; len]), dtype).unwrap())
}

#[test]
fn shards_are_deepspeeds_with_zero_padding() -> Result<()> {
    let table = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/partition.json"))?;
    let table: Value = serde_json::from_slice(&table)?;
    let number = |value: &Value| value.as_u64().unwrap_or(0) as usize;
    // Element `i` holds `i + 1`, so that a shard shows where it starts and where padding begins.
    let counting = |_: &ParamSpec, start: usize, out: SliceMut<'_>| {
        out.typed::<i64>().unwrap().iter_mut().zip(start as i64 + 1..).for_each(|(out, value)| *out = value);
        Ok(())
    };
    for case in table["cases"].as_array().unwrap() {
        job().threads(number(&case["world"]), |comm| {
            let spec = ParamSpec::new("w", [number(&case["numel"])], DType::I64).frozen();
            let partition = Setup::new(&comm, &Config::default()).weights(&counting).partition(vec![spec])?;
            let (start, valid) = (number(&case["start"][comm.rank()]), number(&case["valid"][comm.rank()]));
            let mut want: Vec<i64> = (start as i64 + 1..).take(valid).collect();
            want.resize(number(&case["partition_size"]), 0);
            assert_eq!(partition.ds_tensor(A)?.as_slice::<i64>()?, want, "{case}");
            assert_eq!(want.len() * comm.size(), number(&case["aligned_size"]));
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn initial_weights_follow_their_distribution_on_any_ranks() -> Result<()> {
    let draw = |ranks, seed| -> Result<Vec<f32>> {
        let spec = ParamSpec::new("w", [40_001], DType::F32).init(Init::Normal { mean: 1.0, std: 2.0 });
        let draw =
            |comm| masters(&Setup::new(&comm, &Config::default()).seed(seed).partition(vec![spec.clone()])?);
        Ok(job().threads(ranks, draw)?.remove(0))
    };
    let values = draw(1, 0)?;
    assert!(values == draw(3, 0)? && values != draw(1, 1)?);
    // Five standard errors of 0.01 and 0.03.
    let moment =
        |power| values.iter().map(|&value| f64::from(value - 1.0).powi(power)).sum::<f64>() / 40_001.0;
    assert!(moment(1).abs() < 0.05 && (moment(2) - 4.0).abs() < 0.15);
    Ok(())
}

/// Plain gradient descent, which leaves the cast to the partition.
struct Descent;

impl Optimizer for Descent {
    fn state(&self) -> &[&str] {
        &[]
    }

    fn update(&mut self, _: &Device, updates: Vec<Update<'_>>) -> Result<()> {
        for update in updates {
            for (weight, gradient) in
                update.master.typed::<f32>()?.iter_mut().zip(update.gradient.typed::<f32>()?)
            {
                *weight -=
                    (update.lr * (update.gradient_scale * f64::from(*gradient) + update.weight_decay)) as f32;
            }
        }
        Ok(())
    }
}

#[test]
fn sums_are_fp32_unscaled_clipped_globally_and_follow_groups() -> Result<()> {
    let config = config(json!({"gradient_clipping": 1.0, "fp16": {"enabled": true, "loss_scale": 4}}));
    job().threads(3, |comm| {
        let specs = vec![ones("a", 4, DType::BF16), ones("b", 1, DType::F32).group("fast")];
        let setup = Setup::new(&comm, &config)
            .optimizer(Descent)
            .group("fast", Group::new().lr(0.5).weight_decay(0.0));
        let mut partition = setup.partition(specs)?;
        // 256 + 1 + 1 + … stays 256 in bf16. Only rank 1 uses `b`.
        for value in [if comm.rank() == 0 { 256.0 } else { 1.0 }, 2.0] {
            let b = filled(99.0, 1, DType::F32).filter(|_| comm.rank() == 1);
            partition.reduce_scatter(vec![(A, filled(value, 4, DType::BF16)), (B, b)])?;
        }
        let norm = (4.0 * 66f64.powi(2) + 49.5f64.powi(2)).sqrt();
        let report = partition.step()?;
        assert_eq!(
            (report.grad_norm(), report.loss_scale(), report.lr(), report.step()),
            (Some(norm), 4.0, 0.01, 1)
        );

        let want = [1.0 - 0.01 * (66.0 / norm + 0.1), 1.0 - 0.5 * 49.5 / norm];
        let full = partition.allgather_params_coalesced(&[A, B])?.wait()?;
        assert_eq!(full[0].as_slice::<bf16>()?, [bf16::from_f64(want[0]); 4]);
        assert!((f64::from(full[1].as_slice::<f32>()?[0]) - want[1]).abs() < 1e-7);
        if comm.rank() == 0 {
            assert!((f64::from(masters(&partition)?[3]) - want[0]).abs() < 1e-7);
        } else {
            masters(&partition)?;
        }
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn an_unused_step_does_not_age_a_parameter() -> Result<()> {
    let config = config(json!({"gradient_clipping": 0}));
    let mut partition = Setup::new(&job().join()?, &config)
        .partition(vec![ones("a", 1, DType::F32), ones("b", 1, DType::F32)])?;
    for (id, gradient) in [(A, 0.3), (A, -0.1), (B, 0.3), (B, -0.1)] {
        partition.reduce_scatter(vec![(id, filled(gradient, 1, DType::F32))])?;
        assert_eq!(partition.step()?.grad_norm(), Some(f64::from(gradient.abs())));
    }
    let weights = masters(&partition)?;
    assert!(weights[0] == weights[1] && weights[0] < 1.0, "{weights:?}");
    assert!(partition.step()?.skipped());
    Ok(())
}

#[test]
fn edits_reach_shards_and_masters() -> Result<()> {
    let config = config(json!({}));
    let all = job().threads(3, |comm| {
        let mut partition =
            Setup::new(&comm, &config).partition(vec![ones("a", 5, DType::F16), ones("b", 2, DType::F32)])?;
        let mut guard = partition.gathered(&[A, B])?;
        assert_eq!(guard.get(B).unwrap().as_slice::<f32>()?, [1.0; 2]);
        guard.get_mut(A).unwrap().as_mut_slice::<f16>()?[4] = f16::from_f32(7.0);
        drop(guard);
        assert_eq!(partition.gathered(&[A])?.get(A).unwrap().as_slice::<f16>()?[4].to_f32(), 7.0);
        masters(&partition)
    })?;
    assert_eq!(all[0], [1.0, 1.0, 1.0, 1.0, 7.0, 1.0, 1.0]);
    Ok(())
}

#[test]
fn ranks_name_their_first_difference() {
    let difference = |specs: fn(usize) -> Vec<ParamSpec>, lr: fn(usize) -> f64| {
        let build = |comm: Comm| {
            let config = config(json!({"optimizer": {"params": {"lr": lr(comm.rank())}}}));
            Setup::new(&comm, &config).partition(specs(comm.rank())).map(drop)
        };
        job().threads(3, build).unwrap_err().to_string()
    };
    let text = difference(
        |rank| vec![ParamSpec::new("w", if rank == 2 { [64, 32] } else { [32, 64] }, DType::F32)],
        |_| 0.1,
    );
    assert!(
        text.contains("rank 0 has `w` (32×64 fp32") && text.contains("rank 2 has `w` (64×32 fp32"),
        "{text}"
    );
    let text =
        difference(|rank| vec![ones("w", 1, if rank == 1 { DType::BF16 } else { DType::F16 })], |_| 0.1);
    assert!(text.contains("fp16") && text.contains("rank 1 has `w` (1 bf16"), "{text}");
    let text =
        difference(|rank| (0..=rank).map(|id| ones(&format!("w{id}"), 1, DType::F32)).collect(), |_| 0.1);
    assert!(text.contains("parameter 1: rank 0 has none, but rank 1 has `w1`"), "{text}");
    let text = difference(|_| vec![], |rank| if rank == 1 { 0.25 } else { 0.5 });
    assert!(text.contains("lr`: rank 0 has 0.5, but rank 1 has 0.25"), "{text}");
}

#[test]
fn misuse_is_named_and_harmless() -> Result<()> {
    let (comm, config) = (job().join()?, config(json!({})));
    let refused = |specs| Setup::new(&comm, &config).partition(specs).unwrap_err().to_string();
    assert!(refused(vec![ones("a", 1, DType::F32), ones("a", 1, DType::F32)]).contains("declared twice"));
    assert!(refused(vec![ParamSpec::new("a", [1], DType::U8)]).contains("cannot train"));
    assert!(refused(vec![ones("a", 1, DType::F32).group("x")]).contains("group `x`"));
    assert!(refused(vec![ParamSpec::new("a", [usize::MAX, 3], DType::F32)]).contains("no machine can hold"));

    let specs = vec![ones("a", 2, DType::F32), ones("b", 2, DType::BF16).frozen()];
    let mut partition = Setup::new(&comm, &config).partition(specs)?;
    let mut reduce =
        |id, gradient| partition.reduce_scatter(vec![(A, filled(9.0, 2, DType::F32)), (id, gradient)]);
    assert!(matches!(reduce(B, None), Err(Error::Frozen { .. })));
    assert!(matches!(reduce(A, None), Err(Error::StrayGradient { .. })));
    assert!(matches!(reduce(ParamId::new(2), None), Err(Error::UnknownParam(_))));
    for wrong in [filled(1.0, 2, DType::BF16), filled(1.0, 3, DType::F32)] {
        assert!(matches!(partition.reduce_scatter(vec![(A, wrong)]), Err(Error::GradientMismatch { .. })));
    }

    // A step that is refused loses nothing.
    partition.reduce_scatter(vec![(A, Some(Buffer::from_vec(vec![3f32, 4.0])))])?;
    let pending = partition.allgather_params_coalesced(&[A])?;
    assert!(matches!(partition.step(), Err(Error::Comm(comm::Error::InFlight))));
    drop(pending);
    assert_eq!(partition.step()?.grad_norm(), Some(5.0));
    Ok(())
}

#[test]
fn a_custom_start_is_never_taken_for_zeros() -> Result<()> {
    let spec = ParamSpec::new("w", [3], DType::F32).init(Init::Custom);
    let error = Setup::new(&job().join()?, &Config::default()).partition(vec![spec]).unwrap_err();
    assert!(error.to_string().contains("`w` is made by its model's code"), "{error}");
    Ok(())
}
