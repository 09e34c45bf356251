//! A plan and a remedy in print.

use std::fmt::{self, Display, Formatter};

use super::report::{MEMORY, OFFLOADED, Row, TRAFFIC, Table};
use super::{Plan, Remedy};

/// A size that prints to about three digits, in binary units.
///
/// ```
/// assert_eq!(zero_partition::plan::Bytes(1536 << 20).to_string(), "1.50 GiB");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let size = self.0 as f64 / 1024u64.pow(power) as f64;
        let decimals = if power == 0 { 0 } else { usize::from(size < 9.995) + usize::from(size < 99.95) };
        f.pad(&format!("{size:.decimals$} {unit}"))
    }
}

/// Three digits are all that a model's seconds deserve.
fn rounded(seconds: f64) -> String {
    let decimals = [0.9995, 9.995, 99.95].into_iter().filter(|&limit| seconds < limit).count();
    format!("{seconds:.decimals$}")
}

impl Plan {
    /// A column for each stage. Rows of zeros are left out, and so is a table of them.
    fn table(&self, f: &mut Formatter<'_>, title: &str, table: Table) -> fmt::Result {
        let line = |&(row, _, name)| (name, self.stages.iter().map(|rank| rank[row] as u64).collect());
        let mut lines: Vec<(&str, Vec<u64>)> =
            table.iter().filter(|row| self.most(row.0) > 0).map(line).collect();
        match lines.len() {
            0 => return Ok(()),
            1 => {}
            _ => lines.push(("total", self.stages.iter().map(|rank| rank.total(table)).collect())),
        }
        let columns = (0..self.stages.len()).filter(|_| self.stages.len() > 1);
        let headings: String = columns.map(|stage| format!("{:>11}", format!("stage {stage}"))).collect();
        writeln!(f, "{}", format!("{title:26}{headings}").trim_end())?;
        for (name, figures) in lines {
            let cells: String = figures.into_iter().map(|bytes| format!("{:>11}", Bytes(bytes))).collect();
            writeln!(f, "  {name:24}{cells}")?;
        }
        writeln!(f)
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (job, peak) = (&self.summary, Bytes(self.peak_bytes()));
        self.table(f, if job.on_gpus { "Memory a GPU" } else { "Memory a rank" }, MEMORY)?;
        self.table(f, "Offloaded by a rank", OFFLOADED)?;
        self.table(f, "Traffic to a rank, a step", TRAFFIC)?;
        if let Some(rates) = job.rates {
            writeln!(f, "A step's time: a model, at {rates}")?;
            // Less than this is the rounding of a difference.
            for (_, name, seconds) in self.times().into_iter().filter(|row| row.2 > 1e-9 * self.step) {
                writeln!(f, "  {name:24}{:>9} s {:>6.1}%", rounded(seconds), 100.0 * seconds / self.step)?;
            }
            writeln!(f)?;
        }
        match (job.on_gpus, job.ranks as u64) {
            (true, _) => {
                writeln!(f, "Peak: {peak} a GPU. This has been checked on a simulator, not on a real GPU.")
            }
            (false, 1) => writeln!(f, "Peak: {peak}."),
            (false, ranks) => {
                writeln!(f, "Peak: {peak} a rank, {} in all.", Bytes(peak.0.saturating_mul(ranks)))
            }
        }?;
        match self.most(Row::Checkpoint) {
            0 => Ok(()),
            bytes => writeln!(f, "Saving a checkpoint takes up to {} more host memory a rank.", Bytes(bytes)),
        }
    }
}

/// A line for the flags, one for the config, and one for the outcome.
impl Display for Remedy {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.flags().is_empty() {
            writeln!(f, "  {}", self.flags().join(" "))?;
        }
        if let Some(config) = self.config() {
            writeln!(f, "  in the config: {config}")?;
        }
        let plan = self.plan();
        write!(f, "That takes {} a rank", Bytes(plan.peak_bytes()))?;
        if let bytes @ 1.. = plan.most(Row::Host) {
            write!(f, " and {} of host memory", Bytes(bytes))?;
        }
        match plan.summary.rates {
            Some(_) => writeln!(f, ", and {} s a step by the model.", rounded(plan.step_seconds())),
            None => writeln!(f, "."),
        }
    }
}
