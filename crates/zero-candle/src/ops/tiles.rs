//! Running a function of each token alone, such as an MLP, on a few tokens at a time.

use std::ops::Range;

use candle_core::{D, DType, Result, Tensor, Var, bail};
use zero_kernels::blocks;

use super::graph::{Argument, backward_from, record_all};
use super::{add, cast};

/// `f(x)`, computed on `tile` rows at a time, so that its activations never exist for all rows at once.
///
/// `x` is `[.., width]`. `f` gets some of its rows as a matrix, with the index of the first, and returns as many rows.
/// Only `x` is kept for the backward pass, which calls `f` on each tile again, so `f` must repeat itself exactly.
/// `weights` are the variables that `f` uses: no other gets a gradient. Theirs are added over the tiles in fp32, and cannot be
/// deferred: see [`Chain::split_backward`](crate::Chain::split_backward).
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
/// use zero_candle::ops;
///
/// let x = Tensor::ones((2, 50, 8), DType::F32, &Device::Cpu)?;
/// let weight = Var::ones((4, 8), DType::F32, &Device::Cpu)?.into_inner();
/// let used = weight.clone();
/// let y = ops::in_tiles(&x, &[&weight], 16, move |rows, _| ops::relu(&ops::linear(rows, &used, None, None)?))?;
/// assert_eq!(y.dims(), [2, 50, 4]);
/// assert_eq!(ops::backward(&y)?.get(&weight).unwrap().to_vec2::<f32>()?, [[100.0; 8]; 4]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// If `tile` is 0, a weight is computed from a variable, or `f` fails or returns another number of rows.
pub fn in_tiles(
    x: &Tensor,
    weights: &[&Tensor],
    tile: usize,
    f: impl Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if tile == 0 {
        bail!("in_tiles: a tile has 0 rows, but needs at least 1");
    }
    let (width, leading) = (x.dim(D::Minus1)?, &x.dims()[..x.rank() - 1]);
    let count = leading.iter().product();
    let shaped = |y: &Tensor| Ok::<_, candle_core::Error>([leading, &[y.dim(D::Minus1)?]].concat());
    if count == 0 {
        let y = f(&x.reshape((0, width))?, 0)?;
        return y.reshape(shaped(&y)?);
    }
    let (rows, mut y) = (x.detach().reshape((count, width))?, None);
    for tile in blocks(count, tile) {
        let part = f(&rows_of(&rows, &tile)?, tile.start)?.detach();
        if part.rank() != 2 || part.dim(0)? != tile.len() {
            bail!("in_tiles: {} rows gave {part:?}, but must give a matrix of as many rows", tile.len());
        }
        put(&mut y, count, &tile, &part)?;
    }
    let Some(y) = y else { unreachable!("there is at least one row") };

    let mut arguments = vec![Some(x)];
    for weight in weights {
        // One that is listed twice must not get its gradient twice.
        if arguments[1..].iter().flatten().all(|listed| listed.id() != weight.id()) {
            arguments.push(Some(weight));
        }
    }
    let weights: Vec<Tensor> = arguments[1..].iter().flatten().map(|&weight| weight.clone()).collect();
    if let Some(weight) = weights.iter().find(|weight| weight.track_op() && !weight.is_variable()) {
        bail!(
            "in_tiles: the weight {weight:?} is computed from a variable; list that, and compute inside `f`"
        );
    }
    let x = Argument::new(x);
    record_all("in_tiles", &arguments, y.reshape(shaped(&y)?)?, move |dy| {
        let (dy, mut dx, mut sums) = (dy.reshape((count, ()))?, None, vec![None; weights.len()]);
        for tile in blocks(count, tile) {
            let input = rows_of(&rows, &tile)?;
            let input = if x.wanted() { Var::from_tensor(&input)?.into_inner() } else { input };
            let mut gradients = backward_from(&[(&f(&input, tile.start)?, &rows_of(&dy, &tile)?)])?;
            if x.wanted() {
                put(
                    &mut dx,
                    count,
                    &tile,
                    &gradients.remove(&input).map_or_else(|| input.zeros_like(), Ok)?,
                )?;
            }
            for (sum, weight) in sums.iter_mut().zip(&weights) {
                let Some(term) = gradients.remove(weight) else { continue };
                let term = cast(&term.detach(), DType::F32)?;
                *sum = Some(sum.take().map_or(Ok(term.clone()), |sum: Tensor| add(&sum, &term))?);
            }
        }
        let round = |(sum, weight): (Option<Tensor>, &Tensor)| match sum {
            Some(sum) => cast(&sum, weight.dtype()).map(Some),
            None => Argument::new(weight).gradient(|| weight.zeros_like()),
        };
        let dx = dx.map(|dx: Tensor| dx.reshape(x.shape())).transpose();
        [dx].into_iter().chain(sums.into_iter().zip(&weights).map(round)).collect()
    })
}

fn rows_of(matrix: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    matrix.detach().narrow(0, rows.start, rows.len())
}

/// Writes `part` as these `rows` of a matrix of `count` rows, which the first part makes.
fn put(whole: &mut Option<Tensor>, count: usize, rows: &Range<usize>, part: &Tensor) -> Result<()> {
    let whole = match whole {
        Some(whole) => whole,
        None => whole.insert(Tensor::zeros((count, part.dim(1)?), part.dtype(), part.device())?),
    };
    whole.slice_set(&part.detach().contiguous()?, 0, rows.start)
}
