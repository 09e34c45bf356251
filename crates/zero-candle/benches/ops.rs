//! Times the ops, forward plus backward, on the shapes of SmolLM2-135M and of a wide MLP, in bf16.
//!
//! `RAYON_NUM_THREADS=1 cargo bench -p zero-candle --bench ops -- [PART OF A CASE'S NAME]...`

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor, Var};
use zero_candle::ops::{self, Lora, Rope};

const TOKENS: usize = 256;
const HIDDEN: usize = 576;
const KEYS: usize = 192;
const MLP: usize = 1536;
const VOCABULARY: usize = 49152;
const RANK: usize = 8;

/// One pass, ending in the tensor that backward starts from.
type Pass = Box<dyn Fn() -> Result<Tensor>>;

/// Uniform with this standard deviation.
fn random(dims: &[usize], deviation: f32, dtype: DType, trains: bool) -> Result<Tensor> {
    let values =
        (0..dims.iter().product()).map(|_: usize| (fastrand::f32() - 0.5) * 12_f32.sqrt() * deviation);
    let tensor = ops::cast(&Tensor::from_vec(values.collect(), dims, &Device::Cpu)?, dtype)?;
    if trains { Var::from_tensor(&tensor).map(Var::into_inner) } else { Ok(tensor) }
}

fn activations(width: usize) -> Result<Tensor> {
    random(&[1, TOKENS, width], 1.0, DType::BF16, true)
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Frozen,
    Lora,
    Full,
}

fn weight(inputs: usize, outputs: usize, mode: Mode) -> Result<Tensor> {
    random(&[outputs, inputs], (inputs as f32).sqrt().recip(), DType::BF16, mode == Mode::Full)
}

fn projection(inputs: usize, outputs: usize, mode: Mode) -> Result<impl Fn(&Tensor) -> Result<Tensor>> {
    let weight = weight(inputs, outputs, mode)?;
    let (a, b) =
        (random(&[RANK, inputs], 0.02, DType::F32, true)?, random(&[outputs, RANK], 0.02, DType::F32, true)?);
    Ok(move |x: &Tensor| ops::linear(x, &weight, None, (mode == Mode::Lora).then(|| Lora::new(&a, &b, 2.0))))
}

fn linear(mode: Mode) -> Result<Pass> {
    let (x, layer) = (activations(HIDDEN)?, projection(HIDDEN, MLP, mode)?);
    Ok(Box::new(move || layer(&x)))
}

fn attention() -> Result<Pass> {
    let (q, k, v, rope) = (activations(HIDDEN)?, activations(KEYS)?, activations(KEYS)?, Rope::new(64, 1e5));
    Ok(Box::new(move || ops::causal_attention(&q, &k, &v, &rope)))
}

fn block(mode: Mode) -> Result<Pass> {
    let from_hidden = |outputs| projection(HIDDEN, outputs, mode);
    let (q, k, v, o) = (from_hidden(HIDDEN)?, from_hidden(KEYS)?, from_hidden(KEYS)?, from_hidden(HIDDEN)?);
    let (gate, up, down) = (from_hidden(MLP)?, from_hidden(MLP)?, projection(MLP, HIDDEN, mode)?);
    let (x, norm) = (activations(HIDDEN)?, random(&[HIDDEN], 1.0, DType::BF16, mode == Mode::Full)?);
    let rope = Rope::new(64, 1e5);
    Ok(Box::new(move || {
        let h = ops::rms_norm(&x, &norm, 1e-5)?;
        let x = ops::add(&x, &o(&ops::causal_attention(&q(&h)?, &k(&h)?, &v(&h)?, &rope)?)?)?;
        let h = ops::rms_norm(&x, &norm, 1e-5)?;
        ops::add(&x, &down(&ops::swiglu(&gate(&h)?, &up(&h)?)?)?)
    }))
}

fn head(mode: Mode) -> Result<Pass> {
    let (x, weight) = (activations(HIDDEN)?, weight(HIDDEN, VOCABULARY, mode)?);
    let labels = Tensor::from_iter((0..TOKENS).map(|_| fastrand::i64(0..VOCABULARY as i64)), &Device::Cpu)?;
    Ok(Box::new(move || ops::cross_entropy(&x, &weight, &labels, true)))
}

fn mlp_layer() -> Result<Pass> {
    let (x, bias) = (random(&[64, 1024], 1.0, DType::BF16, true)?, random(&[1024], 0.1, DType::BF16, true)?);
    let weight = weight(1024, 1024, Mode::Full)?;
    Ok(Box::new(move || ops::relu(&ops::linear(&x, &weight, Some(&bias), None)?)))
}

/// The median times of forward and of backward, in seconds.
fn time(pass: &Pass) -> Result<[f64; 2]> {
    let (mut times, began) = ([Vec::new(), Vec::new()], Instant::now());
    let seed = pass().and_then(|output| random(output.dims(), 1.0, output.dtype(), false))?;
    while times[0].len() < 5 || began.elapsed() < Duration::from_millis(500) {
        let start = Instant::now();
        let output = pass()?;
        let middle = Instant::now();
        ops::backward_from(&[(&output, &seed)])?;
        times[0].push(middle - start);
        times[1].push(middle.elapsed());
    }
    Ok(times.map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64()
    }))
}

fn main() -> Result<()> {
    fastrand::seed(0);
    let filters: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let (layer, vocabulary) = (TOKENS * HIDDEN * MLP, TOKENS * HIDDEN * VOCABULARY);
    let (layers, scores) =
        (TOKENS * HIDDEN * (2 * HIDDEN + 2 * KEYS + 3 * MLP), TOKENS * TOKENS * HIDDEN / 2);
    // The multiply-adds are those that any implementation needs; adapters and recomputation are not counted.
    let cases: [(_, usize, fn() -> _); 9] = [
        ("linear-frozen", 2 * layer, || linear(Mode::Frozen)),
        ("linear-lora", 2 * layer, || linear(Mode::Lora)),
        ("linear-full", 3 * layer, || linear(Mode::Full)),
        ("attention", 6 * scores, attention),
        ("block-lora", 2 * layers + 6 * scores, || block(Mode::Lora)),
        ("block-full", 3 * layers + 6 * scores, || block(Mode::Full)),
        ("head-frozen", 2 * vocabulary, || head(Mode::Frozen)),
        ("head-full", 3 * vocabulary, || head(Mode::Full)),
        ("mlp-layer", 3 * 64 * 1024 * 1024, mlp_layer),
    ];
    println!("{:<14} {:>10} {:>11} {:>8}", "case", "forward ms", "backward ms", "GFLOP/s");
    for (name, multiply_adds, build) in cases {
        if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
            let [forward, backward] = time(&build()?)?;
            let rate = 2e-9 * multiply_adds as f64 / (forward + backward);
            println!("{name:<14} {:>10.2} {:>11.2} {rate:>8.0}", 1e3 * forward, 1e3 * backward);
        }
    }
    Ok(())
}
