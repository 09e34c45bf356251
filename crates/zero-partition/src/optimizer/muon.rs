//! Muon's update of one whole parameter: Nesterov momentum, made nearly orthogonal by a Newton-Schulz iteration.
//!
//! The iteration runs in bf16 with fp32 sums, and rounds where `torch.optim.Muon` does. All that is element-wise is the
//! device's momentum kernel, and the norm is exact, so no bit depends on the threads.

use anyhow::{Context, Result, ensure};
use zero_device::{CopyJob, DType, Device, MomentumJob, MomentumStep, View, ViewMut, bf16};
use zero_ops::gemm::{Gemm, Matrix};

use super::Update;
use crate::param::ParamSpec;

/// `a`, `b` and `c` of the iteration `X = a X + (b A + c A A) X`, where `A = X Xᵀ`.
const COEFFICIENTS: [f32; 3] = [3.4445, -4.7750, 2.0315];
const ITERATIONS: usize = 5;
/// Keeps a gradient of zeros from becoming 0 / 0.
const SMALLEST_NORM: f32 = 1e-7;

/// The momentum kernel as `master *= shrink`, to which the steps below add.
const SCALING: MomentumStep = MomentumStep {
    gradient_scale: 1.0,
    l2: 0.0,
    shrink: 1.0,
    lr: 0.0,
    direction: [0.0, 1.0],
    carry: [0.0; 2],
    signed: 0,
};

/// DeepSpeed's split: whether Muon takes the parameter, or leaves it to Adam.
pub(super) fn takes(param: &ParamSpec) -> bool {
    let name = param.name().to_lowercase();
    param.shape().len() >= 2 && !name.contains("embed") && !name.contains("lm_head")
}

/// The rows and columns of each matrix in a parameter. As in DeepSpeed, a convolution's filters are the rows of one,
/// and any other tensor is a stack of them.
pub(crate) fn matrix_shape(shape: &[usize]) -> Option<(usize, usize)> {
    match *shape {
        [filters, channels, height, width] => Some((filters, channels * height * width)),
        [.., rows, cols] => Some((rows, cols)),
        _ => None,
    }
}

pub(super) fn update(gemm: &mut Gemm, momentum: f64, update: Update<'_>) -> Result<()> {
    let Update { shape, lr, gradient, master, mut state, weight, .. } = update;
    let (device, numel) = (gemm.device().clone(), shape.iter().product());
    ensure!(gradient.len() == numel, "Muon needs a whole matrix; pass on `needs_whole` to the rule");
    let (rows, cols) = matrix_shape(shape).context("Muon needs two or more dimensions")?;
    if numel == 0 {
        return Ok(());
    }

    // The kernel multiplies what it overwrites by 0, so that must be finite.
    let mut direction = device.scratch(DType::F32, numel)?;
    copy(&device, gradient, direction.view_mut())?;
    let shares = |kept: f64| [kept as f32, (1.0 - kept) as f32];
    let step = MomentumStep {
        gradient_scale: update.gradient_scale as f32,
        shrink: 0.0,
        lr: -1.0,
        direction: shares(momentum * momentum),
        carry: shares(momentum),
        ..SCALING
    };
    let job = MomentumJob { step, gradient, master: direction.view_mut(), moment: state.pop(), weight: None };
    device.momentum(vec![job])?;

    for start in (0..numel).step_by(rows * cols) {
        let matrix = start..start + rows * cols;
        orthogonalise(gemm, direction.view_mut().range(matrix.clone()), cols, gradient.range(matrix))?;
    }

    // DeepSpeed takes the last two dimensions here, for a convolution too.
    let aspect = shape[shape.len() - 2] as f64 / shape[shape.len() - 1] as f64;
    let shrink = (1.0 - lr * update.weight_decay) as f32;
    let step = MomentumStep { shrink, lr: (lr * aspect.max(1.0).sqrt()) as f32, ..SCALING };
    Ok(device.momentum(vec![MomentumJob {
        step,
        gradient: direction.view(),
        master,
        moment: None,
        weight,
    }])?)
}

/// Moves the singular values of the fp32 `matrix` near to 1. `finite` is any finite values, as many.
fn orthogonalise(gemm: &mut Gemm, mut matrix: ViewMut<'_>, cols: usize, finite: View<'_>) -> Result<()> {
    let (device, rows) = (gemm.device().clone(), matrix.len() / cols);
    let (halves, side) = (|len| device.scratch(DType::BF16, len), rows.min(cols));
    let (mut x, mut next) = (halves(rows * cols)?, halves(rows * cols)?);
    let (mut gram, mut polynomial) = (halves(side * side)?, halves(side * side)?);

    // The Frobenius norm bounds the spectral one, which the iteration needs to be at most 1.
    copy(&device, matrix.as_view(), x.view_mut())?;
    copy(&device, x.view(), matrix.reborrow())?;
    let norm = device.survey(&[matrix.as_view()], &[])?.squares.norm();
    let norm = bf16::from_f64(norm.context("Muon's momentum is not finite; clip the gradients")?);
    let step = MomentumStep { shrink: norm.to_f32().max(SMALLEST_NORM).recip(), ..SCALING };
    let (master, weight) = (matrix.reborrow(), Some(x.view_mut()));
    device.momentum(vec![MomentumJob { step, gradient: finite, master, moment: None, weight }])?;

    let [a, b, c] = COEFFICIENTS;
    // A tall matrix is multiplied from the right, which keeps the Gram matrix small and needs no transposed copy.
    let is_tall = rows > cols;
    for _ in 0..ITERATIONS {
        let current = Matrix::new(x.view(), cols);
        let (left, right) = if is_tall { (current.t(), current) } else { (current, current.t()) };
        gemm.run(1.0, left, right, 0.0, gram.view_mut())?;
        device.copy(vec![
            CopyJob { from: gram.view(), to: polynomial.view_mut() },
            CopyJob { from: x.view(), to: next.view_mut() },
        ])?;
        let square = Matrix::new(gram.view(), side);
        gemm.run(c, square, square, b, polynomial.view_mut())?;
        let factor = Matrix::new(polynomial.view(), side);
        let (left, right) = if is_tall { (current, factor) } else { (factor, current) };
        gemm.run(1.0, left, right, a, next.view_mut())?;
        std::mem::swap(&mut x, &mut next);
    }
    copy(&device, x.view(), matrix)
}

fn copy(device: &Device, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
    Ok(device.copy(vec![CopyJob { from, to }])?)
}
