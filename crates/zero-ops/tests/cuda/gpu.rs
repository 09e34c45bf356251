//! A simulated GPU, random arguments on it, and comparing results.

use std::cell::RefCell;

use zero_ops::DType;
use zero_ops::cuda::cudarc::driver::{CudaContext, CudaSlice, DeviceRepr};
use zero_ops::cuda::{Array, Kernels, View};
use zero_simulator::Simulator;

use crate::exact::{Exact, rounded};

pub const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

pub struct Gpu {
    pub kernels: Kernels,
    random: RefCell<fastrand::Rng>,
}

pub fn on_simulator(body: impl FnOnce(&Gpu)) {
    Simulator::new().run(|| body(&Gpu::open()));
}

/// An argument, and its values.
pub struct Input {
    array: Array,
    skipped: usize,
    pub values: Vec<f64>,
}

impl Input {
    pub fn view(&self) -> View<'_> {
        self.array.view().range(self.skipped..self.array.len())
    }

    pub fn at(&self, index: usize) -> Exact {
        self.values[index].into()
    }
}

impl Gpu {
    pub fn open() -> Self {
        let kernels = Kernels::new(CudaContext::new(0).unwrap().new_stream().unwrap()).unwrap();
        Self { kernels, random: fastrand::Rng::with_seed(7).into() }
    }

    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        self.kernels.stream().clone_htod(values).unwrap()
    }

    /// From -1 to 1.
    pub fn uniform(&self) -> f32 {
        self.random.borrow_mut().f32() * 2.0 - 1.0
    }

    pub fn below(&self, end: usize) -> usize {
        self.random.borrow_mut().usize(..end)
    }

    pub fn random(&self, dtype: DType, len: usize) -> Input {
        self.input(dtype, 0, len, |_| self.uniform())
    }

    /// `len` values that start `skipped` elements into their allocation, and end with it.
    pub fn input(&self, dtype: DType, skipped: usize, len: usize, value: impl Fn(usize) -> f32) -> Input {
        let values: Vec<_> = (0..len).map(|index| rounded(value(index), dtype)).collect();
        let wide = self.upload(&[&vec![f32::NAN; skipped], &values[..]].concat());
        let array = self.kernels.cast(View::new(&wide), dtype).unwrap();
        Input { array, skipped, values: values.into_iter().map(f64::from).collect() }
    }

    pub fn read(&self, array: &Array) -> Vec<f32> {
        let wide = self.kernels.cast(array.view(), DType::F32).unwrap().into_slice::<f32>().unwrap();
        self.kernels.stream().clone_dtoh(&wide).unwrap()
    }

    /// `got` is `want` stored as `dtype`.
    #[track_caller]
    pub fn expect(&self, what: &str, got: &Array, dtype: DType, want: &[Exact]) {
        assert_eq!((got.dtype(), got.len()), (dtype, want.len()), "{what}");
        for (index, (got, want)) in self.read(got).into_iter().zip(want).enumerate() {
            let Exact { value, slack } = want.stored(dtype);
            let is_close = (f64::from(got) - value).abs() <= slack;
            assert!(is_close, "{what}, element {index}: kernel {got}, formula {value} ± {slack:e}");
        }
    }
}

/// What the host multiplies each element by.
pub fn mask_factor(mask: Option<zero_ops::Mask>, len: usize) -> Vec<f64> {
    let Some(mask) = mask else { return vec![1.0; len] };
    let ones = vec![1f32; len];
    let dropped =
        zero_ops::host::Cpu::detect().dropout(zero_ops::Slice::new(&ones), mask, DType::F32).unwrap();
    dropped.as_slice::<f32>().unwrap().iter().map(|&factor| factor.into()).collect()
}
