//! Shards that a rank had lent to its peers when it left the job.
//!
//! Its program may keep a shard, and write to it through another job. So the loan outlives the endpoint, until the
//! peers have read it or have left too.

use std::sync::Arc;

use parking_lot::Mutex;

use super::control::ControlBlock;
use super::message::Outgoing;

static ORPHANS: Mutex<Vec<(Arc<ControlBlock>, Outgoing)>> = Mutex::new(Vec::new());

pub(super) fn keep(control: &Arc<ControlBlock>, sent: impl Iterator<Item = Outgoing>) {
    ORPHANS.lock().extend(sent.map(|sent| (control.clone(), sent)));
}

/// Ends the loans that no peer can read any more.
pub(crate) fn release_finished_loans() {
    ORPHANS.lock().retain(|(control, sent)| sent.awaited(control).next().is_some());
}
