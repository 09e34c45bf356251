//! A quick comparison of the fused kernels with the portable ops, on the device that will train.

use candle_core::{DType, Device, Error, Result, Tensor, Var, bail};

use super::route::Choice;
use super::{Attention, Gelu, IGNORED_LABEL, Lora, Rope, with_portable};
use crate::ops;

/// Past one tile of a tensor core, and no multiple of it.
const ROWS: usize = 19;
const WIDTH: usize = 24;
const RANK: usize = 4;
/// The roundings by which the two may differ, as a share of a result's largest element. A portable product rounds
/// where the fused one goes on in fp32, and fused attention rounds its rotations and probabilities.
const ROUNDINGS: f32 = 8.0;
/// What the order of fp32 sums and a GPU's quick exponentials may change.
const FP32_SUMS: f32 = 1e-4;

/// Checks that candle's kernels load on `device`, and that the main fused ops there agree with their portable twins
/// in `dtype`, forward and backward. Call it before loading weights. Its inputs are small.
///
/// On a CPU it does nothing. Under [`Kernels::Portable`](super::Kernels::Portable), only candle's kernels are tried.
///
/// ```
/// use candle_core::DType;
///
/// let comm = zero_partition::Job::new().join()?;
/// zero_candle::ops::check_kernels(&zero_candle::compute_device(comm.device())?, DType::BF16)?;
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If the driver is too old for candle's kernels, a fused kernel fails, or one differs from its twin.
pub fn check_kernels(device: &Device, dtype: DType) -> Result<()> {
    if device.is_cpu() {
        return Ok(());
    }
    let probe = Tensor::ones(1, DType::F32, device).and_then(|one| one.affine(2.0, 1.0)?.to_vec1::<f32>());
    probe.map_err(explain_load_failure)?;
    if let Choice::Portable = Choice::current() { Ok(()) } else { compare(device, dtype) }
}

fn explain_load_failure(error: Error) -> Error {
    let text = error.to_string();
    let remedy = if text.contains("CUDA_ERROR_UNSUPPORTED_PTX_VERSION") {
        "the NVIDIA driver is older than the nvcc that built candle's kernels; update the driver, or rebuild with a \
         CUDA toolkit no newer than the version that `nvidia-smi` shows"
    } else if ["CUDA_ERROR_INVALID_PTX", "CUDA_ERROR_NO_BINARY_FOR_GPU"]
        .iter()
        .any(|code| text.contains(code))
    {
        "candle's kernels were built for another GPU; rebuild with CUDA_COMPUTE_CAP set to this one's, such as 80"
    } else {
        return error;
    };
    Error::Msg(format!("{remedy} ({})", text.lines().next().unwrap_or_default()))
}

type Op<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

fn compare(device: &Device, dtype: DType) -> Result<()> {
    let ids = Tensor::from_iter((0..ROWS as u32).map(|row| row * row % 7), device)?;
    let label = |row: i64| if row % 5 == 1 { IGNORED_LABEL } else { row * 7 % WIDTH as i64 };
    let labels = Tensor::from_iter((0..ROWS as i64).map(label), device)?;
    let (x, weight, row): (&[usize], &[usize], &[usize]) = (&[ROWS, WIDTH], &[WIDTH, WIDTH], &[WIDTH]);
    let check = |name, shapes: &[&[usize]], op: Op<'_>| {
        let inputs = shapes.iter().enumerate().map(|(index, dims)| {
            // An adapter is fp32, and comes after the layer's three arguments.
            Ok(Var::from_tensor(&values(dims, index, if index < 3 { dtype } else { DType::F32 }, device)?)?
                .into_inner())
        });
        agree(name, dtype, &inputs.collect::<Result<Vec<_>>>()?, op)
    };
    check("linear", &[x, weight, row], &|t| ops::linear(&t[0], &t[1], Some(&t[2]), None))?;
    check("LoRA", &[x, weight, row, &[RANK, WIDTH], &[WIDTH, RANK]], &|t| {
        ops::linear(&t[0], &t[1], Some(&t[2]), Some(Lora::new(&t[3], &t[4], 2.0).dropout(0.25, 1)))
    })?;
    check("RMSNorm", &[x, row], &|t| ops::rms_norm(&t[0], &t[1], 1e-5))?;
    check("LayerNorm", &[x, row, row], &|t| ops::layer_norm(&t[0], &t[1], Some(&t[2]), 1e-5))?;
    check("SwiGLU", &[x, x], &|t| ops::add(&ops::swiglu(&t[0], &t[1])?, &t[0]))?;
    check("GELU", &[x], &|t| ops::gelu(&t[0], Gelu::Tanh))?;
    check("embedding", &[weight], &|t| ops::embedding(&t[0], &ids))?;
    check("cross-entropy", &[x, weight], &|t| ops::cross_entropy(&t[0], &t[1], &labels, true))?;
    check("convolution", &[&[1, 2, 4, 3], &[3, 2, 3, 3]], &|t| ops::conv2d(&t[0], &t[1], None, 2, 1))?;
    // The two head sizes that have tensor-core kernels in half precision. In fp32, one kernel serves every size.
    // Each length spans more than one tile of keys, and two query heads share the key head.
    let (len, dims) = if dtype == DType::F32 { (35, &[16][..]) } else { (99, &[64, 128][..]) };
    for &dim in dims {
        let options = Attention::causal(dim).rope(&Rope::new(dim, 1e4));
        check("attention", &[&[len, 2 * dim], &[len, dim], &[len, dim]], &|t| {
            ops::attention(&t[0], &t[1], &t[2], &options)
        })?;
    }
    Ok(())
}

/// Values in ±1 without a pattern, the same on every run.
fn values(dims: &[usize], seed: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let value = |index: usize| ((index * index + 977 * seed) as f64 * 0.618).sin() as f32;
    let values = Tensor::from_iter((0..dims.iter().product()).map(value), &Device::Cpu)?;
    values.reshape(dims)?.to_dtype(dtype)?.to_device(device)
}

/// The op's output, and each input's gradient, on the host.
fn results(inputs: &[Tensor], op: Op<'_>) -> Result<Vec<Vec<f32>>> {
    let output = op(inputs)?;
    let upstream = values(output.dims(), inputs.len(), output.dtype(), output.device())?;
    let gradients = ops::backward_from(&[(&output, &upstream)])?;
    let results = [&output].into_iter().chain(inputs.iter().filter_map(|input| gradients.get(input)));
    results
        .map(|x| x.detach().to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1())
        .collect()
}

fn agree(name: &str, dtype: DType, inputs: &[Tensor], op: Op<'_>) -> Result<()> {
    const REMEDY: &str = "train with `--kernels portable` (`ops::set_kernels` in a program), and report this";
    let kernel =
        format!("the fused {name} kernel in {} on {:?}", dtype.as_str(), inputs[0].device().location());
    let portable = with_portable(|| results(inputs, op))?;
    let fused =
        results(inputs, op).map_err(|error| Error::Msg(format!("{kernel} failed: {error}; {REMEDY}")))?;
    let rounding = match dtype {
        DType::BF16 => 2_f32.powi(-8),
        DType::F16 => 2_f32.powi(-11),
        _ => 0.0,
    };
    for (index, (fused, portable)) in fused.iter().zip(&portable).enumerate() {
        let largest = portable.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
        let close = |(a, b): (&f32, &f32)| (a - b).abs() <= (ROUNDINGS * rounding + FP32_SUMS) * largest;
        if let Some(at) = fused.iter().zip(portable).position(|pair| !close(pair)) {
            let result =
                if index == 0 { "its output".into() } else { format!("argument {index}'s gradient") };
            bail!(
                "{kernel} differs from the portable one: element {at} of {result} is {}, not {}; {REMEDY}",
                fused[at],
                portable[at]
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_kernels_pass() -> Result<()> {
        [DType::F32, DType::BF16, DType::F16].into_iter().try_for_each(|dtype| compare(&Device::Cpu, dtype))
    }

    #[test]
    fn a_wrong_value_or_gradient_names_the_flag() -> Result<()> {
        let x = [Var::from_tensor(&values(&[9], 0, DType::BF16, &Device::Cpu)?)?.into_inner()];
        let refusal = |fused: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let op = |t: &[Tensor]| {
                if let Choice::Portable = Choice::current() { ops::relu(&t[0]) } else { fused(&t[0]) }
            };
            agree("ReLU", DType::BF16, &x, &op).unwrap_err().to_string()
        };
        for (message, result) in [
            (refusal(&|x| ops::relu(x)? * 1.1), "its output"),
            (refusal(&|x| ops::relu(x)? * f64::NAN), "is NaN"),
            (refusal(&|x| ops::relu(x)? + (x - x.detach())?), "argument 1's gradient"),
        ] {
            assert!(message.contains(result) && message.contains("`--kernels portable`"), "{message}");
        }
        Ok(())
    }
}
