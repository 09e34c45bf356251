//! Shards that a rank had lent to its peers when it left the job.
//!
//! Its program may keep a shard, and write to it through another job. So the loan outlives the endpoint, until the
//! peers have read it or have left too.

use std::sync::Arc;

use parking_lot::Mutex;

use super::board::Board;
use super::letter::Sent;

static ORPHANS: Mutex<Vec<(Arc<Board>, Sent)>> = Mutex::new(Vec::new());

pub(super) fn keep(board: &Arc<Board>, sent: impl Iterator<Item = Sent>) {
    ORPHANS.lock().extend(sent.map(|sent| (board.clone(), sent)));
}

/// Ends the loans that no peer can read any more.
pub(crate) fn release_finished_loans() {
    ORPHANS.lock().retain(|(board, sent)| sent.awaited(board).next().is_some());
}
