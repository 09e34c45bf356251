//! An NCCL call in flight, and what the host transport can show of why it does not end.

use std::sync::Arc;

use crate::tag::Tag;
use crate::transport::Transport;
use crate::watch::Departure;
use crate::{Call, Error, Result};

/// What is known of the peers' halves of a call.
#[derive(Clone)]
pub(super) enum Agreement {
    /// All have made it.
    Compared,
    /// It is a collective that the ranks did not compare, with this number on the host. A peer may not have made it.
    Skipped(Tag),
    /// It sends messages to these members, which may not have asked for them yet.
    Sent(Vec<usize>),
}

#[derive(Clone)]
pub(super) struct Watched {
    pub call: Call,
    /// Its group.
    pub host: Arc<dyn Transport>,
    /// The members that this rank watches. In a collective, each member is watched by some other.
    pub peers: Vec<usize>,
    pub agreement: Agreement,
}

impl Watched {
    /// The `members`' ranks in the job.
    pub fn ranks(&self, members: &[usize]) -> Vec<usize> {
        members.iter().map(|&member| self.host.host().job_ranks()[member]).collect()
    }

    /// Fails if a peer has made another call in place of this one.
    pub fn probe(&self) -> Result<()> {
        let Agreement::Skipped(tag) = self.agreement else { return Ok(()) };
        self.host.host().probe(tag, &self.call)
    }

    /// The error for a peer that has died, or that has left and may not have made the call.
    pub fn departure(&self) -> Option<Error> {
        let watch = self.host.watch();
        let gone = |members: &[usize]| -> Vec<_> {
            let ranks = self.ranks(members);
            watch.follow(&ranks);
            ranks.into_iter().filter_map(|peer| Some((peer, watch.departure(peer)?))).collect()
        };
        let suspects = match &self.agreement {
            Agreement::Compared => Vec::new(),
            Agreement::Skipped(_) => gone(&self.peers),
            // One receiver may have taken its message and left, while another is late.
            Agreement::Sent(receivers) => {
                Some(gone(receivers)).filter(|gone| gone.len() == receivers.len()).unwrap_or_default()
            }
        };
        let death =
            |peer| Some((peer, watch.departure(peer).filter(|how| matches!(how, Departure::Died(_)))?));
        let (peer, departure) =
            self.ranks(&self.peers).into_iter().find_map(death).or(suspects.first().copied())?;
        Some(departure.error(watch.rank(), peer, &self.call))
    }
}
