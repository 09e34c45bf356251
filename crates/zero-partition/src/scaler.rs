//! The loss scale, step for step as DeepSpeed's ZeRO optimizers steer it.

use serde::{Deserialize, Serialize};

use crate::config::{Config, LossScale};

/// More than any run takes, and few enough that counting on cannot overflow.
pub(crate) const MOST_STEPS: u64 = 1 << 53;

/// Gradients overflowed, and the scale may not fall any further.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("gradients overflow even at the minimum loss scale, {scale}")]
pub(crate) struct AtMinimum {
    pub(crate) scale: f64,
}

/// What a dynamic scale has learnt, as checkpoints hold it. Its rules stay the config's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScalerState {
    pub(crate) scale: f64,
    pub(crate) hysteresis_left: u64,
    pub(crate) clean_steps: u64,
}

impl ScalerState {
    pub(crate) fn is_valid(self) -> bool {
        self.scale.is_normal() && self.scale > 0.0 && self.clean_steps <= MOST_STEPS
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LossScaler {
    scale: f64,
    dynamic: Option<Dynamic>,
}

#[derive(Clone, Debug, PartialEq)]
struct Dynamic {
    minimum: f64,
    window: u64,
    hysteresis: u64,
    /// Whether every clean step refills the hysteresis, and not only one that raises the scale.
    consecutive: bool,
    /// The scale falls on the overflow that finds this at 1.
    hysteresis_left: u64,
    clean_steps: u64,
}

impl LossScaler {
    pub(crate) fn new(config: &Config) -> Self {
        match config.loss_scale() {
            LossScale::Fixed(scale) => Self { scale, dynamic: None },
            LossScale::Dynamic { initial, minimum, window, hysteresis, consecutive } => {
                let hysteresis_left = hysteresis;
                let dynamic =
                    Dynamic { minimum, window, hysteresis, consecutive, hysteresis_left, clean_steps: 0 };
                Self { scale: initial, dynamic: Some(dynamic) }
            }
        }
    }

    /// The scale for the next step.
    pub(crate) fn scale(&self) -> f64 {
        self.scale
    }

    pub(crate) fn is_dynamic(&self) -> bool {
        self.dynamic.is_some()
    }

    pub(crate) fn state(&self) -> Option<ScalerState> {
        let &Dynamic { hysteresis_left, clean_steps, .. } = self.dynamic.as_ref()?;
        Some(ScalerState { scale: self.scale, hysteresis_left, clean_steps })
    }

    /// A fixed scale, then or now, has nothing to take over.
    pub(crate) fn restore(&mut self, saved: Option<ScalerState>) {
        if let (Some(dynamic), Some(saved)) = (&mut self.dynamic, saved) {
            self.scale = saved.scale.max(dynamic.minimum.min(self.scale));
            dynamic.hysteresis_left = saved.hysteresis_left.min(dynamic.hysteresis);
            dynamic.clean_steps = saved.clean_steps;
        }
    }

    /// Takes a step's verdict. Gradients must be unscaled by the scale from before this call.
    pub(crate) fn update(&mut self, overflow: bool) -> Result<(), AtMinimum> {
        let Some(state) = &mut self.dynamic else { return Ok(()) };
        if overflow {
            if state.hysteresis_left > 1 {
                state.hysteresis_left -= 1;
            } else if self.scale == state.minimum {
                return Err(AtMinimum { scale: self.scale });
            } else {
                self.scale = (self.scale / 2.0).max(state.minimum);
            }
            state.clean_steps = 0;
            return Ok(());
        }
        let grows = state.clean_steps > 0 && state.clean_steps.is_multiple_of(state.window);
        if grows {
            self.scale *= 2.0;
        }
        if grows || state.consecutive {
            state.hysteresis_left = state.hysteresis;
        }
        state.clean_steps += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::tests::cases;

    #[test]
    fn traces_match_deepspeed_across_saves() {
        for case in cases("loss_scale.json") {
            let (name, want) = (&case["name"], &case["loss_scaler"]);
            let config = Config::from_json(json!({"fp16": case["fp16"]})).unwrap();
            let mut scaler = LossScaler::new(&config);
            assert_eq!(want["initial_scale"], scaler.scale(), "{name}");
            let (mut scales, mut raises_at) = (Vec::new(), None);
            for (index, overflow) in (0..).zip(case["overflow"].as_array().unwrap()) {
                if scaler.update(overflow == 1).is_err() {
                    raises_at = Some(index);
                    break;
                }
                scales.push(scaler.scale());
                let saved = serde_json::from_value(json!(scaler.state())).unwrap();
                scaler = LossScaler::new(&config);
                scaler.restore(saved);
            }
            let want_scales: Vec<f64> = serde_json::from_value(want["scale_after"].clone()).unwrap();
            assert_eq!((scales, raises_at), (want_scales, want["raises_at"].as_u64()), "{name}");
        }
    }

    #[test]
    fn a_saved_scale_must_be_a_positive_normal_number() {
        let valid = |scale, clean_steps| ScalerState { scale, hysteresis_left: 1, clean_steps }.is_valid();
        assert!(valid(0.5, MOST_STEPS) && !valid(0.5, MOST_STEPS + 1));
        for scale in [0.0, -2.0, f64::MIN_POSITIVE / 2.0, f64::INFINITY, f64::NAN] {
            assert!(!valid(scale, 0), "{scale}");
        }
    }

    #[test]
    fn only_fp16_scales_the_loss() {
        let json = json!({"bf16": {"enabled": true}, "fp16": {"loss_scale": 8}});
        let mut scaler = LossScaler::new(&Config::from_json(json).unwrap());
        for overflow in [true, true, true, false] {
            assert_eq!((scaler.update(overflow), scaler.scale()), (Ok(()), 1.0));
        }
    }
}
