//! One line of a data file, checked and turned into tokens.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use zero_models::Sample;

/// What a line holds.
pub enum Line {
    Tokens(Sample),
    Text(String),
}

/// A whole number, also as `7.0`, which is how data frames write a column that once held a gap.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
struct Whole(i64);

impl TryFrom<f64> for Whole {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        let whole = number as i64;
        if whole as f64 == number { Ok(Self(whole)) } else { Err(format!("{number:?} is not a token")) }
    }
}

#[derive(Deserialize)]
struct Fields {
    input_ids: Option<Vec<Whole>>,
    labels: Option<Vec<Whole>>,
    attention_mask: Option<Vec<Whole>>,
    text: Option<String>,
    messages: Option<IgnoredAny>,
}

impl Line {
    pub fn parse(bytes: &[u8], vocab_size: usize) -> Result<Self> {
        const FORM: &str = r#"each line must be an object such as {"text": "..."} or {"input_ids": [1, 2]}"#;
        let line = str::from_utf8(bytes).ok().filter(|line| !line.contains('\0'));
        let line = line.context("not UTF-8 text; save the file as UTF-8")?;
        ensure!(line.trim_start().starts_with('{'), "not a JSON object; {FORM}");
        let fields: Fields = serde_json::from_str(line).map_err(|error| {
            // The parser saw this line alone, so only its column means anything.
            let message = error.to_string();
            let problem = message.rsplit_once(" at line ").map_or(message.as_str(), |(problem, _)| problem);
            anyhow!("{problem} at column {}; {FORM}", error.column())
        })?;
        match fields {
            Fields { input_ids: Some(ids), labels, attention_mask: mask, .. } => {
                for (name, found) in [
                    ("labels", labels.as_ref().map(Vec::len)),
                    ("attention_mask", mask.as_ref().map(Vec::len)),
                ] {
                    let found = found.unwrap_or(ids.len());
                    ensure!(
                        found == ids.len(),
                        "`{name}` has {found} entries, but `input_ids` has {}",
                        ids.len()
                    );
                }
                let kept = mask.map_or(Ok(0..ids.len()), |mask| unpadded(&mask))?;
                let keep = |all: Vec<Whole>| all[kept.clone()].iter().map(|whole| whole.0).collect();
                Ok(Self::Tokens(Sample::new(keep(ids), labels.map(keep), vocab_size)?))
            }
            Fields { labels: Some(_), .. } => bail!("has `labels` but no `input_ids`"),
            Fields { text: Some(text), .. } => Ok(Self::Text(text)),
            Fields { messages: Some(_), .. } => {
                bail!("`messages` is not supported; apply the chat template and give `text`")
            }
            _ => bail!("has neither `text` nor `input_ids`; {FORM}"),
        }
    }
}

/// Where the real tokens are in a line that was padded in advance.
fn unpadded(mask: &[Whole]) -> Result<Range<usize>> {
    let start = mask.iter().take_while(|keep| keep.0 == 0).count();
    let end = start + mask[start..].iter().take_while(|keep| keep.0 == 1).count();
    let is_padding = mask[end..].iter().all(|keep| keep.0 == 0);
    ensure!(is_padding, "`attention_mask` must be one run of ones, with zeros before or after it");
    Ok(start..end)
}
