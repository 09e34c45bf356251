//! Reading shards, and gathering them into whole parameters.
//!
//! A parameter travels as it is stored, or under `zero_quantized_weights` in int8 blocks. Either way a gather is one
//! collective over plain tensors, and waiting for it decodes those that are blocks.

mod secondary;

pub(super) use secondary::Secondary;
use zero_comm::{Pending, Shard};
use zero_device::{Buffer, Codec, DType, DecodeJob, EncodeJob};

use super::{Partition, describe};
use crate::error::{Error, Result, warn};
use crate::param::ParamId;

/// How parameters that are stored unencoded travel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Transit {
    Exact,
    /// Quantised, if the config says so.
    Configured,
}

impl Partition {
    /// This rank's slice of the flattened parameter: `ceil(numel / ranks)` elements, padded with zeros. That of an
    /// [encoded](crate::Encoding) one is the bytes of `ceil(blocks / ranks)` blocks.
    ///
    /// # Errors
    /// If the id is unknown, another pipeline stage holds the parameter, or the shard is offloaded.
    pub fn ds_tensor(&self, id: ParamId) -> Result<&Buffer> {
        let offloaded = || Error::Offloaded { param: self.specs[id.0].name().to_owned() };
        Ok(self.held(id)?.weight.shard().ok_or_else(offloaded)?.buffer())
    }

    /// Collective: starts gathering `ids` in one collective, whatever their dtypes and encodings.
    ///
    /// The result has one flat buffer for each parameter, in that parameter's own dtype. Dropping a buffer
    /// releases it to the pool. Wait for the handle, or drop it, before the next step.
    ///
    /// Under `zero_quantized_weights` the values are rounded; [`gathered`](Self::gathered) gives the exact ones. Under
    /// `zero_hpz_partition_size`, those gathered since they last changed come from nearby ranks, in a collective of
    /// their own, and all ranks must wait for the same handles at the same points.
    ///
    /// # Errors
    /// If an id is unknown, another pipeline stage holds the parameter, or the job has failed.
    #[doc(alias = "_allgather_params_coalesced")]
    pub fn allgather_params_coalesced(&self, ids: &[ParamId]) -> Result<Pending<Vec<Buffer>>> {
        ids.iter().try_for_each(|&id| self.held(id).map(drop))?;
        let pending = match &self.secondary {
            Some(secondary) => self.gather_nearby(secondary, ids)?,
            None => self.gather_shards(ids, Transit::Configured)?,
        };
        Ok(self.decoding(pending, ids, Transit::Configured))
    }

    /// Collective: as [`allgather_params_coalesced`](Self::allgather_params_coalesced), but each parameter comes as it
    /// is stored, for kernels that compute on codes. An encoded one is u8: the blocks of its
    /// [`codec`](crate::ParamSpec::codec), and then fewer blocks of padding than there are ranks.
    ///
    /// ```
    /// # use zero_partition::{Config, DType, Encoding, Error, Init, Job, ParamId, ParamSpec, Setup};
    /// # let (comm, config) = (Job::new().join()?, Config::default());
    /// let spec = ParamSpec::new("w", [2, 64], DType::BF16).init(Init::Constant(-3.0)).frozen().encoded(Encoding::NF4);
    /// let codec = spec.codec().unwrap();
    /// let partition = Setup::new(&comm, &config).partition(vec![spec])?;
    /// let blocks = partition.allgather_encoded(&[ParamId::new(0)])?.wait()?[0].to_vec::<u8>()?;
    /// assert_eq!((codec.code_at(&blocks, 100), codec.scale(&blocks, 1)), (0, 3.0));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// As for `allgather_params_coalesced`.
    pub fn allgather_encoded(&self, ids: &[ParamId]) -> Result<Pending<Vec<Buffer>>> {
        self.gather_shards(ids, Transit::Exact)
    }

    /// Collective: a gather that ZeRO++ leaves alone, for values that will be read or edited.
    pub(crate) fn gather_exact(&self, ids: &[ParamId]) -> Result<Pending<Vec<Buffer>>> {
        Ok(self.decoding(self.gather_shards(ids, Transit::Exact)?, ids, Transit::Exact))
    }

    fn codec_in_transit(&self, id: ParamId, transit: Transit) -> Option<Codec> {
        let codec = self.specs[id.0].codec_in_transit(&self.config, self.topology.shards.size());
        codec.filter(|_| transit == Transit::Configured)
    }

    /// Starts the collective, whose results are still as they travelled.
    fn gather_shards(&self, ids: &[ParamId], transit: Transit) -> Result<Pending<Vec<Buffer>>> {
        let weights = ids.iter().map(|&id| Ok(&self.held(id)?.weight)).collect::<Result<Vec<_>>>()?;
        let (device, ranks) = (self.device(), self.topology.shards.size());
        if self.storage.offloads() {
            self.read_ahead(ids.iter().copied())?;
        }
        let mut fetched = Vec::new();
        for (weight, id) in weights.iter().zip(ids).filter(|(weight, _)| weight.shard().is_none()) {
            fetched.push(Shard::new(weight.copy(&self.storage)?, self.specs[id.0].padded(ranks).1));
        }
        let mut fetched = fetched.iter();
        let mut shards: Vec<_> =
            weights.iter().filter_map(|weight| weight.shard().or_else(|| fetched.next())).collect();

        let mut quantised = Vec::new();
        for (at, &id) in ids.iter().enumerate() {
            if let Some(codec) = self.codec_in_transit(id, transit) {
                quantised.push((
                    at,
                    codec,
                    device.scratch(DType::U8, codec.bytes(shards[at].buffer().len()))?,
                ));
            }
        }
        let jobs = quantised
            .iter_mut()
            .map(|(at, codec, to)| EncodeJob::new(*codec, shards[*at].buffer().view(), to.view_mut()));
        device.encode(jobs.collect())?;
        let whole = |(at, _, blocks): (usize, Codec, Buffer)| {
            let len = blocks.len() * ranks;
            (at, Shard::new(blocks, len))
        };
        let quantised: Vec<_> = quantised.into_iter().map(whole).collect();
        quantised.iter().for_each(|(at, shard)| shards[*at] = shard);
        Ok(self.topology.shards.all_gather(describe(&self.specs, ids), &shards)?)
    }

    /// Has the wait for a gather of `ids` decode those that are blocks.
    fn decoding(
        &self,
        pending: Pending<Vec<Buffer>>,
        ids: &[ParamId],
        transit: Transit,
    ) -> Pending<Vec<Buffer>> {
        let encoded = ids.iter().enumerate().filter_map(|(at, &id)| {
            let spec = &self.specs[id.0];
            Some((at, spec.codec().or(self.codec_in_transit(id, transit))?, spec.dtype(), spec.numel()))
        });
        let (encoded, device): (Vec<_>, _) = (encoded.collect(), self.device().clone());
        if encoded.is_empty() {
            return pending;
        }
        pending.and_then(move |mut wholes| {
            let _span = tracing::debug_span!("dequantise").entered();
            let outputs = encoded.iter().map(|&(_, _, dtype, numel)| device.scratch(dtype, numel));
            let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
            let jobs = encoded.iter().zip(&mut outputs).map(|(&(at, codec, _, numel), to)| {
                DecodeJob::new(codec, wholes[at].view().range(0..codec.bytes(numel)), to.view_mut())
            });
            device.decode(jobs.collect())?;
            encoded.iter().zip(outputs).for_each(|(&(at, ..), output)| wholes[at] = output);
            Ok(wholes)
        })
    }

    /// The values in a copy of this rank's shard. Those of an encoded parameter are decoded, and have no padding: they
    /// are its [`value_range`](crate::ParamSpec::value_range).
    pub(super) fn decode_shard(&self, id: ParamId, shard: Buffer) -> Result<Buffer> {
        let (spec, shards, bytes) = (&self.specs[id.0], &self.topology.shards, self.range(id));
        let Some(codec) = spec.codec() else { return Ok(shard) };
        let mut values =
            self.device().zeros(spec.dtype(), spec.value_range(shards.size(), shards.rank()).len())?;
        let (codec, from) =
            (codec.skip(bytes.start / codec.block_bytes()), shard.view().range(0..bytes.len()));
        self.device().decode(vec![DecodeJob::new(codec, from, values.view_mut())])?;
        Ok(values)
    }

    /// Says once, on the first rank, which of ZeRO++'s lossy keys are on.
    pub(super) fn announce_lossy_keys(&self) {
        let zero = self.config.zero();
        let keys = [
            (zero.quantized_weights(), "zero_quantized_weights", "ranks gather weights as int8"),
            (
                zero.quantized_nontrainable_weights(),
                "zero_quantized_nontrainable_weights",
                "frozen weights are stored as int8",
            ),
        ];
        for (_, key, effect) in keys.into_iter().filter(|key| key.0 && self.topology.world.rank() == 0) {
            warn(&match (zero.stage(), self.topology.shards.size()) {
                (3, 1) if key == "zero_quantized_weights" => {
                    format!("`{key}` has no effect: one rank holds each weight whole")
                }
                (3, _) => format!("`{key}` is lossy: {effect}, except for the small ones that stay gathered"),
                (stage, _) => {
                    format!("`{key}` has no effect: at ZeRO stage {stage} all weights stay gathered")
                }
            });
        }
    }

    pub(crate) fn offloads(&self) -> bool {
        self.storage.offloads()
    }

    /// Starts fetching offloaded shards that will soon be gathered.
    pub(crate) fn read_ahead(&self, ids: impl Iterator<Item = ParamId>) -> Result<()> {
        let mut from_shards = ids.filter(|&id| !self.is_nearby(id));
        from_shards.try_for_each(|id| self.held(id)?.weight.read_ahead(&self.storage))
    }
}
