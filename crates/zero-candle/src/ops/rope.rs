//! Rotary position embedding.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Device, Result, Tensor, bail};
use zero_ops::host::{Angles, Direction};

use super::check::Check;
use super::graph::record;
use super::route::{Route, on};

/// Rotary position embedding as in Hugging Face's Llama: element `i` of a head is rotated with element
/// `i + head_dim / 2`, by the position times frequency `i`.
///
/// It computes its sines and cosines as longer sequences arrive. Clones share them.
#[derive(Clone)]
pub struct Rope {
    head_dim: usize,
    frequencies: Arc<[f32]>,
    tables: Arc<Mutex<Arc<Tables>>>,
}

impl std::fmt::Debug for Rope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rope").field("frequencies", &self.frequencies).finish_non_exhaustive()
    }
}

impl Rope {
    /// With frequencies `theta^(-2i / head_dim)`. The ops refuse an odd `head_dim`, and a `theta` that is not
    /// positive.
    pub fn new(head_dim: usize, theta: impl Into<f64>) -> Self {
        let theta = theta.into() as f32;
        let frequency = |i: usize| theta.powf((2 * i) as f32 / head_dim as f32).recip();
        Self { head_dim, ..Self::from_frequencies((0..head_dim / 2).map(frequency).collect()) }
    }

    /// With one frequency, in radians a position, for each pair of a head's elements.
    pub fn from_frequencies(frequencies: Vec<f32>) -> Self {
        Self { head_dim: 2 * frequencies.len(), frequencies: frequencies.into(), tables: Arc::default() }
    }

    /// The elements in a head.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    #[cfg(feature = "candle-cuda")]
    pub(super) fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }

    pub(super) fn check(&self, op: &str) -> Result<()> {
        let dim = self.head_dim;
        if dim == 0 || !dim.is_multiple_of(2) {
            bail!("{op}: the rope's head_dim is {dim}, but must be even and at least 2");
        }
        if !self.frequencies.iter().all(|frequency| frequency.is_finite()) {
            bail!("{op}: the rope's frequencies are not all finite; its theta must be positive");
        }
        Ok(())
    }

    /// The tables of at least `len` positions.
    pub(super) fn tables(&self, len: usize) -> Arc<Tables> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        if tables.angles.positions() < len {
            let angles = Angles::new(&self.frequencies, len.next_power_of_two());
            *tables = Arc::new(Tables { angles, uploaded: Mutex::default() });
        }
        Arc::clone(&tables)
    }
}

/// The number of heads in a tensor of `[.., len, heads * dim]`.
pub(super) fn count_heads(op: &str, name: &str, x: &Tensor, dim: usize) -> Result<usize> {
    match x.dims() {
        [.., _, width @ (1..)] if width.is_multiple_of(dim) => Ok(width / dim),
        dims => bail!("{op}: `{name}` has shape {dims:?}, but must be [.., len, heads * {dim}]"),
    }
}

/// The cosines and the sines of each position.
#[derive(Default)]
pub(super) struct Tables {
    pub angles: Angles,
    uploaded: Mutex<Option<[Tensor; 2]>>,
}

impl Tables {
    /// The cosines and the sines as `[positions, 1, head_dim / 2]`, copied to a device once.
    pub fn on(&self, device: &Device) -> Result<[Tensor; 2]> {
        let mut uploaded = self.uploaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tables) = uploaded.as_ref().filter(|[cos, _]| cos.device().same_device(device)) {
            return Ok(tables.clone());
        }
        let positions = self.angles.positions();
        let upload =
            |table: &[f32]| Tensor::from_slice(table, (positions, 1, table.len() / positions), device);
        let [cos, sin] = self.angles.tables().map(upload);
        Ok(uploaded.insert([cos?, sin?]).clone())
    }
}

/// Rotates each head of `x`, `[.., len, heads * head_dim]`, by its position, counted from 0.
///
/// # Errors
/// If `x` is not a float tensor of that shape, or the rope is invalid.
pub fn rope(x: &Tensor, rope: &Rope) -> Result<Tensor> {
    Check::new("rope", "x", x)?;
    rope.check("rope")?;
    count_heads("rope", "x", x, rope.head_dim)?;
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    let (route, rope) = (Route::of(x)?, rope.clone());
    let y = on!(route, rope(&x.detach(), &rope, Direction::Forward))?;
    record("rope", [Some(x)], y, move |dy| Ok([Some(on!(route, rope(dy, &rope, Direction::Back))?)]))
}
