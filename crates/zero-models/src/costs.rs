//! What Llama's units hold, compute and exchange, for a planner.
//!
//! These are estimates, from what the ops of `zero-candle` allocate.

use std::num::NonZeroUsize;

use zero_candle::Chain;
use zero_partition::plan::{Planner, UnitCost, Work};
use zero_partition::{Config, Model, ParamSpec};

use crate::LlamaConfig;
use crate::names::{EMBEDDING, HEAD, LORA_A, is_factor};

const FP32: f64 = 4.0;
/// The most logits that the fused loss holds at once on a GPU.
const GPU_LOGITS: f64 = (1 << 27) as f64;
/// The MLP tile that a remedy offers: enough rows for a GPU's matrix products to run at full speed.
const TILE: usize = 4096;

/// The pairs of a query and a key in causal attention over `len` tokens.
fn pairs(len: f64, window: Option<usize>) -> f64 {
    let reach = window.map_or(len, |window| len.min(window as f64));
    reach * (reach + 1.0) / 2.0 + (len - reach) * reach
}

impl LlamaConfig {
    /// The multiply-adds of a forward pass over one sample of `len` tokens, by which packed rows are balanced.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/families/mistral");
    /// let config = zero_models::LlamaConfig::read(folder)?;
    /// assert!(config.work(20) > 2 * config.work(10));
    /// // Past the sliding window, every token costs the same.
    /// assert_eq!(config.work(300) - config.work(200), config.work(200) - config.work(100));
    /// # Ok::<(), zero_models::Error>(())
    /// ```
    pub fn work(&self, len: usize) -> u64 {
        // The last token is not run.
        let tokens = len.saturating_sub(1) as f64;
        let block = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size;
        let weights = self.hidden_size as f64 * (self.layers as f64 * block as f64 + self.vocab_size as f64);
        (tokens * weights + self.attention_work(tokens)) as u64
    }

    /// The part of that in attention's two products.
    fn attention_work(&self, tokens: f64) -> f64 {
        let all: f64 = self.windows.iter().map(|&window| pairs(tokens, window)).sum();
        2.0 * (self.heads * self.head_dim) as f64 * all
    }

    /// The floating-point operations of training `params` on a sample, for its length. They are those that a share of a
    /// device's peak (MFU) counts: no padding, and nothing that is computed again.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/families/mistral");
    /// let model = zero_models::LlamaConfig::read(folder)?;
    /// let chain = model.chain(None, candle_core::DType::F32, &candle_core::Device::Cpu)?;
    /// // When everything trains, the backward pass is twice the forward pass.
    /// assert_eq!(model.flops(zero_partition::Model::params(&chain))(100), 6.0 * model.work(100) as f64);
    /// # anyhow::Ok(())
    /// ```
    pub fn flops(&self, params: &[ParamSpec]) -> impl Fn(usize) -> f64 + use<> {
        // The embedding is looked up, and multiplies nothing unless it is the head too.
        let has_head = params.iter().any(|spec| spec.name() == HEAD);
        let multiplies =
            |spec: &&ParamSpec| spec.shape().len() == 2 && !(has_head && spec.name() == EMBEDDING);
        // `work` has the base's products, but not an adapter's.
        let products =
            |spec: &ParamSpec| 2 * usize::from(is_factor(spec.name())) + usize::from(spec.is_trainable());
        let extra: f64 =
            params.iter().filter(multiplies).map(|spec| (products(spec) * spec.numel()) as f64).sum();
        let model = self.clone();
        move |len| {
            let tokens = len.saturating_sub(1) as f64;
            2.0 * (2.0 * model.work(len) as f64 + model.attention_work(tokens) + tokens * extra)
        }
    }

    /// A planner for training [`chain`](Self::chain) on samples of `seq_len` tokens, with MLPs that take `mlp_tile`
    /// tokens at a time.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/families/mistral");
    /// let model = zero_models::LlamaConfig::read(folder)?;
    /// let chain = model.chain(None, candle_core::DType::F32, &candle_core::Device::Cpu)?;
    /// let planner = model.planner(&chain, &Default::default(), 4, 512, None).on_gpus(true);
    /// assert!(planner.clone().recompute(true).plan()?.peak_bytes() < planner.plan()?.peak_bytes());
    /// # anyhow::Ok(())
    /// ```
    pub fn planner<'a>(
        &'a self,
        chain: &'a Chain,
        config: &Config,
        ranks: usize,
        seq_len: usize,
        mlp_tile: Option<NonZeroUsize>,
    ) -> Planner<'a> {
        let size = config.half_dtype().map_or(FP32, |half| half.size() as f64);
        let costs = |tile| move |work| Costs::new(self, chain, work, seq_len, size, tile).of_units();
        let planner = Planner::new(config, chain.params(), chain.units(), ranks).costs(costs(mlp_tile));
        match mlp_tile {
            Some(tile) if tile.get() <= TILE => planner,
            _ => planner.leaner(format!("--mlp-tile {TILE}"), costs(NonZeroUsize::new(TILE))),
        }
    }
}

/// One rank's part of a micro-batch.
struct Costs<'a> {
    model: &'a LlamaConfig,
    chain: &'a Chain,
    work: Work,
    /// The tokens of a sample that are run: its last is only predicted.
    len: f64,
    /// This rank's tokens, of all samples.
    tokens: f64,
    /// The bytes of an element, and of the hidden states.
    size: f64,
    hidden: f64,
    tile: Option<f64>,
}

impl<'a> Costs<'a> {
    fn new(
        model: &'a LlamaConfig,
        chain: &'a Chain,
        work: Work,
        seq_len: usize,
        size: f64,
        tile: Option<NonZeroUsize>,
    ) -> Self {
        let len = seq_len.saturating_sub(1);
        let tokens = work.samples() as f64 * len.div_ceil(work.sequence_ranks()) as f64;
        let (hidden, tile) = (tokens * model.hidden_size as f64 * size, tile.map(|tile| tile.get() as f64));
        Self { model, chain, work, len: len as f64, tokens, size, hidden, tile }
    }

    fn of_units(&self) -> Vec<UnitCost> {
        let blocks = (0..self.model.layers).map(|layer| self.block(layer));
        [UnitCost::new(self.hidden).tape(self.hidden)]
            .into_iter()
            .chain(blocks)
            .chain([self.head()])
            .collect()
    }

    fn matrices(&self, unit: usize) -> impl Iterator<Item = &'a ParamSpec> + use<'a> {
        let (ids, specs) =
            (self.chain.units().get(unit).map_or(&[][..], |unit| unit.params()), self.chain.params());
        ids.iter().map(|id| &specs[id.index()]).filter(|spec| spec.shape().len() == 2)
    }

    /// The elements of the unit's matrices that `counts` picks.
    fn elements(&self, unit: usize, counts: impl Fn(&ParamSpec) -> bool) -> f64 {
        self.matrices(unit).filter(|spec| counts(spec)).map(|spec| spec.numel() as f64).sum()
    }

    fn block(&self, layer: usize) -> UnitCost {
        let Self { model, work, len, tokens, size, hidden, .. } = *self;
        let (unit, ranks, samples) = (1 + layer, work.sequence_ranks(), work.samples() as f64);
        let [queries, keys] = [model.heads, model.kv_heads].map(|heads| (heads * model.head_dim) as f64);
        // In attention a rank has the whole length of some query heads, and of the key heads that they use.
        let heads = model.heads.div_ceil(ranks);
        let [own_queries, own_keys] = [heads, heads.div_ceil(model.heads / model.kv_heads)]
            .map(|heads| (heads * model.head_dim) as f64);
        let attention = samples * len * 2.0 * (own_queries + own_keys) * size;
        let exchanged = if ranks > 1 { attention } else { 0.0 };

        // What a token keeps outside attention and the MLP.
        let around =
            (model.block_activations() - 3 * model.intermediate_size) as f64 - 2.0 * (queries + keys);
        let attended = if ranks > 1 { queries } else { 0.0 };
        let factors = self.matrices(unit).filter(|spec| spec.name().ends_with(LORA_A));
        let narrow = FP32 * factors.map(|spec| spec.shape()[0] as f64).sum::<f64>();
        let outside = attention + tokens * (size * (around + attended) + narrow);
        let mlp = |tokens: f64| tokens * size * (model.hidden_size + 3 * model.intermediate_size) as f64;
        let is_mlp = |spec: &ParamSpec| spec.name().contains(".mlp.");
        // A backward pass holds gradients of about as many activations as its tape. Tiles are run again for it, and
        // their weights' gradients are added in fp32.
        let (tape, scratch, again) = match self.tile.filter(|&tile| tile < tokens) {
            None => (outside + mlp(tokens), outside + mlp(tokens), 0.0),
            Some(tile) => {
                let sums = FP32 * self.elements(unit, |spec| is_mlp(spec) && spec.is_trainable());
                (outside, (2.0 * mlp(tile) + sums).max(outside), self.elements(unit, is_mlp))
            }
        };

        let scores = samples * 4.0 * own_queries * pairs(len, model.windows[layer]);
        let products = |elements: f64| 2.0 * tokens * elements;
        let all = self.elements(unit, |_| true);
        UnitCost::new(hidden)
            .tape(tape)
            .scratch(exchanged, scratch + exchanged)
            .exchanged(exchanged * (1.0 - 1.0 / ranks as f64))
            .whole_backward(self.tile.is_some())
            // Attention's backward pass makes the scores again.
            .flops(
                products(all) + scores,
                products(all + again) + 2.5 * scores,
                products(self.elements(unit, ParamSpec::is_trainable)),
            )
    }

    fn head(&self) -> UnitCost {
        let Self { model, tokens, size, hidden, .. } = *self;
        let (unit, classes) = (1 + model.layers, model.vocab_size as f64);
        let trained = self.elements(unit, |spec| spec.is_trainable() && !is_factor(spec.name()));
        let flops = 2.0 * tokens * classes * model.hidden_size as f64;
        let cost = UnitCost::new(0.0);
        // It keeps its input, that normed, and that one's gradient in fp32.
        let tape = hidden * (2.0 + FP32 / size);
        if self.work.on_gpus() {
            // The forward pass makes both gradients, from one band of fp32 logits at a time.
            let band = (tokens / (tokens * classes / GPU_LOGITS).ceil().max(1.0)).ceil();
            let cost =
                cost.tape(tape).taped_gradients(FP32 * trained).scratch(FP32 * band * classes, 2.0 * hidden);
            return cost.flops(2.0 * flops + 2.0 * tokens * trained, 0.0, 0.0);
        }
        // On the host there is a copy of the labelled rows, and a short input's logits are kept for the head's gradient.
        let keeps_logits = trained > 0.0 && tokens <= model.hidden_size as f64;
        let logits = if keeps_logits { FP32 * tokens * classes } else { 0.0 };
        cost.tape(tape + hidden).scratch(0.0, logits).flops(flops, flops, 2.0 * tokens * trained)
    }
}
