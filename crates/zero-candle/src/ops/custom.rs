//! Ops of the user's own.

use candle_core::{Result, Tensor, bail};

use super::graph::{Argument, record_keeping_output};

/// Records an op of your own: `forward` computes it by any means, such as one of candle's fused kernels, and
/// `backward` gives its gradients.
///
/// Both see the arguments outside the graph. `backward` also gets the output, the output's gradient, and which
/// arguments need one; it may return `None` for the others. Pass every weight as an argument and keep no copy of one,
/// so that it can be freed in between. The output is copied once. Test the op with
/// [`check_gradients`](crate::check_gradients).
///
/// ```
/// use candle_core::{D, Device, Result, Tensor};
/// use zero_candle::{check_gradients, ops};
///
/// /// candle's fused softmax, with the backward pass that it lacks.
/// fn softmax(x: &Tensor) -> Result<Tensor> {
///     let forward = |[x]: &[Tensor; 1]| candle_nn::ops::softmax_last_dim(x);
///     ops::custom_op("softmax", [x], forward, |_, y, dy, _| {
///         Ok([Some((y * dy.broadcast_sub(&(y * dy)?.sum_keepdim(D::Minus1)?)?)?)])
///     })
/// }
///
/// check_gradients(|x| softmax(&x[0]), &[Tensor::new(&[[0.3_f32, -1.2, 0.8]], &Device::Cpu)?], 1e-2)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// If `forward` fails, uses a tensor that needs a gradient and is no argument, or returns integers. The backward pass
/// fails if a gradient that is needed is missing, or has not its argument's shape and dtype.
pub fn custom_op<const N: usize>(
    name: &'static str,
    arguments: [&Tensor; N],
    forward: impl FnOnce(&[Tensor; N]) -> Result<Tensor>,
    backward: impl Fn(&[Tensor; N], &Tensor, &Tensor, [bool; N]) -> Result<[Option<Tensor>; N]>
    + Send
    + Sync
    + 'static,
) -> Result<Tensor> {
    let values = arguments.map(Tensor::detach);
    let output = forward(&values)?;
    if output.track_op() {
        bail!("{name}: its forward uses a tensor that needs a gradient; pass that as one of its arguments");
    }
    if !output.dtype().is_float() {
        bail!("{name}: its output is {output:?}, which has no gradient; compute it without `custom_op`");
    }
    let arguments = arguments.map(|x| Some(x).filter(|x| x.dtype().is_float() && Argument::new(x).wanted()));
    let (wanted, variables) =
        (arguments.map(|x| x.is_some()), arguments.map(|x| x.is_some_and(Tensor::is_variable)));
    // The storage of the output, and of a variable's gradient, is taken, and the user's may be shared.
    record_keeping_output(name, arguments, output.force_contiguous()?, move |y, dy| {
        let mut gradients = backward(&values, y, dy, wanted)?;
        for (index, (gradient, x)) in
            gradients.iter_mut().zip(&values).enumerate().filter(|(index, _)| wanted[*index])
        {
            let Some(fits) =
                gradient.as_ref().filter(|dx| (dx.shape(), dx.dtype()) == (x.shape(), x.dtype()))
            else {
                bail!(
                    "{name}: argument {index} is {x:?}, but its backward gives {gradient:?}; make them match"
                );
            };
            *gradient =
                Some(if variables[index] { fits.detach().force_contiguous()? } else { fits.detach() });
        }
        Ok(gradients)
    })
}
