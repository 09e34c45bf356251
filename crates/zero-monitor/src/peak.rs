//! The most arithmetic that a job's devices can do.

use std::collections::BTreeMap;

use zero_partition::{Comm, DType, Device};

use crate::error::Result;

/// Dense TFLOP/s in bf16 or fp16, from NVIDIA's data sheets. The first row whose words are all in the name counts.
const GPUS: [(&str, f64); 7] = [
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.0),
    ("H200", 989.0),
    ("A100", 312.0),
    ("L40S", 362.0),
];

/// Collective: the floating-point operations a second that the job's GPUs can do together in `dtype`.
///
/// It is known for whole A100, L40S, H100 and H200 GPUs in bf16 and fp16, and not for a CPU.
///
/// # Errors
/// If the job has failed.
pub fn peak_flops(comm: &Comm, dtype: DType) -> Result<Option<f64>> {
    let all = comm.exchange("naming the devices", &identify(comm.device()))?;
    Ok(total(&all).filter(|_| matches!(dtype, DType::BF16 | DType::F16)))
}

/// A GPU's 16 bytes of UUID and then its name, or nothing for a CPU.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn identify(device: &Device) -> Vec<u8> {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = device.gpu() {
        return [&gpu.uuid(), gpu.name().as_bytes()].concat();
    }
    Vec::new()
}

/// A GPU that ranks share counts once.
fn total(identities: &[Vec<u8>]) -> Option<f64> {
    let gpus: Option<BTreeMap<_, _>> =
        identities.iter().map(|bytes| bytes.split_first_chunk::<16>()).collect();
    gpus?.into_values().map(|name| listed(&String::from_utf8_lossy(name))).sum()
}

fn listed(name: &str) -> Option<f64> {
    let has = |word: &str| name.split([' ', '-']).any(|part| part.eq_ignore_ascii_case(word));
    // A MIG instance is a part of the GPU that it is named after.
    GPUS.iter().find(|(words, _)| words.split(' ').all(has) && !has("MIG")).map(|(_, tflops)| tflops * 1e12)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_known_by_whole_words_of_its_name() {
        for (name, tflops) in [
            ("NVIDIA H100 80GB HBM3", Some(989.0)),
            ("NVIDIA H100 PCIe", Some(756.0)),
            ("NVIDIA A100-PCIE-40GB", Some(312.0)),
            ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
            ("NVIDIA RTX A1000", None),
        ] {
            assert_eq!(listed(name).map(|flops| flops / 1e12), tflops, "{name}");
        }
    }

    #[test]
    fn each_gpu_counts_once_and_one_unknown_device_hides_the_total() {
        let gpu = |uuid: u8, name: &str| [&[uuid; 16], name.as_bytes()].concat();
        assert_eq!(total(&[gpu(0, "A100"), gpu(0, "A100"), gpu(1, "L40S")]), Some(674e12));
        assert_eq!(total(&[gpu(0, "A100"), gpu(1, "T4")]), None);
        assert_eq!(total(&[Vec::new()]), None);
    }
}
