//! Each op beside its formula in candle's differentiable primitives, which are right in f64.

use candle_core::{D, DType, Device, Result, Tensor};
use fastrand::Rng;

use super::{Case, random};
use crate::ops::{self, Attention, Gelu, IGNORED_LABEL, Lora, Rope};

fn rng(dims: &[usize]) -> Rng {
    Rng::with_seed(dims.iter().fold(7, |seed, &dim| seed * 31 + dim as u64))
}

fn inputs(shapes: &[(&[usize], f32)]) -> Vec<Tensor> {
    let mut rng = rng(shapes[0].0);
    shapes.iter().map(|&(dims, scale)| random(&mut rng, dims, scale)).collect()
}

fn times_transposed(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let dims = [&x.dims()[..x.rank() - 1], &weight.dims()[..1]].concat();
    x.reshape(((), weight.dim(1)?))?.matmul(&weight.t()?)?.reshape(dims)
}

/// What dropout multiplies by, taken from the op: its own test checks the mask.
fn dropout_factors(like: &Tensor, p: f64) -> Result<Tensor> {
    ops::dropout(&Tensor::ones(like.shape(), DType::F32, &Device::Cpu)?, p, 5)?.to_dtype(DType::F64)
}

pub(super) fn linear(x: &[usize], out: usize) -> Case {
    let width = x[x.len() - 1];
    Case::new(
        format!("linear {x:?} to {out}"),
        inputs(&[(x, 1.0), (&[out, width], 0.3), (&[out], 1.0)]),
        |t| ops::linear(&t[0], &t[1], Some(&t[2]), None),
        |t| times_transposed(&t[0], &t[1])?.broadcast_add(&t[2]),
    )
}

pub(super) fn lora(x: &[usize], out: usize, rank: usize, p: f64) -> Case {
    let width = x[x.len() - 1];
    let case = Case::new(
        format!("lora {x:?} to {out}, rank {rank}, dropout {p}"),
        inputs(&[(x, 1.0), (&[out, width], 0.3), (&[out], 1.0), (&[rank, width], 0.3), (&[out, rank], 0.3)]),
        move |t| ops::linear(&t[0], &t[1], Some(&t[2]), Some(Lora::new(&t[3], &t[4], 1.5).dropout(p, 5))),
        move |t| {
            let inner = times_transposed(&(&t[0] * dropout_factors(&t[0], p)?)?, &t[3])?;
            times_transposed(&t[0], &t[1])?.broadcast_add(&t[2])? + (times_transposed(&inner, &t[4])? * 1.5)?
        },
    );
    Case { narrowed: 3, ..case }
}

pub(super) fn embedding(count: usize, width: usize, ids: &[usize], dtype: DType) -> Case {
    let mut rng = rng(ids);
    let flat =
        Tensor::from_iter((0..ids.iter().product()).map(|_: usize| rng.u32(..count as u32)), &Device::Cpu)
            .unwrap();
    let (shaped, dims) = (flat.reshape(ids).unwrap().to_dtype(dtype).unwrap(), [ids, &[width]].concat());
    Case::new(
        format!("embedding {ids:?} of {count} x {width}"),
        inputs(&[(&[count, width], 1.0)]),
        move |t| ops::embedding(&t[0], &shaped),
        move |t| t[0].index_select(&flat, 0)?.reshape(dims.clone()),
    )
}

/// Row 3 of the table gets no gradient.
pub(super) fn padded_embedding() -> Case {
    let ids = Tensor::new(&[3_u32, 0, 3, 4, 0], &Device::Cpu).unwrap();
    let (trains, flat) = (ids.ne(3_u32).unwrap(), ids.clone());
    Case::new(
        "embedding with padding".into(),
        inputs(&[(&[5, 19], 1.0)]),
        move |t| ops::embedding_with_padding(&t[0], &ids, Some(3)),
        move |t| {
            let rows = t[0].index_select(&flat, 0)?;
            trains.unsqueeze(1)?.broadcast_as(rows.shape())?.where_cond(&rows, &rows.detach())
        },
    )
}

/// Qwen3's norm of each head, between two of our other ops.
pub(super) fn head_norms() -> Case {
    Case::new(
        "norms of heads".into(),
        inputs(&[(&[2, 3, 20], 2.0), (&[5], 1.0)]),
        |t| {
            let heads = ops::reshape(&ops::relu(&t[0])?, ((), 5))?;
            ops::relu(&ops::reshape(&ops::rms_norm(&heads, &t[1], 1e-2)?, t[0].shape())?)
        },
        |t| {
            let positive = |x: Tensor| x.gt(0.0)?.where_cond(&x, &x.zeros_like()?);
            positive(normalised(&positive(t[0].reshape(((), 5))?)?, &t[1])?.reshape(t[0].shape())?)
        },
    )
}

fn normalised(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-2)?.sqrt()?)?.broadcast_mul(weight)
}

pub(super) fn rms_norm(x: &[usize]) -> Case {
    Case::new(
        format!("rms_norm {x:?}"),
        inputs(&[(x, 2.0), (&x[x.len() - 1..], 1.0)]),
        |t| ops::rms_norm(&t[0], &t[1], 1e-2),
        |t| normalised(&t[0], &t[1]),
    )
}

pub(super) fn layer_norm(x: &[usize]) -> Case {
    let width = &x[x.len() - 1..];
    let mut inputs = inputs(&[(x, 2.0), (width, 1.0), (width, 1.0)]);
    inputs[0] = (&inputs[0] + 3.0).unwrap();
    Case::new(
        format!("layer_norm {x:?}"),
        inputs,
        |t| ops::layer_norm(&t[0], &t[1], Some(&t[2]), 1e-2),
        |t| normalised(&t[0].broadcast_sub(&t[0].mean_keepdim(D::Minus1)?)?, &t[1])?.broadcast_add(&t[2]),
    )
}

pub(super) fn elementwise(x: &[usize]) -> Vec<Case> {
    let (one, two) = (inputs(&[(x, 8.0)]), inputs(&[(x, 8.0), (x, 1.0)]));
    let name = |op: &str| format!("{op} {x:?}");
    vec![
        Case::new(
            name("swiglu"),
            two.clone(),
            |t| ops::swiglu(&t[0], &t[1]),
            |t| (&t[0] / (t[0].neg()?.exp()? + 1.0)?)? * &t[1],
        ),
        Case::new(name("add"), two, |t| ops::add(&t[0], &t[1]), |t| &t[0] + &t[1]),
        Case::new(name("relu"), one.clone(), |t| ops::relu(&t[0]), |t| t[0].relu()),
        Case::new(
            name("gelu"),
            one.clone(),
            |t| ops::gelu(&t[0], Gelu::Erf),
            |t| (&t[0] / 2_f64.sqrt())?.erf()?.affine(0.5, 0.5)? * &t[0],
        ),
        Case::new(
            name("gelu by tanh"),
            one.clone(),
            |t| ops::gelu(&t[0], Gelu::Tanh),
            |t| {
                let cubic = (&t[0] * t[0].sqr()?.affine(0.044_715, 1.0)?)?;
                (cubic * std::f64::consts::FRAC_2_PI.sqrt())?.tanh()?.affine(0.5, 0.5)? * &t[0]
            },
        ),
        Case::new(name("cast"), one.clone(), |t| ops::cast(&t[0], DType::BF16), |t| Ok(t[0].clone())),
        Case::new(
            name("dropout"),
            one,
            |t| ops::dropout(&t[0], 0.3, 5),
            |t| &t[0] * dropout_factors(&t[0], 0.3)?,
        ),
    ]
}

fn softmax_along(x: &Tensor, dim: usize) -> Result<Tensor> {
    let powers = x.broadcast_sub(&x.detach().max_keepdim(dim)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(dim)?)
}

pub(super) fn softmax(x: &[usize], dim: usize) -> Case {
    let name = format!("softmax {x:?} along {dim}");
    Case::new(
        name,
        inputs(&[(x, 4.0)]),
        move |t| ops::softmax(&t[0], dim),
        move |t| softmax_along(&t[0], dim),
    )
}

const THETA: f64 = 500.0;

/// From `[batch, len, heads * dim]` to `[batch, heads, len, dim]`.
fn split_heads(x: &Tensor, dim: usize) -> Result<Tensor> {
    x.reshape((x.dim(0)?, x.dim(1)?, (), dim))?.transpose(1, 2)?.contiguous()
}

/// Hugging Face's `x * cos + rotate_half(x) * sin`, with its fp32 angles.
fn rotated(x: &Tensor, position: impl Fn(usize, usize) -> usize) -> Result<Tensor> {
    let (batch, _, len, dim) = x.dims4()?;
    let frequency = |i: usize| 1.0 / (THETA as f32).powf((2 * (i % (dim / 2))) as f32 / dim as f32);
    let angles = (0..batch * len * dim).map(|index| {
        f64::from(position(index / dim / len, index / dim % len) as f32 * frequency(index % dim))
    });
    let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((batch, 1, len, dim))?;
    let swapped = Tensor::cat(&[x.narrow(3, dim / 2, dim / 2)?.neg()?, x.narrow(3, 0, dim / 2)?], 3)?;
    x.broadcast_mul(&angles.cos()?)? + swapped.broadcast_mul(&angles.sin()?)?
}

pub(super) fn rope(batch: usize, len: usize, heads: usize, dim: usize) -> Case {
    let rope = Rope::new(dim, THETA);
    Case::new(
        format!("rope {batch} x {len}, {heads} heads of {dim}"),
        inputs(&[(&[batch, len, heads * dim], 1.0)]),
        move |t| ops::rope(&t[0], &rope),
        move |t| rotated(&split_heads(&t[0], dim)?, |_, at| at)?.transpose(1, 2)?.flatten_from(2),
    )
}

/// Attention's options.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mode {
    pub causal: bool,
    pub rope: bool,
    pub window: Option<usize>,
    /// Each sequence's documents' lengths, or nothing.
    pub documents: &'static [&'static [usize]],
}

pub(super) const DECODER: Mode = Mode { causal: true, rope: true, window: None, documents: &[] };
pub(super) const ENCODER: Mode = Mode { causal: false, rope: false, ..DECODER };

impl Mode {
    /// Where a position's document starts.
    fn start(self, sequence: usize, position: usize) -> usize {
        let lengths = self.documents.get(sequence).copied().unwrap_or_default();
        let ends = (0..=lengths.len()).map(|count| lengths[..count].iter().sum());
        ends.filter(|&end| end <= position).max().unwrap()
    }

    fn sees(self, sequence: usize, query: usize, key: usize) -> bool {
        (key <= query || !self.causal)
            && self.window.is_none_or(|window| query.abs_diff(key) < window)
            && self.start(sequence, query) == self.start(sequence, key)
    }

    fn options(self, dim: usize, device: &Device) -> Result<Attention> {
        let mut options = if self.causal { Attention::causal(dim) } else { Attention::bidirectional(dim) };
        if self.rope {
            options = options.rope(&Rope::new(dim, THETA));
        }
        if !self.documents.is_empty() {
            options = options.documents(&ops::document_bounds(self.documents, device)?);
        }
        Ok(self.window.into_iter().fold(options, Attention::window))
    }

    pub fn case(self, [batch, len, heads, kv, dim]: [usize; 5]) -> Case {
        let keys = [batch, len, kv * dim];
        let inputs = inputs(&[(&[batch, len, heads * dim], 1.5), (&keys, 1.5), (&keys, 1.0)]);
        Case::new(
            format!("attention {batch} x {len}, {heads} and {kv} heads of {dim}, {self:?}"),
            inputs,
            move |t| ops::attention(&t[0], &t[1], &t[2], &self.options(dim, t[0].device())?),
            move |t| {
                let shared =
                    Tensor::from_iter((0..heads).map(|head| (head / (heads / kv)) as u32), &Device::Cpu)?;
                let [k, v] = [&t[1], &t[2]].map(|x| split_heads(x, dim)?.index_select(&shared, 1));
                let rotate =
                    |x| if self.rope { rotated(&x, |row, at| at - self.start(row, at)) } else { Ok(x) };
                let scores = rotate(split_heads(&t[0], dim)?)?.matmul(&rotate(k?)?.t()?)?;
                let seen = (0..batch * len * len)
                    .map(|at| f64::from(self.sees(at / len / len, at / len % len, at % len)));
                let mask = Tensor::from_iter(seen, &Device::Cpu)?.reshape((batch, 1, len, len))?.log()?;
                let p = softmax_along(&(scores / (dim as f64).sqrt())?.broadcast_add(&mask)?, 3)?;
                p.matmul(&v?)?.transpose(1, 2)?.flatten_from(2)
            },
        )
    }
}

pub(super) fn attention(batch: usize, len: usize, heads: usize, kv: usize, dim: usize) -> Case {
    let rope = Rope::new(dim, THETA);
    let op = Box::new(move |t: &[Tensor]| ops::causal_attention(&t[0], &t[1], &t[2], &rope));
    Case { op, ..DECODER.case([batch, len, heads, kv, dim]) }
}

/// Scores near 3,072 that differ by a few. In bf16 they would be multiples of 16, and in fp16 of 2.
pub(super) fn large_scores() -> Case {
    let mut case = Mode { rope: false, ..DECODER }.case([1, 35, 1, 1, 64]);
    for (x, first) in case.inputs.iter_mut().zip([16384_f32, 1.5]) {
        let column = Tensor::full(first, (1, 35, 1), &Device::Cpu).unwrap();
        *x = Tensor::cat(&[column, x.narrow(2, 1, 63).unwrap()], 2).unwrap();
    }
    // Such a score has 12 bits of fraction in fp32, and its sum of 64 terms loses up to 4.
    Case { slack: 2_f64.powi(-8), ..case }
}

/// A quarter of the labels are ignored.
pub(super) fn cross_entropy(x: &[usize], classes: usize, expects_backward: bool) -> Case {
    let (mut rng, (rows, width)) = (rng(x), x.split_at(x.len() - 1));
    let label = |row: usize| if row % 4 == 1 { IGNORED_LABEL } else { rng.i64(0..classes as i64) };
    let labels: Vec<_> = (0..rows.iter().product()).map(label).collect();
    let one_hot =
        labels.iter().flat_map(|&label| (0..classes as i64).map(move |class| f64::from(class == label)));
    let one_hot = Tensor::from_iter(one_hot, &Device::Cpu).unwrap().reshape(((), classes)).unwrap();
    let labels = Tensor::from_vec(labels, rows, &Device::Cpu).unwrap();
    let case = Case::new(
        format!("cross_entropy {x:?} to {classes}, expecting backward: {expects_backward}"),
        inputs(&[(x, 1.0), (&[classes, width[0]], 0.7)]),
        move |t| ops::cross_entropy(&t[0], &t[1], &labels, expects_backward),
        move |t| {
            let logits = times_transposed(&t[0], &t[1])?.reshape(one_hot.shape())?;
            (softmax_along(&logits, 1)?.log()? * &one_hot)?.sum_all()?.neg()
        },
    );
    Case { rounds_operands: true, ..case }
}

pub(super) fn squared_error(x: &[usize]) -> Case {
    Case::new(
        format!("squared_error {x:?}"),
        inputs(&[(x, 1.0), (x, 1.0)]),
        |t| ops::squared_error(&t[0], &t[1]),
        |t| (&t[0] - &t[1])?.sqr()?.sum_all(),
    )
}

/// As a sum over the kernel's taps, since candle's own backward fails on some strides.
pub(super) fn conv2d(x: [usize; 4], out: usize, kernel: [usize; 2], stride: usize, padding: usize) -> Case {
    Case::new(
        format!("conv2d {x:?} to {out}, kernel {kernel:?}, stride {stride}, padding {padding}"),
        inputs(&[(&x, 1.0), (&[out, x[1], kernel[0], kernel[1]], 0.5), (&[out], 1.0)]),
        move |t| ops::conv2d(&t[0], &t[1], Some(&t[2]), stride, padding),
        move |t| {
            let padded = t[0].pad_with_zeros(2, padding, padding)?.pad_with_zeros(3, padding, padding)?;
            let under = |x: &Tensor, axis: usize, tap: usize| {
                let starts = (0..=x.dim(2 + axis)? - kernel[axis]).step_by(stride);
                let pixels = Tensor::from_iter(starts.map(|start| (start + tap) as u32), &Device::Cpu)?;
                x.contiguous()?.index_select(&pixels, 2 + axis)
            };
            let mut sum = t[2].clone();
            for (row, col) in (0..kernel[0]).flat_map(|row| (0..kernel[1]).map(move |col| (row, col))) {
                let pixels = under(&under(&padded, 0, row)?, 1, col)?.permute((0, 2, 3, 1))?;
                let tap = t[1].narrow(2, row, 1)?.narrow(3, col, 1)?.contiguous()?.flatten_from(1)?;
                sum = times_transposed(&pixels, &tap)?.broadcast_add(&sum)?;
            }
            sum.permute((0, 3, 1, 2))
        },
    )
}

/// One small, awkward case of every op.
pub(super) fn every_op() -> Vec<Case> {
    let mut cases = vec![
        linear(&[2, 5, 35], 19),
        lora(&[2, 5, 35], 19, 3, 0.0),
        lora(&[7, 21], 33, 8, 0.25),
        embedding(11, 35, &[2, 9], DType::I64),
        rms_norm(&[2, 5, 35]),
        layer_norm(&[7, 35]),
        softmax(&[3, 5, 19], 1),
        rope(2, 5, 3, 8),
        attention(2, 7, 4, 2, 6),
        Mode { window: Some(3), documents: &[&[2, 5], &[7]], ..ENCODER }.case([2, 7, 2, 1, 5]),
        cross_entropy(&[2, 5, 35], 59, true),
        cross_entropy(&[9, 5], 13, false),
        squared_error(&[3, 7]),
        conv2d([2, 3, 8, 7], 5, [3, 3], 2, 1),
    ];
    cases.extend(elementwise(&[3, 37]));
    cases
}
