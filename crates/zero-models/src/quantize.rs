//! Quantised bases: the linears that are quantised as they load, and those that the files hold so already.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zero_partition::{Code, DType, Encoding, ParamSpec, Scales};

use crate::names::{LINEARS, module_of};
use crate::stored::Stored;
use crate::{Error, LlamaConfig, Result};

const SETTINGS: &str = "quantization_config";

/// How the blocks' frozen linears are quantised under an adapter. [`Llama::with_quantize`](crate::Llama::with_quantize)
/// applies it.
///
/// ```
/// use zero_models::Quantize;
/// use zero_partition::{DType, Encoding, ParamSpec};
///
/// let encoding = |name| Quantize::Nf4.declare(ParamSpec::new(name, [8, 8], DType::BF16).frozen()).encoding();
/// assert_eq!(encoding("model.layers.0.mlp.up_proj.weight"), Some(Encoding::NF4));
/// assert_eq!((encoding("lm_head.weight"), "fp8".parse()), (None, Ok(Quantize::Fp8)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// QLoRA's [`Encoding::NF4`].
    Nf4,
    /// [`Encoding::FP8`].
    Fp8,
}

impl Quantize {
    pub(crate) fn encoding(self) -> Encoding {
        match self {
            Self::Nf4 => Encoding::NF4,
            Self::Fp8 => Encoding::FP8,
        }
    }

    /// The declaration, encoded if it is the frozen weight of one of a block's linears.
    pub fn declare(self, spec: ParamSpec) -> ParamSpec {
        let is_linear = LINEARS.iter().any(|linear| module_of(spec.name()).ends_with(linear));
        let applies = is_linear && spec.name().ends_with(".weight") && !spec.is_trainable();
        if applies { spec.encoded(self.encoding()) } else { spec }
    }

    /// What a `quantization_config` describes, if that is supported.
    fn of(settings: &Value) -> Option<Self> {
        let is_fp8 = |group: &Value| group["weights"]["type"] == "float" && group["weights"]["num_bits"] == 8;
        match settings["quant_method"].as_str()? {
            "bitsandbytes" => (settings["load_in_8bit"] != true && settings["bnb_4bit_quant_type"] == "nf4")
                .then_some(Self::Nf4),
            "fp8" | "fbgemm_fp8" => Some(Self::Fp8),
            "compressed-tensors" => {
                settings["config_groups"].as_object()?.values().all(is_fp8).then_some(Self::Fp8)
            }
            _ => None,
        }
    }
}

impl fmt::Display for Quantize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.encoding().code().name())
    }
}

impl FromStr for Quantize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Nf4, Self::Fp8].into_iter().find(|known| known.to_string() == text).ok_or("give nf4 or fp8")
    }
}

impl LlamaConfig {
    /// How its `quantization_config` says that the weights are stored, if it has one of a supported kind.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/quantised/model");
    /// assert_eq!(zero_models::LlamaConfig::read(folder)?.quantize(), Some(zero_models::Quantize::Nf4));
    /// # Ok::<(), zero_models::Error>(())
    /// ```
    pub fn quantize(&self) -> Option<Quantize> {
        Quantize::of(self.entries.get(SETTINGS)?)
    }
}

impl Stored {
    /// Refuses settings that describe another format, and gives FP8's tiles the size that they state.
    pub(crate) fn apply_quantization(&mut self, config: &LlamaConfig) -> Result<()> {
        let Some(settings) = config.entries.get(SETTINGS).filter(|settings| !crate::json::is_off(settings))
        else {
            return Ok(());
        };
        if config.quantize().is_none() {
            let named = ["quant_method", "bnb_4bit_quant_type", "load_in_8bit", "format"];
            let found = named.iter().filter_map(|key| Some(format!("{key} {}", settings.get(key)?)));
            return Err(Error::Unsupported {
                path: self.settings.clone(),
                key: SETTINGS.to_owned(),
                found: found.collect::<Vec<_>>().join(", "),
                supported: "use the model's unquantised, bitsandbytes NF4 or FP8 weights",
            });
        }
        let stated = tile_sizes(settings);
        for spec in self.quantised.values_mut().filter(|_| !stated.is_empty()) {
            let (Some(Scales::Tiles(down, across)), &[rows, columns]) =
                (spec.encoding().map(Encoding::scales), spec.shape())
            else {
                continue;
            };
            let grid = |[down, across]: [usize; 2]| [rows.div_ceil(down), columns.div_ceil(across)];
            let Some(&[down, across]) = stated.iter().find(|&&tile| grid(tile) == grid([down, across]))
            else {
                let (name, found) = (spec.name().to_owned(), grid([down, across]));
                return Err(self.mismatch(format!(
                    "its tiles of {stated:?} do not give the {found:?} scales of `{name}`"
                )));
            };
            *spec = spec.clone().encoded(Encoding::new(Code::Fp8, Scales::Tiles(down, across)));
        }
        Ok(())
    }

    /// Whether a tensor is no weight, but describes a quantised one. The scales of FP8 inputs go unused, as
    /// activations are not quantised.
    pub(crate) fn is_scale(&self, name: &str) -> bool {
        let of_inputs =
            [".input_scale", ".activation_scale"].iter().find_map(|suffix| name.strip_suffix(suffix));
        let of_inputs = of_inputs.map(|module| format!("{module}.weight"));
        self.tensors
            .described_by(name)
            .or(of_inputs.as_deref())
            .is_some_and(|weight| self.quantised.contains_key(weight))
    }
}

/// The rows and columns under one FP8 scale: transformers' size, or that of each of compressed-tensors' groups.
fn tile_sizes(settings: &Value) -> Vec<[usize; 2]> {
    let groups = settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let stated = groups.flat_map(|group| {
        [group["weights"]["block_structure"].clone(), json!([1, group["weights"]["group_size"]])]
    });
    let sizes = stated
        .chain([settings["weight_block_size"].clone()])
        .filter_map(|size| serde_json::from_value(size).ok());
    sizes.filter(|size: &[usize; 2]| !size.contains(&0)).collect()
}

/// What an adapter records of the weights that were encoded while it trained, so that a merge can make them again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Encodings(BTreeMap<String, String>);

impl Encodings {
    /// Each as its encoding and the dtype that it was computed in, such as `nf4/64 bf16`.
    pub(crate) fn of(params: &[ParamSpec]) -> Self {
        let entry = |spec: &ParamSpec| {
            Some((spec.name().to_owned(), format!("{} {}", spec.encoding()?, spec.dtype())))
        };
        Self(params.iter().filter_map(entry).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The declaration that the parameter trained under.
    pub(crate) fn declare(&self, spec: &ParamSpec) -> Result<ParamSpec, String> {
        let Some(text) = self.0.get(spec.name()) else { return Ok(spec.clone()) };
        let (encoding, dtype) = text.split_once(' ').unwrap_or((text, ""));
        let dtype =
            DType::ALL.iter().find(|known| known.name() == dtype).ok_or(format!("`{text}` has no dtype"))?;
        Ok(spec.clone().with_dtype(*dtype).frozen().encoded(encoding.parse()?))
    }
}
