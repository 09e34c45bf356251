//! What a parameter's shards hold and send, encoded or not. The runtime and the planner both ask here.

use std::ops::Range;

use zero_comm::{shard_len, shard_range};
use zero_device::{Codec, DType};

use super::{Encoding, Layout, ParamSpec};
use crate::config::Config;

impl ParamSpec {
    /// The blocks that it is stored in, if it has an [`Encoding`]. They are what
    /// [`allgather_encoded`](crate::Partition::allgather_encoded) gives, which has an example.
    pub fn codec(&self) -> Option<Codec> {
        self.layout().map(|layout| layout.codec)
    }

    /// The bytes of each rank's shard, padding included. [`Encoding`] has an example.
    pub fn shard_bytes(&self, ranks: usize) -> usize {
        let (dtype, len) = self.padded(ranks);
        shard_len(len, ranks) * dtype.size()
    }

    /// The declaration as a partition keeps it: `zero_quantized_nontrainable_weights` encodes a frozen float that is
    /// too large to stay gathered.
    ///
    /// ```
    /// use zero_partition::{Config, DType, Encoding, ParamSpec};
    ///
    /// let zero = serde_json::json!({"stage": 3, "zero_quantized_nontrainable_weights": true});
    /// let config = Config::from_json(serde_json::json!({"train_batch_size": 1, "zero_optimization": zero}))?;
    /// let spec = ParamSpec::new("w", [512, 512], DType::BF16).frozen().under(&config);
    /// assert_eq!((spec.encoding(), spec.sent_bytes(&config, 2)), (Some(Encoding::INT8), 512 * 260));
    /// # anyhow::Ok(())
    /// ```
    #[must_use]
    pub fn under(self, config: &Config) -> Self {
        let asked = config.zero().quantized_nontrainable_weights() && self.is_constant();
        if asked && self.may_be_quantised(config) { self.encoded(Encoding::INT8) } else { self }
    }

    /// The bytes that each rank adds to a gather of it. [`under`](Self::under) has an example.
    pub fn sent_bytes(&self, config: &Config, ranks: usize) -> usize {
        let codec = self.codec_in_transit(config, ranks);
        codec.map_or_else(|| self.shard_bytes(ranks), |codec| codec.bytes(shard_len(self.numel(), ranks)))
    }

    /// The dtype and length of the whole tensor that a gather of it moves.
    pub(crate) fn travelling(&self, config: &Config, ranks: usize) -> (DType, usize) {
        match self.codec_in_transit(config, ranks) {
            Some(_) => (DType::U8, self.sent_bytes(config, ranks) * ranks),
            None => self.padded(ranks),
        }
    }

    /// The blocks that `zero_quantized_weights` sends it in. They start anew in each shard.
    pub(crate) fn codec_in_transit(&self, config: &Config, ranks: usize) -> Option<Codec> {
        let applies = config.zero().quantized_weights() && ranks > 1 && self.may_be_quantised(config);
        applies.then(|| Encoding::INT8.layout(self.shape()).codec.in_rows(shard_len(self.numel(), ranks)))
    }

    /// Whether ZeRO++ applies. What stays gathered gains nothing by it, and norms and biases lose most.
    fn may_be_quantised(&self, config: &Config) -> bool {
        let is_sharded =
            config.zero().stage() == 3 && self.numel() > config.zero().param_persistence_threshold();
        is_sharded && self.dtype().is_trainable() && self.encoding().is_none() && !self.is_statistic()
    }

    pub(crate) fn layout(&self) -> Option<Layout> {
        self.encoding().map(|encoding| encoding.layout(self.shape()))
    }

    /// The tensor that shards and checkpoints hold: the bytes of its blocks, or else itself.
    pub(crate) fn stored(&self) -> Self {
        match self.codec() {
            Some(codec) => Self::new(self.name(), [codec.bytes(self.numel())], DType::U8).frozen(),
            None => self.clone(),
        }
    }

    /// The dtype and length of that tensor, with the blocks of padding that let `ranks` share it.
    pub(crate) fn padded(&self, ranks: usize) -> (DType, usize) {
        match self.layout() {
            Some(layout) => (DType::U8, layout.blocks().next_multiple_of(ranks) * layout.codec.block_bytes()),
            None => (self.dtype(), self.numel()),
        }
    }

    /// The elements of that tensor in a rank's shard.
    pub(crate) fn stored_range(&self, ranks: usize, rank: usize) -> Range<usize> {
        let Some(layout) = self.layout() else { return shard_range(self.numel(), ranks, rank) };
        let (blocks, size) = (shard_range(layout.blocks(), ranks, rank), layout.codec.block_bytes());
        blocks.start * size..blocks.end * size
    }

    /// The elements of the parameter that those stand for.
    pub(crate) fn value_range(&self, ranks: usize, rank: usize) -> Range<usize> {
        match self.layout() {
            Some(layout) => layout.elements(&shard_range(layout.blocks(), ranks, rank)),
            None => shard_range(self.numel(), ranks, rank),
        }
    }
}
