//! Checks a JSON object against the table of keys.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::keys::{self, ALIASES, ALTERNATIVES, HONOURED, Handling, join};
use super::setting::{self, Kind, Setting};
use super::{ConfigError, Notice, unknown};

/// Real configs have about a hundred. Each unknown one costs a search for its nearest spelling.
pub(super) const MAX_KEYS: usize = 2000;

/// Values by canonical key.
pub(super) type Settings = BTreeMap<&'static str, Setting>;

/// What each [`Setting::Text`] says, and what stood for each switch that is on only by Python's rules.
pub(super) type Texts = BTreeMap<&'static str, String>;

/// The settings that `root` gives, and a notice for each of its other keys. All faults are reported at once.
pub(super) fn read(root: &Value) -> Result<(Settings, Texts, Vec<Notice>), ConfigError> {
    let mut walk = Walk::default();
    walk.section("", "", root.as_object().ok_or(ConfigError::NotAnObject)?);
    match walk.errors.len() {
        _ if walk.spellings.len() > MAX_KEYS => Err(ConfigError::TooManyKeys),
        0 => Ok((walk.settings, walk.texts, walk.notices)),
        1 => Err(walk.errors.remove(0)),
        _ => Err(ConfigError::Several(walk.errors)),
    }
}

/// Converts `value` for the honoured key `name`; errors call the key `spelled`.
pub(super) fn convert(name: &str, spelled: &str, value: &Value) -> Result<Setting, ConfigError> {
    let (_, kind, _) = HONOURED.iter().find(|row| row.0 == name).expect("the key is in the table");
    kind.convert(value).ok_or_else(|| match (kind, value.as_str()) {
        (Kind::Choice(names), Some(given)) => {
            let nearest = alternative(given, names).map(|name| format!("the nearest is {name}; "));
            unsupported(spelled, value, format!("{}use {kind}", nearest.unwrap_or_default()))
        }
        _ => invalid(spelled, value, kind.to_string()),
    })
}

/// The one of `names` that best stands in for `given`, by kind or else by spelling.
fn alternative(given: &str, names: &[&'static str]) -> Option<&'static str> {
    let given = given.trim().to_ascii_lowercase();
    let kin = ALTERNATIVES.iter().find(|row| row.1.split(' ').any(|name| name.eq_ignore_ascii_case(&given)));
    (kin.map(|row| row.0).filter(|name| names.contains(name)))
        .or_else(|| unknown::nearest(&given, names.iter().map(|&name| (name, name)), given.len() / 2))
}

#[derive(Default)]
struct Walk {
    settings: Settings,
    texts: Texts,
    notices: Vec<Notice>,
    errors: Vec<ConfigError>,
    /// How the file spelled each canonical key met so far.
    spellings: BTreeMap<String, String>,
}

impl Walk {
    fn section(&mut self, name: &str, spelled: &str, entries: &Map<String, Value>) {
        let (types, rest): (Vec<_>, Vec<_>) = entries.iter().partition(|(key, _)| *key == "type");
        for (key, value) in types.into_iter().chain(rest).filter(|(_, value)| !value.is_null()) {
            if self.spellings.len() > MAX_KEYS {
                return;
            }
            let path = join(name, key);
            let path = ALIASES.iter().find(|row| row.0 == path).map_or(path.as_str(), |row| row.1);
            let spelled = join(spelled, &key.escape_debug().to_string());
            let outcome = match self.spellings.insert(path.to_owned(), spelled.clone()) {
                Some(first) => Err(ConfigError::Conflict { first, second: spelled }),
                None => self.entry(path, spelled, value),
            };
            if let Err(error) = outcome {
                self.errors.push(error);
                // An unsupported `type` explains the unknown parameters beside it.
                if key == "type" {
                    return;
                }
            }
        }
    }

    fn entry(&mut self, path: &str, spelled: String, value: &Value) -> Result<(), ConfigError> {
        let is_foreign = self.settings.get(keys::OPTIMIZER) == Some(&Setting::Word(keys::OTHER_OPTIMIZER));
        if path == keys::OPTIMIZER && value.is_string() && convert(path, path, value).is_err() {
            self.settings.insert(keys::OPTIMIZER, Setting::Word(keys::OTHER_OPTIMIZER));
        } else if is_foreign
            && path.starts_with("optimizer.params.")
            && ![keys::LR, keys::WEIGHT_DECAY].contains(&path)
        {
            self.notices.push(Notice::new(spelled, "it is left to the program's own optimizer"));
        } else if let Some(&(name, kind, _)) = HONOURED.iter().find(|row| row.0 == path) {
            // DeepSpeed checks its own sections, but hands `params` to Python as they are.
            if matches!(kind, Kind::Flag) && name.contains(".params.") && setting::is_only_truthy(value) {
                self.settings.insert(name, Setting::Flag(true));
                self.texts.insert(name, shown(value));
                return Ok(());
            }
            let setting = convert(name, &spelled, value)?;
            self.texts.extend(
                value.as_str().filter(|_| setting == Setting::Text).map(|text| (name, text.to_owned())),
            );
            if setting != Setting::Text || value != "" {
                self.settings.insert(name, setting);
            }
        } else if let Some(&handling) = keys::unhonoured().get(path) {
            let reason = match handling {
                Handling::RefusedAbove(limit, advice) if is_on(value, limit) => {
                    return Err(unsupported(&spelled, value, advice.to_owned()));
                }
                Handling::RefusedAbove(..) => "it is switched off",
                Handling::RefusedUnless(word, advice)
                    if !setting::is_word(value, word) && !setting::is_auto(value) =>
                {
                    return Err(unsupported(&spelled, value, advice.to_owned()));
                }
                Handling::RefusedUnless(..) => "it is what is always done",
                Handling::Noted(reason) => reason,
            };
            self.notices.push(Notice::new(spelled, reason));
        } else if unknown::is_known(path) {
            // The deprecated `cpu_offload` and `cpu_offload_param` are switches in these sections' place.
            let is_offload = path.starts_with("zero_optimization.offload_");
            match (value, setting::flag(value)) {
                (Value::Object(entries), _) => self.section(path, &spelled, entries),
                (_, Some(on)) if path == "zero_optimization" => {
                    self.settings.insert(keys::STAGE, Setting::Count(usize::from(on)));
                }
                (_, Some(on)) if is_offload => {
                    self.entry(&join(path, "device"), spelled, &if on { "cpu" } else { "none" }.into())?;
                }
                _ if is_offload && setting::is_auto(value) => {
                    self.entry(&join(path, "device"), spelled, value)?
                }
                _ if is_offload => {
                    return Err(invalid(&spelled, value, "a section in braces, true or false".to_owned()));
                }
                _ => return Err(invalid(&spelled, value, "a section in braces".to_owned())),
            }
        } else {
            self.notices.push(unknown::judge(path, spelled)?);
        }
        Ok(())
    }
}

fn is_on(value: &Value, limit: i8) -> bool {
    match value {
        Value::Null => false,
        Value::Object(section) => {
            let sizes = || section.iter().filter(|(key, _)| limit == 1 && key.ends_with("size"));
            let is_one_rank = sizes().next().is_some() && !sizes().any(|(_, size)| is_on(size, limit));
            !is_one_rank && switch(section).unwrap_or(!section.is_empty())
        }
        _ if setting::is_auto(value) => false,
        _ => {
            setting::signed(value).map_or(setting::flag(value) != Some(false), |number| number > limit.into())
        }
    }
}

/// A section's `enabled`, or else whether any section inside it is enabled. None if there is no such key.
fn switch(section: &Map<String, Value>) -> Option<bool> {
    let inner = || section.values().filter_map(Value::as_object).filter_map(switch).max();
    section.get("enabled").map(|on| is_on(on, 0)).or_else(inner)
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
