//! Self-attention with grouped queries, rotary positions, windows and documents.

mod ulysses;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use zero_partition::Comm;

use super::check::Check;
use super::graph::{record, record_empty};
use super::rope::{Rope, count_heads};
use super::route::Route;
use super::{host, portable};
pub use ulysses::sequence_share;

/// Which positions see each other in [`attention`], and how they are told apart.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use zero_candle::ops::{self, Attention, Rope};
///
/// let x = Tensor::ones((1, 5, 16), DType::BF16, &Device::Cpu)?;
/// // Two samples packed into one row, for a decoder with a sliding window.
/// let documents = ops::document_bounds(&[[3, 2]], &Device::Cpu)?;
/// let decoder = Attention::causal(8).rope(&Rope::new(8, 1e4)).window(2).documents(&documents);
/// ops::attention(&x, &x, &x, &decoder)?;
/// // An encoder.
/// ops::attention(&x, &x, &x, &Attention::bidirectional(8))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    head_dim: usize,
    pub(super) causal: bool,
    pub(super) rope: Option<Rope>,
    pub(super) window: Option<usize>,
    pub(super) documents: Option<Tensor>,
    pub(super) scale: Option<f32>,
    /// The ranks that share each sequence, and its whole length.
    across: Option<(Comm, usize)>,
}

impl Attention {
    /// Each position sees itself and those before it.
    pub fn causal(head_dim: usize) -> Self {
        Self { head_dim, causal: true, rope: None, window: None, documents: None, scale: None, across: None }
    }

    /// Each position sees all.
    pub fn bidirectional(head_dim: usize) -> Self {
        Self { causal: false, ..Self::causal(head_dim) }
    }

    /// Rotates the queries and the keys first, by their positions.
    #[must_use]
    pub fn rope(self, rope: &Rope) -> Self {
        Self { rope: Some(rope.clone()), ..self }
    }

    /// A position sees only those that are less than `window` away, as under transformers' `sliding_window`.
    #[must_use]
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// A position sees only its own document, and the rope's positions restart with each. `bounds` is what
    /// [`document_bounds`] makes. To hide padding, make it a document of its own.
    #[must_use]
    pub fn documents(self, bounds: &Tensor) -> Self {
        Self { documents: Some(bounds.clone()), ..self }
    }

    /// Multiplies the scores by this positive number, in place of `1 / sqrt(head_dim)`.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale as f32), ..self }
    }

    /// Makes attention collective over `ranks`, each of which passes its [`sequence_share`] of sequences of `len`
    /// positions. They exchange positions for heads and back, as in DeepSpeed-Ulysses, for any numbers of heads and
    /// positions. Every rank must then run the backward pass too. [Documents](Self::documents) are those of the whole
    /// sequences.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use zero_candle::ops::{self, Attention};
    ///
    /// let x = Tensor::rand(0f32, 1.0, (1, 5, 16), &Device::Cpu)?;
    /// let whole = ops::attention(&x, &x, &x, &Attention::causal(8))?;
    /// zero_partition::Job::new().threads(2, |comm| {
    ///     let mine = ops::sequence_share(&x, &comm, 0.0)?;
    ///     let y = ops::attention(&mine, &mine, &mine, &Attention::causal(8).across(&comm, 5))?;
    ///     assert_eq!(y.to_vec3::<f32>()?, ops::sequence_share(&whole, &comm, 0.0)?.to_vec3::<f32>()?);
    ///     anyhow::Ok(())
    /// })?;
    /// # anyhow::Ok(())
    /// ```
    #[must_use]
    pub fn across(self, ranks: &Comm, len: usize) -> Self {
        Self { across: Some((ranks.clone(), len)), ..self }
    }
}

/// For sequences that hold documents of these lengths, a u32 tensor of `[sequences, len, 2]`: where each position's
/// document starts, and where the next one does. It can travel in a micro-batch like any other tensor.
///
/// # Errors
/// If the sequences differ in length.
pub fn document_bounds(lengths: &[impl AsRef<[usize]>], device: &Device) -> Result<Tensor> {
    let total = |lengths: &[usize]| lengths.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
    let (len, mut bounds) = (lengths.first().map_or(0, |first| total(first.as_ref())), Vec::new());
    if u32::try_from(len).is_err() {
        bail!("document_bounds: a sequence has {len} positions, but must have fewer than 2^32");
    }
    for (index, sequence) in lengths.iter().map(AsRef::as_ref).enumerate() {
        if total(sequence) != len {
            bail!(
                "document_bounds: sequence {index} has {} positions, but the first has {len}; add the padding as a \
                 last document",
                total(sequence)
            );
        }
        let mut start = 0;
        for &length in sequence {
            bounds.extend(std::iter::repeat_n([start as u32, (start + length) as u32], length));
            start += length;
        }
    }
    Tensor::from_vec(bounds.into_flattened(), (lengths.len(), len, 2), device)
}

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub batch: usize,
    pub len: usize,
    /// The key and value heads.
    pub kv: usize,
    /// The query heads that share each of them.
    pub group: usize,
    pub dim: usize,
}

pub(super) struct Attend {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub options: Attention,
    pub heads: Heads,
}

impl Attend {
    /// The documents' bounds, if there are any and they are on the CPU.
    pub fn host_documents(&self) -> Result<Option<Vec<[u32; 2]>>> {
        let bounds = self.options.documents.as_ref().filter(|bounds| bounds.device().is_cpu());
        bounds.map(|bounds| Ok(bounds.flatten_all()?.to_vec1()?.as_chunks().0.to_vec())).transpose()
    }
}

/// Rotates `q` and `k`, and lets each position attend to itself and to those before it.
///
/// It is [`attention`] with [`Attention::causal`] and this rope. Padding belongs at a sequence's end, where nothing
/// else attends to it.
///
/// # Errors
/// If shapes, dtypes or devices do not match, `kv_heads` does not divide `heads`, or the rope is invalid.
pub fn causal_attention(q: &Tensor, k: &Tensor, v: &Tensor, rope: &Rope) -> Result<Tensor> {
    attend("causal_attention", q, k, v, Attention::causal(rope.head_dim()).rope(rope))
}

/// Self-attention between the positions that `options` lets see each other.
///
/// The arguments are the projections' outputs: `q` is `[.., len, heads * head_dim]`, as is the result, and `k`
/// and `v` are `[.., len, kv_heads * head_dim]`. Consecutive query heads share a key and value head. Scores are
/// divided by `sqrt(head_dim)`, unless there is a [scale](Attention::scale); they and their softmax are fp32 in every
/// dtype. Memory grows linearly with `len`.
///
/// # Errors
/// If shapes, dtypes or devices do not match, `kv_heads` does not divide `heads`, or an option is invalid. Document
/// bounds that are already on a GPU are not read.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, options: &Attention) -> Result<Tensor> {
    attend("attention", q, k, v, options.clone())
}

fn attend(name: &'static str, q: &Tensor, k: &Tensor, v: &Tensor, options: Attention) -> Result<Tensor> {
    let (check, dim) = (Check::new(name, "q", q)?, options.head_dim);
    if let Some(rope) = &options.rope {
        rope.check(name)?;
        if rope.head_dim() != dim {
            bail!("{name}: heads have {dim} elements, but the rope is for {}", rope.head_dim());
        }
    }
    if options.window == Some(0) {
        bail!("{name}: the window is 0, but must be at least 1");
    }
    if let Some(scale) = options.scale.filter(|scale| !(*scale > 0.0 && scale.is_finite())) {
        bail!("{name}: the scale is {scale}, but must be positive");
    }
    let (heads, kv) = (count_heads(name, "q", q, dim)?, count_heads(name, "k", k, dim)?);
    let leading = &q.dims()[..q.rank() - 1];
    for (name, tensor) in [("k", k), ("v", v)] {
        check.alike(name, tensor)?;
        check.shaped(name, tensor, &[leading, &[kv * dim]].concat())?;
    }
    if !heads.is_multiple_of(kv) {
        bail!("{name}: `q` has {heads} heads of {dim}, which is not a multiple of the {kv} that `k` has");
    }
    let arguments = [Some(q), Some(k), Some(v)];
    if q.elem_count() == 0 {
        return record_empty(name, arguments, q.zeros_like()?);
    }
    let len = leading[leading.len() - 1];
    if let Some((ranks, whole)) = &options.across
        && whole.div_ceil(ranks.size()) != len
    {
        bail!(
            "{name}: `q` has {len} positions, but each of {} ranks must have {} of {whole}; use `sequence_share`",
            ranks.size(),
            whole.div_ceil(ranks.size())
        );
    }
    let heads = Heads { batch: leading.iter().product::<usize>() / len, len, kv, group: heads / kv, dim };
    let mut op = Attend { q: q.detach(), k: k.detach(), v: v.detach(), options, heads };
    place_documents(name, &mut op)?;
    if let Some((ranks, whole)) = op.options.across.take().filter(|(ranks, _)| ranks.size() > 1) {
        let (y, backward) = ulysses::attend(ranks, whole, op)?;
        return record(name, arguments, y, backward);
    }
    match Route::of(q)? {
        Route::Host(cpu) => record(name, arguments, host::attention(cpu, &op)?, move |dy| {
            host::attention_backward(cpu, &op, dy)
        }),
        #[cfg(feature = "candle-cuda")]
        Route::Cuda(gpu) => {
            let (y, statistics) = gpu.attention(&mut op)?;
            super::graph::record_keeping_output(name, arguments, y, move |y, dy| {
                gpu.attention_backward(&op, y, &statistics, dy)
            })
        }
        Route::Portable => record(name, arguments, portable::attention(&op)?, move |dy| {
            portable::attention_backward(&op, dy)
        }),
    }
}

/// Checks the documents' bounds, and brings them to the queries' device.
fn place_documents(name: &str, op: &mut Attend) -> Result<()> {
    let (Some(bounds), Heads { batch, len, .. }) = (&op.options.documents, op.heads) else { return Ok(()) };
    let len = op.options.across.as_ref().map_or(len, |(_, whole)| *whole);
    if bounds.dtype() != DType::U32
        || !bounds.dims().ends_with(&[len, 2])
        || bounds.elem_count() != 2 * batch * len
    {
        bail!(
            "{name}: the documents are {bounds:?}, but must be u32 of [{batch}, {len}, 2]; use `document_bounds`"
        );
    }
    if let Some(bounds) = op.host_documents()? {
        let checked = zero_ops::host::Attention::check_documents(&bounds, len);
        checked.map_err(|error| Error::Msg(format!("{name}: {error}; use `document_bounds`")))?;
    }
    op.options.documents = Some(bounds.to_device(op.q.device())?);
    Ok(())
}
