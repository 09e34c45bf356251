//! Every op, on every route that this CPU has, against its textbook formula in f64.

mod behaviour;
mod errors;
mod formulas;
mod graph;
mod values;

use candle_core::{DType, Device, Result, Tensor, Var};

use super::host::Cpu;
use super::route::Route;

const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn routes() -> Vec<Route> {
    Cpu::all().into_iter().map(Route::Host).chain([Route::Portable]).collect()
}

/// Uniform in `±scale`, in fp32.
pub(super) fn random(rng: &mut fastrand::Rng, dims: &[usize], scale: f32) -> Tensor {
    let values = (0..dims.iter().product()).map(|_: usize| (2.0 * rng.f32() - 1.0) * scale).collect();
    Tensor::from_vec(values, dims, &Device::Cpu).unwrap()
}

pub(super) fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.detach().to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

fn bits(tensors: &[Tensor]) -> Vec<Vec<u64>> {
    tensors.iter().map(|tensor| numbers(tensor).into_iter().map(f64::to_bits).collect()).collect()
}

fn variable(tensor: &Tensor) -> Tensor {
    Var::from_tensor(&tensor.detach()).unwrap().into_inner()
}

/// The relative error of one rounding.
fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2_f64.powi(-8),
        DType::F16 => 2_f64.powi(-11),
        _ => 2_f64.powi(-24),
    }
}

/// Checks each element against one rounding of the exact answer, plus `slack` of the largest answer.
fn assert_close(got: &Tensor, want: &Tensor, slack: f64, what: &str) {
    assert_eq!(got.dims(), want.dims(), "{what}");
    let (relative, want) = (rounding(got.dtype()), numbers(want));
    let subnormal = if got.dtype() == DType::F16 { 2_f64.powi(-25) } else { 0.0 };
    let floor = slack * want.iter().fold(1e-2, |largest: f64, x| largest.max(x.abs())) + subnormal;
    for (index, (got, want)) in numbers(got).into_iter().zip(want).enumerate() {
        assert!((got - want).abs() <= relative * want.abs() + floor, "{what}[{index}]: {got}, not {want}");
    }
}

/// What fp32 sums of a few thousand terms lose.
const FP32_SUMS: f64 = 1e-5;

type Function = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Sync>;

/// An op with its arguments and its formula.
struct Case {
    name: String,
    inputs: Vec<Tensor>,
    /// The inputs from this one on stay fp32.
    narrowed: usize,
    /// Whether the host kernel rounds an operand to bf16 on the way.
    rounds_operands: bool,
    op: Function,
    formula: Function,
}

impl Case {
    fn new(
        name: String,
        inputs: Vec<Tensor>,
        op: impl Fn(&[Tensor]) -> Result<Tensor> + Sync + 'static,
        formula: impl Fn(&[Tensor]) -> Result<Tensor> + Sync + 'static,
    ) -> Self {
        let (op, formula) = (Box::new(op), Box::new(formula));
        Self { name, narrowed: inputs.len(), inputs, rounds_operands: false, op, formula }
    }

    fn inputs_in(&self, dtype: DType) -> Vec<Tensor> {
        let dtype = |index| if index < self.narrowed { dtype } else { DType::F32 };
        self.inputs.iter().enumerate().map(|(index, input)| input.to_dtype(dtype(index)).unwrap()).collect()
    }

    fn variables_in(&self, dtype: DType) -> Vec<Tensor> {
        self.inputs_in(dtype).iter().map(variable).collect()
    }

    /// The output, then the gradient of each input that is a variable.
    fn run(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let output = (self.op)(inputs).unwrap_or_else(|error| panic!("{}: {error}", self.name));
        results(output, inputs)
    }

    fn assert_matches_formula(&self) {
        for dtype in DTYPES {
            let inputs = self.variables_in(dtype);
            let exact: Vec<_> = inputs.iter().map(|x| variable(&x.to_dtype(DType::F64).unwrap())).collect();
            let want = results((self.formula)(&exact).unwrap(), &exact);
            for route in routes() {
                let slack = match route {
                    Route::Host(_) if self.rounds_operands && dtype == DType::BF16 => rounding(dtype),
                    Route::Host(_) => 0.0,
                    // A half-precision product rounds its result, and attention chains four.
                    Route::Portable => 4.0 * rounding(dtype),
                };
                let got = route.force(|| self.run(&inputs));
                for (index, (got, want)) in got.iter().zip(&want).enumerate() {
                    let what = format!("{} in {dtype:?} on {route:?}, result {index}", self.name);
                    assert_close(got, want, FP32_SUMS + slack, &what);
                }
            }
        }
    }
}

/// A scalar whose gradient for `output` is uneven, and exact in every dtype.
fn weighted(output: &Tensor) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    let weights = (0..output.elem_count()).map(|_| f64::from(rng.i8(..) | 1) / 128.0).collect();
    let weights = Tensor::from_vec(weights, output.shape(), &Device::Cpu).unwrap();
    (output.to_dtype(DType::F64).unwrap() * weights).unwrap().sum_all().unwrap()
}

fn results(output: Tensor, inputs: &[Tensor]) -> Vec<Tensor> {
    let gradients = super::backward(&weighted(&output)).unwrap();
    let gradients = inputs.iter().filter(|input| input.is_variable()).map(|input| {
        let gradient = gradients.get(input).expect("a variable has no gradient");
        assert_eq!((gradient.dtype(), gradient.dims()), (input.dtype(), input.dims()));
        gradient.clone()
    });
    [output].into_iter().chain(gradients).collect()
}
