//! How an edit reaches every copy of a parameter: all its shards, its replicas, and the stages that it is tied across.
//!
//! Ranks first compare digests of what they were given, so that a conflict is refused before anything is written.
//!
//! [`Gathered`](super::Gathered) involves one pipeline stage only, so its edit of a weight that another stage holds
//! too is a *tied edit* until all stages next meet, at a batch or a step.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zero_comm::{Call, Message, shard_range};
use zero_device::{Buffer, CopyJob, View};

use super::{Content, Held, Partition};
use crate::agreement::share;
use crate::error::{Error, Result};
use crate::param::{ParamId, ParamSpec};
use crate::storage::{Access, Row};

/// What the caller has changed since an engine last looked.
#[derive(Default)]
pub(crate) struct Changes {
    /// Those whose gathered copies are out of date: edited, frozen or unfrozen.
    pub params: BTreeSet<ParamId>,
    pub unfroze: bool,
    pub discarded: bool,
}

/// What a rank did to a parameter that it took for editing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Edit {
    pub digest: u64,
    /// Whether the values differ from those that it took.
    pub changed: bool,
}

/// The ranks and digests of those `edits` that count: one that left the values alone yields to any that changed them.
pub(super) fn effective(edits: impl Iterator<Item = (usize, Edit)> + Clone) -> Vec<(usize, u64)> {
    let any_changed = edits.clone().any(|(_, edit)| edit.changed);
    edits.filter(|(_, edit)| edit.changed == any_changed).map(|(rank, edit)| (rank, edit.digest)).collect()
}

/// Of a buffer in host memory.
pub(super) fn digest(values: &Buffer) -> u64 {
    values.host().map_or(0, |values| xxh3_64(values.bytes()))
}

/// The first of `editors`, each a rank and the digest of its values, if they all have the same.
pub(super) fn editor(spec: &ParamSpec, editors: &[(usize, u64)]) -> Result<Option<(usize, u64)>> {
    match editors.iter().find(|other| other.1 != editors[0].1) {
        Some((other, _)) => Err(spec.error(format!(
            "was given different values by ranks {} and {other}; edit it on one rank, or alike on all that do",
            editors[0].0
        ))),
        None => Ok(editors.first().copied()),
    }
}

impl Partition {
    pub(crate) fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    /// Outdates the parameter's gathered copies, and the tapes that were made with them.
    pub(super) fn note_change(&mut self, id: ParamId) {
        self.edits += 1;
        self.secondary.iter_mut().for_each(|secondary| secondary.note_change(id));
        self.changes.params.insert(id);
    }

    /// Follows a write that reached every stage.
    pub(super) fn note_write(&mut self, id: ParamId, content: Content) {
        if matches!(content, Content::Weights | Content::Master) {
            self.note_change(id);
            self.tied_edits.remove(&id);
        }
    }

    /// Follows an edit of the weights on this stage alone.
    pub(super) fn note_stage_edit(&mut self, id: ParamId, mut edit: Edit) {
        self.note_change(id);
        if self.is_tied(id) {
            edit.changed |= self.tied_edits.get(&id).is_some_and(|pending| pending.changed);
            self.tied_edits.insert(id, edit);
        }
    }

    /// Whether several stages hold the parameter.
    pub(super) fn is_tied(&self, id: ParamId) -> bool {
        self.sites[id.0].iter().any(|site| site.stage != self.homes[id.0])
    }

    pub(super) fn ranks_of(&self, stage: usize) -> Range<usize> {
        stage * self.topology.stage_ranks()..(stage + 1) * self.topology.stage_ranks()
    }

    fn stages_of(&self, id: ParamId) -> BTreeSet<usize> {
        self.sites[id.0].iter().map(|site| site.stage).collect()
    }

    /// The ranks that hold a shard of the parameter.
    pub(super) fn holders(&self, id: ParamId) -> impl Iterator<Item = usize> {
        self.stages_of(id).into_iter().flat_map(|stage| self.ranks_of(stage))
    }

    /// Fails if this rank cannot write the parameter's weights now.
    pub(super) fn check_editable(&mut self, id: ParamId) -> Result<()> {
        self.specs[id.0].check_editable()?;
        self.held[id.0].as_mut().map_or(Ok(()), |held| held.weight.reclaim())
    }

    /// Has `root` send each of `takers` its shard of `whole`. Any other holder takes its shard from its own `whole`.
    pub(super) fn spread(
        &mut self,
        id: ParamId,
        content: Content,
        whole: Option<&Buffer>,
        root: usize,
        takers: &[usize],
    ) -> Result<()> {
        let (world, spec, shards) =
            (self.topology.world.clone(), &self.specs[id.0], self.topology.shards.size());
        let call = Call::new(format!("the edit of `{}`", spec.name())).about(content);
        if takers.contains(&world.rank()) {
            let message = world.send_receive(Vec::new(), vec![(root, call)])?.wait()?.remove(0);
            return self.store(id, content, message.buffers[0].view());
        }
        let Some(whole) = whole else { return Ok(()) };
        // One copy of the parameter at a time, however many replicas there are.
        for takers in takers.chunks(shards).filter(|_| world.rank() == root) {
            let send = |&taker: &usize| {
                let shard = whole.view().range(shard_range(spec.numel(), shards, taker % shards));
                Ok((
                    taker,
                    call.clone(),
                    Message { header: Vec::new(), buffers: vec![self.copy_to_device(shard)?] },
                ))
            };
            world.send_receive(takers.iter().map(send).collect::<Result<_>>()?, Vec::new())?.wait()?;
        }
        if self.held[id.0].is_some() {
            self.store(id, content, whole.view().range(self.range(id)))
        } else {
            Ok(())
        }
    }

    /// Overwrites this rank's shard, without its padding. Weights and master weights are written together.
    pub(super) fn store(&mut self, id: ParamId, content: Content, values: View<'_>) -> Result<()> {
        let state = if let Content::State(name) = content { self.state_index(id, name)? } else { 0 };
        let Held { weight, training, fingerprint } =
            self.held[id.0].as_mut().ok_or(Error::UnknownParam(id))?;
        let arrays = match content {
            Content::Weights | Content::Master => {
                fingerprint.set(None);
                self.from_source[id.0] = false;
                [Some(weight), training.as_mut().and_then(|training| training.master.as_mut())]
            }
            Content::State(_) => [training.as_mut().map(|training| &mut training.state[state]), None],
            Content::Gradient => {
                let sums = self.gradients.sums();
                sums.used[id.0] = true;
                [sums.totals_mut().nth(id.0).flatten(), None]
            }
        };
        let row = Row {
            tag: (),
            len: values.len(),
            arrays: arrays.into_iter().flatten().map(Access::Write).collect(),
        };
        let on_host = self.storage.device.is_host() || values.host().is_ok();
        let worker = if on_host { &self.storage.host } else { &self.storage.device };
        self.storage.stream(worker, vec![row], |pieces| {
            let copies = pieces.into_iter().flat_map(|piece| {
                let start = piece.start;
                piece
                    .outputs
                    .into_iter()
                    .map(move |to| CopyJob { from: values.range(start..start + to.len()), to })
            });
            Ok(worker.copy(copies.collect())?)
        })
    }

    pub(super) fn has_tied_edits(&self) -> bool {
        !self.tied_edits.is_empty()
    }

    /// Collective: the stages that have made each tied edit, which must be the same on them all.
    fn find_tied_edits(&self) -> Result<BTreeMap<ParamId, Vec<usize>>> {
        if !(0..self.specs.len()).any(|id| self.is_tied(ParamId(id))) {
            return Ok(BTreeMap::new());
        }
        let speaks = self.topology.world.rank() == self.ranks_of(self.topology.stage()).start;
        let mine: Vec<_> =
            self.tied_edits.iter().filter(|_| speaks).map(|(id, edit)| (id.0, *edit)).collect();
        let mut editors = BTreeMap::<usize, Vec<_>>::new();
        for (rank, edits) in
            share(&self.topology.world, "compare edits of tied weights", &mine)?.into_iter().enumerate()
        {
            edits.into_iter().for_each(|(id, edit)| editors.entry(id).or_default().push((rank, edit)));
        }
        let stages = |(id, edits): (usize, Vec<(usize, Edit)>)| {
            let editors = effective(edits.into_iter());
            editor(&self.specs[id], &editors)?;
            Ok((ParamId(id), editors.iter().map(|editor| editor.0 / self.topology.stage_ranks()).collect()))
        };
        editors.into_iter().map(stages).collect()
    }

    /// Collective: fails if the first stage that holds a tied weight, which is the one that saves it, lacks an edit.
    pub(super) fn check_tied_edits(&self) -> Result<()> {
        match self.find_tied_edits()?.into_iter().find(|(id, stages)| !stages.contains(&self.homes[id.0])) {
            Some((id, stages)) => Err(self.specs[id.0].error(format!(
                "was edited on stage {}, and stage {} takes that edit only at the next batch or step; \
                 to read or save it at once, edit it with `Partition::write`",
                stages[0], self.homes[id.0]
            ))),
            None => Ok(()),
        }
    }

    /// Collective: gives each tied edit to the stages that lack it.
    pub(crate) fn share_tied_edits(&mut self) -> Result<()> {
        for (id, editors) in self.find_tied_edits()? {
            let shared = self.share_tied_edit(id, &editors);
            self.end_job_on_error(shared)?;
            self.tied_edits.remove(&id);
        }
        Ok(())
    }

    fn share_tied_edit(&mut self, id: ParamId, editors: &[usize]) -> Result<()> {
        let (topology, stage) = (self.topology.clone(), self.topology.stage());
        let call = Call::new(format!("the edit of `{}`", self.specs[id.0].name()));
        let takers: Vec<_> =
            self.stages_of(id).into_iter().filter(|stage| !editors.contains(stage)).collect();
        if takers.contains(&stage) {
            let receives = vec![(topology.rank_at(editors[0]), call)];
            let message = topology.world.send_receive(Vec::new(), receives)?.wait()?.remove(0);
            self.store(id, Content::Weights, message.buffers[0].view())?;
            self.note_change(id);
        } else if stage == editors[0] {
            for taker in takers {
                let message =
                    Message { header: Vec::new(), buffers: vec![self.read_shard(id, Content::Weights)?] };
                topology
                    .world
                    .send_receive(vec![(topology.rank_at(taker), call.clone(), message)], Vec::new())?
                    .wait()?;
            }
        }
        Ok(())
    }
}
