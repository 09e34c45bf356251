//! Whole parameters to read or edit.

use zero_comm::Call;
use zero_device::Buffer;

use super::edits::{Edit, digest, editor, effective};
use super::{Content, Partition};
use crate::agreement::share;
use crate::error::{Error, Result};
use crate::param::ParamId;

/// Whole parameters in host memory. Edits go back to the shards on [`commit`](Self::commit), or on drop, and both
/// are collective over the ranks that gathered.
///
/// An edit made on one rank applies everywhere, as under DeepSpeed's `modifier_rank`. Several ranks may make the same
/// edit; different ones are refused. The master weights of an edited parameter restart from the edited values. Another
/// pipeline stage that holds the parameter too takes the edit at the next batch or step.
///
/// ```
/// # use zero_partition::{Config, DType, Error, Job, ParamId, ParamSpec, Setup};
/// # let config = Config::default();
/// let shards = Job::new().threads(2, |comm| {
///     let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [4], DType::F32)])?;
///     let id = ParamId::new(0);
///     let mut gathered = partition.gathered(&[id])?;
///     if comm.rank() == 0 {
///         gathered.get_mut(id).unwrap().as_mut_slice::<f32>()?[3] = 7.0;
///     }
///     gathered.commit()?;
///     Ok::<_, Error>(partition.ds_tensor(id)?.to_vec::<f32>()?)
/// })?;
/// assert_eq!(shards, [[0.0, 0.0], [0.0, 7.0]]);
/// # Ok::<(), Error>(())
/// ```
///
/// No step can come between the gather and the write-back:
///
/// ```compile_fail,E0499
/// # fn edit(partition: &mut zero_partition::Partition) -> zero_partition::Result<()> {
/// let gathered = partition.gathered(&[])?;
/// partition.step()?;
/// gathered.commit()
/// # }
/// ```
#[derive(Debug)]
pub struct Gathered<'a> {
    partition: &'a mut Partition,
    params: Vec<Whole>,
    committed: bool,
}

#[derive(Debug)]
struct Whole {
    id: ParamId,
    values: Buffer,
    /// The digest of the values as gathered, once they have been lent for editing.
    original: Option<u64>,
}

impl Partition {
    /// Collective: gathers `ids` to read or edit.
    ///
    /// # Errors
    /// As for [`allgather_params_coalesced`](Self::allgather_params_coalesced).
    #[doc(alias = "GatheredParameters", alias = "summon_full_params")]
    pub fn gathered(&mut self, ids: &[ParamId]) -> Result<Gathered<'_>> {
        let buffers = self.gather_exact(ids)?.wait()?;
        let whole = |(&id, full)| Ok(Whole { id, values: self.device().download(full)?, original: None });
        let params = ids.iter().zip(buffers).map(whole).collect::<Result<_>>()?;
        Ok(Gathered { params, partition: self, committed: false })
    }

    /// Collective over the stage: each of its ranks' edits, by position among `params`.
    fn compare_edits(&mut self, params: &[Whole]) -> Result<Vec<Vec<(usize, Edit)>>> {
        let lent = params.iter().enumerate().filter_map(|(at, whole)| Some((at, whole, whole.original?)));
        let mine = lent.map(|(at, Whole { id, values, .. }, original)| {
            let spec = &self.specs[id.0];
            if (values.dtype(), values.len()) != (spec.dtype(), spec.numel()) || !values.is_on_host() {
                return Err(spec
                    .error("was replaced by a buffer of another dtype, length or device; edit it in place"));
            }
            self.check_editable(*id)?;
            let digest = digest(values);
            Ok((at, Edit { digest, changed: digest != original }))
        });
        let mine = mine.collect::<Result<Vec<_>>>();
        // One rank may hold the weights for any time, as to write them to a file.
        let call = || Call::new("commit gathered parameters").patient();
        let copy = share(&self.topology.shards, call(), &mine.as_ref().map_err(Error::to_string).cloned())?;
        let all = share(&self.topology.replicas, call(), &copy)?.concat();
        mine?;
        let peer = |(rank, edits): (usize, Result<_, String>)| {
            edits.map_err(|cause| Error::Peer { rank, cause, bad_input: true })
        };
        self.ranks_of(self.topology.stage()).zip(all).map(peer).collect()
    }

    /// Collective over the stage.
    fn apply_edits(&mut self, params: &[Whole]) -> Result<()> {
        let (all, ranks) = (self.compare_edits(params)?, self.ranks_of(self.topology.stage()));
        let mut accepted = Vec::new();
        for (at, whole) in params.iter().enumerate() {
            let edits = ranks.clone().zip(&all).filter_map(|(rank, edits)| {
                edits.iter().find(|edit| edit.0 == at).map(|&(_, edit)| (rank, edit))
            });
            let (changed, editors) = (edits.clone().any(|(_, edit)| edit.changed), effective(edits));
            if let Some((root, digest)) = editor(&self.specs[whole.id.0], &editors)? {
                let takers = ranks.clone().filter(|rank| editors.binary_search(&(*rank, digest)).is_err());
                accepted.push((whole, root, Edit { digest, changed }, takers.collect::<Vec<_>>()));
            }
        }
        for (whole, root, edit, takers) in accepted {
            let spread = self.spread(whole.id, Content::Weights, Some(&whole.values), root, &takers);
            self.end_job_on_error(spread)?;
            self.note_stage_edit(whole.id, edit);
        }
        Ok(())
    }
}

impl Gathered<'_> {
    /// The flattened parameter, if it is one of those gathered.
    pub fn get(&self, id: ParamId) -> Option<&Buffer> {
        self.params.iter().find(|whole| whole.id == id).map(|whole| &whole.values)
    }

    /// The flattened parameter to edit, if it is one of those gathered.
    pub fn get_mut(&mut self, id: ParamId) -> Option<&mut Buffer> {
        let Whole { values, original, .. } = self.params.iter_mut().find(|whole| whole.id == id)?;
        original.get_or_insert_with(|| digest(values));
        Some(values)
    }

    /// Collective: writes the edits back. Dropping does so too, but can report a failure only by ending the job.
    ///
    /// # Errors
    /// On every rank, with nothing changed: if two ranks edited a parameter differently, a buffer was replaced by one
    /// of another kind, or another gather of an edited parameter is in flight.
    pub fn commit(mut self) -> Result<()> {
        self.committed = true;
        self.partition.apply_edits(&self.params)
    }
}

impl Drop for Gathered<'_> {
    fn drop(&mut self) {
        // A rank that panics ends the job, and must not wait for the others first.
        if !self.committed
            && !std::thread::panicking()
            && let Err(error) = self.partition.apply_edits(&self.params)
        {
            self.partition.topology.world.abort(error);
        }
    }
}
