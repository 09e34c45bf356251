//! One suite that every transport must pass, on any device and any number of ranks.
//!
//! Each rank works out every rank's inputs from the seed, so it knows the right answer without trusting the
//! transport under test.
//!
//! ```
//! use zero_comm::{Job, conformance};
//!
//! Job::new().threads(3, |comm| conformance::check(&comm, 7))?;
//! # Ok::<(), zero_comm::Error>(())
//! ```

mod sums;

use std::hash::Hash;

use fastrand::Rng;
use zero_device::{Buffer, CopyJob, DType, Device, SumJob};

use self::sums::{Kind, Sums};
use crate::{Call, Comm, Error, Message, Pending, Reduction, Result, Shard, shard_len, shard_range};

type Tensor = (DType, usize);
type Check = fn(&Trial<'_>) -> Result<()>;

const TRAINABLE: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
/// Past the size at which transports stop sending eagerly.
const LARGE: usize = 40_001;

/// Collective: runs every operation on `comm` and on groups split from it, with data made from `seed`.
///
/// # Errors
/// [`Error::WrongResult`] if a result differs from the right one in any bit, and as a collective does.
pub fn check(comm: &Comm, seed: u64) -> Result<()> {
    check_group(comm, seed)?;
    let (rank, size) = (comm.rank(), comm.size());
    let colourings: [fn(usize) -> usize; 3] = [|rank| rank % 2, |rank| rank / 2, |rank| rank.min(1)];
    for (index, colour) in colourings.into_iter().enumerate() {
        let trial = Trial { comm, name: "sub-groups", seed };
        let tensors = [(DType::BF16, 1001)];
        let outer = trial.start_gather(&trial.shards(&tensors, 0)?)?;
        let group = comm.split("conformance", colour(rank))?;
        let members: Vec<_> = (0..size).filter(|&other| colour(other) == colour(rank)).collect();
        trial.expect(members.len() == group.size() && members[group.rank()] == rank, "a place in a group")?;
        if group.size() < size {
            check_group(&group, seed ^ (1 + index + 8 * colour(rank)) as u64)?;
            exchanges(&Trial { comm: &group.split("nested", group.rank() % 2)?, ..trial })?;
        }
        trial.finish_gather(outer, &tensors, 0)?;
    }
    comm.barrier("end of the conformance suite")
}

fn check_group(comm: &Comm, seed: u64) -> Result<()> {
    let checks: [(&str, Check); 11] = [
        ("exchanges", exchanges),
        ("gathers", gathers),
        ("ordered reduction", ordered_reduction),
        ("local reduction", local_reduction),
        ("quantised reduction", quantized_reduction),
        ("all-reduce", all_reduce),
        ("broadcast", broadcast),
        ("all-to-all", all_to_all),
        ("messages", messages),
        ("operations in flight", in_flight),
        ("dropped handles", dropped_handles),
    ];
    checks.into_iter().try_for_each(|(name, check)| check(&Trial { comm, name, seed }))
}

fn exchanges(trial: &Trial<'_>) -> Result<()> {
    for scale in [0, 1, 9001] {
        let note = |rank: usize| trial.noise((DType::U8, (rank + 2) % 3 * scale), rank)?.to_vec::<u8>();
        let wanted = (0..trial.comm.size()).map(note).collect::<Result<Vec<_>, _>>()?;
        let found = trial.comm.exchange(trial.name, &wanted[trial.comm.rank()])?;
        trial.expect(found == wanted, "the ranks' bytes")?;
        let root = scale % trial.comm.size();
        let found = trial.comm.gather_bytes(trial.name, root, &wanted[trial.comm.rank()])?;
        trial.expect(
            found == (trial.comm.rank() == root).then_some(wanted),
            "the bytes gathered to one rank",
        )?;
    }
    trial.comm.barrier(trial.name)
}

fn gathers(trial: &Trial<'_>) -> Result<()> {
    let (comm, tensors) = (trial.comm, trial.tensors(DType::ALL));
    let mut shards = trial.shards(&tensors, 0)?;
    for round in 0..3 {
        trial.fill(&mut shards, round)?;
        let before = comm.collectives();
        trial.finish_gather(trial.start_gather(&shards)?, &tensors, round)?;
        trial.expect(comm.collectives() == before + 1, "the number of collectives")?;
    }
    let plain = |&(dtype, numel): &Tensor| {
        Ok(Shard::new(comm.device().zeros(dtype, shard_len(numel, comm.size()))?, numel))
    };
    let mut shards = tensors.iter().map(plain).collect::<Result<Vec<_>>>()?;
    trial.fill(&mut shards, 3)?;
    trial.finish_gather(trial.start_gather(&shards)?, &tensors, 3)?;
    [&[][..], &[(DType::F16, 0)], &[(DType::F32, 1)]].into_iter().try_for_each(|tensors| {
        trial.finish_gather(trial.start_gather(&trial.shards(tensors, 0)?)?, tensors, 0)
    })
}

fn ordered_reduction(trial: &Trial<'_>) -> Result<()> {
    for (round, tensors) in [trial.tensors(&TRAINABLE), vec![(DType::F32, 1)], vec![]].iter().enumerate() {
        let sums = Sums { trial, tensors, round, kind: Kind::Fractions };
        sums.finish(sums.start(Reduction::Ordered)?)?;
    }
    Ok(())
}

fn local_reduction(trial: &Trial<'_>) -> Result<()> {
    for (round, tensors) in [trial.tensors(&TRAINABLE), vec![(DType::F32, 1)], vec![]].iter().enumerate() {
        let sums = Sums { trial, tensors, round, kind: Kind::Integers };
        sums.finish(sums.start(Reduction::Local)?)?;
        let sums = Sums { kind: Kind::Fractions, ..sums };
        let first = trial.fetch(sums.start(Reduction::Local)?.wait()?)?;
        trial.compare("repeated sum", sums.start(Reduction::Local)?.wait()?, &first)?;
    }
    Ok(())
}

fn quantized_reduction(trial: &Trial<'_>) -> Result<()> {
    for (round, tensors) in [trial.tensors(&TRAINABLE), vec![]].iter().enumerate() {
        let sums = Sums { trial, tensors, round, kind: Kind::Levels };
        let found = trial.fetch(sums.start(Reduction::Quantized)?.wait()?)?;
        // A block's scale is rounded to fp32, so these sums of integers are off in their last bits.
        let nearest = |sum: &Buffer| {
            Ok(Buffer::from_vec(sum.as_slice::<f32>()?.iter().map(|sum| sum.round() + 0.0).collect()))
        };
        trial.compare("sum", found.iter().map(nearest).collect::<Result<_>>()?, &sums.wanted()?)?;
    }
    // An overflow on one rank must reach every owner.
    let comm = trial.comm;
    let term = Buffer::from_vec(vec![if comm.rank() == 0 { f32::INFINITY } else { 1.0 }; comm.size()]);
    let sum = comm.all_reduce(trial.name, comm.device().upload(term)?, Reduction::Quantized)?;
    trial.expect(sum.to_vec::<f32>()?.iter().all(|sum| !sum.is_finite()), "a sum that overflowed")
}

fn all_reduce(trial: &Trial<'_>) -> Result<()> {
    let (comm, tensors) = (trial.comm, [(DType::BF16, 301), (DType::F32, 1)]);
    for (index, order, kind) in
        [(0, Reduction::Ordered, Kind::Fractions), (1, Reduction::Local, Kind::Integers)]
    {
        let sums = Sums { trial, tensors: &tensors, round: 0, kind };
        let (dtype, numel) = tensors[index];
        let term = |rank| Device::host().cast(&Buffer::from_vec(sums.values(numel, rank)), dtype);
        let terms = (0..comm.size()).map(term).collect::<Result<Vec<_>, _>>()?;
        let mut wanted = Device::host().zeros(DType::F32, numel)?;
        let job =
            SumJob { sum: wanted.view_mut(), fresh: true, terms: terms.iter().map(Buffer::view).collect() };
        Device::host().accumulate(vec![job])?;
        let sum = comm.all_reduce(trial.name, comm.device().upload(term(comm.rank())?)?, order)?;
        trial.compare("sum", vec![sum], &[wanted])?;
    }
    Ok(())
}

fn broadcast(trial: &Trial<'_>) -> Result<()> {
    let comm = trial.comm;
    for (root, tensor) in [(comm.size() - 1, (DType::F16, 301)), (0, (DType::I64, 1)), (0, (DType::U8, 0))] {
        let mut buffer = comm.device().upload(trial.noise(tensor, comm.rank())?)?;
        comm.broadcast(trial.name, root, &mut buffer)?;
        trial.compare("broadcast buffer", vec![buffer], &[trial.noise(tensor, root)?])?;
    }
    Ok(())
}

fn all_to_all(trial: &Trial<'_>) -> Result<()> {
    let (comm, tensors) =
        (trial.comm, [(DType::BF16, LARGE), (DType::F32, 0), (DType::I64, 3), (DType::U8, 5)]);
    let part = |from: usize, to: usize| trial.noise(tensors[(from + 3 * to + 1) % 4], (from, to));
    let parts = (0..comm.size()).map(|to| comm.device().upload(part(comm.rank(), to)?));
    let pending = comm.all_to_all(trial.name, parts.collect::<Result<_, _>>()?)?;
    let wanted = (0..comm.size()).map(|from| part(from, comm.rank())).collect::<Result<Vec<_>, _>>()?;
    trial.compare("received part", pending.wait()?, &wanted)?;
    // With empty parts, and then until NCCL's ranks predict the call.
    for (round, least) in [0, 1, 1, 1].into_iter().enumerate() {
        let len = |from: usize, to: usize| least + (from + 2 * to) % 3 * 7;
        let part = |from, to| trial.noise((DType::BF16, len(from, to)), (from, to, round));
        let parts = (0..comm.size()).map(|to| part(comm.rank(), to)).collect::<Result<_, _>>()?;
        let wanted = (0..comm.size()).map(|from| part(from, comm.rank())).collect::<Result<Vec<_>, _>>()?;
        trial.compare(
            "sized part",
            comm.all_to_all_sized(trial.name, parts, DType::BF16, len)?.wait()?,
            &wanted,
        )?;
    }
    Ok(())
}

fn messages(trial: &Trial<'_>) -> Result<()> {
    let (rank, size) = (trial.comm.rank(), trial.comm.size());
    let peers = || (0..size).filter(|&peer| peer != rank);
    let edges: Vec<_> = (0..3).flat_map(|round| peers().map(move |peer| (peer, round))).collect();
    trial.finish_messages(trial.start_messages(&edges, &edges)?, &edges)?;
    // Down a pipeline and back up, where a send and its receive are in calls of their own.
    let (before, after) = (rank.checked_sub(1), Some(rank + 1).filter(|&next| next < size));
    for (from, to) in [(before, after), (after, before)] {
        let (from, to) = (from.map(|peer| (peer, 4)), to.map(|peer| (peer, 4)));
        trial.finish_messages(trial.start_messages(&[], from.as_slice())?, from.as_slice())?;
        trial.finish_messages(trial.start_messages(to.as_slice(), &[])?, &[])?;
    }
    Ok(())
}

/// Ranks may wait for their operations in any order, each in its own.
fn in_flight(trial: &Trial<'_>) -> Result<()> {
    let tensors = [(DType::BF16, LARGE), (DType::F32, 37)];
    let (next, previous) = trial.ring(1);
    let mut waits: Vec<Box<dyn FnOnce() -> Result<()> + '_>> = Vec::new();
    for round in 0..2 {
        let (tensors, previous) = (&tensors, &previous);
        let gather = trial.start_gather(&trial.shards(tensors, round)?)?;
        waits.push(Box::new(move || trial.finish_gather(gather, tensors, round)));
        let sums = Sums { trial, tensors, round, kind: Kind::Integers };
        let reduction = sums.start([Reduction::Ordered, Reduction::Local][round])?;
        waits.push(Box::new(move || sums.finish(reduction)));
        let messages = trial.start_messages(&next, previous)?;
        waits.push(Box::new(move || trial.finish_messages(messages, previous)));
        trial.comm.barrier(trial.name)?;
    }
    trial.rng(trial.comm.rank()).shuffle(&mut waits);
    waits.into_iter().try_for_each(|wait| wait())
}

/// A rank that drops a handle still gives its peers their data, and may write to its shards at once.
fn dropped_handles(trial: &Trial<'_>) -> Result<()> {
    let tensors = [(DType::F16, LARGE), (DType::F32, 3)];
    let mut shards = trial.shards(&tensors, 0)?;
    for round in 0..4 {
        let (next, previous) = trial.ring(round);
        trial.fill(&mut shards, round)?;
        let sums = Sums { trial, tensors: &tensors, round, kind: Kind::Integers };
        let gather = trial.start_gather(&shards)?;
        let reduction = sums.start([Reduction::Ordered, Reduction::Local][round / 2])?;
        let messages = trial.start_messages(&next, &previous)?;
        if (trial.comm.rank() + round).is_multiple_of(2) {
            trial.finish_gather(gather, &tensors, round)?;
            sums.finish(reduction)?;
            trial.finish_messages(messages, &previous)?;
        }
    }
    Ok(())
}

/// One check on one group.
#[derive(Clone, Copy)]
struct Trial<'a> {
    comm: &'a Comm,
    name: &'static str,
    seed: u64,
}

/// A peer, and which of the messages between the two.
type Edge = (usize, usize);

impl Trial<'_> {
    fn rng(&self, key: impl Hash) -> Rng {
        Rng::with_seed(Call::new(self.name).about((self.seed, key)).fingerprint)
    }

    /// Every length at which a layout changes, in each of `dtypes` in rotation.
    fn tensors(&self, dtypes: &[DType]) -> Vec<Tensor> {
        let (size, mut rng) = (self.comm.size(), self.rng(()));
        let edges = [0, 1, size - 1, size, size + 1, 2 * size + 1, 64 * size, LARGE];
        let mut lens: Vec<_> = edges.into_iter().chain((0..7).map(|_| rng.usize(2..700))).collect();
        rng.shuffle(&mut lens);
        dtypes.iter().copied().cycle().zip(lens).collect()
    }

    /// A host buffer of random bits, NaNs included.
    fn noise(&self, (dtype, len): Tensor, key: impl Hash) -> zero_device::Result<Buffer> {
        let mut buffer = Device::host().zeros(dtype, len)?;
        self.rng(key).fill(buffer.host_mut()?.bytes());
        Ok(buffer)
    }

    fn expect(&self, right: bool, what: impl Into<String>) -> Result<()> {
        let (check, rank, size) = (self.name, self.comm.rank(), self.comm.size());
        if right { Ok(()) } else { Err(Error::WrongResult { check, rank, size, what: what.into() }) }
    }

    fn fetch(&self, buffers: Vec<Buffer>) -> Result<Vec<Buffer>> {
        buffers.into_iter().map(|buffer| Ok(self.comm.device().download(buffer)?)).collect()
    }

    fn compare(&self, what: &str, found: Vec<Buffer>, wanted: &[Buffer]) -> Result<()> {
        self.expect(found.len() == wanted.len(), format!("the number of {what}s"))?;
        for (index, (found, wanted)) in self.fetch(found)?.iter().zip(wanted).enumerate() {
            let alike = (found.dtype(), found.len()) == (wanted.dtype(), wanted.len());
            self.expect(alike, format!("{what} {index}: {found:?} instead of {wanted:?}"))?;
            let (ours, theirs) = (found.host()?.bytes(), wanted.host()?.bytes());
            if ours != theirs {
                let at = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count() / found.dtype().size();
                self.expect(false, format!("element {at} of {what} {index}, a {wanted:?}"))?;
            }
        }
        Ok(())
    }

    fn shards(&self, tensors: &[Tensor], round: usize) -> Result<Vec<Shard>> {
        let mut shards = self.comm.alloc_shards(tensors)?;
        self.fill(&mut shards, round)?;
        Ok(shards)
    }

    fn fill(&self, shards: &mut [Shard], round: usize) -> Result<()> {
        for (index, shard) in shards.iter_mut().enumerate() {
            let whole = self.noise((shard.buffer().dtype(), shard.numel()), (round, index))?;
            let whole = self.comm.device().upload(whole)?;
            let range = shard_range(whole.len(), self.comm.size(), self.comm.rank());
            let to = self.comm.edit(shard)?.view_mut().range(0..range.len());
            self.comm.device().copy(vec![CopyJob { from: whole.view().range(range), to }])?;
        }
        Ok(())
    }

    fn start_gather(&self, shards: &[Shard]) -> Result<Pending<Vec<Buffer>>> {
        self.comm.all_gather(self.name, &shards.iter().collect::<Vec<_>>())
    }

    fn finish_gather(&self, gather: Pending<Vec<Buffer>>, tensors: &[Tensor], round: usize) -> Result<()> {
        let wanted = tensors.iter().enumerate().map(|(index, &tensor)| self.noise(tensor, (round, index)));
        self.compare("gathered tensor", gather.wait()?, &wanted.collect::<Result<Vec<_>, _>>()?)
    }

    /// A message to the next rank and one from the previous, if there are other ranks.
    fn ring(&self, round: usize) -> (Vec<Edge>, Vec<Edge>) {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        (size > 1)
            .then(|| (((rank + 1) % size, round), ((rank + size - 1) % size, round)))
            .into_iter()
            .unzip()
    }

    /// Empty in round 0, and of several dtypes and lengths after it.
    fn message(&self, from: usize, to: usize, round: usize) -> Result<Message> {
        let tensors = [(DType::F16, LARGE + from), (DType::I64, 0), (DType::Bool, 3), (DType::F32, to + 1)];
        let buffers = tensors.into_iter().take(round).map(|tensor| self.noise(tensor, (from, to, round)));
        let header = self.noise((DType::U8, round.pow(7)), (to, from))?.to_vec()?;
        Ok(Message { header, buffers: buffers.collect::<Result<_, _>>()? })
    }

    fn start_messages(&self, sends: &[Edge], receives: &[Edge]) -> Result<Pending<Vec<Message>>> {
        let call = |round: usize| Call::new(format!("{} {round}", self.name));
        let send = |&(peer, round): &Edge| {
            let Message { header, buffers } = self.message(self.comm.rank(), peer, round)?;
            let buffers = buffers.into_iter().map(|buffer| self.comm.device().upload(buffer));
            Ok((peer, call(round), Message { header, buffers: buffers.collect::<Result<_, _>>()? }))
        };
        let receives = receives.iter().map(|&(peer, round)| (peer, call(round))).collect();
        self.comm.send_receive(sends.iter().map(send).collect::<Result<_>>()?, receives)
    }

    fn finish_messages(&self, pending: Pending<Vec<Message>>, receives: &[Edge]) -> Result<()> {
        let messages = pending.wait()?;
        self.expect(messages.len() == receives.len(), "the number of messages")?;
        for (found, &(peer, round)) in messages.into_iter().zip(receives) {
            let wanted = self.message(peer, self.comm.rank(), round)?;
            self.expect(found.header == wanted.header, format!("the header from rank {peer}"))?;
            self.compare("received buffer", found.buffers, &wanted.buffers)?;
        }
        Ok(())
    }
}
