//! Attention, in memory that grows linearly with the length. `attention.cuh` explains its three passes.

use bytemuck::{Pod, Zeroable};
use zero_kernels::DType;
use zero_kernels::cuda::Operand;

use super::check::{Check, Documents};
use super::kernels::{Grid, WARP_COLUMNS, WARPS, launch};
use super::{Array, Kernels, Result, View};

/// `softmax(q · kᵀ / sqrt(head_dim)) · v`, with fp32 scores. It applies no rope.
///
/// bf16 and fp16 heads of 64 and 128 run on tensor cores. All others are computed without them, far more slowly.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    qkv: [View<'a>; 3],
    len: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    causal: bool,
    window: Option<usize>,
    scale: Option<f32>,
    documents: Option<View<'a>>,
}

impl<'a> Attention<'a> {
    /// Causal attention. `q` is `[batch, len, heads, head_dim]`, and `k` and `v` have `kv_heads` heads, each of which
    /// serves consecutive query heads. All share a dtype.
    pub fn new(
        q: View<'a>,
        k: View<'a>,
        v: View<'a>,
        len: usize,
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
    ) -> Self {
        let (window, scale, documents) = (None, None, None);
        Self { qkv: [q, k, v], len, heads, kv_heads, head_dim, causal: true, window, scale, documents }
    }

    /// Whether a position sees only itself and those before it.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A position sees only those that are less than `window` away. The others cost no time.
    #[must_use]
    pub fn window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Multiplies the scores by this positive number, in place of `1 / sqrt(head_dim)`.
    #[must_use]
    pub fn scale(self, scale: Option<f32>) -> Self {
        Self { scale, ..self }
    }

    /// A position sees only its own document. `documents` is `[batch, len, 2]` in u32: where each position's document
    /// starts in its sequence, and where the next one does. Other documents cost no time.
    #[must_use]
    pub fn documents(self, documents: Option<View<'a>>) -> Self {
        Self { documents, ..self }
    }

    /// The kernels' argument, with no tensors yet.
    fn arguments(&self, check: Check<'_>) -> Result<Launch> {
        let Self { qkv: [q, k, v], len, heads, kv_heads, head_dim, .. } = *self;
        let batch = check.rows("q", q, &[len, heads, head_dim])?;
        check.exactly("k", k, q.dtype(), &[batch, len, kv_heads, head_dim])?;
        check.exactly("v", v, q.dtype(), &[batch, len, kv_heads, head_dim])?;
        check.that(heads.is_multiple_of(kv_heads), || {
            format!("{heads} heads cannot share {kv_heads} key heads")
        })?;
        check.that(self.window != Some(0), || "the window must hold at least one position".into())?;
        let scale = self.scale.unwrap_or((head_dim as f32).sqrt().recip());
        check.that(scale > 0.0 && scale.is_finite(), || {
            format!("the scale is {scale}, but must be positive")
        })?;
        check.narrow("the number of queries", batch * len * heads)?;
        Ok(Launch {
            dtype: Operand::code(q.dtype()),
            documents: check.documents(self.documents, batch, len)?,
            batch: batch as u32,
            heads: heads as u32,
            group: (heads / kv_heads) as u32,
            dim: check.narrow("the head size", head_dim)?,
            window: self.window.map_or(len, |window| window.min(len)) as u32,
            causal: self.causal.into(),
            scale,
            parts: 1,
            ..Zeroable::zeroed()
        })
    }

    fn flash(&self, pass: Pass) -> Option<&'static Flash> {
        let is_half = self.qkv[0].dtype() != DType::F32;
        FLASH.iter().find(|flash| is_half && (flash.pass, flash.dim) == (pass, self.head_dim))
    }

    /// The blocks that share each group of query heads in the keys' pass: the fewest that make `blocks` in all. Models
    /// with few key heads would otherwise leave much of a GPU idle.
    fn parts(&self, arguments: &Launch, blocks: usize) -> u32 {
        let Some(flash) = self.flash(Pass::Keys) else { return 1 };
        let whole = arguments.batch as usize * self.kv_heads * self.len.div_ceil(flash.rows);
        let is_enough =
            |parts: &u32| arguments.group.is_multiple_of(*parts) && whole * *parts as usize >= blocks;
        (1..arguments.group).find(is_enough).unwrap_or(arguments.group)
    }

    /// The kernel that makes `pass`, and its grid.
    fn kernel(&self, pass: Pass, arguments: &Launch) -> (&'static str, Grid) {
        let heads = if pass == Pass::Keys { self.kv_heads * arguments.parts as usize } else { self.heads };
        let (batch, dtype) = (arguments.batch as usize, self.qkv[0].dtype());
        match self.flash(pass) {
            Some(flash) => {
                let grid = Grid::of(batch * heads * self.len.div_ceil(flash.rows));
                (
                    flash.names[usize::from(dtype == DType::F16)],
                    Grid { shared: flash.shared_memory(), ..grid },
                )
            }
            None => {
                let name = ["attention_forward", "attention_queries", "attention_keys"][pass as usize];
                (
                    name,
                    Grid::matrix(
                        (batch * self.len * heads).div_ceil(WARPS),
                        self.head_dim.div_ceil(WARP_COLUMNS),
                    ),
                )
            }
        }
    }
}

/// `Attention` in `attention.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Launch {
    qkv: [u64; 3],
    y: u64,
    dy: u64,
    gradients: [u64; 3],
    offsets_and_factors: [u64; 2],
    deltas: u64,
    dtype: u64,
    documents: Documents,
    batch: u32,
    heads: u32,
    group: u32,
    dim: u32,
    window: u32,
    causal: u32,
    scale: f32,
    parts: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Queries,
    Keys,
}

/// A pair of kernels at the end of `flash.cu`.
struct Flash {
    pass: Pass,
    dim: usize,
    /// The positions that a block owns, and those in each tile that passes by.
    rows: usize,
    cols: usize,
    /// For bf16 and for fp16.
    names: [&'static str; 2],
}

macro_rules! flash {
    ($pass:ident $name:literal, $dim:literal, $strips:literal, $cols:literal) => {
        Flash {
            pass: Pass::$pass,
            dim: $dim,
            rows: 16 * WARPS * $strips,
            cols: $cols,
            names: [concat!("flash_", $name, "_bf16_", $dim), concat!("flash_", $name, "_f16_", $dim)],
        }
    };
}

static FLASH: [Flash; 6] = [
    flash!(Forward "forward", 64, 2, 64),
    flash!(Forward "forward", 128, 2, 32),
    flash!(Queries "queries", 64, 2, 48),
    flash!(Queries "queries", 128, 2, 32),
    flash!(Keys "keys", 64, 2, 32),
    flash!(Keys "keys", 128, 1, 48),
];

impl Flash {
    fn shared_memory(&self) -> u32 {
        let owned = if self.pass == Pass::Forward { self.rows } else { 2 * self.rows };
        let statistics = if self.pass == Pass::Keys { 4 * self.cols * size_of::<f32>() } else { 0 };
        ((owned + 4 * self.cols) * self.dim * 2 + statistics) as u32
    }
}

/// The kernels that take dynamic shared memory, and its bytes.
pub(super) fn shared_memory() -> impl Iterator<Item = (&'static str, u32)> {
    FLASH.iter().flat_map(|flash| flash.names.map(|name| (name, flash.shared_memory())))
}

impl Kernels {
    /// The result, in `q`'s shape, and the softmax's statistics, which backward needs.
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn attention(&self, op: &Attention<'_>) -> Result<(Array, Array)> {
        let (mut arguments, mut copies, q) = (op.arguments(self.check("attention"))?, Vec::new(), op.qkv[0]);
        let y = self.unwritten(q.dtype(), &[q.len()])?;
        let statistics = self.unwritten(DType::F32, &[2, q.len() / op.head_dim])?;
        arguments.qkv = self.aligned(op.qkv, &mut copies)?;
        (arguments.y, arguments.offsets_and_factors) = (y.address(), halves(statistics.view()));
        let (name, grid) = op.kernel(Pass::Forward, &arguments);
        // SAFETY: `arguments` checked the inputs, which are aligned, and the outputs were made for them.
        unsafe { launch!(self, name, grid, arguments) }?;
        Ok((y, statistics))
    }

    /// The gradients of `q`, `k` and `v`, from both results of [`attention`](Self::attention).
    ///
    /// # Errors
    /// If lengths or dtypes do not fit, or the GPU fails.
    pub fn attention_backward(
        &self,
        op: &Attention<'_>,
        y: View<'_>,
        statistics: View<'_>,
        dy: View<'_>,
    ) -> Result<[Array; 3]> {
        let check = self.check("attention_backward");
        let (mut arguments, mut copies, [q, k, _]) = (op.arguments(check)?, Vec::new(), op.qkv);
        let queries = q.len() / op.head_dim;
        check.exactly("y", y, q.dtype(), &[q.len()])?;
        check.exactly("dy", dy, q.dtype(), &[q.len()])?;
        check.exactly("statistics", statistics, DType::F32, &[2, queries])?;
        // A multiprocessor holds two of these blocks.
        arguments.parts = op.parts(&arguments, 2 * self.multiprocessors);
        let (parts, dtype) = (arguments.parts as usize, q.dtype());
        let of_keys = || self.unwritten(if parts == 1 { dtype } else { DType::F32 }, &[parts, k.len()]);
        let (gradients, deltas) = (
            [self.unwritten(dtype, &[q.len()])?, of_keys()?, of_keys()?],
            self.unwritten(DType::F32, &[queries])?,
        );
        arguments.qkv = self.aligned(op.qkv, &mut copies)?;
        [arguments.y, arguments.dy] = self.aligned([y, dy], &mut copies)?;
        arguments.gradients = gradients.each_ref().map(Array::address);
        (arguments.offsets_and_factors, arguments.deltas) = (halves(statistics), deltas.address());
        for pass in [Pass::Queries, Pass::Keys] {
            let (name, grid) = op.kernel(pass, &arguments);
            // SAFETY: the inputs are checked and aligned, and the outputs were made for them.
            unsafe { launch!(self, name, grid, arguments) }?;
        }
        let [dq, dk, dv] = gradients;
        let whole = |sums: Array| {
            if parts == 1 { Ok(sums) } else { self.column_sums(sums.view(), k.len(), None, dtype) }
        };
        Ok([dq, whole(dk)?, whole(dv)?])
    }

    /// The views' addresses. One that does not start on 16 bytes is first copied into `copies`.
    fn aligned<const N: usize>(&self, views: [View<'_>; N], copies: &mut Vec<Array>) -> Result<[u64; N]> {
        let mut addresses = views.map(|view| view.address);
        for (address, view) in
            addresses.iter_mut().zip(views).filter(|(address, _)| !address.is_multiple_of(16))
        {
            let copy = self.cast(view, view.dtype())?;
            *address = copy.address();
            copies.push(copy);
        }
        Ok(addresses)
    }
}

fn halves(view: View<'_>) -> [u64; 2] {
    [view.address, view.range(view.len() / 2..view.len()).address]
}
