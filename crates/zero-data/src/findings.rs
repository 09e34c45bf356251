//! What the check of a data set found that users should hear of, counted by kind.

use std::collections::{BTreeMap, BTreeSet};

/// Something that a sample trains without.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    NothingToLearn,
    /// The chat template leaves this out.
    Dropped(String),
    UndecodedArguments,
    /// An answer ends in no token at which generation could stop, for this reason.
    NoEnd(&'static str),
}

/// Which of the model's files a sample's tokens depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    #[default]
    Nothing,
    Tokenizer,
    /// The tokenizer, and its end token or chat template.
    Layout,
}

/// What checking one sample found.
#[derive(Default)]
pub struct Verdict {
    pub needs: Needs,
    pub flaws: BTreeSet<Flaw>,
    /// The tokens in which its answers end.
    pub ends: BTreeSet<u32>,
}

/// The sum of the verdicts.
#[derive(Default)]
pub struct Findings {
    pub needs: Needs,
    pub ends: BTreeSet<u32>,
    /// How many samples have each flaw, and where the first is.
    flaws: BTreeMap<Flaw, (usize, String)>,
}

impl Findings {
    pub fn add(&mut self, verdict: Verdict, place: impl Fn() -> String) {
        self.needs = self.needs.max(verdict.needs);
        self.ends.extend(verdict.ends);
        for flaw in verdict.flaws {
            self.flaws.entry(flaw).or_insert_with(|| (0, place())).0 += 1;
        }
    }

    /// A sentence for each flaw, among `samples` samples in the files that are called `name`.
    pub fn warnings(&self, samples: usize, name: &str) -> Vec<String> {
        let sentence = |(flaw, (count, first)): (&Flaw, &(usize, String))| {
            let what = match flaw {
                Flaw::NothingToLearn => "have no answer or label to predict".to_owned(),
                Flaw::Dropped(part) => format!("lose {part}, which the chat template leaves out"),
                Flaw::UndecodedArguments => "have a tool call whose arguments are not JSON".to_owned(),
                Flaw::NoEnd(reason) => format!("will not learn to stop, because {reason}"),
            };
            format!("{count} of {samples} samples in {name} {what} (the first: {first})")
        };
        self.flaws.iter().map(sentence).collect()
    }
}
