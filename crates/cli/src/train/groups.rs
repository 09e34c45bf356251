//! The parameters that the optimizer treats otherwise than the config says.

use zero_partition::ParamSpec;

/// The words of a bare `--no-decay`. They pick what Hugging Face's Trainer exempts.
const USUALLY_EXEMPT: [&str; 2] = ["bias", "norm"];

/// The words that `--no-decay` stands for.
pub fn exempt_words(flag: Option<&[String]>) -> Vec<String> {
    match flag {
        Some([]) => USUALLY_EXEMPT.map(String::from).into(),
        words => words.unwrap_or_default().to_vec(),
    }
}

/// Warns of each word given to `--no-decay` that exempts nothing, unless it is a usual one.
pub fn warn_of_spare_words(exempt: &[String], params: &[ParamSpec]) {
    for word in exempt.iter().filter(|word| !USUALLY_EXEMPT.contains(&word.as_str())) {
        if !params.iter().any(|spec| spec.is_trainable() && spec.name().contains(word)) {
            tracing::warn!("--no-decay {word} has no effect: no parameter that trains has that in its name");
        }
    }
}
