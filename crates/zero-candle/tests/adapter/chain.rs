//! Chains under the engine, against plain candle in one process.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Init, Optimizer, ParamsAdamW, VarBuilder};
use zero_candle::{Chain, Context, ops};
use zero_partition::{Comm, Config, Content, Engine, Error, Job, MicroBatch, ParamId, Setup};

const CPU: &Device = &Device::Cpu;
const RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.5 };
const ROWS: [usize; 4] = [3, 1, 4, 2];

fn config() -> Config {
    r#"{"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4, "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}"#
        .parse()
        .unwrap()
}

type Block = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor>>;

/// Three blocks with a tied, an unused, an empty and a one-element weight, and a view kept by a constructor.
fn block(index: usize, vb: VarBuilder) -> candle_core::Result<Block> {
    let tied = || vb.root().get_with_hints((5, 3), "tied", RANDOM);
    Ok(match index {
        0 => {
            let (transposed, gain) = (tied()?.t()?, vb.get_with_hints(1, "gain", RANDOM)?);
            Box::new(move |x| x.matmul(&transposed)?.broadcast_mul(&gain)?.tanh())
        }
        1 => {
            let (linear, empty) = (candle_nn::linear(5, 5, vb.pp("fc"))?, vb.get((0, 5), "empty")?);
            vb.get_with_hints(7, "unused", RANDOM)?;
            Box::new(move |x| Tensor::cat(&[&linear.forward(x)?, &empty], 0)?.tanh())
        }
        _ => {
            let tied = tied()?;
            Box::new(move |x| x.matmul(&tied)?.sqr()?.sum_all())
        }
    })
}

fn engine(comm: &Comm, recompute: bool) -> Result<Engine<Chain>> {
    let mut chain = Chain::new(DType::F32, CPU);
    chain.declare(|spec| if spec.name().ends_with("unused") { spec.optional() } else { spec });
    for index in 0..3 {
        chain.layer(&format!("b{index}"), |vb| block(index, vb))?;
    }
    Ok(Setup::new(comm, &config()).recompute(recompute).engine(chain)?)
}

fn data(index: usize) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(index as u64);
    Tensor::from_vec((0..ROWS[index] * 3).map(|_| rng.f32() - 0.5).collect(), (ROWS[index], 3), CPU).unwrap()
}

/// Empty except on rank 0.
fn read(engine: &Engine<Chain>, content: Content) -> Result<HashMap<String, Tensor>> {
    let mut all = HashMap::new();
    for (id, spec) in engine.partition().params().iter().enumerate() {
        if let Some(values) = engine.partition().read(ParamId::new(id), content)? {
            all.insert(
                spec.name().to_owned(),
                Tensor::from_vec(values.into_vec::<f32>()?, spec.shape(), CPU)?,
            );
        }
    }
    Ok(all)
}

/// The same blocks over ordinary variables.
struct Plain {
    vars: HashMap<String, Var>,
    blocks: Vec<Block>,
}

impl Plain {
    fn new(weights: HashMap<String, Tensor>) -> Result<Self> {
        let vars: HashMap<_, _> =
            weights.into_iter().map(|(name, value)| (name, Var::from_tensor(&value).unwrap())).collect();
        let tensors = vars.iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect();
        let vb = VarBuilder::from_tensors(tensors, DType::F32, CPU);
        Ok(Self {
            vars,
            blocks: (0..3).map(|index| block(index, vb.pp(format!("b{index}")))).collect::<Result<_, _>>()?,
        })
    }

    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.blocks.iter().try_fold(x.clone(), |x, block| block(&x))
    }
}

/// The two differ only in the order of fp32 sums of a few terms near 1.
#[track_caller]
fn assert_close(name: &str, got: &Tensor, want: &Tensor) {
    let [got, want] = [got, want].map(|tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap());
    assert!(
        got.len() == want.len() && got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= 2e-6),
        "{name}: {got:?} {want:?}"
    );
}

#[test]
fn tied_unused_empty_and_tiny_weights_get_the_single_process_update() -> Result<()> {
    for (ranks, recompute) in [(1, false), (2, true), (3, false), (5, false)] {
        let mut results = Job::new().threads(ranks, |comm| {
            let mut engine = engine(&comm, recompute)?;
            let mine = (comm.rank()..ROWS.len()).step_by(ranks);
            let batches: Vec<_> = mine.map(|i| MicroBatch::new(ROWS[i] as f64).input("x", data(i))).collect();
            let start = read(&engine, Content::Weights)?;
            for _ in 0..4 {
                engine.train_batch(&batches)?;
            }
            anyhow::Ok((start, read(&engine, Content::Weights)?))
        })?;
        let (start, end) = results.remove(0);
        let plain = Plain::new(start.clone())?;
        let settings = ParamsAdamW { lr: 0.01, weight_decay: 0.1, ..ParamsAdamW::default() };
        let filled = plain.vars.values().filter(|var| var.elem_count() > 0);
        let mut optimizer = AdamW::new(filled.cloned().collect(), settings)?;
        let all = Tensor::cat(&[0, 1, 2, 3].map(data), 0)?;
        for _ in 0..4 {
            optimizer.backward_step(&(plain.forward(&all)? / 10.0)?)?;
        }
        plain.vars.iter().for_each(|(name, var)| assert_close(name, &end[name], var));
        assert_eq!(end["b1.unused"].to_vec1::<f32>()?, start["b1.unused"].to_vec1::<f32>()?);
        assert_ne!(end["b0.gain"].to_vec1::<f32>()?, start["b0.gain"].to_vec1::<f32>()?);
    }
    Ok(())
}

#[test]
fn two_live_forwards_feed_a_loss_outside_the_model() -> Result<()> {
    let mut results = Job::new().threads(2, |comm| {
        let mut engine = engine(&comm, false)?;
        let start = read(&engine, Content::Weights)?;
        let (a, first) = engine.forward(&MicroBatch::new(1.0).input("x", data(comm.rank())))?;
        let (b, second) = engine.forward(&MicroBatch::new(1.0).input("x", data(2 + comm.rank())))?;
        let gradients = (&a[0] * &b[0])?.backward()?;
        engine.backward(first, vec![gradients.get(&a[0]).cloned()])?;
        engine.backward(second, vec![gradients.get(&b[0]).cloned()])?;
        let (_, stale) = engine.forward(&MicroBatch::new(1.0).input("x", data(0)))?;
        engine.step()?;
        assert!(matches!(engine.backward(stale, vec![]), Err(Error::Misuse(_))));
        anyhow::Ok((start, read(&engine, Content::Gradient)?))
    })?;
    let (start, got) = results.remove(0);
    let plain = Plain::new(start)?;
    let product = |rank| plain.forward(&data(rank))? * plain.forward(&data(2 + rank))?;
    let want = (product(0)? + product(1)?)?.backward()?;
    for name in ["tied", "b0.gain", "b1.fc.weight", "b1.fc.bias"] {
        assert_close(name, &got[name], want.get(&plain.vars[name]).unwrap());
    }
    Ok(())
}

/// Trains one step of a first unit and a head, and returns the error.
fn failure<M: Module + 'static>(
    recompute: bool,
    first: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
) -> String {
    let train = || {
        let mut chain = Chain::new(DType::F32, CPU);
        chain.layer("first", first)?.layer("head", |vb| block(2, vb))?;
        let mut engine = Setup::new(&Job::new().join()?, &config()).recompute(recompute).engine(chain)?;
        anyhow::Ok(engine.train_batch(&[MicroBatch::new(3.0).input("x", data(0))])?)
    };
    format!("{:#}", train().unwrap_err())
}

#[test]
fn computing_with_a_weight_in_a_constructor_is_refused() {
    let computations: [fn(Tensor) -> candle_core::Result<Tensor>; 5] = [
        |w| w.to_dtype(DType::F16),
        |w| w.t()?.contiguous(),
        |w| Tensor::cat(&[&w, &w], 0),
        |w| w * 2.0,
        |w| w.sqr(),
    ];
    for compute in computations {
        let text = failure(false, |vb| Ok(candle_nn::Linear::new(compute(vb.get((5, 3), "w")?)?, None)));
        assert!(text.contains("unit `first`") && text.contains("move that into `forward`"), "{text}");
    }
}

#[test]
fn a_declaration_cannot_change_a_layers_dtype() {
    let mut chain = Chain::new(DType::BF16, CPU);
    chain.declare(|spec| spec.with_dtype(zero_partition::DType::F32));
    let text = chain.layer("first", |vb| candle_nn::linear_no_bias(3, 5, vb)).err().unwrap().to_string();
    assert!(text.contains("`first.weight` from bf16 to fp32") && text.contains("vb.to_dtype"), "{text}");
}

#[test]
fn a_weight_behind_an_op_with_no_backward_is_named() {
    let text = failure(false, |vb| {
        let linear = candle_nn::linear_no_bias(3, 5, vb)?;
        Ok(move |x: &Tensor| candle_nn::ops::softmax_last_dim(&linear.forward(x)?))
    });
    assert!(text.starts_with("`first.weight` is trainable, but got no gradient"), "{text}");
}

#[test]
fn a_unit_that_cannot_be_replayed_is_named() {
    let text = failure(true, |vb| {
        let (linear, calls) = (candle_nn::linear(3, 5, vb)?, Cell::new(0.0));
        Ok(move |x: &Tensor| linear.forward(x)? + calls.replace(calls.get() + 1.0))
    });
    assert!(text.starts_with("unit `first` gave another result"), "{text}");
}

#[test]
fn weights_are_freed_between_forward_and_backward_and_dropout_replays() -> Result<()> {
    let train = |recompute: bool| {
        let leaked = Rc::new(RefCell::new(None));
        let mut chain = Chain::new(DType::F32, CPU);
        chain.unit("first", |vb| {
            let linear = candle_nn::linear(3, 5, vb)?;
            leaked.replace(Some(linear.weight().clone()));
            Ok(move |x: &[Tensor], context: &Context| {
                Ok(vec![ops::dropout(&linear.forward(&x[0])?, 0.5, context.seed())?])
            })
        })?;
        chain.layer("head", |vb| block(2, vb))?;
        let mut engine = Setup::new(&Job::new().join()?, &config()).recompute(recompute).engine(chain)?;
        let (loss, handle) = engine.forward(&MicroBatch::new(1.0).input("x", data(2)))?;
        assert!(leaked.take().unwrap().to_vec2::<f32>().is_err());
        engine.backward(handle, vec![Some(loss[0].ones_like()?)])?;
        engine.step()?;
        anyhow::Ok(read(&engine, Content::Gradient)?["first.weight"].to_vec2::<f32>()?)
    };
    let gradient = train(false)?;
    assert!(gradient.concat().iter().any(|&value| value != 0.0));
    assert_eq!(gradient, train(true)?);
    Ok(())
}
