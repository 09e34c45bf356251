//! The frequencies of rotary position embeddings, from either spelling that `config.json` has had.

use std::f32::consts::TAU;

use serde_json::Value;

use crate::Result;
use crate::json::{JsonFile, is_off};

const SUPPORTED: &str =
    "only default, linear and llama3 rotary embeddings over the whole head are implemented";
const SHARE: &str = "partial_rotary_factor";
/// At the top level of the file, this wins over the section's.
const CONTEXT: &str = "original_max_position_embeddings";
const LLAMA3: [&str; 4] = ["factor", "low_freq_factor", "high_freq_factor", CONTEXT];

/// One frequency for each pair of a head's elements. They are computed in fp32, as when the models were trained.
/// Keys of the section that its kind does not read are added to `unread`.
pub(crate) fn frequencies(
    file: &JsonFile,
    head_dim: usize,
    max_positions: usize,
    unread: &mut Vec<String>,
) -> Result<Vec<f32>> {
    // Where a file has both sections, transformers reads the older.
    let section =
        if file.value("rope_scaling").is_none_or(is_off) { "rope_parameters" } else { "rope_scaling" };
    let key = |name: &str| format!("{section}.{name}");
    let kind_key = key(if file.value(&key("rope_type")).is_some() { "rope_type" } else { "type" });
    file.require(section, |given| given.is_object() || is_off(given), SUPPORTED)?;
    file.require(&kind_key, |kind| kind == "default" || kind == "linear" || kind == "llama3", SUPPORTED)?;
    let read = match file.value(&kind_key).and_then(Value::as_str) {
        Some("linear") => &LLAMA3[..1],
        Some("llama3") => &LLAMA3[..],
        _ => &[],
    };
    // The default kind turns the whole head whatever this says.
    let share = if file.value(&key(SHARE)).is_some() { key(SHARE) } else { SHARE.to_owned() };
    if file.value(&share).is_some_and(|share| share.as_f64() != Some(1.0)) {
        file.require(&share, |_| read.is_empty(), SUPPORTED)?;
        unread.push(share);
    }
    for (name, value) in file.value(section).and_then(Value::as_object).into_iter().flatten() {
        // A section for each kind of layer, and positions on several axes, belong to other architectures.
        file.require(&key(name), |value| !value.is_object() && name != "mrope_section", SUPPORTED)?;
        let is_read =
            read.iter().chain(&["rope_type", "type", "rope_theta", SHARE]).any(|known| known == name);
        unread.extend((!is_read && !is_off(value)).then(|| key(name)));
    }

    let number = |name: &&str| {
        let number = match *name {
            CONTEXT => file.positive(CONTEXT)?.or(file.positive(&key(name))?).or(Some(max_positions as f64)),
            _ => file.positive(&key(name))?,
        };
        number.map(|number| number as f32).ok_or_else(|| file.invalid(format!("`{}` is missing", key(name))))
    };
    let theta = file.positive(&key("rope_theta"))?.or(file.positive("rope_theta")?).unwrap_or(1e4) as f32;
    let plain = (0..head_dim / 2).map(|pair| theta.powf((2 * pair) as f32 / head_dim as f32).recip());
    match read.iter().map(number).collect::<Result<Vec<_>>>()?[..] {
        [factor] => Ok(plain.map(|frequency| frequency / factor).collect()),
        [_, low, high, _] if high < low => {
            Err(file.invalid(format!("`{}` is below `low_freq_factor`", key("high_freq_factor"))))
        }
        // A pair that turns often within the original context keeps its speed, and one that does not is slowed.
        [factor, low, high, context] => Ok(plain
            .map(|frequency| {
                let turns = context / (TAU / frequency);
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                (1.0 - kept) * frequency / factor + kept * frequency
            })
            .collect()),
        _ => Ok(plain.collect()),
    }
}
