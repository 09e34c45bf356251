//! Your own loop, with no framework: shard, gather a list of mixed dtypes, reduce, step.
//!
//! The model is `y = (base + adapter) · x`, with a frozen bf16 base and an fp32 adapter that learns to make every
//! weight 1.

use zero_partition::{Buffer, Comm, Config, DType, Init, Job, ParamId, ParamSpec, Result, Setup, bf16};

const CONFIG: &str = r#"{
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "Adam", "params": {"lr": 0.05}}
}"#;
const WIDTH: usize = 7;
const BASE: ParamId = ParamId::new(0);
const ADAPTER: ParamId = ParamId::new(1);

#[test]
fn runs() -> Result<()> {
    // Under mpirun or srun, this is `train(Job::new().join()?)`.
    let errors = Job::new().threads(3, train)?;
    println!("the weights are within {:.1e} of their target", errors[0]);
    assert!(errors[0] < 0.01, "the adapter did not learn");
    Ok(())
}

/// Returns the largest error of a weight.
fn train(comm: Comm) -> Result<f32> {
    let config: Config = CONFIG.parse()?;
    let mut partition = Setup::new(&comm, &config).partition(vec![
        ParamSpec::new("base", [WIDTH], DType::BF16).init(Init::Normal { mean: 0.0, std: 0.5 }).frozen(),
        ParamSpec::new("adapter", [WIDTH], DType::F32),
    ])?;
    println!("rank {} holds {:?} of the base", comm.rank(), partition.ds_tensor(BASE)?);

    let mut errors = Vec::new();
    for step in 0..400 {
        // One collective, and each buffer has its own parameter's dtype.
        let full = partition.allgather_params_coalesced(&[BASE, ADAPTER])?.wait()?;
        let (base, adapter) = (full[0].as_slice::<bf16>()?, full[1].as_slice::<f32>()?);
        errors = base.iter().zip(adapter).map(|(base, adapter)| base.to_f32() + adapter - 1.0).collect();
        drop(full); // back to the pool

        // Each rank has a row of its own. Ranks' gradients are summed, so the mean's divisor goes in here.
        let row = step * comm.size() + comm.rank();
        let x: Vec<f32> = (1..=WIDTH).map(|column| ((row * column) as f32).sin()).collect();
        let residual: f32 = errors.iter().zip(&x).map(|(error, x)| error * x).sum();
        let scale = (partition.loss_scale() / comm.size() as f64) as f32;
        let gradient = x.iter().map(|x| 2.0 * residual * x * scale).collect();

        partition.reduce_scatter(vec![(ADAPTER, Some(Buffer::from_vec(gradient)))])?;
        partition.step()?;
    }
    Ok(errors.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap_or_default())
}
