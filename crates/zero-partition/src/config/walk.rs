//! Checks a JSON object against the table of keys.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::keys::{self, ALIASES, Fate, HONOURED, STRICT_SECTIONS, UNHONOURED};
use super::setting::{self, Kind, Setting};
use super::{ConfigError, Notice};

/// Values by canonical key.
pub(super) type Settings = BTreeMap<&'static str, Setting>;

/// What each [`Setting::Text`] says.
pub(super) type Texts = BTreeMap<&'static str, String>;

/// The settings that `root` gives, and a notice for each of its other keys.
pub(super) fn read(root: &Value) -> Result<(Settings, Texts, Vec<Notice>), ConfigError> {
    let mut walk = Walk::default();
    walk.section("", "", root.as_object().ok_or(ConfigError::NotAnObject)?)?;
    Ok((walk.settings, walk.texts, walk.notices))
}

/// Converts `value` for the honoured key `name`; errors call the key `spelled`.
pub(super) fn convert(name: &str, spelled: &str, value: &Value) -> Result<Setting, ConfigError> {
    let (_, kind, _) = HONOURED.iter().find(|row| row.0 == name).expect("the key is in the table");
    kind.convert(value).ok_or_else(|| match kind {
        Kind::Choice(_) if value.is_string() => unsupported(spelled, value, format!("use {kind}")),
        _ => invalid(spelled, value, kind.to_string()),
    })
}

#[derive(Default)]
struct Walk {
    settings: Settings,
    texts: Texts,
    notices: Vec<Notice>,
    /// How the file spelled each canonical key met so far.
    spellings: BTreeMap<String, String>,
}

impl Walk {
    fn section(
        &mut self,
        name: &str,
        spelled: &str,
        entries: &Map<String, Value>,
    ) -> Result<(), ConfigError> {
        // An unsupported `type` explains the unknown parameters beside it, so it is reported first.
        let (types, rest): (Vec<_>, Vec<_>) = entries.iter().partition(|(key, _)| *key == "type");
        for (key, value) in types.into_iter().chain(rest).filter(|(_, value)| !value.is_null()) {
            let path = join(name, key);
            let path = ALIASES.iter().find(|row| row.0 == path).map_or(path.as_str(), |row| row.1);
            let spelled = join(spelled, key);
            if let Some(first) = self.spellings.insert(path.to_owned(), spelled.clone()) {
                return Err(ConfigError::Conflict { first, second: spelled });
            }
            self.entry(path, spelled, value)?;
        }
        Ok(())
    }

    fn entry(&mut self, path: &str, spelled: String, value: &Value) -> Result<(), ConfigError> {
        if let Some(&(name, ..)) = HONOURED.iter().find(|row| row.0 == path) {
            let setting = convert(name, &spelled, value)?;
            self.texts.extend(
                value.as_str().filter(|_| setting == Setting::Text).map(|text| (name, text.to_owned())),
            );
            if setting != Setting::Text || value != "" {
                self.settings.insert(name, setting);
            }
        } else if let Some((_, fate)) = unhonoured().find(|(name, _)| name == path) {
            let reason = match fate {
                Fate::RefusedAbove(limit, advice) if is_on(value, limit) => {
                    return Err(unsupported(&spelled, value, advice.to_owned()));
                }
                Fate::RefusedAbove(..) => "it is switched off",
                Fate::Noted(reason) => reason,
            };
            self.notices.push(Notice { key: spelled, reason });
        } else if known().any(|name| name.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'))) {
            match value {
                Value::Object(entries) => self.section(path, &spelled, entries)?,
                Value::Bool(on) if path == "zero_optimization" => {
                    self.settings.insert(keys::STAGE, Setting::Count(usize::from(*on)));
                }
                // The deprecated `cpu_offload` and `cpu_offload_param`.
                Value::Bool(on) if path.starts_with("zero_optimization.offload_") => {
                    self.entry(&join(path, "device"), spelled, &if *on { "cpu" } else { "none" }.into())?;
                }
                _ => return Err(invalid(&spelled, value, "a section in braces".to_owned())),
            }
        } else {
            self.unknown(path, spelled)?;
        }
        Ok(())
    }

    /// Applications keep their own settings in the file, so an unknown key is an error only where DeepSpeed
    /// makes it one, or where it looks like a slip that would change training.
    fn unknown(&mut self, path: &str, key: String) -> Result<(), ConfigError> {
        let (section, leaf) = path.rsplit_once('.').unwrap_or(("", path));
        let strict = STRICT_SECTIONS.contains(&section);
        let advice = match nearest(path).or_else(|| nearest(&format!("{section}.params.{leaf}"))) {
            Some(name) => format!("did you mean `{name}`?"),
            None if strict => "remove it".to_owned(),
            None => {
                self.notices.push(Notice { key, reason: "it is not a DeepSpeed setting that is known here" });
                return Ok(());
            }
        };
        Err(ConfigError::Unknown { key, advice })
    }
}

fn join(section: &str, key: &str) -> String {
    if section.is_empty() { key.to_owned() } else { format!("{section}.{key}") }
}

fn unhonoured() -> impl Iterator<Item = (String, Fate)> {
    UNHONOURED.iter().flat_map(|&(section, names, fate)| {
        names.split_whitespace().map(move |name| (join(section, name), fate))
    })
}

fn known() -> impl Iterator<Item = String> {
    HONOURED.iter().map(|row| row.0.to_owned()).chain(unhonoured().map(|(name, _)| name))
}

/// The honoured key, or section of such keys, that `path` misspells.
fn nearest(path: &str) -> Option<&'static str> {
    // Typographic quotes are part of a bare Hjson key.
    let path =
        path.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "");
    let leaf = path.rsplit('.').next().unwrap_or(&path);
    let slips = (leaf.len() / 8).clamp(1, 2);
    let names = HONOURED.iter().map(|row| row.0).chain(ALIASES.iter().map(|row| row.0));
    names
        .flat_map(|name| name.match_indices('.').map(move |(end, _)| &name[..end]).chain([name]))
        .filter(|name| name.len().abs_diff(path.len()) <= slips)
        .map(|name| (strsim::osa_distance(name, &path), name))
        .min()
        .and_then(|(distance, name)| (distance <= slips).then_some(name))
}

fn is_on(value: &Value, limit: usize) -> bool {
    match value {
        Value::Null => false,
        Value::Object(section) => section.get("enabled").map_or(!section.is_empty(), |on| is_on(on, 0)),
        _ if value == "auto" => false,
        _ => match (value.as_f64(), setting::count(value)) {
            (Some(number), _) => number > limit as f64,
            (None, Some(count)) => count > limit,
            (None, None) => setting::flag(value) != Some(false),
        },
    }
}

fn shown(value: &Value) -> String {
    const LONGEST: usize = 60;
    let text = value.to_string();
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

fn invalid(key: &str, value: &Value, expected: String) -> ConfigError {
    ConfigError::Invalid { key: key.to_owned(), found: shown(value), expected }
}

fn unsupported(key: &str, value: &Value, advice: String) -> ConfigError {
    ConfigError::Unsupported { key: key.to_owned(), found: shown(value), advice }
}
