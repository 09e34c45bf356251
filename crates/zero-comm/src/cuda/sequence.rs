//! Which of a group's NCCL calls its ranks must compare on the host: those that do not repeat an earlier sequence.
//!
//! Every rank keeps the fingerprints of the group's calls, and from them predicts the next. A rank gives NCCL a call
//! only if it is the predicted one, or if all ranks have compared it on the host. By induction all have the same
//! history and so the same prediction, and NCCL never sees calls that differ.
//!
//! A rank whose call is not the predicted one waits on the host, where the others do not come. Their NCCL call cannot
//! end without it, and meanwhile their watchdogs find its message, or that it has left.
//!
//! So a training step's calls are compared the first time, and cost no message once they repeat.

/// The most calls that are remembered. Half are forgotten at a time, so a step may have half as many.
const HISTORY: usize = 1 << 17;

#[derive(Default)]
pub(super) struct Sequence {
    calls: Vec<u64>,
    /// The earlier call that the next is predicted to repeat.
    predicted: Option<usize>,
}

impl Sequence {
    /// Adds a call, and returns whether it was the predicted one.
    pub fn record(&mut self, fingerprint: u64) -> bool {
        if self.calls.len() == HISTORY {
            self.calls.drain(..HISTORY / 2);
            self.predicted = self.predicted.and_then(|index| index.checked_sub(HISTORY / 2));
        }
        let repeated = self.predicted.filter(|&index| self.calls[index] == fingerprint);
        self.calls.push(fingerprint);
        self.predicted = repeated.map(|index| index + 1).or_else(|| self.longest_repeat());
        repeated.is_some()
    }

    /// The end of the longest earlier run of calls that equals the latest run, and of the oldest if several are as
    /// long. This is the Z algorithm, backwards.
    fn longest_repeat(&self) -> Option<usize> {
        let len = self.calls.len();
        let back = |index: usize| self.calls[len - 1 - index];
        let (mut matched, mut window, mut best) = (vec![0; len], 0..0, (1, None));
        for shift in 1..len {
            let mut run =
                if shift < window.end { matched[shift - window.start].min(window.end - shift) } else { 0 };
            while shift + run < len && back(run) == back(shift + run) {
                run += 1;
            }
            matched[shift] = run;
            if shift + run > window.end {
                window = shift..shift + run;
            }
            if run >= best.0 {
                best = (run, Some(len - shift));
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gathers forward, gathers and reductions backward, and one more gather after the update.
    fn step(units: u64, micro_batches: usize) -> Vec<u64> {
        let pass: Vec<_> = (0..units).chain((0..units).rev().flat_map(|unit| [unit, units + unit])).collect();
        [pass.repeat(micro_batches), vec![u64::MAX]].concat()
    }

    fn compared(sequence: &mut Sequence, calls: &[u64]) -> usize {
        calls.iter().filter(|&&call| !sequence.record(call)).count()
    }

    #[test]
    fn a_steady_step_is_never_compared_and_an_evaluation_costs_a_few_calls() {
        for (units, micro_batches) in [(1, 1), (3, 2), (30, 1), (80, 16)] {
            let (mut sequence, step) = (Sequence::default(), step(units, micro_batches));
            let evaluation = (0..units).collect::<Vec<_>>().repeat(5);
            let costs = [&step, &step, &step, &step, &evaluation, &step, &step, &step]
                .map(|calls| compared(&mut sequence, calls));
            assert!(costs[0] >= 2 * units as usize && costs[2..4] == [0, 0], "{costs:?}");
            assert!(costs[1] <= 4 && costs[4..].iter().sum::<usize>() <= 8 && costs[7] == 0, "{costs:?}");
        }
    }

    #[test]
    fn forgetting_old_calls_costs_a_comparison_or_two() {
        let (mut sequence, step) = (Sequence::default(), step(10, 4));
        compared(&mut sequence, &step.repeat(2));
        assert!(compared(&mut sequence, &step.repeat(2 * HISTORY / step.len())) <= 6);
        assert!(sequence.calls.len() <= HISTORY);
    }

    #[test]
    fn the_repeat_that_is_found_is_the_longest() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let calls: Vec<_> = (0..rng.usize(1..40)).map(|_| rng.u64(..3)).collect();
            let run = |&end: &usize| {
                calls[..end].iter().rev().zip(calls.iter().rev()).take_while(|(a, b)| a == b).count()
            };
            let wanted = (1..calls.len()).rev().filter(|end| run(end) > 0).max_by_key(run);
            assert_eq!(Sequence { calls, predicted: None }.longest_repeat(), wanted);
        }
    }
}
