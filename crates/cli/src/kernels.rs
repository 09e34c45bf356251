//! `--kernels`, and the check of a GPU's kernels before a job loads its weights.

use anyhow::Result;
use candle_core::{DType, Device};
use zero_candle::ops::{self, Kernels};

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Kind {
    /// Our own kernels
    #[default]
    Fused,
    /// Plain candle ops: several times slower, to rule the fused kernels out as a fault's cause
    Portable,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct KernelArgs {
    /// What computes the layers
    #[arg(long, value_enum, default_value_t, value_name = "KIND")]
    kernels: Kind,
}

impl KernelArgs {
    /// Chooses the kernels and, on a GPU, checks them in the job's dtype.
    pub fn start(&self, device: &Device, dtype: DType) -> Result<()> {
        ops::set_kernels(match self.kernels {
            Kind::Fused => Kernels::Fused,
            Kind::Portable => Kernels::Portable,
        });
        Ok(ops::check_kernels(device, dtype)?)
    }
}
