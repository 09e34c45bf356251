//! Optimizers that need whole matrices, on every layout: Muon, and a LAMB from outside the crate.

#[path = "../../../zero-partition/tests/toy/lamb.rs"]
mod lamb;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use lamb::Lamb;
use serde_json::{Value, json};
use zero_partition::*;
use zero_pipe::{Pipeline, Stages};

use crate::toy::{Toy, config, masters, share};

/// Matrices of every kind and dtype. The first is in three units, and one has fewer elements than there are ranks.
fn model() -> Toy {
    let params: [(_, &[usize], _); 8] = [
        ("tied", &[3, 4], DType::F32),
        ("embed", &[2, 3], DType::BF16),
        ("tall", &[5, 2], DType::F16),
        ("stack", &[2, 2, 3], DType::BF16),
        ("bias", &[3], DType::F32),
        ("filters", &[2, 1, 2, 3], DType::F32),
        ("tiny", &[1, 2], DType::BF16),
        ("empty", &[0, 2], DType::F32),
    ];
    let params = params.map(|(name, shape, dtype)| ParamSpec::new(name, shape, dtype));
    Toy::new(params.into(), &[&[0, 1], &[2, 6], &[0, 3], &[4], &[5], &[0]])
}

/// Where a job runs.
#[derive(Clone, Debug)]
struct Layout {
    place: fn(Comm) -> Result<Comm>,
    ranks: usize,
    stages: usize,
    shard_ranks: Option<usize>,
    zero: Value,
}

fn layout(place: fn(Comm) -> Result<Comm>, ranks: usize, stages: usize, zero: Value) -> Layout {
    Layout { place, ranks, stages, shard_ranks: None, zero }
}

/// Trains on each of `legs` in turn, resuming from the one before, and returns the masters.
fn train(optimizer: &str, legs: &[Layout], steps_each: usize) -> Result<Vec<f32>> {
    let (folder, mut all) = (tempfile::tempdir()?, Vec::new());
    for leg in legs {
        let config = config(json!({
            "optimizer": {"type": optimizer}, "zero_optimization": leg.zero,
            "fp16": {"enabled": true, "initial_scale_power": 8},
        }));
        all = Job::new().timeout(Duration::from_secs(60)).threads(leg.ranks, |host| {
            let comm = (leg.place)(host)?;
            let mut checkpoints = Checkpoints::open(&comm, folder.path())?;
            let newest = checkpoints.newest()?;
            let setup = Setup::new(&comm, &config).reduction(Reduction::Ordered);
            let setup = Lamb::new(&config).into_iter().fold(setup, Setup::optimizer);
            let setup = leg.shard_ranks.into_iter().fold(setup, Setup::shard_ranks);
            let setup = newest.iter().fold(setup, Setup::resume);
            let mut pipeline = Pipeline::new(setup, model(), Stages::new(leg.stages))?;
            for _ in 0..steps_each {
                let batches =
                    share(pipeline.partition().topology(), pipeline.partition().steps() as usize, 12);
                assert!(!pipeline.train_batch(&batches)?.1.skipped());
            }
            checkpoints.save(pipeline.partition(), Value::Null)?;
            checkpoints.wait()?;
            masters(pipeline.partition())
        })?;
    }
    Ok(all.remove(0))
}

/// Six ways to run a step, with `tier` as the place of offloaded state.
fn layouts(place: fn(Comm) -> Result<Comm>, tier: &Value) -> [Layout; 6] {
    [
        layout(place, 2, 1, json!({})),
        layout(place, 3, 1, json!({"reduce_bucket_size": 1, "stage": 1})),
        layout(place, 4, 2, json!({})),
        layout(place, 1, 1, json!({"offload_optimizer": tier})),
        layout(place, 3, 1, json!({"offload_optimizer": tier, "offload_param": tier})),
        Layout { shard_ranks: Some(2), ..layout(place, 4, 1, json!({})) },
    ]
}

fn files(folder: &Path) -> Value {
    json!({"device": "nvme", "nvme_path": folder})
}

#[test]
fn muon_and_lamb_give_the_same_bits_on_any_layout_and_across_resumes() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (layouts, alone) = (layouts(Ok, &files(scratch.path())), [layout(Ok, 1, 1, json!({}))]);
    for optimizer in ["Muon", "Lamb"] {
        let want = train(optimizer, &alone, 6)?;
        assert_ne!(want, train("AdamW", &alone, 6)?);
        for layout in layouts.iter().chain([&layout(Ok, 3, 3, json!({}))]) {
            assert_eq!(train(optimizer, std::slice::from_ref(layout), 6)?, want, "{optimizer} on {layout:?}");
        }
        assert_eq!(train(optimizer, &layouts, 1)?, want, "{optimizer}");
    }
    Ok(())
}

#[cfg(feature = "cuda")]
mod gpu {
    use std::ffi::c_void;

    use zero_partition::comm::CudaOptions;
    use zero_partition::device::cuda::cudarc::driver::result::memcpy_dtod_async;
    use zero_simulator::Simulator;

    use super::*;

    fn on_gpu(host: Comm) -> Result<Comm> {
        Ok(host.on_cuda(&CudaOptions::new())?)
    }

    fn simulate(check: impl Fn() -> Result<()> + Sync) {
        Simulator::new().gpus(4).run(|| check().unwrap());
    }

    #[test]
    fn muon_and_lamb_give_the_same_bits_on_any_layout_of_gpus() {
        simulate(|| {
            let layouts = layouts(on_gpu, &json!({"device": "cpu"}));
            let alone = |optimizer, place| train(optimizer, &[layout(place, 1, 1, json!({}))], 6);
            // LAMB computes on the host, wherever its state is.
            assert_eq!(train("Lamb", &layouts, 1)?, alone("Lamb", Ok)?);
            let on_gpus = train("Muon", &layouts, 1)?;
            assert_eq!(on_gpus, alone("Muon", on_gpu)?);
            // cuBLAS sums in another order, which may flip a bf16 rounding of updates that add up to about 0.03.
            let on_host = alone("Muon", Ok)?;
            assert!(
                on_gpus.iter().zip(&on_host).all(|(gpu, host)| (gpu - host).abs() <= 1e-3),
                "{on_gpus:?}"
            );
            Ok(())
        });
    }

    /// Copies the gradient over the weights, as slices or as another framework's kernel would.
    struct Overwrite {
        by_pointer: bool,
    }

    #[allow(unsafe_code)]
    fn launch(to: *mut c_void, from: *const c_void, bytes: usize, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's views hold that many bytes, and this is the compute stream.
        Ok(unsafe { memcpy_dtod_async(to as u64, from as u64, bytes, stream.cast()) }?)
    }

    impl Optimizer for Overwrite {
        fn state(&self) -> &[&str] {
            &[]
        }

        fn uses_gpu(&self) -> bool {
            self.by_pointer
        }

        fn update(&mut self, device: &Device, updates: Vec<Update<'_>>) -> Result<()> {
            assert_eq!(device.is_host(), !self.by_pointer);
            for Update { gradient, mut master, .. } in updates {
                let Some(gpu) = device.gpu() else {
                    master.typed::<f32>()?.copy_from_slice(gradient.typed()?);
                    continue;
                };
                for range in [0..1, 1..gradient.len()] {
                    let (mut to, from) = (master.reborrow().range(range.clone()), gradient.range(range));
                    launch(to.as_mut_ptr(), from.as_ptr(), 4 * from.len(), gpu.stream_ptr()?)?;
                }
            }
            Ok(())
        }
    }

    #[test]
    fn a_users_optimizer_reaches_a_gpus_data() {
        let (config, id) = (Config::default(), ParamId::new(0));
        let values = [1.0, -2.0, 3.0, 4.0, 5.0].map(bf16::from_f32);
        simulate(|| {
            for by_pointer in [false, true] {
                Job::new().threads(2, |host| {
                    let comm = on_gpu(host)?;
                    let setup = Setup::new(&comm, &config).optimizer(Overwrite { by_pointer });
                    let mut partition = setup.partition(vec![ParamSpec::new("w", [5], DType::BF16)])?;
                    let gradient = comm.device().upload(Buffer::from_vec(values.to_vec()))?;
                    partition.reduce_scatter(vec![(id, (comm.rank() == 0).then_some(gradient))])?;
                    partition.step()?;
                    assert_eq!(
                        partition.allgather_params_coalesced(&[id])?.wait()?[0].to_vec::<bf16>()?,
                        values
                    );
                    anyhow::Ok(())
                })?;
            }
            Ok(())
        });
    }
}
