//! Floats of each precision, which tests hold as `f64`.

use half::{bf16, f16};

use crate::cuda::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The gap between 1 and the next value.
    pub fn epsilon(self) -> f64 {
        match self {
            Self::F32 => f32::EPSILON.into(),
            Self::F16 => f16::EPSILON.into(),
            Self::Bf16 => bf16::EPSILON.into(),
        }
    }

    pub fn encode(self, values: &[f64]) -> Vec<u8> {
        let bytes = |&value: &f64| match self {
            Self::F32 => (value as f32).to_le_bytes().to_vec(),
            Self::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            Self::Bf16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        };
        values.iter().flat_map(bytes).collect()
    }

    fn decode(self, bytes: &[u8]) -> Vec<f64> {
        let value = |bytes: &[u8]| match self {
            Self::F32 => f64::from(f32::from_le_bytes(bytes.try_into().unwrap())),
            Self::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Self::Bf16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        };
        bytes.chunks(self.size()).map(value).collect()
    }

    /// Values between -1 and 1 that this format holds exactly.
    pub fn random(self, count: usize, rng: &mut fastrand::Rng) -> Vec<f64> {
        self.decode(&self.encode(&(0..count).map(|_| 2.0 * rng.f64() - 1.0).collect::<Vec<_>>()))
    }

    pub fn download(self, gpu: &Gpu, from: u64, count: usize) -> Vec<f64> {
        self.decode(&gpu.download(from, count * self.size()))
    }
}

#[track_caller]
pub fn assert_close(got: &[f64], want: &[f64], tolerance: f64) {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance, "element {index}: got {got}, want {want}");
    }
}
