//! ZeRO's formula for the model's state on one rank.

/// Bytes of each kind of state.
#[derive(Clone, Copy, Debug)]
pub struct States {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
}

impl States {
    /// What a rank holds of a tensor whose elements cost this much each. Stage 1 divides the optimizer's state
    /// among the ranks, stage 2 the gradients too, and stage 3 the weights too.
    pub fn on_rank(self, elements: usize, ranks: usize, stage: u8) -> Self {
        let held =
            |divided_from| if stage >= divided_from { elements.div_ceil(ranks) } else { elements } as f64;
        Self {
            weights: self.weights * held(3),
            gradients: self.gradients * held(2),
            optimizer: self.optimizer * held(1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Figure 1 of Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models".
    #[test]
    fn sixteen_bytes_a_parameter_give_the_zero_papers_figures() {
        let paper = States { weights: 2.0, gradients: 2.0, optimizer: 12.0 };
        let gigabytes = [0, 1, 2, 3].map(|stage| {
            let States { weights, gradients, optimizer } = paper.on_rank(7_500_000_000, 64, stage);
            format!("{:.1}", (weights + gradients + optimizer) / 1e9)
        });
        assert_eq!(gigabytes, ["120.0", "31.4", "16.6", "1.9"]);
    }

    #[test]
    fn a_shard_includes_its_padding() {
        assert_eq!(States { weights: 2.0, gradients: 0.0, optimizer: 0.0 }.on_rank(10, 4, 3).weights, 6.0);
    }
}
