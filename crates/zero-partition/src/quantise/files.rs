//! Weights that safetensors files hold quantised already: bitsandbytes' NF4, and FP8 with its scales beside it.

use std::ops::Range;

use safetensors::Dtype;
use serde::Deserialize;
use zero_device::{Code, DType, SliceMut};

use crate::error::Result;
use crate::files::Safetensors;
use crate::param::{self, Encoding, ParamSpec, Scales};

/// What follows a weight's name in those of the tensors that describe it.
const NF4_STATE: &str = ".quant_state.bitsandbytes__nf4";
const FP4_STATE: &str = ".quant_state.bitsandbytes__fp4";
const ABSMAX: &str = ".absmax";
const LEVELS: &str = ".quant_map";
const NESTED_ABSMAX: &str = ".nested_absmax";
const NESTED_LEVELS: &str = ".nested_quant_map";
/// transformers' name and compressed-tensors'. Codes are multiplied by either.
const FP8_SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// The state is a few JSON fields.
const MOST_STATE_BYTES: usize = 1 << 16;

/// bitsandbytes' `QuantState`, less its tensors.
#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: Vec<usize>,
    /// Both are set under double quantisation.
    nested_blocksize: Option<std::num::NonZeroUsize>,
    nested_offset: Option<f64>,
}

enum Format {
    Nf4(State),
    /// With the name of its scales, and how many of them there are down and across.
    Fp8(String, [usize; 2]),
}

/// A tensor that is stored quantised.
struct Quantised<'a> {
    files: &'a Safetensors,
    name: &'a str,
    format: Format,
}

impl<'a> Quantised<'a> {
    fn find(files: &'a Safetensors, name: &'a str) -> Result<Option<Self>> {
        let Some(info) = files.info(name) else { return Ok(None) };
        let refuse = |problem: &str| Err(files.refuse(name, format!("`{name}` {problem}")));
        let part = |suffix: &str| Some(format!("{name}{suffix}")).filter(|part| files.info(part).is_some());
        let format = if let Some(state) = part(NF4_STATE) {
            let len = files.shape(&state).unwrap_or_default().iter().product::<usize>();
            let mut json = vec![0; len.min(MOST_STATE_BYTES)];
            files.read_bytes(&state, 0, &mut json)?;
            match serde_json::from_slice::<State>(&json) {
                Ok(state) if state.blocksize.is_multiple_of(2) => Format::Nf4(state),
                _ => return refuse("has a damaged quantisation state; download or copy the file again"),
            }
        } else if info.dtype == Dtype::F8_E4M3 {
            let Some(scales) = FP8_SCALES.into_iter().find_map(part) else {
                return refuse(
                    "is FP8 with no `_scale_inv` or `_scale` beside it; use the unquantised weights",
                );
            };
            let grid = match (files.shape(&scales).unwrap_or_default(), &info.shape[..]) {
                ([] | [1] | [1, 1], _) => [1, 1],
                (&[down], &[rows, _]) if down == rows => [down, 1],
                (&[down, across], [_, _]) => [down, across],
                _ => {
                    return refuse(
                        "has scales that are not by tensor, row or tile; use the unquantised weights",
                    );
                }
            };
            Format::Fp8(scales, grid)
        } else if part(FP4_STATE).is_some() {
            return refuse(
                "is bitsandbytes' FP4, which is not supported; use its NF4 or unquantised weights",
            );
        } else {
            return Ok(None);
        };
        Ok(Some(Self { files, name, format }))
    }

    /// The declaration that takes it as it is.
    fn spec(&self) -> Result<ParamSpec> {
        let (shape, encoding) = match &self.format {
            Format::Nf4(state) => {
                (&state.shape[..], Encoding::new(Code::Nf4, Scales::Blocks(state.blocksize)))
            }
            Format::Fp8(_, grid) => {
                let shape = self.files.shape(self.name).unwrap_or_default();
                let scales = match (*grid, shape) {
                    ([1, 1], _) => Scales::Tensor,
                    ([down, across], &[rows, columns]) if [down, across] != [rows, 1] => {
                        Scales::Tiles(tile_size(rows, down), tile_size(columns, across))
                    }
                    _ => Scales::Rows,
                };
                (shape, Encoding::new(Code::Fp8, scales))
            }
        };
        let spec = ParamSpec::new(self.name, shape, DType::F32).frozen().encoded(encoding);
        let damaged = |cause| self.files.refuse(self.name, format!("{cause}; the file is damaged"));
        param::check(std::slice::from_ref(&spec)).map_err(damaged)?;
        if let Format::Nf4(state) = &self.format {
            self.check_lengths(state, spec.numel())?;
        }
        Ok(spec)
    }

    /// A wrong block size would give most blocks another's scale, and no read would fail.
    fn check_lengths(&self, state: &State, numel: usize) -> Result<()> {
        let len = |suffix: &str| {
            self.files.shape(&format!("{}{suffix}", self.name)).map(|shape| shape.iter().product())
        };
        let bytes = self.files.info(self.name).map(|info| info.data_offsets.1 - info.data_offsets.0);
        let blocks = numel.div_ceil(state.blocksize);
        let nested = state.nested_blocksize.map(|block| blocks.div_ceil(block.get()));
        let counts = [
            ("bytes of codes", bytes, Some(numel.div_ceil(2))),
            ("scales", len(ABSMAX), Some(blocks)),
            ("nested scales", len(NESTED_ABSMAX), nested.filter(|_| state.nested_offset.is_some())),
        ];
        let Some((what, found, wanted)) = counts.into_iter().find(|(_, found, wanted)| found != wanted)
        else {
            return Ok(());
        };
        let (name, [found, wanted]) = (self.name, [found, wanted].map(Option::unwrap_or_default));
        let problem = format!(
            "`{name}` has {found} {what}, but its state calls for {wanted}; download or copy the file again"
        );
        Err(self.files.refuse(name, problem))
    }

    /// Whether a parameter with this encoding has the same codes and scales. The sizes of FP8's tiles are not in
    /// the file, so any that give its grid will do.
    fn suits(&self, encoding: Encoding, stored: &ParamSpec) -> bool {
        match (&self.format, encoding.code(), encoding.scales(), stored.shape()) {
            (Format::Fp8(_, grid), Code::Fp8, Scales::Tiles(down, across), &[rows, columns]) => {
                *grid == [rows.div_ceil(down.max(1)), columns.div_ceil(across.max(1))]
            }
            (Format::Fp8(_, grid), Code::Fp8, Scales::Rows, &[rows, _]) => *grid == [rows, 1],
            _ => Some(encoding) == stored.encoding(),
        }
    }

    /// Some elements of a floating-point tensor, as fp32.
    fn floats(&self, name: &str, range: Range<usize>) -> anyhow::Result<Vec<f32>> {
        let spec = ParamSpec::new(name, self.files.shape(name).unwrap_or_default(), DType::F32);
        let mut values = vec![0f32; range.len()];
        self.files.fill_from(name, &spec, range.start, SliceMut::new(&mut values)).map(|()| values)
    }

    /// Some of its scales. Doubly quantised ones are restored with bitsandbytes' roundings.
    fn scales(&self, range: Range<usize>) -> anyhow::Result<Vec<f32>> {
        let part = |suffix: &str| format!("{}{suffix}", self.name);
        let state = match &self.format {
            Format::Fp8(scales, _) => return self.floats(scales, range),
            Format::Nf4(state) => state,
        };
        if !self.floats(&part(LEVELS), 0..16)?.into_iter().eq((0..16).map(|code| Code::Nf4.level(code))) {
            let problem = format!("`{}` is not NF4's levels; use the unquantised weights", part(LEVELS));
            return Err(self.files.refuse(self.name, problem).into());
        }
        let Some((block, offset)) = state.nested_blocksize.zip(state.nested_offset) else {
            return self.floats(&part(ABSMAX), range);
        };
        let (mut codes, first) = (vec![0; range.len()], range.start / block);
        self.files.read_bytes(&part(ABSMAX), range.start, &mut codes)?;
        let levels = self.floats(&part(NESTED_LEVELS), 0..256)?;
        let nested = self.floats(&part(NESTED_ABSMAX), first..range.end.div_ceil(block.get()))?;
        let restore =
            |(at, code): (usize, u8)| levels[usize::from(code)] * nested[at / block - first] + offset as f32;
        Ok(range.zip(codes).map(restore).collect())
    }
}

/// The size of `count` tiles along `len`: a power of two if one fits, as in every published model.
fn tile_size(len: usize, count: usize) -> usize {
    let least = len.div_ceil(count.max(1)).max(1);
    Some(least.next_power_of_two()).filter(|&size| len.div_ceil(size) == count).unwrap_or(least)
}

impl Safetensors {
    /// If the files hold `name` quantised, the frozen fp32 declaration with its true shape and its encoding.
    ///
    /// A parameter with that encoding takes the codes and scales as they are. One with no encoding gets their
    /// values, and one with another is refused: nothing is quantised twice.
    ///
    /// ```
    /// use zero_partition::{Encoding, Safetensors};
    ///
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/quantised/weights.safetensors");
    /// let files = Safetensors::open([path])?;
    /// assert_eq!(files.quantised("double")?.and_then(|spec| spec.encoding()), Some(Encoding::NF4));
    /// assert_eq!(files.described_by("double.absmax"), Some("double"));
    /// # Ok::<(), zero_partition::Error>(())
    /// ```
    ///
    /// # Errors
    /// If it is in a format that is not supported, or what describes it is damaged.
    pub fn quantised(&self, name: &str) -> Result<Option<ParamSpec>> {
        Quantised::find(self, name)?.map(|found| found.spec()).transpose()
    }

    /// The [quantised](Self::quantised) weight whose scales or settings the tensor `name` holds.
    pub fn described_by<'n>(&self, name: &'n str) -> Option<&'n str> {
        let suffixes =
            [NF4_STATE, ABSMAX, LEVELS, NESTED_ABSMAX, NESTED_LEVELS].into_iter().chain(FP8_SCALES);
        let mut weights = suffixes.filter_map(|suffix| name.strip_suffix(suffix));
        weights.find(|weight| matches!(Quantised::find(self, weight), Ok(Some(_))))
    }

    /// [`Source::fill_encoded`](crate::Source::fill_encoded), for the tensor `name`.
    pub(crate) fn blocks_from(
        &self,
        name: &str,
        spec: &ParamSpec,
        first: usize,
        out: &mut [u8],
    ) -> anyhow::Result<bool> {
        let (Some(found), Some(encoding)) = (Quantised::find(self, name)?, spec.encoding()) else {
            return Ok(false);
        };
        let stored = found.spec()?;
        if stored.shape() != spec.shape() || !found.suits(encoding, &stored) {
            let [there, here] =
                [&stored, spec].map(|spec| (spec.shape(), spec.encoding().unwrap_or(encoding)));
            let problem = format!(
                "`{name}` is {:?} in {} there but {:?} in {} in the model, and is not quantised twice; declare it \
                 as it is stored, or use the unquantised weights",
                there.0, there.1, here.0, here.1
            );
            return Err(self.refuse(name, problem).into());
        }
        let layout = encoding.layout(spec.shape());
        let (size, bits) = (layout.codec.block_bytes(), encoding.code().bits());
        let blocks = first..first + out.len() / size;
        anyhow::ensure!(blocks.end <= layout.blocks(), "the blocks asked for are outside `{name}`");
        if blocks.is_empty() {
            return Ok(true);
        }
        let bytes = |blocks: &Range<usize>| {
            let elements = layout.elements(blocks);
            elements.start * bits / 8..(elements.end * bits).div_ceil(8)
        };
        let (all, places) = (bytes(&blocks), layout.scales(&blocks));
        let (mut codes, scales) = (vec![0; all.len()], found.scales(places.clone())?);
        self.read_bytes(name, all.start, &mut codes)?;
        for (block, to) in blocks.zip(out.chunks_exact_mut(size)) {
            let (own, (to, scale)) = (bytes(&(block..block + 1)), to.split_at_mut(size - size_of::<f32>()));
            // The code of zero.
            to.fill(if encoding.code() == Code::Nf4 { 0x77 } else { 0 });
            to[..own.len()].copy_from_slice(&codes[own.start - all.start..][..own.len()]);
            scale.copy_from_slice(&scales[layout.scale_of(block) - places.start].to_le_bytes());
        }
        Ok(true)
    }

    /// Writes the values of the tensor `name` and returns true, if it is quantised and `spec` does not ask for its
    /// raw contents.
    pub(crate) fn dequantise(
        &self,
        name: &str,
        spec: &ParamSpec,
        start: usize,
        out: SliceMut<'_>,
    ) -> anyhow::Result<bool> {
        if self.shape(name) == Some(spec.shape()) && self.dtype(name).is_some() {
            return Ok(false);
        }
        let Some(stored) = self.quantised(name)?.filter(|_| out.dtype().is_trainable()) else {
            return Ok(false);
        };
        let problem = if stored.shape() != spec.shape() {
            format!(
                "is {:?} there but {:?} in the model; use the model's own weights",
                stored.shape(),
                spec.shape()
            )
        } else if spec.encoding().is_some() {
            "is quantised there, and would be again; have the source that wraps these files pass on `fill_encoded`".into()
        } else {
            stored.with_dtype(out.dtype()).fill_decoded(self, start, out)?;
            return Ok(true);
        };
        Err(self.refuse(name, format!("`{name}` {problem}")).into())
    }
}
