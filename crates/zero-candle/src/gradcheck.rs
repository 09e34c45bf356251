//! Comparing a function's backward pass with finite differences.

use candle_core::{DType, Device, Result, Tensor, Var, bail};

/// The most elements of one input that are moved.
const PROBES: usize = 64;

/// Checks the gradients that backward gives for `f` at `inputs` against central differences.
///
/// Use it on a block of your own: several of candle's fused ops silently have no backward. Float inputs must be
/// f32 or f64, and become variables; the others pass unchanged. The output's elements are summed with uneven
/// weights, and up to 64 evenly spread elements of each input are moved. An element passes if it is within
/// `tolerance` of the largest gradient of its input, beyond the rounding noise of the differences. 1e-2 suits
/// f32. `f` must be deterministic, and smooth near `inputs`.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use zero_candle::{check_gradients, ops};
///
/// let x = [Tensor::new(&[[0.3_f32, -1.2, 0.8], [1.5, 0.1, -0.4]], &Device::Cpu)?];
/// check_gradients(|x| ops::softmax(&x[0], 1), &x, 1e-2)?;
/// assert!(check_gradients(|x| candle_nn::ops::softmax_last_dim(&x[0]), &x, 1e-2).is_err());
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// Names the first element whose gradient is wrong or missing. Also if `f` fails, or a dtype is too coarse.
pub fn check_gradients(
    f: impl Fn(&[Tensor]) -> Result<Tensor>,
    inputs: &[Tensor],
    tolerance: f64,
) -> Result<()> {
    let inputs: Vec<_> = inputs.iter().map(Tensor::detach).collect();
    if inputs.iter().all(|input| input.dtype().is_int()) {
        bail!("check_gradients: no input is a float tensor, so there is nothing to check");
    }
    let variable = |input: &Tensor| match input.dtype().is_int() {
        true => Ok(input.clone()),
        false => Var::from_tensor(input).map(Var::into_inner),
    };
    let variables = inputs.iter().map(variable).collect::<Result<Vec<_>>>()?;
    let output = f(&variables)?;
    let weights: Vec<_> = (0..output.elem_count()).map(|index| (1.0 + 2.4 * index as f64).sin()).collect();
    let weighted = Tensor::from_slice(&weights, output.shape(), output.device())?.to_dtype(output.dtype())?;
    let gradients = (&output * weighted)?.backward()?;
    let size =
        values(&output)?.iter().zip(&weights).map(|(y, weight)| (y * weight).powi(2)).sum::<f64>().sqrt();

    for (index, variable) in variables.iter().enumerate().filter(|(_, input)| input.is_variable()) {
        let epsilon = precision(variable.dtype())?.max(precision(output.dtype())?);
        let point = values(variable)?;
        let found = gradients.get(variable).map(values).transpose()?;
        let largest = found.iter().flatten().fold(0.0, |largest: f64, gradient| largest.max(gradient.abs()));
        let probes = point.len().min(PROBES);
        for element in (0..probes).map(|probe| probe * (point.len() - 1) / (probes - 1).max(1)) {
            let step = epsilon.cbrt() * point[element].abs().max(1.0);
            let moved = |by: f64| {
                let (mut point, mut inputs) = (point.clone(), inputs.clone());
                point[element] += by;
                let tensor = Tensor::from_vec(point, variable.shape(), &Device::Cpu)?;
                inputs[index] = tensor.to_dtype(variable.dtype())?.to_device(variable.device())?;
                Ok::<f64, candle_core::Error>(
                    values(&f(&inputs)?)?.iter().zip(&weights).map(|(y, w)| y * w).sum(),
                )
            };
            let expected = (moved(step)? - moved(-step)?) / (2.0 * step);
            let gradient = found.as_ref().map(|found| found[element]);
            let limit = tolerance * largest.max(expected.abs()) + 2.0 * epsilon * size / step;
            if !(expected.is_finite() && (gradient.unwrap_or(0.0) - expected).abs() <= limit) {
                let gradient = gradient.map_or("no gradient".into(), |gradient| format!("{gradient:e}"));
                bail!(
                    "check_gradients: for element {element} of input {index}, backward gives {gradient} but \
                     finite differences give {expected:e}; look for an op that has no backward, or a wrong one"
                );
            }
        }
    }
    Ok(())
}

fn precision(dtype: DType) -> Result<f64> {
    match dtype {
        DType::F32 => Ok(f32::EPSILON.into()),
        DType::F64 => Ok(f64::EPSILON),
        _ => {
            bail!("check_gradients: {} is too coarse for finite differences; use f32 or f64", dtype.as_str())
        }
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}
