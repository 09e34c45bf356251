//! A general matrix product on the buffers of a [`Device`], whichever that is.
//!
//! ```
//! use zero_device::{Buffer, Device};
//! use zero_ops::gemm::{Gemm, Matrix};
//!
//! let (x, mut c) = (Buffer::from_vec(vec![1f32, 2.0]), Buffer::from_vec(vec![1f32; 4]));
//! let row = Matrix::new(x.view(), 2);
//! Gemm::new(&Device::host())?.run(10.0, row.t(), row, 0.5, c.view_mut())?;
//! assert_eq!(c.as_slice::<f32>()?, [10.5, 20.5, 20.5, 40.5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "cuda")]
mod cublas;

use std::fmt;

use zero_device::{DType, Device, View, ViewMut};

use crate::host::{self, Cpu, Factor};

/// Why a product gave no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The matrices do not fit each other or the device, or the host's memory ran out.
    #[error(transparent)]
    Host(#[from] host::Error),
    /// cuBLAS is missing, or failed.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Cuda(#[from] crate::cuda::Error),
}

/// A row-major matrix, or its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    values: View<'a>,
    /// The elements in a stored row.
    width: usize,
    transposed: bool,
}

impl<'a> Matrix<'a> {
    /// `values` as rows of `cols` elements.
    pub fn new(values: View<'a>, cols: usize) -> Self {
        Self { values, width: cols, transposed: false }
    }

    /// The transpose, which moves nothing.
    #[must_use]
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// The rows and columns, if the values are one or more whole rows.
    fn shape(self) -> Option<(usize, usize)> {
        let lines = self.values.len().checked_div(self.width)?;
        let shape = if self.transposed { (self.width, lines) } else { (lines, self.width) };
        (lines > 0 && lines * self.width == self.values.len()).then_some(shape)
    }
}

/// Multiplies matrices on one device: with the host's kernels, whose bits do not depend on the threads, or with cuBLAS.
pub struct Gemm {
    device: Device,
    #[cfg(feature = "cuda")]
    cublas: Option<cublas::Products>,
}

impl Gemm {
    /// For buffers on `device`.
    ///
    /// # Errors
    /// If that is a GPU, and there is no cuBLAS.
    pub fn new(device: &Device) -> Result<Self, Error> {
        Ok(Self {
            device: device.clone(),
            #[cfg(feature = "cuda")]
            cublas: device.gpu().map(cublas::Products::new).transpose()?,
        })
    }

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// `c = alpha a b + beta c`, summed in fp32 and rounded once. If `beta` is 0, `c` is not read.
    ///
    /// # Errors
    /// Unless the matrices are on the device, fit each other, and are all fp32, all bf16 or all fp16.
    pub fn run(
        &mut self,
        alpha: f32,
        a: Matrix<'_>,
        b: Matrix<'_>,
        beta: f32,
        c: ViewMut<'_>,
    ) -> Result<(), Error> {
        let dtype = c.dtype();
        let cols = match (a.shape(), b.shape()) {
            (Some((rows, depth)), Some((inner, cols)))
                if depth == inner
                    && rows.checked_mul(cols) == Some(c.len())
                    && dtype.is_trainable()
                    && [a, b].iter().all(|factor| factor.values.dtype() == dtype) =>
            {
                cols
            }
            _ => {
                let problem = format!("cannot multiply {a} by {b} into {} {dtype} elements", c.len());
                return Err(host::Error::Argument(problem).into());
            }
        };
        #[cfg(feature = "cuda")]
        if let Some(cublas) = &mut self.cublas {
            return cublas.gemm(alpha, [a, b], beta, c, cols);
        }
        let on_host = || {
            let mut sums = self.device.scratch(DType::F32, c.len())?;
            let factors =
                [a, b].map(|Matrix { values, width, transposed }| Factor { values, width, transposed });
            Cpu::detect().gemm(alpha, factors, beta, c, cols, sums.as_mut_slice()?)
        };
        Ok(on_host()?)
    }
}

impl fmt::Display for Matrix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shape() {
            Some((rows, cols)) => write!(f, "{rows} x {cols} {}", self.values.dtype()),
            None => write!(f, "{} elements in rows of {}", self.values.len(), self.width),
        }
    }
}

impl fmt::Debug for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gemm({:?})", self.device)
    }
}

#[cfg(test)]
mod tests {
    use zero_device::Buffer;

    use super::*;

    /// Small whole numbers, whose products and sums are exact in every dtype.
    #[test]
    fn every_layout_and_dtype_follows_the_formula() {
        let (device, mut rng) = (Device::host(), fastrand::Rng::with_seed(1));
        let mut gemm = Gemm::new(&device).unwrap();
        for case in 0..24 {
            let (dtype, transposed) =
                ([DType::F32, DType::BF16, DType::F16][case % 3], [case & 1 == 1, case & 2 == 2]);
            let (rows, depth, cols) = (rng.usize(1..70), rng.usize(1..20), rng.usize(1..70));
            let mut numbers = |len| (0..len).map(|_| f32::from(rng.i8(-2..3))).collect::<Vec<_>>();
            let (a, b, c) = (numbers(rows * depth), numbers(depth * cols), numbers(rows * cols));
            let left = |row, at| if transposed[0] { a[at * rows + row] } else { a[row * depth + at] };
            let right = |at, col| if transposed[1] { b[col * depth + at] } else { b[at * cols + col] };
            let dot =
                |index| (0..depth).map(|at| left(index / cols, at) * right(at, index % cols)).sum::<f32>();
            let want: Vec<_> = (0..rows * cols).map(|index| 2.0 * dot(index) - 3.0 * c[index]).collect();

            let [a, b, mut c] =
                [&a, &b, &c].map(|values| device.cast(&Buffer::from_vec(values.clone()), dtype).unwrap());
            let a =
                if transposed[0] { Matrix::new(a.view(), rows).t() } else { Matrix::new(a.view(), depth) };
            let b =
                if transposed[1] { Matrix::new(b.view(), depth).t() } else { Matrix::new(b.view(), cols) };
            gemm.run(2.0, a, b, -3.0, c.view_mut()).unwrap();
            assert_eq!(device.cast(&c, DType::F32).unwrap().as_slice::<f32>().unwrap(), want, "case {case}");
            assert!(gemm.run(1.0, a, b, 0.0, c.view_mut().range(1..rows * cols)).is_err());
        }
    }
}
