//! The parameters that the optimizer treats otherwise than the config says.

use std::collections::HashSet;

use zero_models::Llama;
use zero_partition::{Group, ParamSpec};

use crate::state::ParamGroup;

/// The words of a bare `--no-decay`. They pick what Hugging Face's Trainer exempts.
const USUALLY_EXEMPT: [&str; 2] = ["bias", "norm"];

/// The words that `--no-decay` stands for.
pub fn exempt_words(flag: Option<&[String]>) -> Vec<String> {
    match flag {
        Some([]) => USUALLY_EXEMPT.map(String::from).into(),
        words => words.unwrap_or_default().to_vec(),
    }
}

/// Puts `llama`'s parameters into groups, and returns what those are. An imported run's own groups win.
pub fn assign(mut llama: Llama, exempt: &[String], imported: &[ParamGroup]) -> (Llama, Vec<(String, Group)>) {
    let mut groups = Vec::new();
    if !exempt.is_empty() {
        let name = "no decay";
        llama = llama.with_group(name, |spec| exempt.iter().any(|word| spec.name().contains(word)));
        groups.push((name.to_owned(), Group::new().weight_decay(0.0)));
    }
    for (number, ParamGroup { params, lr, weight_decay }) in imported.iter().enumerate() {
        let (name, members) =
            (format!("imported {number}"), HashSet::<&str>::from_iter(params.iter().map(String::as_str)));
        llama = llama.with_group(&name, |spec| members.contains(spec.name()));
        let group = lr.iter().copied().fold(Group::new(), Group::lr);
        groups.push((name, weight_decay.iter().copied().fold(group, Group::weight_decay)));
    }
    (llama, groups)
}

/// Warns of each word given to `--no-decay` that exempts nothing, unless it is a usual one.
pub fn warn_of_spare_words(exempt: &[String], params: &[ParamSpec]) {
    for word in exempt.iter().filter(|word| !USUALLY_EXEMPT.contains(&word.as_str())) {
        if !params.iter().any(|spec| spec.is_trainable() && spec.name().contains(word)) {
            tracing::warn!("--no-decay {word} has no effect: no parameter that trains has that in its name");
        }
    }
}
