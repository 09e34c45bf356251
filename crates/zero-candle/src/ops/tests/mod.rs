//! Every op, on every route that this CPU has, against its textbook formula in f64.

mod behaviour;
mod case;
mod errors;
mod formulas;
mod graph;
mod poison;
mod values;

use candle_core::DType;
use case::*;
use zero_ops::host::Cpu;

use super::route::Choice;

fn routes() -> Vec<Choice> {
    Cpu::all().into_iter().map(Choice::Fused).chain([Choice::Portable]).collect()
}

impl Case {
    fn assert_matches_formula(&self) {
        for dtype in DTYPES {
            let (inputs, want) = (self.variables_in(dtype), self.exact(dtype));
            for route in routes() {
                let slack = match route {
                    Choice::Fused(_) if self.rounds_operands && dtype == DType::BF16 => rounding(dtype),
                    Choice::Fused(_) => 0.0,
                    // A half-precision product rounds its result, and an op chains up to four.
                    Choice::Portable => 4.0 * rounding(dtype),
                };
                let got = route.force(|| self.run(&inputs));
                for (index, (got, want)) in got.iter().zip(&want).enumerate() {
                    let what = format!("{} in {dtype:?} on {route:?}, result {index}", self.name);
                    assert_close(got, want, FP32_SUMS + self.slack + slack, &what);
                }
            }
        }
    }
}
