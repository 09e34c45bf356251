//! Where each parameter's elements lie in the ranks' files.
//!
//! DeepSpeed flattens each group of parameters into one array for the master weights, and one for each of the
//! optimizer's fields. ZeRO-1 and 2 join whole parameters and then cut the array into one part for each rank.
//! ZeRO-3 cuts each parameter first, and each rank joins its own shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zero_device::SliceMut;

use super::archive::{Archive, Span, shape};
use super::folder::Tag;
use super::pickle::Object;
use super::refusal;
use crate::checkpoint::manifest::{MASTER, WEIGHT};
use crate::error::{Error, Result};
use crate::param::ParamSpec;

/// The fields of Adam, Lion and SGD, and the one that AMSGrad adds.
const FIELDS: [&str; 4] = ["exp_avg", "exp_avg_sq", "momentum_buffer", "max_exp_avg_sq"];

/// Arrays by field, each with one span for each rank.
type Arrays = BTreeMap<&'static str, Vec<Span>>;

/// A saved parameter or buffer.
#[derive(Clone, Debug)]
pub(super) struct Saved {
    pub(super) spec: ParamSpec,
    /// The number of its flat group, if it trains.
    pub(super) group: Option<usize>,
    pub(super) is_buffer: bool,
    arrays: Arc<Arrays>,
    /// Of its first element: in the joined spans, or in each span if it has a `shard`.
    offset: usize,
    /// Its elements on each rank, under ZeRO-3.
    shard: Option<usize>,
}

impl Saved {
    /// The optimizer's fields.
    pub(super) fn state(&self) -> Vec<&'static str> {
        self.arrays.keys().copied().filter(|field| FIELDS.contains(field)).collect()
    }

    pub(super) fn weights(&self, start: usize, out: SliceMut<'_>) -> anyhow::Result<()> {
        self.read(if self.spec.is_trainable() { MASTER } else { WEIGHT }, start, out)
    }

    /// A field that the optimizer has not made yet is zero.
    pub(super) fn read(&self, field: &str, start: usize, mut out: SliceMut<'_>) -> anyhow::Result<()> {
        anyhow::ensure!(
            start + out.len() <= self.spec.numel(),
            "the range asked for is outside the parameter"
        );
        let mut skipped = start + if self.shard.is_some() { 0 } else { self.offset };
        for span in self.arrays.get(field).into_iter().flatten() {
            let (first, len) = self.shard.map_or((0, span.len), |shard| (self.offset, shard));
            let taken = len.saturating_sub(skipped).min(out.len());
            if taken > 0 {
                let piece;
                (piece, out) = out.split_at(taken);
                span.read(first + skipped, piece)?;
            }
            skipped = skipped.saturating_sub(len);
        }
        out.bytes().fill(0);
        Ok(())
    }
}

/// What one rank's optimizer saved.
pub(super) struct Shard<'a> {
    file: &'a Archive,
    /// The state of DeepSpeed's wrapper.
    pub(super) zero: Object<'a>,
    /// The state of the optimizer inside it.
    pub(super) base: Object<'a>,
    pub(super) is_stage_3: bool,
}

impl<'a> Shard<'a> {
    pub(super) fn new(file: &'a Archive) -> Result<Self> {
        let zero = file.expect(file.root().get("optimizer_state_dict"), "optimizer")?;
        let base = zero.get("base_optimizer_state").or(zero.get("optimizer_state_dict"));
        let base = file.expect(base, "optimizer's state")?;
        Ok(Self { file, zero, base, is_stage_3: zero.get("fp32_flat_groups").is_some() })
    }

    pub(super) fn ranks(&self) -> Result<usize> {
        let count = self.zero.get("partition_count").map(|count| count.items().next().unwrap_or(count));
        self.file.expect(count.and_then(Object::count).filter(|&ranks| ranks > 0), "`partition_count`")
    }

    /// Each flat group's state. An elastic checkpoint has them in a plain list.
    fn states(&self) -> BTreeMap<usize, Object<'a>> {
        let numbered = self.base.get("state").into_iter().flat_map(Object::entries);
        let numbered = numbered.filter_map(|(number, state)| Some((number.count()?, state)));
        numbered.chain(self.base.items().enumerate()).collect()
    }

    /// The updates that the optimizer has counted, if it counts them.
    pub(super) fn count(&self) -> Option<u64> {
        let of_group = || self.base.get("param_groups")?.items().next()?.get("step");
        let step = self.states().values().find_map(|state| state.get("step")).or_else(of_group);
        self.file.count(step.or(self.zero.get("base_optimizer_state_step"))?)
    }

    /// Adds this rank's span to each array of each flat group.
    fn extend(&self, groups: &mut [Arrays]) -> Result<()> {
        let key = if self.is_stage_3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
        let masters = self.zero.get(key).map(Object::items).filter(|masters| masters.len() == groups.len());
        let (masters, states) = (self.file.expect(masters, format_args!("`{key}`"))?, self.states());
        for (number, (arrays, master)) in groups.iter_mut().zip(masters).enumerate() {
            let state =
                FIELDS.into_iter().filter_map(|field| Some((field, states.get(&number)?.get(field)?)));
            for (field, tensor) in state.chain([(MASTER, master)]) {
                let (span, _) = self.file.expect(self.file.tensor(tensor), format_args!("`{field}`"))?;
                arrays.entry(field).or_default().push(span);
            }
        }
        Ok(())
    }
}

/// Everything in a checkpoint that has values, and the files that it is in.
#[derive(Debug, Default)]
pub(super) struct Layout {
    pub(super) saved: BTreeMap<String, Saved>,
    /// The further names of tied weights, each with the name under which it is saved.
    pub(super) aliases: BTreeMap<String, String>,
    pub(super) files: Vec<PathBuf>,
}

impl Layout {
    /// `model` and `first` are rank 0's. The other ranks' files are read one at a time.
    pub(super) fn read(tag: &Tag, model: &Archive, first: &Shard<'_>) -> Result<Self> {
        let mut this = Self::default();
        this.read_trainable(tag, model, first)?;
        this.read_frozen(tag, model, first)?;
        for (alias, name) in model.root().get("shared_params").into_iter().flat_map(Object::named) {
            let name = name.text().filter(|name| name.len() <= 1024);
            this.aliases.insert(alias.to_owned(), model.expect(name, "`shared_params`")?.to_owned());
        }
        this.read_rest(model)?;
        Ok(this)
    }

    fn add(&mut self, file: &Archive, saved: Saved) -> Result<()> {
        let name = saved.spec.name().to_owned();
        let is_new = self.saved.insert(name.clone(), saved).is_none();
        file.expect(is_new.then_some(()), format_args!("entry for `{name}`"))
    }

    fn read_trainable(&mut self, tag: &Tag, model: &Archive, first: &Shard<'_>) -> Result<()> {
        let shapes = model.root().get("param_shapes").map(Object::items);
        let shapes =
            model.expect(shapes.filter(|shapes| (1..1 << 16).contains(&shapes.len())), "`param_shapes`")?;
        let (ranks, mut groups) = (first.ranks()?, vec![Arrays::new(); shapes.len()]);
        for rank in 0..ranks {
            let path = tag.optimizer_file(rank)?;
            let file = Archive::open(&path)?;
            let shard = Shard::new(&file)?;
            if (shard.ranks()?, shard.count(), shard.is_stage_3) != (ranks, first.count(), first.is_stage_3) {
                return Err(refusal(
                    &path,
                    "it is from another step or run than rank 0's; use the files of one save",
                ));
            }
            shard.extend(&mut groups)?;
            self.files.push(path);
        }

        let mut paddings = first.zero.get("param_alignment_paddings").into_iter().flat_map(Object::items);
        for (number, (shapes, arrays)) in shapes.zip(groups).enumerate() {
            let (arrays, mut paddings) =
                (Arc::new(arrays), paddings.next().into_iter().flat_map(Object::items));
            let (mut offset, mut end) = (0usize, 0);
            for (name, dimensions) in shapes.named() {
                let (dimensions, numel) =
                    model.expect(sized(dimensions), format_args!("shape of `{name}`"))?;
                let spec = ParamSpec::new(name, dimensions, arrays[MASTER][0].dtype);
                let (shard, arrays) = (first.is_stage_3.then(|| numel.div_ceil(ranks)), arrays.clone());
                self.add(
                    model,
                    Saved { spec, group: Some(number), is_buffer: false, arrays, offset, shard },
                )?;
                end = offset.saturating_add(shard.unwrap_or(numel));
                offset = end.saturating_add(paddings.next().and_then(Object::count).unwrap_or(0));
            }
            let fits = |spans: &Vec<Span>| match first.is_stage_3 {
                true => spans.iter().all(|span| span.len == end),
                // The whole is padded so that each rank's part has an even length.
                false => {
                    (end..offset.saturating_add(2 * ranks)).contains(&spans.iter().map(|span| span.len).sum())
                }
            };
            if let Some((field, _)) = arrays.iter().find(|(_, spans)| spans.len() != ranks || !fits(spans)) {
                return Err(misfit(&tag.path, format!("`{field}` of group {number}")));
            }
        }
        Ok(())
    }

    /// ZeRO-2 and 3 list the frozen parameters, unless they were told to leave them out.
    fn read_frozen(&mut self, tag: &Tag, model: &Archive, first: &Shard<'_>) -> Result<()> {
        let shapes = model.root().get("frozen_param_shapes").into_iter().flat_map(Object::named);
        let mut frozen: BTreeMap<_, _> = shapes.map(|(name, shape)| (name, (shape, Vec::new()))).collect();
        let parts = if first.is_stage_3 && !frozen.is_empty() { first.ranks()? } else { 1 };
        for rank in 0..parts {
            let path = tag.model_file(first.is_stage_3.then_some(rank))?;
            let file = Archive::open(&path)?;
            for (name, tensor) in
                file.root().get("frozen_param_fragments").into_iter().flat_map(Object::named)
            {
                let found = frozen.get_mut(name).zip(file.tensor(tensor));
                let ((_, spans), (span, _)) = file.expect(found, format_args!("`{name}`"))?;
                spans.push(span);
            }
            self.files.push(path);
        }
        for (name, (dimensions, spans)) in frozen {
            let (dimensions, numel) = model.expect(sized(dimensions), format_args!("shape of `{name}`"))?;
            if spans.len() != parts || spans.iter().any(|span| span.len != numel.div_ceil(parts)) {
                return Err(misfit(&tag.path, format!("`{name}`")));
            }
            self.add(model, constant(name, dimensions, spans, false))?;
        }
        Ok(())
    }

    /// The rest of the module's state: buffers, and ZeRO-1's frozen parameters. ZeRO-3 leaves empty tensors there.
    fn read_rest(&mut self, model: &Archive) -> Result<()> {
        let buffers = model.root().get("buffer_names").into_iter().flat_map(Object::items);
        let buffers: BTreeSet<_> = buffers.filter_map(Object::text).collect();
        for (name, tensor) in model.root().get("module").into_iter().flat_map(Object::named) {
            let is_known = self.saved.contains_key(name) || self.aliases.contains_key(name);
            if let Some((span, dimensions)) =
                model.tensor(tensor).filter(|(span, _)| span.len > 0 && !is_known)
            {
                self.add(model, constant(name, dimensions, vec![span], buffers.contains(name)))?;
            }
        }
        Ok(())
    }
}

fn constant(name: &str, dimensions: Vec<usize>, spans: Vec<Span>, is_buffer: bool) -> Saved {
    let spec = ParamSpec::new(name, dimensions, spans[0].dtype).frozen();
    Saved { spec, group: None, is_buffer, arrays: Arc::new([(WEIGHT, spans)].into()), offset: 0, shard: None }
}

/// A shape and its number of elements.
fn sized(object: Object<'_>) -> Option<(Vec<usize>, usize)> {
    let dimensions = shape(object)?;
    let numel = dimensions.iter().try_fold(1usize, |numel, &size| numel.checked_mul(size))?;
    Some((dimensions, numel))
}

fn misfit(folder: &Path, what: String) -> Error {
    let advice = "use the files of one save, made without NVMe offload";
    refusal(folder, format!("the ranks' parts of {what} do not add up to its size; {advice}"))
}
