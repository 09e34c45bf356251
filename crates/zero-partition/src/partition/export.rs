//! Bringing parameters to rank 0, one at a time, from whichever ranks and stages hold them.

use std::collections::HashSet;
use std::path::Path;

use zero_comm::{Call, Message, shard_range};
use zero_device::{Buffer, DType, Device, Slice};

use super::Partition;
use crate::error::{Error, Result};
use crate::files::{Writer, widest_first};
use crate::finite::first_non_finite;
use crate::param::{ParamId, ParamSpec};

/// Which values of a parameter to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Content {
    /// The weights that the model computes with, in their own dtype.
    Weights,
    /// The fp32 master weights of a trainable parameter, and the weights of a frozen one.
    Master,
    /// The fp32 gradient of the last step, before clipping and with its loss scale, until the next backward pass.
    Gradient,
}

impl Content {
    fn dtype(self, spec: &ParamSpec) -> Result<DType> {
        match self {
            Self::Master | Self::Gradient if spec.is_trainable() => Ok(DType::F32),
            Self::Gradient => Err(Error::Frozen { param: spec.name().to_owned() }),
            Self::Weights | Self::Master => Ok(spec.dtype()),
        }
    }
}

impl Partition {
    /// Collective over all stages: one whole, flattened parameter in host memory on rank 0, and `None` elsewhere.
    ///
    /// # Errors
    /// If the id is unknown, or the gradient of a frozen parameter is asked for.
    pub fn read(&self, id: ParamId, content: Content) -> Result<Option<Buffer>> {
        let spec = self.spec(id)?;
        let dtype = content.dtype(spec)?;
        let receiver = self.topology.world.rank() == 0;
        let mut whole = Device::host().zeros(dtype, if receiver { spec.numel() } else { 0 })?;
        let mut rest = whole.host_mut()?.bytes();
        self.stream(id, content, |piece| {
            rest.split_off_mut(..piece.bytes().len())
                .expect("shards add up to the whole")
                .copy_from_slice(piece.bytes());
            Ok(())
        })?;
        Ok(receiver.then_some(whole))
    }

    /// Collective over all stages: rank 0 writes a safetensors file of the parameters that `name` gives a name.
    ///
    /// No rank holds more than one parameter's worth, and the file appears at `path` only when it is whole.
    ///
    /// # Errors
    /// If two parameters get the same name, a weight is not finite, or the file cannot be written.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        content: Content,
        name: impl Fn(&ParamSpec) -> Option<String>,
    ) -> Result<()> {
        let (mut chosen, mut names) = (Vec::new(), HashSet::new());
        for (id, spec) in self.specs.iter().enumerate() {
            let Some(name) = name(spec) else { continue };
            if !names.insert(name.clone()) {
                return Err(
                    spec.error(format!("would be saved as `{name}`, as another is; give each its own name"))
                );
            }
            chosen.push((ParamId(id), name, content.dtype(spec)?));
        }
        chosen.sort_by_key(|(_, _, dtype)| widest_first(*dtype));
        let world = &self.topology.world;
        world.barrier(Call::new("save weights").about((&chosen, content)))?;

        let tensors: Vec<_> = chosen
            .iter()
            .map(|(id, name, dtype)| (name.as_str(), *dtype, self.specs[id.0].shape()))
            .collect();
        let write = || {
            let mut writer =
                (world.rank() == 0).then(|| Writer::create(path.as_ref(), &tensors)).transpose()?;
            for (id, ..) in &chosen {
                let spec = &self.specs[id.0];
                self.stream(*id, content, |piece| {
                    if content != Content::Gradient && first_non_finite(piece, spec.dtype()).is_some() {
                        return Err(Error::NonFiniteWeights {
                            param: spec.name().to_owned(),
                            step: self.steps,
                        });
                    }
                    writer.iter_mut().try_for_each(|writer| writer.append(piece.bytes()))
                })?;
            }
            writer.map(Writer::commit).transpose()
        };
        self.end_job_on_error(write())?;
        Ok(world.barrier(Call::new("finish saving weights").patient())?)
    }

    /// Hands `sink`, on rank 0, the parameter's shards in order and without padding.
    fn stream(
        &self,
        id: ParamId,
        content: Content,
        mut sink: impl FnMut(Slice<'_>) -> Result<()>,
    ) -> Result<()> {
        let (world, spec, device) = (&self.topology.world, &self.specs[id.0], self.device());
        let call = Call::new(format!("export `{}`", spec.name())).about(content);
        // Senders would otherwise run ahead of rank 0, and queue the whole model. Its disk may take any time.
        world.barrier(call.clone().patient())?;
        let (first, owners) = (self.homes[id.0] * self.topology.data_ranks(), self.topology.shards.size());
        for (index, owner) in (first..first + owners).enumerate() {
            let shard = match world.rank() {
                0 if owner == 0 => self.copy_of(id, content)?,
                0 => world
                    .send_receive(Vec::new(), vec![(owner, call.clone())])?
                    .wait()?
                    .remove(0)
                    .buffers
                    .remove(0),
                rank if rank == owner => {
                    let message = Message { header: Vec::new(), buffers: vec![self.copy_of(id, content)?] };
                    world.send_receive(vec![(0, call.clone(), message)], Vec::new())?.wait()?;
                    continue;
                }
                _ => continue,
            };
            sink(device.download(shard)?.host()?.range(0..shard_range(spec.numel(), owners, index).len()))?;
        }
        Ok(())
    }

    fn copy_of(&self, id: ParamId, content: Content) -> Result<Buffer> {
        let held = self.held(id)?;
        let array = match content {
            Content::Weights => &held.weight,
            Content::Master => held.master(),
            Content::Gradient => self
                .gradients
                .total(id)
                .ok_or(Error::Misuse("gradients can be read only right after a step"))?,
        };
        array.copy(&self.storage)
    }
}
