//! Llama's forward code, as a chain of units: the embedding, each block, and the head.

mod block;
mod linear;
mod rows;

use candle_core::{DType, Device, Tensor, bail};
use zero_candle::{Chain, Context, ops};
use zero_partition::{Axis, ParamSpec};

use self::block::Block;
use self::rows::Rows;
use crate::lora::LoraConfig;
use crate::names::{EMBEDDING, HEAD, LORA_B, is_factor};
use crate::{LlamaConfig, Lora};

impl LlamaConfig {
    /// The model's units with no weights behind them, from which to count parameters.
    ///
    /// # Errors
    /// If the adapter does not fit the model, or the units cannot be built on `device`.
    pub fn chain(&self, lora: Option<&Lora>, dtype: DType, device: &Device) -> crate::Result<Chain> {
        chain(self, lora.map(|lora| lora.config(self)).as_ref(), |spec| spec, dtype, device)
    }
}

/// The units. With an adapter, only what it names trains. `declare` then has the last word on each parameter.
pub(crate) fn chain(
    config: &LlamaConfig,
    lora: Option<&LoraConfig>,
    declare: impl Fn(ParamSpec) -> ParamSpec + Send + Sync + 'static,
    dtype: DType,
    device: &Device,
) -> crate::Result<Chain> {
    lora.iter().try_for_each(|lora| lora.check(config))?;
    let mut chain = Chain::new(dtype, device);
    chain.split_backward(config.mlp_tile.is_none());
    let (adapter, model) = (lora.cloned(), config.clone());
    chain.declare(move |spec| {
        declare(match &adapter {
            // Not frozen, so that checkpoints hold it.
            Some(lora) if lora.fixes_b() && spec.name().ends_with(LORA_B) => spec.optional(),
            Some(lora) if !is_factor(spec.name()) && !lora.trains(spec.name(), &model) => spec.frozen(),
            _ => spec,
        })
    });
    let tied_head = lora.map_or(config.tied_head, |lora| lora.ties_head(config));
    let table_shape = (config.vocab_size, config.hidden_size);

    chain.unit("embedding", |vb| {
        let (table, padding) = (vb.root().get(table_shape, EMBEDDING)?, config.padding_token);
        Ok(move |inputs: &[Tensor], context: &Context<'_>| {
            let [ids] = inputs else {
                bail!("Llama takes one input, the tokens, but was given {}", inputs.len())
            };
            // The padding token's row gets no gradient from a look-up, as in PyTorch.
            let embed = |ids: &Tensor| ops::embedding_with_padding(&table, ids, padding);
            let Some(ranks) = context.group(Axis::Sequence) else { return Ok(vec![embed(ids)?]) };
            let labels = context.labels().first();
            if ids.rank() != 2 || labels.is_some_and(|labels| labels.shape() != ids.shape()) {
                bail!("ranks that share a sequence need tokens and labels of one shape, [samples, length]");
            }
            // Later units learn the whole length from the labels, or else from the tokens.
            let x = embed(&ops::sequence_share(ids, ranks, 0.0)?)?;
            Ok([x].into_iter().chain(labels.is_none().then(|| ids.clone())).collect())
        })
    })?;

    for layer in 0..config.layers {
        chain.unit(&format!("model.layers.{layer}"), |vb| {
            let block = Block::new(config, lora, layer, &vb)?;
            Ok(move |inputs: &[Tensor], context: &Context<'_>| {
                let (rows, seed) =
                    (Rows::of(inputs, context)?, context.is_training().then(|| context.seed()));
                Ok([&[block.forward(&inputs[0], &rows, seed)?], &inputs[1..]].concat())
            })
        })?;
    }

    chain.unit("head", |vb| {
        let (norm, eps) = (vb.root().get(config.hidden_size, "model.norm.weight")?, config.norm_eps);
        let head = vb.root().get(table_shape, if tied_head { EMBEDDING } else { HEAD })?;
        Ok(move |inputs: &[Tensor], context: &Context<'_>| {
            let rows = Rows::of(inputs, context)?;
            let x = ops::rms_norm(&inputs[0], &norm, eps)?;
            Ok(vec![match rows.own_labels()? {
                Some(labels) => ops::cross_entropy(&x, &head, &labels, context.records())?,
                None => rows.without_padding(ops::linear(&x, &head, None, None)?)?,
            }])
        })
    })?;
    Ok(chain)
}
