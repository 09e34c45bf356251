//! What to say about a key that is not in the table.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::keys::{ALIASES, HONOURED, unhonoured};
use super::{ConfigError, Notice};

/// The path of every key and section, in each of its spellings.
static NAMES: LazyLock<BTreeSet<&str>> = LazyLock::new(|| {
    let keys = HONOURED.iter().map(|row| row.0).chain(ALIASES.iter().map(|row| row.0));
    keys.chain(unhonoured().keys().map(String::as_str))
        .flat_map(|name| name.match_indices('.').map(move |(end, _)| &name[..end]).chain([name]))
        .collect()
});

/// Sections that define the update, so that nothing in them is safe to ignore.
const STRICT_SECTIONS: [&str; 2] = ["optimizer.params", "scheduler.params"];

/// Whether `path` names a key or a section.
pub(super) fn is_known(path: &str) -> bool {
    NAMES.contains(path)
}

/// A warning about the unknown `path`, which the file spells as `key`. Applications keep their own settings in
/// the file, so it is an error only if it looks like a slip in a top-level key, or is in a strict section.
pub(super) fn judge(path: &str, key: String) -> Result<Notice, ConfigError> {
    let (section, leaf) = split(path);
    // JSON has no comments, so people write `"_comment"`, or disable a section by renaming it `"_scheduler"`.
    if leaf.starts_with(['_', '#', '/', '$']) {
        return Ok(Notice::new(key, "it is a remark"));
    }
    let leaf = leaf.trim().to_ascii_lowercase().replace(['-', ' '], "_");
    let siblings = || NAMES.iter().copied().filter(|name| split(name).0 == section);
    let spelled_within = |slips| nearest(&leaf, siblings().map(|name| (split(name).1, name)), slips);
    // One slip turns a name of three letters into another word.
    let near_miss = spelled_within(if leaf.len() < 4 { 0 } else { (leaf.len() / 8).clamp(1, 2) });
    let advice = match (near_miss, elsewhere(section, &leaf)) {
        (None, Some("")) => Some("it belongs at the top level".to_owned()),
        (None, Some(home)) => Some(format!("it belongs in `{home}`")),
        _ => near_miss
            .or_else(|| spelled_within(leaf.len() * 2 / 5))
            .map(|name| format!("did you mean `{name}`?")),
    };
    if STRICT_SECTIONS.contains(&section) || section.is_empty() && near_miss.is_some() {
        return Err(ConfigError::Unknown { key, advice: advice.unwrap_or_else(|| "remove it".to_owned()) });
    }
    let reason = advice.map_or("unknown key".to_owned(), |advice| format!("unknown key; {advice}"));
    Ok(Notice { key, reason: reason.into(), unknown: true })
}

/// Of `candidates`, the item whose name is nearest to `word`, if it is at most `slips` edits away.
pub(super) fn nearest<'a, T: Ord>(
    word: &str,
    candidates: impl Iterator<Item = (&'a str, T)>,
    slips: usize,
) -> Option<T> {
    let close = candidates.filter(|(name, _)| name.len().abs_diff(word.len()) <= slips);
    let (distance, item) =
        close.map(|(name, item)| (strsim::osa_distance(&name.to_ascii_lowercase(), word), item)).min()?;
    (distance <= slips).then_some(item)
}

/// The section that has a key called `leaf`. Of several, only one inside or around `section` is a fair guess.
fn elsewhere(section: &str, leaf: &str) -> Option<&'static str> {
    let homes: Vec<_> = NAMES.iter().map(|name| split(name)).filter(|name| name.1 == leaf).collect();
    let related =
        |home: &str| !section.is_empty() && (home.starts_with(section) || section.starts_with(home));
    homes.iter().map(|name| name.0).find(|home| homes.len() == 1 || related(home))
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}
