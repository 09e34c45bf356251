//! Whole parameters to read or edit.

use std::iter::repeat;

use zero_device::{Buffer, CopyJob};

use super::{Held, Partition};
use crate::error::{Error, Result};
use crate::param::ParamId;
use crate::storage::{Access, Row};

/// Whole parameters in host memory. Edits go back to the shards on [`commit`](Self::commit), or on drop.
///
/// Each rank keeps its own range of its own copy, so all must make the same edits. The master weights of an
/// edited parameter restart from the edited values.
///
/// ```
/// # use zero_partition::{Config, DType, Error, Job, ParamId, ParamSpec, Setup};
/// # let (comm, config) = (Job::new().join()?, Config::default());
/// let mut partition = Setup::new(&comm, &config).partition(vec![ParamSpec::new("w", [3], DType::F32)])?;
/// let id = ParamId::new(0);
/// let mut gathered = partition.gathered(&[id])?;
/// gathered.get_mut(id).unwrap().as_mut_slice::<f32>()?[1] = 7.0;
/// gathered.commit()?;
/// assert_eq!(partition.ds_tensor(id)?.as_slice::<f32>()?, [0.0, 7.0, 0.0]);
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
    /// Each with whether it was edited.
    params: Vec<(ParamId, Buffer, bool)>,
}

impl Partition {
    /// Collective: gathers `ids` to read or edit.
    ///
    /// # Errors
    /// As for [`allgather_params_coalesced`](Self::allgather_params_coalesced).
    pub fn gathered(&mut self, ids: &[ParamId]) -> Result<Gathered<'_>> {
        let buffers = self.allgather_params_coalesced(ids)?.wait()?;
        let params =
            ids.iter().zip(buffers).map(|(&id, full)| Ok((id, self.device().download(full)?, false)));
        Ok(Gathered { params: params.collect::<Result<_>>()?, partition: self })
    }

    pub(super) fn overwrite(&mut self, id: ParamId, full: Buffer) -> Result<()> {
        let (spec, range) = (&self.specs[id.0], self.range(id));
        if (full.dtype(), full.len()) != (spec.dtype(), spec.numel()) {
            return Err(spec.error("was replaced by a buffer of another dtype or length; edit it in place"));
        }
        let Some(Held { weight, training, fingerprint }) = &mut self.held[id.0] else {
            return Err(Error::UnknownParam(id));
        };
        fingerprint.set(None);
        self.edits += 1;
        self.from_source[id.0] = false;
        let master = training.as_mut().and_then(|training| training.master.as_mut());
        let row = Row {
            tag: (),
            len: range.len(),
            arrays: [weight].into_iter().chain(master).map(Access::Write).collect(),
        };
        self.storage.stream(&self.storage.host, vec![row], |pieces| {
            let outputs = pieces
                .into_iter()
                .flat_map(|piece| piece.outputs.into_iter().zip(repeat(range.start + piece.start)));
            let copies =
                outputs.map(|(to, start)| CopyJob { from: full.view().range(start..start + to.len()), to });
            Ok(self.storage.host.copy(copies.collect())?)
        })
    }
}

impl Gathered<'_> {
    /// The flattened parameter, if it is one of those gathered.
    pub fn get(&self, id: ParamId) -> Option<&Buffer> {
        self.params.iter().find(|param| param.0 == id).map(|param| &param.1)
    }

    /// The flattened parameter to edit, if it is one of those gathered.
    pub fn get_mut(&mut self, id: ParamId) -> Option<&mut Buffer> {
        let (_, full, edited) = self.params.iter_mut().find(|param| param.0 == id)?;
        *edited = true;
        Some(full)
    }

    /// Writes the edits back. Dropping does so too, but can report a failure only by ending the job.
    ///
    /// # Errors
    /// If a buffer was replaced by one of another kind, or another gather of the parameter is in flight.
    pub fn commit(mut self) -> Result<()> {
        self.write_back()
    }

    fn write_back(&mut self) -> Result<()> {
        let mut edited = self.params.drain(..).filter(|param| param.2);
        edited.try_for_each(|(id, full, _)| self.partition.overwrite(id, full))
    }
}

impl Drop for Gathered<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.write_back() {
            self.partition.topology.world.abort(error);
        }
    }
}
