//! An op with its arguments and its formula, and comparing the two. The GPU's tests use this too.

use candle_core::{DType, Device, Result, Tensor, Var};

use crate::ops;

pub const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// Uniform in `±scale`, in fp32.
pub fn random(rng: &mut fastrand::Rng, dims: &[usize], scale: f32) -> Tensor {
    let values = (0..dims.iter().product()).map(|_: usize| (2.0 * rng.f32() - 1.0) * scale).collect();
    Tensor::from_vec(values, dims, &Device::Cpu).unwrap()
}

pub fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor
        .detach()
        .to_device(&Device::Cpu)
        .unwrap()
        .to_dtype(DType::F64)
        .unwrap()
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap()
}

pub fn bits(tensors: &[Tensor]) -> Vec<Vec<u64>> {
    tensors.iter().map(|tensor| numbers(tensor).into_iter().map(f64::to_bits).collect()).collect()
}

pub fn variable(tensor: &Tensor) -> Tensor {
    Var::from_tensor(&tensor.detach()).unwrap().into_inner()
}

/// The relative error of one rounding.
pub fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2_f64.powi(-8),
        DType::F16 => 2_f64.powi(-11),
        _ => 2_f64.powi(-24),
    }
}

/// Checks each element against one rounding of the exact answer, plus `slack` of the largest answer.
pub fn assert_close(got: &Tensor, want: &Tensor, slack: f64, what: &str) {
    assert_eq!(got.dims(), want.dims(), "{what}");
    let (relative, want) = (rounding(got.dtype()), numbers(want));
    let subnormal = if got.dtype() == DType::F16 { 2_f64.powi(-25) } else { 0.0 };
    let floor = slack * want.iter().fold(1e-2, |largest: f64, x| largest.max(x.abs())) + subnormal;
    for (index, (got, want)) in numbers(got).into_iter().zip(want).enumerate() {
        assert!((got - want).abs() <= relative * want.abs() + floor, "{what}[{index}]: {got}, not {want}");
    }
}

/// What fp32 sums of a few thousand terms lose.
pub const FP32_SUMS: f64 = 1e-5;

pub type Function = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Sync>;

/// An op with its arguments and its formula.
pub struct Case {
    pub name: String,
    pub inputs: Vec<Tensor>,
    /// The inputs from this one on stay fp32.
    pub narrowed: usize,
    /// Whether the host kernel rounds an operand to bf16 on the way.
    pub rounds_operands: bool,
    /// What fp32 itself loses on this case beyond [`FP32_SUMS`], as a share of the largest answer.
    pub slack: f64,
    pub op: Function,
    pub formula: Function,
}

impl Case {
    pub fn new(
        name: String,
        inputs: Vec<Tensor>,
        op: impl Fn(&[Tensor]) -> Result<Tensor> + Sync + 'static,
        formula: impl Fn(&[Tensor]) -> Result<Tensor> + Sync + 'static,
    ) -> Self {
        let (op, formula) = (Box::new(op), Box::new(formula));
        Self { name, narrowed: inputs.len(), inputs, rounds_operands: false, slack: 0.0, op, formula }
    }

    pub fn inputs_in(&self, dtype: DType) -> Vec<Tensor> {
        let dtype = |index| if index < self.narrowed { dtype } else { DType::F32 };
        self.inputs.iter().enumerate().map(|(index, input)| input.to_dtype(dtype(index)).unwrap()).collect()
    }

    pub fn variables_in(&self, dtype: DType) -> Vec<Tensor> {
        self.inputs_in(dtype).iter().map(variable).collect()
    }

    /// The output, then the gradient of each input that is a variable.
    pub fn run(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let output = (self.op)(inputs).unwrap_or_else(|error| panic!("{}: {error}", self.name));
        results(output, inputs)
    }

    /// What [`run`](Self::run) should give, by the formula in f64 on the CPU.
    pub fn exact(&self, dtype: DType) -> Vec<Tensor> {
        let inputs: Vec<_> =
            self.inputs_in(dtype).iter().map(|x| variable(&x.to_dtype(DType::F64).unwrap())).collect();
        results((self.formula)(&inputs).unwrap(), &inputs)
    }
}

/// A scalar whose gradient for `output` is uneven, and exact in every dtype.
pub fn weighted(output: &Tensor) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    let weights = (0..output.elem_count()).map(|_| f64::from(rng.i8(..) | 1) / 128.0).collect();
    let weights = Tensor::from_vec(weights, output.shape(), &Device::Cpu).unwrap();
    (output.to_device(&Device::Cpu).unwrap().to_dtype(DType::F64).unwrap() * weights)
        .unwrap()
        .sum_all()
        .unwrap()
}

pub fn results(output: Tensor, inputs: &[Tensor]) -> Vec<Tensor> {
    let gradients = ops::backward(&weighted(&output)).unwrap();
    let gradients = inputs.iter().filter(|input| input.is_variable()).map(|input| {
        let gradient = gradients.get(input).expect("a variable has no gradient");
        assert_eq!((gradient.dtype(), gradient.dims()), (input.dtype(), input.dims()));
        gradient.clone()
    });
    [output].into_iter().chain(gradients).collect()
}
