//! A small convolutional network and its data, from a folder laid out like `tests/reference/conv-pipe`.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use zero_candle::layers::{Conv2d, Linear};
use zero_candle::{Chain, Context, ops};
use zero_partition::MicroBatch;

/// A layer of `model.json`, with its `torch.nn` arguments.
#[derive(Deserialize)]
#[serde(tag = "type", content = "args", deny_unknown_fields)]
enum Layer {
    Conv2d { in_channels: usize, out_channels: usize, kernel_size: usize, stride: usize, padding: usize },
    Linear { in_features: usize, out_features: usize },
    ReLU {},
    Flatten {},
}

#[derive(Deserialize)]
struct Network {
    layers: Vec<Layer>,
}

/// A unit for each layer, then one for the loss. No weight has any memory yet.
pub fn model(folder: &Path, dtype: DType, device: &Device) -> Result<Chain> {
    let path = folder.join("model.json");
    let read = || anyhow::Ok(serde_json::from_slice::<Network>(&std::fs::read(&path)?)?);
    let network = read().with_context(|| format!("cannot read {}", path.display()))?;

    let mut chain = Chain::new(dtype, device);
    for (index, layer) in network.layers.into_iter().enumerate() {
        let name = &index.to_string();
        match layer {
            Layer::Conv2d { in_channels, out_channels, kernel_size, stride, padding } => {
                chain.layer(name, |vb| {
                    Ok(Conv2d::new(in_channels, out_channels, kernel_size, vb)?
                        .stride(stride)
                        .padding(padding))
                })
            }
            Layer::Linear { in_features, out_features } => {
                chain.layer(name, |vb| Linear::new(in_features, out_features, vb))
            }
            Layer::ReLU {} => chain.layer(name, |_| Ok(ops::relu)),
            Layer::Flatten {} => chain.layer(name, |_| Ok(|x: &Tensor| x.flatten_from(1))),
        }?;
    }
    // The last unit returns fp32 sums over the micro-batch: the loss, then anything else to report.
    chain.unit("loss", |_| {
        Ok(|logits: &[Tensor], context: &Context| {
            let logits = ops::cast(&logits[0], DType::F32)?;
            let labels = &context.labels()[0].to_device(logits.device())?;
            let loss = candle_nn::ops::log_softmax(&logits, 1)?
                .gather(&labels.unsqueeze(1)?, 1)?
                .sum_all()?
                .neg()?;
            let right =
                logits.argmax(1)?.to_dtype(DType::I64)?.eq(labels)?.to_dtype(DType::F32)?.sum_all()?;
            Ok(vec![loss, right])
        })
    })?;
    Ok(chain)
}

/// Images and their labels.
pub struct Digits {
    images: Tensor,
    labels: Tensor,
    /// How many there are.
    pub rows: usize,
}

impl Digits {
    /// The `train` or the `test` part of `digits.safetensors`.
    pub fn load(folder: &Path, part: &str) -> Result<Self> {
        let path = folder.join("digits.safetensors");
        let mut all = candle_core::safetensors::load(&path, &Device::Cpu)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let mut take = |what| {
            all.remove(&format!("{part}_{what}"))
                .with_context(|| format!("{} has no {part}_{what}", path.display()))
        };
        let (images, labels) = (take("images")?, take("labels")?);
        let rows = labels.dims1()?;
        ensure!(
            rows > 0 && images.dim(0)? == rows,
            "{} needs {part} images, and a label for each",
            path.display()
        );
        Ok(Self { images, labels, rows })
    }

    /// `len` rows from `start`, wrapping round. The images stay fp32 and on the CPU: the pipeline casts them, and the
    /// chain takes them to its device.
    pub fn micro_batch(&self, start: usize, len: usize) -> Result<MicroBatch<Tensor>> {
        let rows = Tensor::from_iter((start..start + len).map(|row| (row % self.rows) as u32), &Device::Cpu)?;
        let (images, labels) = (self.images.index_select(&rows, 0)?, self.labels.index_select(&rows, 0)?);
        Ok(MicroBatch::new(len as f64).input("images", images).label(labels))
    }
}
