//! The GPU's side of [`Gemm`](super::Gemm).
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::CudaStream;
use zero_device::cuda::Gpu;
use zero_device::{View, ViewMut};

use super::Error;
use crate::cuda::blas::{Blas, Matrix, Onto};
use crate::host;

/// cuBLAS on a device's compute stream.
pub(super) struct Products {
    blas: Blas,
    stream: Arc<CudaStream>,
    gpu: Arc<Gpu>,
}

// SAFETY: a cuBLAS handle may be used from any thread, one at a time.
unsafe impl Send for Products {}

impl Products {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self, Error> {
        gpu.bind().map_err(host::Error::Device)?;
        let stream = gpu.stream();
        Ok(Self { blas: Blas::new(&stream)?, stream, gpu: gpu.clone() })
    }

    fn matrix(&self, values: View<'_>, cols: usize, transposed: bool) -> Result<Matrix, Error> {
        let address = self.gpu.span(values).map_err(host::Error::Device)?.address();
        let (dtype, rows) = (values.dtype(), values.len() / cols);
        let stored = Matrix { address, dtype, rows, cols, stride: cols, transposed: false };
        Ok(if transposed { stored.t() } else { stored })
    }

    /// `c = alpha a b + beta c`, for matrices that fit each other.
    pub fn gemm(
        &mut self,
        alpha: f32,
        factors: [super::Matrix<'_>; 2],
        beta: f32,
        c: ViewMut<'_>,
        cols: usize,
    ) -> Result<(), Error> {
        if self.stream != self.gpu.stream() {
            // A framework's stream has become the compute stream.
            *self = Self::new(&self.gpu)?;
        }
        let [a, b] = factors.map(|factor| self.matrix(factor.values, factor.width, factor.transposed));
        let (a, b, c) = (a?, b?, self.matrix(c.as_view(), cols, false)?);
        // SAFETY: the views are of this GPU's buffers, which live in the compute stream's order, and `c` is borrowed
        // exclusively.
        Ok(unsafe { self.blas.product(alpha, a, b, Onto::Scaled(beta), c) }?)
    }
}
