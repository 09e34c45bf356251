//! Rotary position embeddings and their scalings, from either spelling that `config.json` has had.
//!
//! Frequencies are computed in fp32, as when the models were trained.

use std::f32::consts::TAU;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;
use zero_candle::ops::Rope;

use crate::Result;
use crate::json::{JsonFile, is_off};

const SUPPORTED: &str =
    "only default, linear, dynamic, llama3 and yarn rotary embeddings over the whole head are implemented";
const SHARE: &str = "partial_rotary_factor";
/// At the top level of the file, this wins over the section's.
const CONTEXT: &str = "original_max_position_embeddings";

/// Each kind, and the keys that it reads.
const KINDS: [(&str, &[&str]); 5] = [
    ("default", &[]),
    ("linear", &["factor"]),
    ("dynamic", &["factor"]),
    ("llama3", &["factor", "low_freq_factor", "high_freq_factor", CONTEXT]),
    (
        "yarn",
        &[
            "factor",
            CONTEXT,
            "attention_factor",
            "mscale",
            "mscale_all_dim",
            "beta_fast",
            "beta_slow",
            "truncate",
        ],
    ),
];

/// A model's rope. Clones share its tables.
#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    rope: Rope,
    attention_factor: Option<f64>,
    dynamic: Option<Arc<Dynamic>>,
}

/// Dynamic NTK scaling: a sequence beyond the model's context gets a larger theta.
#[derive(Debug)]
struct Dynamic {
    theta: f32,
    factor: f32,
    context: usize,
    /// The last such length and its rope, which all blocks use in turn.
    last: Mutex<Option<(usize, Rope)>>,
}

impl Rotary {
    /// Keys of the section that its kind does not read are added to `unread`.
    pub(crate) fn read(
        file: &JsonFile,
        head_dim: usize,
        max_positions: usize,
        unread: &mut Vec<String>,
    ) -> Result<Self> {
        // Where a file has both sections, transformers reads the older.
        let name =
            if file.value("rope_scaling").is_none_or(is_off) { "rope_parameters" } else { "rope_scaling" };
        let section = Section { file, name, head_dim, max_positions };
        let (kind, theta) = (section.kind(unread)?, section.theta()?);
        let mut rotary = Self { rope: Rope::new(head_dim, theta), attention_factor: None, dynamic: None };
        match kind {
            "linear" => {
                let factor = section.required("factor")? as f32;
                rotary.rope = Rope::from_frequencies(section.plain()?.map(|plain| plain / factor).collect());
            }
            "llama3" => rotary.rope = section.llama3()?,
            "yarn" => {
                let factor = section.yarn_factor()?;
                rotary.rope = section.yarn(factor as f32)?;
                rotary.attention_factor = Some(section.yarn_attention_factor(factor)?);
            }
            "dynamic" => {
                if head_dim == 2 || max_positions == 0 {
                    let needs = "a `head_dim` above 2 and a `max_position_embeddings` above 0";
                    return Err(file.invalid(format!("dynamic rope scaling needs {needs}")));
                }
                let (factor, last) = (section.required("factor")? as f32, Mutex::default());
                rotary.dynamic = Some(Arc::new(Dynamic { theta, factor, context: max_positions, last }));
            }
            _ => {}
        }
        Ok(rotary)
    }

    /// What YaRN multiplies the queries and the keys by.
    pub(crate) fn attention_factor(&self) -> Option<f64> {
        self.attention_factor
    }

    /// The length past which dynamic scaling starts.
    pub(crate) fn dynamic_from(&self) -> Option<usize> {
        self.dynamic.as_ref().map(|dynamic| dynamic.context)
    }

    /// The rope for a micro-batch. Only dynamic scaling asks for the tokens of its `longest` sample.
    pub(crate) fn rope(
        &self,
        longest: impl FnOnce() -> candle_core::Result<usize>,
    ) -> candle_core::Result<Rope> {
        let Some(Dynamic { theta, factor, context, last }) = self.dynamic.as_deref() else {
            return Ok(self.rope.clone());
        };
        let (len, dim) = (longest()?, self.rope.head_dim());
        if len <= *context {
            return Ok(self.rope.clone());
        }
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|last| last.0 != len);
        let stretch = factor * len as f32 / *context as f32 - (factor - 1.0);
        let make = || (len, Rope::new(dim, theta * stretch.powf(dim as f32 / (dim - 2) as f32)));
        Ok(last.get_or_insert_with(make).1.clone())
    }
}

/// The part of the file that describes the rope.
struct Section<'a> {
    file: &'a JsonFile,
    name: &'static str,
    head_dim: usize,
    max_positions: usize,
}

impl Section<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.name)
    }

    /// The kind of scaling, once every key has been accounted for.
    fn kind(&self, unread: &mut Vec<String>) -> Result<&'static str> {
        let (file, find) = (self.file, |given: &Value| KINDS.into_iter().find(|kind| given == kind.0));
        let kind_key =
            self.key(if file.value(&self.key("rope_type")).is_some() { "rope_type" } else { "type" });
        file.require(self.name, |given| given.is_object() || is_off(given), SUPPORTED)?;
        file.require(&kind_key, |kind| find(kind).is_some(), SUPPORTED)?;
        let (kind, read) = file.value(&kind_key).and_then(find).unwrap_or(KINDS[0]);
        // The default kind rotates the whole head whatever this says.
        let share = if file.value(&self.key(SHARE)).is_some() { self.key(SHARE) } else { SHARE.to_owned() };
        if file.value(&share).is_some_and(|share| share.as_f64() != Some(1.0)) {
            file.require(&share, |_| read.is_empty(), SUPPORTED)?;
            unread.push(share);
        }
        for (name, value) in file.value(self.name).and_then(Value::as_object).into_iter().flatten() {
            // A section for each kind of layer, and positions on several axes, belong to other architectures.
            file.require(&self.key(name), |value| !value.is_object() && name != "mrope_section", SUPPORTED)?;
            let is_read =
                read.iter().chain(&["rope_type", "type", "rope_theta", SHARE]).any(|known| known == name);
            unread.extend((!is_read && !is_off(value)).then(|| self.key(name)));
        }
        Ok(kind)
    }

    fn required(&self, name: &str) -> Result<f64> {
        let key = self.key(name);
        self.file.positive(&key)?.ok_or_else(|| self.file.invalid(format!("`{key}` is missing")))
    }

    /// A number for which 0 is as good as none.
    fn unless_off(&self, name: &str) -> Result<Option<f64>> {
        let key = self.key(name);
        if self.file.value(&key).is_none_or(is_off) { Ok(None) } else { self.file.positive(&key) }
    }

    fn theta(&self) -> Result<f32> {
        Ok(self.file.positive(&self.key("rope_theta"))?.or(self.file.positive("rope_theta")?).unwrap_or(1e4)
            as f32)
    }

    /// The length that the model was first trained on.
    fn context(&self) -> Result<f64> {
        let given = self.file.positive(CONTEXT)?.or(self.file.positive(&self.key(CONTEXT))?);
        Ok(given.unwrap_or(self.max_positions as f64))
    }

    /// The frequency of each pair of a head's elements, before any scaling.
    fn plain(&self) -> Result<impl Iterator<Item = f32>> {
        let (theta, dim) = (self.theta()?, self.head_dim);
        Ok((0..dim / 2).map(move |pair| theta.powf((2 * pair) as f32 / dim as f32).recip()))
    }

    /// A pair that makes many rotations within the original context keeps its frequency, and others have it divided.
    fn llama3(&self) -> Result<Rope> {
        let number = |name| self.required(name).map(|number| number as f32);
        let (factor, low, high) =
            (number("factor")?, number("low_freq_factor")?, number("high_freq_factor")?);
        if high < low {
            return Err(self
                .file
                .invalid(format!("`{}` is below `low_freq_factor`", self.key("high_freq_factor"))));
        }
        let context = self.context()? as f32;
        let scale = |frequency: f32| {
            let rotations = context / (TAU / frequency);
            let kept = if rotations >= high { 1.0 } else { ((rotations - low) / (high - low)).max(0.0) };
            (1.0 - kept) * frequency / factor + kept * frequency
        };
        Ok(Rope::from_frequencies(self.plain()?.map(scale).collect()))
    }

    /// A null factor stands for the ratio of the two lengths.
    fn yarn_factor(&self) -> Result<f64> {
        match self.file.value(self.name).and_then(|section| section.get("factor")) {
            Some(Value::Null) => Ok(self.max_positions as f64 / self.context()?),
            _ => self.required("factor"),
        }
    }

    /// As [`llama3`](Self::llama3), but with a blend that is linear in the pairs' numbers.
    fn yarn(&self, factor: f32) -> Result<Rope> {
        let (dim, theta, context) = (self.head_dim as f64, f64::from(self.theta()?), self.context()?);
        let pair_with_rotations =
            |count: f64| dim * (context / (count * std::f64::consts::TAU)).ln() / (2.0 * theta.ln());
        let low = pair_with_rotations(self.unless_off("beta_fast")?.unwrap_or(32.0));
        let high = pair_with_rotations(self.unless_off("beta_slow")?.unwrap_or(1.0));
        let truncates = self.file.optional(&self.key("truncate"))?.unwrap_or(true);
        let (low, high) = if truncates { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let (low, width) = (low as f32, if low == high { 0.001 } else { (high - low) as f32 });
        let scale = |(pair, frequency): (usize, f32)| {
            let slowed = ((pair as f32 - low) / width).clamp(0.0, 1.0);
            slowed * frequency / factor + (1.0 - slowed) * frequency
        };
        Ok(Rope::from_frequencies(self.plain()?.enumerate().map(scale).collect()))
    }

    fn yarn_attention_factor(&self, factor: f64) -> Result<f64> {
        let magnitude = |mscale: f64| if factor <= 1.0 { 1.0 } else { 0.1 * mscale * factor.ln() + 1.0 };
        let usual = match self.unless_off("mscale")?.zip(self.unless_off("mscale_all_dim")?) {
            Some((own, all)) => magnitude(own) / magnitude(all),
            None => magnitude(1.0),
        };
        Ok(self.file.positive(&self.key("attention_factor"))?.unwrap_or(usual))
    }
}
