//! The first DeepSpeed fault: a coalesced gather that gave every buffer the first parameter's dtype.
//!
//! Each check is a function of a `Comm`, so that every transport and device can run it.

use anyhow::Result;
use candle_core::{DType as CandleDType, Device as CandleDevice, Tensor};
use candle_nn::Init;
use serde_json::json;
use zero_candle::{Chain, Context, compute_device, ops};
use zero_partition::device::SliceMut;
use zero_partition::{
    Buffer, Code, Comm, Config, Content, DType, Device, Encoding, Engine, MicroBatch, ParamId, ParamSpec,
    Scales, Setup,
};

/// Arbitrary bytes, which no cast would leave alone. Floats are finite, or they would be refused.
fn bytes_of(spec: &ParamSpec) -> Vec<u8> {
    let mut bytes = vec![0; spec.numel() * spec.dtype().size()];
    fastrand::Rng::with_seed(bytes.len() as u64).fill(&mut bytes);
    for element in bytes.chunks_mut(spec.dtype().size()).filter(|_| spec.dtype().is_float()) {
        // The exponent's highest bit.
        element[element.len() - 1] &= !0x40;
    }
    bytes
}

/// Values that an encoding keeps exactly: levels times a power of two, the largest of them first under each scale.
fn levels_of(spec: &ParamSpec, code: Code) -> Vec<u8> {
    let (mut rng, columns) = (fastrand::Rng::with_seed(1), spec.shape()[1]);
    let value = |at: usize| match (code, at / columns, at % columns) {
        (Code::Nf4, ..) => {
            code.level(if at.is_multiple_of(64) { 15 } else { rng.u8(..16) }) / (1 << (at / 64)) as f32
        }
        (_, row, column) => {
            let is_first = row.is_multiple_of(4) && column.is_multiple_of(16);
            let level = code.level(if is_first { 0x7e } else { rng.u8(..0x7f) | rng.u8(..2) << 7 });
            level * (1 << (row / 4 + column / 16)) as f32
        }
    };
    let values = Buffer::from_vec((0..spec.numel()).map(value).collect::<Vec<_>>());
    Device::host().cast(&values, spec.dtype()).unwrap().host().unwrap().bytes().to_vec()
}

fn permutations(len: usize) -> Vec<Vec<usize>> {
    let Some(last) = len.checked_sub(1) else { return vec![Vec::new()] };
    let insertions =
        |order: Vec<usize>| (0..len).map(move |at| [&order[..at], &[last], &order[at..]].concat());
    permutations(last).into_iter().flat_map(insertions).collect()
}

/// In every order of four dtypes, NF4 and FP8, each gathered buffer has its parameter's dtype and bits, after one
/// collective. No size is a multiple of a block.
pub fn gathers_keep_dtypes_and_bits(comm: &Comm) -> Result<()> {
    let kinds = [(DType::BF16, 1031), (DType::F16, 3), (DType::F32, 257), (DType::U8, 61)];
    let plain = kinds.map(|(dtype, len)| ParamSpec::new(dtype.name(), [len], dtype).frozen());
    let encoded = [
        ParamSpec::new("nf4", [7, 31], DType::BF16).frozen().encoded(Encoding::NF4),
        ParamSpec::new("fp8", [5, 19], DType::F16)
            .frozen()
            .encoded(Encoding::new(Code::Fp8, Scales::Tiles(4, 16))),
    ];
    let specs = [&plain[..], &encoded].concat();
    let values =
        |spec: &ParamSpec| spec.encoding().map_or_else(|| bytes_of(spec), |how| levels_of(spec, how.code()));
    let source = |spec: &ParamSpec, start: usize, out: SliceMut<'_>| {
        let out = out.bytes();
        out.copy_from_slice(&values(spec)[start * spec.dtype().size()..][..out.len()]);
        Ok(())
    };
    let config = Config::from_json(json!({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true}}))?;
    let partition = Setup::new(comm, &config).weights(&source).partition(specs.clone())?;

    let (orders, want): (_, Vec<_>) = (permutations(specs.len()), specs.iter().map(values).collect());
    assert_eq!(orders.len(), 720);
    for order in orders {
        let (ids, before): (Vec<_>, _) =
            (order.iter().copied().map(ParamId::new).collect(), comm.collectives());
        let gathered = partition.allgather_params_coalesced(&ids)?.wait()?;
        assert_eq!((comm.collectives() - before, gathered.len()), (1, specs.len()));
        for (&index, full) in order.iter().zip(gathered) {
            assert_eq!(full.dtype(), specs[index].dtype(), "in order {order:?}");
            assert_eq!(comm.device().download(full)?.host()?.bytes(), want[index], "in order {order:?}");
        }
    }
    Ok(())
}

const WIDTH: usize = 6;
const RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.3 };

fn config(persistence_threshold: usize) -> Result<Config> {
    Ok(Config::from_json(json!({
        "train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": true},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": persistence_threshold},
    }))?)
}

fn squares(y: &Tensor) -> candle_core::Result<Vec<Tensor>> {
    Ok(vec![y.to_dtype(CandleDType::F32)?.sqr()?.sum_all()?])
}

/// Trains several steps, in which the loss must fall and exactly the trainable weights must move.
fn train(comm: &Comm, engine: &mut Engine<Chain>) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
    let x = Tensor::from_vec((0..4 * WIDTH).map(|_| rng.f32()).collect(), (4, WIDTH), &CandleDevice::Cpu)?;
    let batch = [MicroBatch::new(4.0).input("x", x)];
    let specs = engine.partition().params().to_vec();
    let ids: Vec<_> = (0..specs.len()).map(ParamId::new).collect();
    let weights = |engine: &mut Engine<Chain>| -> Result<Vec<Vec<u8>>> {
        let gathered = engine.gathered(&ids)?;
        let whole = ids.iter().map(|&id| gathered.get(id).unwrap());
        assert!(whole.clone().map(|full| full.dtype()).eq(specs.iter().map(ParamSpec::dtype)));
        whole.map(|full| Ok(full.host()?.bytes().to_vec())).collect()
    };

    let before = weights(engine)?;
    let losses = (0..6).map(|_| Ok(engine.train_batch(&batch)?.0.mean())).collect::<Result<Vec<_>>>()?;
    assert!(losses.is_sorted_by(|earlier, later| earlier > later), "{losses:?}");
    for (spec, (before, after)) in specs.iter().zip(before.iter().zip(weights(engine)?)) {
        assert_eq!(*before != after, spec.is_trainable(), "{}", spec.name());
    }
    Ok(())
}

/// A bf16 base and fp32 adapters, all persistent, so that each step gathers again through the mixed list.
pub fn adapters_stay_fp32(comm: &Comm) -> Result<()> {
    let mut chain = Chain::new(CandleDType::BF16, &compute_device(comm.device())?);
    chain.declare(|spec| if spec.name().contains("lora") { spec } else { spec.frozen() });
    chain.unit("linear", |vb| {
        let (base, lora) =
            (vb.get_with_hints((WIDTH, WIDTH), "weight", RANDOM)?, vb.to_dtype(CandleDType::F32));
        let (a, b) = (lora.get_with_hints((2, WIDTH), "lora_A", RANDOM)?, lora.get((WIDTH, 2), "lora_B")?);
        Ok(move |x: &[Tensor], _: &Context| {
            squares(&ops::linear(&x[0], &base, None, Some(ops::Lora::new(&a, &b, 2.0)))?)
        })
    })?;
    let mut engine = Setup::new(comm, &config(1000)?).engine(chain)?;
    assert_eq!(engine.partition().persistent().len(), 3);
    train(comm, &mut engine)?;

    let partition = engine.partition();
    assert_eq!(partition.ds_tensor(partition.find("linear.weight").unwrap())?.dtype(), DType::BF16);
    for id in ["linear.lora_A", "linear.lora_B"].map(|name| partition.find(name).unwrap()) {
        assert_eq!(partition.ds_tensor(id)?.dtype(), DType::F32);
        for content in [Content::Weights, Content::Gradient] {
            // Values that had passed through bf16 would end in 16 zero bits, and sums of a few in several.
            if let Some(values) = partition.read(id, content)? {
                assert!(
                    values.as_slice::<f32>()?.iter().any(|value| value.to_bits() & 0x3 != 0),
                    "{values:?}"
                );
            }
        }
    }
    Ok(())
}

/// Trainable bf16, fp16 and fp32 weights in one unit, gathered and reduced together.
pub fn three_dtypes_train_in_one_unit(comm: &Comm) -> Result<()> {
    let mut chain = Chain::new(CandleDType::BF16, &compute_device(comm.device())?);
    chain.unit("mixed", |vb| {
        let weight =
            |dtype: CandleDType| vb.to_dtype(dtype).get_with_hints((WIDTH, WIDTH), dtype.as_str(), RANDOM);
        let weights = [weight(CandleDType::BF16)?, weight(CandleDType::F16)?, weight(CandleDType::F32)?];
        let layer =
            |x: Tensor, weight: &Tensor| ops::linear(&x.to_dtype(weight.dtype())?, weight, None, None);
        Ok(move |x: &[Tensor], _: &Context| squares(&weights.iter().try_fold(x[0].clone(), layer)?))
    })?;
    train(comm, &mut Setup::new(comm, &config(0)?).engine(chain)?)
}
