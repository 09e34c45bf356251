//! Reading and writing weights, master weights, optimizer state and gradients, by shard or whole.

use std::ops::Range;

use zero_device::{Buffer, CopyJob, DType, View};

use super::edits::{digest, editor};
use super::{Content, Partition};
use crate::agreement::{share, together};
use crate::error::Result;
use crate::finite::first_non_finite;
use crate::param::ParamId;

impl Partition {
    /// The elements of the flattened parameter that this rank holds: none on a pipeline stage that does not use it.
    /// [`read_shard`](Self::read_shard) has an example.
    ///
    /// # Errors
    /// If the id is unknown.
    pub fn shard_range(&self, id: ParamId) -> Result<Range<usize>> {
        let (spec, shards) = (self.spec(id)?, &self.topology.shards);
        Ok(if self.held[id.0].is_some() { spec.value_range(shards.size(), shards.rank()) } else { 0..0 })
    }

    /// A copy, on the device, of the elements in [`shard_range`](Self::shard_range), wherever they are offloaded.
    ///
    /// It involves no other rank, except that reading a gradient is collective, and completes its sum first. A moving
    /// average of the weights therefore needs no gather:
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, Content, DType, Init, Job, ParamId, ParamSpec, Setup};
    /// # let (config, id) = (Config::default(), ParamId::new(0));
    /// # let specs = vec![ParamSpec::new("w", [3], DType::BF16).init(Init::Constant(1.0))];
    /// let averaged = Job::new().threads(2, |comm| {
    ///     let mut partition = Setup::new(&comm, &config).partition(specs.clone())?;
    ///     let mut average = vec![0f32; partition.shard_range(id)?.len()];
    ///     // After each step:
    ///     for (average, weight) in average.iter_mut().zip(partition.read_shard(id, Content::Master)?.to_vec::<f32>()?) {
    ///         *average += 0.001 * (weight - *average);
    ///     }
    ///     // To evaluate or export it:
    ///     partition.write_shard(id, Content::Master, &Buffer::from_vec(average))?;
    ///     anyhow::Ok(partition.read(id, Content::Master)?)
    /// })?;
    /// assert_eq!(averaged[0].as_ref().unwrap().to_vec::<f32>()?, [0.001; 3]);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If the id is unknown, or the parameter has no such content.
    #[doc(alias = "safe_get_local_grad", alias = "safe_get_local_fp32_param", alias = "to_local")]
    pub fn read_shard(&self, id: ParamId, content: Content) -> Result<Buffer> {
        let dtype = self.dtype_of(id, content)?;
        if content == Content::Gradient {
            self.settled()?;
        }
        if self.held[id.0].is_none() {
            return Ok(self.device().zeros(dtype, 0)?);
        }
        let padded = self.decode_shard(id, self.array(id, content)?.copy(&self.storage)?)?;
        let len = self.shard_range(id)?.len();
        if padded.len() == len { Ok(padded) } else { self.copy_to_device(padded.view().range(0..len)) }
    }

    /// Collective: replaces what [`read_shard`](Self::read_shard), which has an example, would give. `values` are on
    /// the host or the device.
    ///
    /// Master weights are kept exactly, and rounded into the weights. Writing the weights restarts the master weights
    /// from them. A gradient must carry the [loss scale](Self::loss_scale), as it did when it was read.
    ///
    /// # Errors
    /// On every rank, with nothing changed: if the values have another dtype or length, if they are weights or state
    /// and not finite, or if two ranks that hold the same shard give different ones. A gradient is refused once the
    /// step has used it, and [encoded](crate::Encoding) weights always.
    #[doc(alias = "safe_set_local_grad", alias = "safe_set_local_fp32_param")]
    pub fn write_shard(&mut self, id: ParamId, content: Content, values: &Buffer) -> Result<()> {
        let (len, copied) =
            (self.shard_range(id)?.len(), self.topology.replicas.size() > 1 || self.is_tied(id));
        let digests = self.prepare_write(id, content, Some(values), len, copied)?;
        let shards = self.topology.shards.size();
        let mut by_shard = vec![Vec::new(); shards];
        for rank in self.holders(id) {
            by_shard[rank % shards].extend(digests[rank].map(|digest| (rank, digest)));
        }
        by_shard.iter().try_for_each(|copies| editor(&self.specs[id.0], copies).map(drop))?;
        let stored = if self.held[id.0].is_some() { self.store(id, content, values.view()) } else { Ok(()) };
        self.note_write(id, content);
        self.end_job_on_error(stored)
    }

    /// Collective over all stages: replaces what [`read`](Self::read) would give. One rank passes the whole, flattened
    /// values, on the host or the device, and the others `None` or the same. Each holder receives only its shard.
    ///
    /// ```
    /// # use zero_partition::{Buffer, Config, Content, DType, Job, ParamId, ParamSpec, Setup};
    /// # let (config, id) = (Config::default(), ParamId::new(0));
    /// let shards = Job::new().threads(2, |comm| {
    ///     let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [3], DType::BF16)])?;
    ///     let variance = Content::State("exp_avg_sq");
    ///     let mut whole = partition.read(id, variance)?; // on rank 0
    ///     if let Some(whole) = &mut whole {
    ///         whole.as_mut_slice::<f32>()?[2] = 0.1;
    ///     }
    ///     partition.write(id, variance, whole.as_ref())?;
    ///     anyhow::Ok(partition.read_shard(id, variance)?.to_vec::<f32>()?)
    /// })?;
    /// assert_eq!(shards, [vec![0.0, 0.0], vec![0.1]]);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for [`write_shard`](Self::write_shard), and if no rank passes values, or two pass different ones.
    #[doc(
        alias = "safe_set_full_grad",
        alias = "safe_set_full_fp32_param",
        alias = "safe_set_full_optimizer_state"
    )]
    pub fn write(&mut self, id: ParamId, content: Content, whole: Option<&Buffer>) -> Result<()> {
        let digests = self.prepare_write(id, content, whole, self.spec(id)?.numel(), true)?;
        let editors: Vec<_> =
            digests.iter().enumerate().filter_map(|(rank, digest)| Some((rank, (*digest)?))).collect();
        let spec = &self.specs[id.0];
        let (root, _) = editor(spec, &editors)?
            .ok_or_else(|| spec.error("was given no values to write; pass them on one rank"))?;
        let takers: Vec<_> = self.holders(id).filter(|&rank| digests[rank].is_none()).collect();
        let spread = self.spread(id, content, whole, root, &takers);
        self.note_write(id, content);
        self.end_job_on_error(spread)
    }

    /// The dtype of a content that the parameter has now. Every rank finds the same.
    fn dtype_of(&self, id: ParamId, content: Content) -> Result<DType> {
        let dtype = content.dtype(self.spec(id)?)?;
        match content {
            Content::Gradient => self.check_trainable(id)?,
            Content::State(name) => _ = self.state_index(id, name)?,
            Content::Weights | Content::Master => {}
        }
        Ok(dtype)
    }

    /// Collective: the dtype of `content`, once the first stage that holds the parameter has its present values.
    /// Otherwise it fails on every rank.
    pub(super) fn prepare_read(&self, id: ParamId, content: Content) -> Result<DType> {
        let dtype = self.dtype_of(id, content)?;
        match content {
            Content::Gradient => _ = self.settled()?,
            Content::Weights | Content::Master if self.is_tied(id) => self.check_tied_edits()?,
            _ => {}
        }
        Ok(dtype)
    }

    /// Collective: checks every rank's `values`, which should be `len` long. With `compare`, returns their digests.
    fn prepare_write(
        &mut self,
        id: ParamId,
        content: Content,
        values: Option<&Buffer>,
        len: usize,
        compare: bool,
    ) -> Result<Vec<Option<u64>>> {
        let (dtype, world) = (self.dtype_of(id, content)?, self.topology.world.clone());
        let call = format!("write the {content:?} of `{}`", self.specs[id.0].name());
        let writable = match content {
            Content::Gradient => self.settle_to_change(),
            Content::State(_) => Ok(()),
            Content::Weights | Content::Master => self.check_editable(id),
        };
        let spec = &self.specs[id.0];
        let inspect = |values: &Buffer| {
            if (values.dtype(), values.len()) != (dtype, len) {
                let (given, rank) = (values.len(), world.rank());
                return Err(spec.error(format!(
                    "takes {len} × {dtype} for its {content:?} on rank {rank}, but was given {given} × {}; make them match",
                    values.dtype()
                )));
            }
            if content == Content::Gradient && !compare {
                return Ok(None);
            }
            let fetched = match values.is_on_host() {
                true => None,
                false => Some(self.device().download(self.copy_to_device(values.view())?)?),
            };
            let values = fetched.as_ref().unwrap_or(values);
            let finite_as = if matches!(content, Content::State(_)) { dtype } else { spec.dtype() };
            match first_non_finite(values.host()?, finite_as).filter(|_| content != Content::Gradient) {
                Some(index) => Err(spec.error(format!(
                    "was given a {content:?} whose element {index} is not finite in {finite_as}; write finite values"
                ))),
                None => Ok(compare.then(|| digest(values))),
            }
        };
        let mine = together(&world, &call, writable.and_then(|()| values.map_or(Ok(None), inspect)))?;
        if compare { share(&world, call, &mine) } else { Ok(vec![None; world.size()]) }
    }

    pub(super) fn copy_to_device(&self, from: View<'_>) -> Result<Buffer> {
        let device = self.device();
        let mut copy = device.scratch(from.dtype(), from.len())?;
        device.copy(vec![CopyJob { from, to: copy.view_mut() }])?;
        Ok(copy)
    }
}
