//! Bringing parameters to rank 0 from whichever ranks and stages hold them.
//!
//! Rank 0 asks for a bucket of shards at a time. So no sender runs ahead of its disk, and only those that hold a
//! shard of the bucket take part.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use zero_comm::{Call, Message};
use zero_device::{Buffer, DType, Device, Slice};

use super::Partition;
use crate::buckets::buckets;
use crate::error::{Error, Result};
use crate::files::{Writer, widest_first};
use crate::finite::first_non_finite;
use crate::param::{ParamId, ParamSpec};
use crate::storage::Array;

/// The elements that rank 0 asks for at once, unless one shard has more.
const BUCKET: usize = 1 << 20;

/// One rank's shard of a parameter, less its padding.
struct Part {
    id: ParamId,
    owner: usize,
    len: usize,
}

/// Which values of a parameter to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Content {
    /// The weights that the model computes with, in their own dtype.
    Weights,
    /// The fp32 master weights of a trainable parameter, and the weights of a frozen one.
    Master,
    /// The fp32 gradient, summed over all ranks, before clipping and with its loss scale: that of the backward passes
    /// since the last step, or of that step until the next pass.
    Gradient,
    /// The fp32 [state](crate::Optimizer::state_of) of this name that the optimizer keeps for a trainable parameter.
    State(&'static str),
}

impl Content {
    pub(super) fn dtype(self, spec: &ParamSpec) -> Result<DType> {
        match self {
            Self::Master | Self::Gradient | Self::State(_) if spec.is_trainable() => Ok(DType::F32),
            Self::Gradient | Self::State(_) => Err(Error::Frozen { param: spec.name().to_owned() }),
            Self::Weights | Self::Master => Ok(spec.dtype()),
        }
    }
}

impl Partition {
    /// Collective over all stages: one whole, flattened parameter in host memory on rank 0, and `None` elsewhere.
    ///
    /// # Errors
    /// If the id or the name of the state is unknown, or the gradient or state of a frozen parameter is asked for.
    pub fn read(&self, id: ParamId, content: Content) -> Result<Option<Buffer>> {
        let spec = self.spec(id)?;
        let dtype = self.prepare_read(id, content)?;
        self.topology
            .world
            .barrier(Call::new(format!("export `{}`", spec.name())).about(content).patient())?;
        let receiver = self.topology.world.rank() == 0;
        let mut whole = Device::host().zeros(dtype, if receiver { spec.numel() } else { 0 })?;
        let mut rest = whole.host_mut()?.bytes();
        self.stream([id], content, |_, piece| {
            rest.split_off_mut(..piece.bytes().len())
                .expect("shards add up to the whole")
                .copy_from_slice(piece.bytes());
            Ok(())
        })?;
        Ok(receiver.then_some(whole))
    }

    /// Collective over all stages: rank 0 writes a safetensors file of the parameters that `name` gives a name.
    ///
    /// No rank holds more than one shard or a few megabytes at a time, and the file appears at `path` only when it is whole.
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
            chosen.push((ParamId(id), name, self.prepare_read(ParamId(id), content)?));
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
            self.stream(chosen.iter().map(|(id, ..)| *id), content, |spec, piece| {
                let are_weights = matches!(content, Content::Weights | Content::Master);
                if are_weights && first_non_finite(piece, spec.dtype()).is_some() {
                    return Err(Error::NonFiniteWeights { param: spec.name().to_owned(), step: self.steps });
                }
                writer.iter_mut().try_for_each(|writer| writer.append(piece.bytes()))
            })?;
            writer.map(Writer::commit).transpose()
        };
        self.end_job_on_error(write())?;
        Ok(world.barrier(Call::new("finish saving weights").patient())?)
    }

    /// The parameters' shards in order, in the buckets that rank 0 asks for.
    fn parts(&self, ids: impl IntoIterator<Item = ParamId>) -> Vec<Vec<Part>> {
        let owners = self.topology.shards.size();
        let parts = ids.into_iter().flat_map(|id| {
            let (first, spec) = (self.homes[id.0] * self.topology.stage_ranks(), &self.specs[id.0]);
            (0..owners).map(move |at| Part { id, owner: first + at, len: spec.value_range(owners, at).len() })
        });
        buckets(parts.filter(|part| part.len > 0), BUCKET, |part| part.len)
    }

    /// Hands `sink`, on rank 0, the parameters' shards in order and without padding.
    fn stream(
        &self,
        ids: impl IntoIterator<Item = ParamId>,
        content: Content,
        mut sink: impl FnMut(&ParamSpec, Slice<'_>) -> Result<()>,
    ) -> Result<()> {
        let (world, rank) = (&self.topology.world, self.topology.world.rank());
        for bucket in self.parts(ids) {
            let call = Call::new(format!("export `{}`", self.specs[bucket[0].id.0].name())).about(content);
            // Rank 0's disk may take any time.
            let request = call.clone().about("request").patient();
            let mine = bucket.iter().filter(|part| part.owner == rank);
            let copies = || {
                mine.clone()
                    .map(|part| {
                        self.decode_shard(part.id, self.array(part.id, content)?.copy(&self.storage)?)
                    })
                    .collect::<Result<_>>()
            };
            if rank != 0 {
                if mine.clone().next().is_some() {
                    let message = Message { header: Vec::new(), buffers: copies()? };
                    world.send_receive(Vec::new(), vec![(0, request)])?.wait()?;
                    world.send_receive(vec![(0, call, message)], Vec::new())?.wait()?;
                }
                continue;
            }
            let peers: BTreeSet<_> =
                bucket.iter().map(|part| part.owner).filter(|&owner| owner != 0).collect();
            let mut shards = BTreeMap::from([(0, Vec::into_iter(copies()?))]);
            if !peers.is_empty() {
                let requests = peers.iter().map(|&peer| (peer, request.clone(), Message::default()));
                world.send_receive(requests.collect(), Vec::new())?.wait()?;
                let receives = peers.iter().map(|&peer| (peer, call.clone())).collect();
                let messages = world.send_receive(Vec::new(), receives)?.wait()?;
                shards
                    .extend(peers.into_iter().zip(messages.into_iter().map(|sent| sent.buffers.into_iter())));
            }
            for Part { id, owner, len } in &bucket {
                let shard = shards.get_mut(owner).and_then(Iterator::next).expect("each sends all its parts");
                sink(&self.specs[id.0], self.device().download(shard)?.host()?.range(0..*len))?;
            }
        }
        Ok(())
    }

    /// This rank's shard of the content.
    pub(super) fn array(&self, id: ParamId, content: Content) -> Result<&Array> {
        let held = self.held(id)?;
        match content {
            Content::Weights => Ok(&held.weight),
            Content::Master => Ok(held.master()),
            Content::Gradient => {
                self.gradients.total(id).ok_or(Error::Misuse("gradients can be read only right after a step"))
            }
            Content::State(name) => {
                let frozen = || Error::Frozen { param: self.specs[id.0].name().to_owned() };
                Ok(&held.training.as_ref().ok_or_else(frozen)?.state[self.state_index(id, name)?])
            }
        }
    }

    /// The place of the state called `name` among the parameter's.
    pub(super) fn state_index(&self, id: ParamId, name: &str) -> Result<usize> {
        let spec = self.spec(id)?;
        let names = self.optimizer.state_of(spec);
        let unknown = || spec.error(format!("has no optimizer state `{name}`; use one of {names:?}"));
        names.iter().position(|known| *known == name).ok_or_else(unknown)
    }
}
