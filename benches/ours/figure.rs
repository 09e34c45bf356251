//! Timing work on all ranks, and reporting the result.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;
use zero_partition::Comm;

/// Runs that fill pools and caches, and are not reported.
pub const WARM_UP: usize = 3;
pub const MIB: f64 = (1 << 20) as f64;

/// Repeated measurements of one thing.
pub struct Figure {
    name: String,
    unit: &'static str,
    /// Ascending.
    values: Vec<f64>,
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: &'static str, values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self { name: name.into(), unit, values }
    }

    pub fn one(name: impl Into<String>, unit: &'static str, value: f64) -> Self {
        Self::new(name, unit, [value])
    }

    pub fn milliseconds(name: impl Into<String>, seconds: &[f64]) -> Self {
        Self::new(name, "ms", seconds.iter().map(|seconds| seconds * 1e3))
    }

    /// `amount` in each of these times.
    pub fn rate(name: impl Into<String>, unit: &'static str, amount: f64, seconds: &[f64]) -> Self {
        Self::new(name, unit, seconds.iter().map(|seconds| amount / seconds))
    }

    pub fn print(&self, case: &str, as_json: bool) {
        let Self { name, unit, values } = self;
        let last = values.len() - 1;
        let (min, median, max) =
            (values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]);
        if as_json {
            let line =
                json!({"case": case, "name": name, "unit": unit, "median": median, "min": min, "max": max});
            println!("{line}");
        } else {
            let spread = if last > 0 { format!(" ({min:.2} to {max:.2})") } else { String::new() };
            println!("{case:18} {name:52} {median:10.2} {unit}{spread}");
        }
    }
}

/// Collective: the seconds that each of `runs` calls of `run` takes on the slowest rank. `prepare` is not timed.
pub fn measure<S, T>(
    comm: &Comm,
    runs: usize,
    state: &mut S,
    mut prepare: impl FnMut(&mut S) -> Result<T>,
    mut run: impl FnMut(&mut S, T) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut seconds = Vec::new();
    for _ in 0..WARM_UP + runs {
        let input = prepare(state)?;
        comm.barrier("starting a run")?;
        let start = Instant::now();
        run(state, input)?;
        seconds.push(start.elapsed().as_secs_f64());
        // Or a rank's preparation would compete with the end of another's run.
        comm.barrier("ending a run")?;
    }
    across_ranks(comm, &seconds[WARM_UP..], f64::max)
}

/// Collective: combines the ranks' values, position by position.
pub fn across_ranks(comm: &Comm, values: &[f64], combine: fn(f64, f64) -> f64) -> Result<Vec<f64>> {
    let all = comm.exchange("sharing measurements", &serde_json::to_vec(values)?)?;
    let all = all.iter().map(|bytes| serde_json::from_slice(bytes)).collect::<Result<Vec<Vec<f64>>, _>>()?;
    Ok((0..values.len()).filter_map(|at| all.iter().map(|rank| rank[at]).reduce(combine)).collect())
}

/// Collective: the seconds that it takes all ranks at once to copy this many bytes each.
pub fn copy_seconds(comm: &Comm, runs: usize, bytes: usize) -> Result<Vec<f64>> {
    let from = vec![1u8; bytes];
    let copy = |to: &mut Vec<u8>, ()| {
        std::hint::black_box(to).copy_from_slice(&from);
        Ok(())
    };
    measure(comm, runs, &mut vec![0; bytes], |_| Ok(()), copy)
}
