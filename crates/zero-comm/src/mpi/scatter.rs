//! Collectives in which every member has other data for each member: reductions and the all-to-all.
//!
//! Data for another machine goes to this machine's gateway on its owner's rail, and from there along the rounds.

use zero_device::Device;

use super::collective::Collective;
use super::link::Piece;
use super::operation::{Allocate, Operation};
use crate::Result;
use crate::tag::Tag;

/// What one member has for another: a piece of each tensor.
pub(super) struct Term {
    /// The lowest of its sources, if it was merged from several.
    pub source: usize,
    pub owner: usize,
    pub pieces: Vec<Piece>,
}

/// Makes the pieces of one term from several terms of one owner, which are in the order of their sources.
pub(super) type Combine = fn(&Device, &[Term]) -> Result<Vec<Piece>>;

/// When the terms that a member holds for one owner on another machine become one.
#[derive(Clone, Copy)]
pub(super) enum Merge {
    Never,
    /// Before they leave their sources' machine, and not again.
    Once(Combine),
    BeforeEachHop(Combine),
}

struct Router {
    operation: Operation,
    allocate: Allocate,
    held: Vec<Term>,
}

impl Router {
    /// Takes out the terms of these `owners`, sorted by owner and then by source.
    fn take(&mut self, owners: impl Fn(usize) -> bool) -> Vec<Term> {
        let mut terms: Vec<_> = self.held.extract_if(.., |term| owners(term.owner)).collect();
        terms.sort_unstable_by_key(|term| (term.owner, term.source));
        terms
    }

    fn merge(&self, terms: &[Term], combine: Combine) -> Result<Vec<Term>> {
        let merge = |terms: &[Term]| Ok(Term { pieces: combine(&self.operation.device, terms)?, ..terms[0] });
        terms.chunk_by(|one, other| one.owner == other.owner).map(merge).collect()
    }

    fn send(&mut self, peer: usize, tag: Tag, terms: Vec<Term>) -> Result<()> {
        let table: Vec<_> = terms.iter().map(|term| [term.source, term.owner]).collect();
        let pieces = terms.into_iter().flat_map(|term| term.pieces).collect();
        self.operation.send(peer, tag, bytemuck::cast_slice(&table), pieces)
    }

    async fn receive(&mut self, senders: &[usize], tag: Tag) -> Result<()> {
        for delivery in self.operation.receive(senders, tag, self.allocate).await? {
            let table = delivery.metadata.chunks(size_of::<[usize; 2]>());
            let (width, mut pieces) =
                (delivery.pieces.len() / table.len().max(1), delivery.pieces.into_iter());
            for [source, owner] in table.map(bytemuck::pod_read_unaligned::<[usize; 2]>) {
                self.held.push(Term { source, owner, pieces: pieces.by_ref().take(width).collect() });
            }
        }
        Ok(())
    }
}

/// Takes this member's pieces for each owner. The result is the terms for this member, in the order of their sources.
pub(super) fn scatter(
    operation: Operation,
    collective: Collective,
    pieces: Vec<Vec<Piece>>,
    merge: Merge,
    allocate: Allocate,
) -> Result<impl Future<Output = Result<Vec<Term>>>> {
    let (neighbours, Collective { layout, me, tag }) = (collective.neighbours(), collective);
    let held =
        pieces.into_iter().enumerate().map(|(owner, pieces)| Term { source: me, owner, pieces }).collect();
    let mut router = Router { operation, allocate, held };
    for &neighbour in &neighbours {
        let terms = router.take(|owner| layout.first_stop(me, owner) == neighbour);
        router.send(neighbour, tag, terms)?;
    }

    Ok(async move {
        router.receive(&neighbours, tag).await?;
        if let Merge::Once(combine) = merge {
            let leaving = router.take(|owner| !layout.together(me, owner));
            let merged = router.merge(&leaving, combine)?;
            router.held.extend(merged);
        }
        for hops in layout.rounds(me) {
            for &hop in &hops {
                let mut terms = router.take(|owner| layout.forwards(me, hop, owner));
                if let Merge::BeforeEachHop(combine) = merge {
                    terms = router.merge(&terms, combine)?;
                }
                router.send(hop.to, tag, terms)?;
            }
            let senders: Vec<_> = hops.iter().map(|hop| hop.from).collect();
            router.receive(&senders, tag).await?;
        }
        let rail: Vec<_> = layout.served(layout.machine_of(me), me).collect();
        if rail[0] == me {
            for &member in &rail[1..] {
                let terms = router.take(|owner| owner == member);
                router.send(member, tag.relay(), terms)?;
            }
        } else {
            router.receive(&rail[..1], tag.relay()).await?;
        }
        router.operation.flush().await?;
        Ok(router.take(|owner| owner == me))
    })
}
