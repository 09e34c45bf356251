//! Small values that ranks share, and the check, before any work, that all mean the same job.

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;
use zero_comm::{Call, Comm};

use crate::error::{Error, Result};

fn garbled(_: serde_json::Error) -> Error {
    Error::Misuse("a peer sent what this rank cannot read; start every rank from one build")
}

/// Collective: every rank's `value`, in rank order. It travels as JSON, so keep it small.
///
/// ```
/// let names = zero_partition::Job::new().threads(2, |comm| zero_partition::share(&comm, "ranks", &comm.rank()))?;
/// assert_eq!(names, [[0, 1]; 2]);
/// # Ok::<(), zero_partition::Error>(())
/// ```
///
/// # Errors
/// If JSON cannot hold a value, and as a collective does.
pub fn share<T: Serialize + DeserializeOwned>(
    comm: &Comm,
    call: impl Into<Call>,
    value: &T,
) -> Result<Vec<T>> {
    let all = comm.exchange(call, &serde_json::to_vec(value).map_err(garbled)?)?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled)).collect()
}

/// Collective: what `conclude` makes of every rank's `value`. Only rank 0 receives those, and runs it.
pub(crate) fn conclude<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
    comm: &Comm,
    call: impl Into<Call>,
    value: &T,
    conclude: impl FnOnce(Vec<T>) -> R,
) -> Result<R> {
    let call = call.into();
    let mut conclusion = Vec::new();
    if let Some(all) = comm.gather_bytes(call.clone(), 0, &serde_json::to_vec(value).map_err(garbled)?)? {
        let all = all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled));
        conclusion = serde_json::to_vec(&conclude(all.collect::<Result<_>>()?)).map_err(garbled)?;
    }
    serde_json::from_slice(&comm.exchange(call, &conclusion)?[0]).map_err(garbled)
}

/// Collective: `mine` if the work that gave it, which may take any time, succeeded on all ranks. Otherwise every rank
/// fails, with its own error or else the first rank's.
pub(crate) fn together<T>(comm: &Comm, call: &str, mine: Result<T>) -> Result<T> {
    let failure = mine.as_ref().err().map(|error| (error.to_string(), error.is_bad_input()));
    let all = share(comm, Call::new(call).patient(), &failure);
    let mine = mine?;
    match all?.into_iter().enumerate().find_map(|(rank, failure)| Some((rank, failure?))) {
        Some((rank, (cause, bad_input))) => Err(Error::Peer { rank, cause, bad_input }),
        None => Ok(mine),
    }
}

/// Collective: checks that all ranks hold the same `facts`, each a description and a value.
///
/// Only a hash travels unless they differ.
///
/// # Errors
/// On every rank, naming the first fact in which a rank differs from rank 0, with both values.
///
/// ```
/// use zero_partition::{Job, agree};
///
/// let checked = Job::new().threads(2, |comm| agree(&comm, vec![("the data".into(), format!("v{}", comm.rank()))]));
/// assert!(checked.unwrap_err().to_string().contains("rank 0 has v0, but rank 1 has v1"));
/// ```
pub fn agree(comm: &Comm, facts: Vec<(String, String)>) -> Result<()> {
    let hashes = comm.exchange("compare ranks", &xxh3_128(format!("{facts:?}").as_bytes()).to_le_bytes())?;
    let Some(rank) = hashes.iter().position(|hash| *hash != hashes[0]) else { return Ok(()) };

    let wanted = [0, rank].contains(&comm.rank());
    let all = share(comm, "find where ranks differ", &if wanted { facts } else { Vec::new() })?;
    let value =
        |rank: usize, what: &str| all[rank].iter().find(|fact| fact.0 == what).map(|fact| fact.1.clone());
    // The lists are aligned up to their first difference: a fact that one lacks, or one with two values.
    let at = all[0].iter().zip(&all[rank]).take_while(|(first, other)| first == other).count();
    let suspects = [0, rank].into_iter().filter_map(|rank| all[rank].get(at)).map(|fact| fact.0.as_str());
    let what = suspects
        .min_by_key(|what| value(0, what).is_some() && value(rank, what).is_some())
        .unwrap_or_default();
    let [first, other] = [0, rank].map(|rank| value(rank, what).unwrap_or_else(|| "none".into()));
    Err(Error::Disagreement { what: what.to_owned(), first, rank, other })
}
