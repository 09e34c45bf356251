//! Causal self-attention with rotary positions and grouped queries.

use candle_core::{Result, Tensor, bail};

use super::check::Check;
use super::graph::{record, record_empty};
use super::rope::Rope;
use super::route::{Route, on};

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

impl Heads {
    pub fn scale(self) -> f32 {
        (self.dim as f32).sqrt().recip()
    }
}

pub(super) struct Attention {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub rope: Rope,
    pub heads: Heads,
}

/// Rotates `q` and `k`, and lets each position attend to itself and to those before it.
///
/// The arguments are the projections' outputs: `q` is `[.., len, heads * head_dim]`, as is the result, and `k`
/// and `v` are `[.., len, kv_heads * head_dim]`. Consecutive query heads share a key and value head. Scores are
/// divided by `sqrt(head_dim)`. Padding belongs at a sequence's end, where nothing else attends to it. Memory
/// grows linearly with `len`.
///
/// # Errors
/// If shapes, dtypes or devices do not match, `kv_heads` does not divide `heads`, or the rope is invalid.
pub fn causal_attention(q: &Tensor, k: &Tensor, v: &Tensor, rope: &Rope) -> Result<Tensor> {
    let check = Check::new("causal_attention", "q", q)?;
    let (heads, kv) = (rope.heads("causal_attention", "q", q)?, rope.heads("causal_attention", "k", k)?);
    let (leading, dim) = (&q.dims()[..q.rank() - 1], rope.head_dim());
    for (name, tensor) in [("k", k), ("v", v)] {
        check.alike(name, tensor)?;
        check.shaped(name, tensor, &[leading, &[kv * dim]].concat())?;
    }
    if !heads.is_multiple_of(kv) {
        bail!(
            "causal_attention: `q` has {heads} heads of {dim}, which is not a multiple of the {kv} that `k` has"
        );
    }
    let arguments = [Some(q), Some(k), Some(v)];
    if q.elem_count() == 0 {
        return record_empty("causal_attention", arguments, q.zeros_like()?);
    }
    let len = leading[leading.len() - 1];
    let heads = Heads { batch: leading.iter().product::<usize>() / len, len, kv, group: heads / kv, dim };
    let op = Attention { q: q.detach(), k: k.detach(), v: v.detach(), rope: rope.clone(), heads };
    let route = Route::of(q);
    let y = on!(route, attention::forward(&op))?;
    record(
        "causal_attention",
        arguments,
        y,
        move |dy| Ok(on!(route, attention::backward(&op, dy))?.map(Some)),
    )
}
