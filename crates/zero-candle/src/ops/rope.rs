//! Rotary position embedding.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};
use parking_lot::Mutex;

use super::check::Check;
use super::graph::record;
use super::route::{Route, on};

/// Rotary position embedding as in Hugging Face's Llama: element `i` of a head turns with element
/// `i + head_dim / 2`, by the position times frequency `i`.
///
/// It computes its sines and cosines as longer sequences arrive. Clones share them.
#[derive(Clone)]
pub struct Rope {
    head_dim: usize,
    frequencies: Arc<[f32]>,
    angles: Arc<Mutex<Arc<Angles>>>,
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
        Self { head_dim: 2 * frequencies.len(), frequencies: frequencies.into(), angles: Arc::default() }
    }

    /// The elements in a head.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// The number of heads in a tensor of `[.., len, heads * head_dim]`.
    pub(super) fn heads(&self, op: &str, name: &str, x: &Tensor) -> Result<usize> {
        let dim = self.head_dim;
        if dim == 0 || !dim.is_multiple_of(2) {
            bail!("{op}: the rope's head_dim is {dim}, but must be even and at least 2");
        }
        if !self.frequencies.iter().all(|frequency| frequency.is_finite()) {
            bail!("{op}: the rope's frequencies are not all finite; its theta must be positive");
        }
        match x.dims() {
            [.., _, width @ (1..)] if width.is_multiple_of(dim) => Ok(width / dim),
            dims => bail!("{op}: `{name}` has shape {dims:?}, but must be [.., len, heads * {dim}]"),
        }
    }

    /// The angles of at least `len` positions.
    pub(super) fn angles(&self, len: usize) -> Arc<Angles> {
        let (mut angles, half) = (self.angles.lock(), self.frequencies.len());
        if angles.cos.len() < len * half {
            // The product is rounded to fp32, as it was when the models were trained.
            let row =
                |position: usize| self.frequencies.iter().map(move |frequency| position as f32 * frequency);
            let (sin, cos) = (0..len.next_power_of_two()).flat_map(row).map(f32::sin_cos).unzip();
            *angles = Arc::new(Angles { half, cos, sin, uploaded: Mutex::default() });
        }
        Arc::clone(&angles)
    }
}

/// A row of cosines and a row of sines for each position.
#[derive(Default)]
pub(super) struct Angles {
    half: usize,
    cos: Vec<f32>,
    sin: Vec<f32>,
    uploaded: Mutex<Option<[Tensor; 2]>>,
}

impl Angles {
    /// The cosines and the sines.
    #[inline(always)]
    pub fn at(&self, position: usize) -> (&[f32], &[f32]) {
        (&self.cos[position * self.half..][..self.half], &self.sin[position * self.half..][..self.half])
    }

    /// The cosines and the sines as `[positions, 1, head_dim / 2]`, copied to a device once.
    pub fn on(&self, device: &Device) -> Result<[Tensor; 2]> {
        let mut uploaded = self.uploaded.lock();
        if let Some(tables) = uploaded.as_ref().filter(|[cos, _]| cos.device().same_device(device)) {
            return Ok(tables.clone());
        }
        let upload =
            |table: &[f32]| Tensor::from_slice(table, (table.len() / self.half, 1, self.half), device);
        Ok(uploaded.insert([upload(&self.cos)?, upload(&self.sin)?]).clone())
    }
}

/// Gradients turn back.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    Forward,
    Back,
}

impl Direction {
    pub fn sign(self) -> f32 {
        match self {
            Self::Forward => 1.0,
            Self::Back => -1.0,
        }
    }
}

/// Rotates each head of `x`, `[.., len, heads * head_dim]`, by its position, counted from 0.
///
/// # Errors
/// If `x` is not a float tensor of that shape, or the rope is invalid.
pub fn rope(x: &Tensor, rope: &Rope) -> Result<Tensor> {
    Check::new("rope", "x", x)?;
    rope.heads("rope", "x", x)?;
    if x.elem_count() == 0 {
        return Ok(x.clone());
    }
    let (route, rope) = (Route::of(x), rope.clone());
    let y = on!(route, rope::rotate(&x.detach(), &rope, Direction::Forward))?;
    record("rope", [Some(x)], y, move |dy| Ok([Some(on!(route, rope::rotate(dy, &rope, Direction::Back))?)]))
}
