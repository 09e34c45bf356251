//! What holds for every op, whatever its formula.

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use parking_lot::Mutex;

use super::formulas::{self as op, every_op};
use super::{Case, DTYPES, bits, numbers, random, results, routes, variable, weighted};
use crate::ops::route::Choice;
use crate::ops::{self, Lora, Rope};
use crate::{check_gradients, layers};

/// Runs `test` for every op on every route.
fn for_every_op(test: impl Fn(&Case, Choice)) {
    for case in every_op() {
        routes().into_iter().for_each(|route| route.force(|| test(&case, route)));
    }
}

#[test]
fn threads_change_no_bit() {
    let mut cases = vec![
        op::linear(&[70, 300], 333),
        op::lora(&[400, 520], 40, 8, 0.1),
        op::rms_norm(&[333, 401]),
        op::layer_norm(&[333, 401]),
        op::softmax(&[333, 401], 1),
        op::rope(3, 400, 2, 64),
        op::attention(2, 100, 4, 2, 64),
        op::ENCODER.case([1, 150, 3, 1, 64]),
        op::cross_entropy(&[70, 120], 1000, true),
    ];
    cases.extend(op::elementwise(&[333, 401]));
    let pools =
        [1, 2, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for case in cases {
        let inputs = case.variables_in(DType::BF16);
        for route in routes().into_iter().filter(|route| matches!(route, Choice::Fused(_))) {
            let runs = pools.each_ref().map(|pool| pool.install(|| route.force(|| bits(&case.run(&inputs)))));
            assert!(runs[0] == runs[1] && runs[0] == runs[2], "{} on {route:?}", case.name);
        }
    }
}

#[test]
fn layout_and_alignment_change_no_bit() {
    let shifted = |x: &Tensor| {
        x.flatten_all()?.pad_with_zeros(0, 3, 0)?.narrow(0, 3, x.elem_count())?.reshape(x.shape())
    };
    let strided = |x: &Tensor| Tensor::stack(&[x, x], x.rank())?.contiguous()?.get_on_dim(x.rank(), 1);
    let transposed = |x: &Tensor| x.transpose(0, x.rank() - 1)?.contiguous()?.transpose(0, x.rank() - 1);
    for_every_op(|case, route| {
        for dtype in DTYPES {
            let inputs = case.variables_in(dtype);
            let want = case.run(&inputs);
            for view in [&shifted as &dyn Fn(&Tensor) -> Result<Tensor>, &strided, &transposed] {
                let views: Vec<_> = inputs.iter().map(|x| view(x).unwrap()).collect();
                let got = results((case.op)(&views).unwrap(), &inputs);
                assert!(got.iter().map(numbers).eq(want.iter().map(numbers)), "{} on {route:?}", case.name);
            }
        }
    });
}

#[test]
fn only_variables_get_gradients_and_freezing_changes_no_other() {
    for_every_op(|case, route| {
        let all = bits(&case.run(&case.variables_in(DType::BF16)));
        for trained in 0..1_usize << case.inputs.len() {
            let is_trained = |index: usize| trained >> index & 1 == 1;
            let mut inputs = case.inputs_in(DType::BF16);
            inputs
                .iter_mut()
                .enumerate()
                .filter(|(index, _)| is_trained(*index))
                .for_each(|(_, x)| *x = variable(x));
            let want = all.iter().enumerate().filter(|(index, _)| *index == 0 || is_trained(index - 1));
            assert!(
                bits(&case.run(&inputs)).iter().eq(want.map(|(_, bits)| bits)),
                "{} on {route:?}",
                case.name
            );
            let gradients = weighted(&(case.op)(&inputs).unwrap()).backward().unwrap();
            assert!(inputs.iter().all(|x| gradients.get(x).is_some() == x.is_variable()), "{}", case.name);
        }
    });
}

/// Exchanges a tensor's storage, as the adapter does to free a weight.
pub(super) struct Swap(Mutex<CpuStorage>);

impl Swap {
    pub fn freed() -> Self {
        Self(Mutex::new(CpuStorage::F4(Vec::new())))
    }
}

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "swap"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        std::mem::swap(storage, &mut self.0.lock());
        Ok(())
    }
}

#[test]
fn backward_reads_weights_afresh() {
    let weighted_ops = ["linear", "lora", "rms_norm", "layer_norm", "conv2d", "cross_entropy [9"];
    for_every_op(|case, route| {
        if !weighted_ops.iter().any(|name| case.name.starts_with(name)) {
            return;
        }
        let inputs = case.variables_in(DType::BF16);
        let (want, output) = (bits(&case.run(&inputs)), (case.op)(&inputs).unwrap());
        let swap = Swap::freed();
        inputs[1].inplace_op1(&swap).unwrap();
        assert!(weighted(&output).backward().is_err(), "{} on {route:?} kept its weight", case.name);
        inputs[1].inplace_op1(&swap).unwrap();
        assert!(bits(&results(output, &inputs)) == want, "{} on {route:?}", case.name);
    });
}

#[test]
fn empty_batches_give_empty_outputs_and_zero_gradients() -> Result<()> {
    let ones = |dims: &[usize]| variable(&Tensor::ones(dims, DType::BF16, &Device::Cpu).unwrap());
    let (x, weight, row, kernel) = (ones(&[2, 0, 4]), ones(&[4, 4]), ones(&[4]), ones(&[4, 1, 2, 2]));
    let (ids, rope) = (Tensor::zeros((2, 0), DType::I64, &Device::Cpu)?, Rope::new(2, 1e4));
    let outputs: [(_, &[usize], &[&Tensor]); 10] = [
        (ops::squared_error(&x, &x)?, &[], &[&x]),
        (
            ops::linear(&x, &weight, Some(&row), Some(Lora::new(&weight, &weight, 1.0)))?,
            &[2, 0, 4],
            &[&x, &weight, &row],
        ),
        (ops::embedding(&weight, &ids)?, &[2, 0, 4], &[&weight]),
        (ops::rms_norm(&x, &row, 1e-5)?, &[2, 0, 4], &[&x, &row]),
        (ops::layer_norm(&x, &row, None, 1e-5)?, &[2, 0, 4], &[&x, &row]),
        (ops::causal_attention(&x, &x, &x, &rope)?, &[2, 0, 4], &[&x]),
        (ops::cross_entropy(&x, &weight, &ids, true)?, &[], &[&x, &weight]),
        (ops::conv2d(&ones(&[0, 1, 3, 3]), &kernel, Some(&row), 1, 0)?, &[0, 4, 2, 2], &[&kernel, &row]),
        (ops::add(&ops::relu(&x)?, &ops::swiglu(&x, &ops::dropout(&x, 0.5, 0)?)?)?, &[2, 0, 4], &[&x]),
        (ops::cast(&ops::softmax(&ops::rope(&x, &rope)?, 2)?, DType::F32)?, &[2, 0, 4], &[&x]),
    ];
    for (output, dims, variables) in outputs {
        assert_eq!(output.dims(), dims);
        let gradients = ops::backward(&output)?;
        for variable in variables {
            assert_eq!(numbers(gradients.get(variable).unwrap()), vec![0.0; variable.elem_count()]);
        }
    }
    Ok(())
}

#[test]
fn the_portable_scope_ends_with_its_closure() {
    assert!(matches!(ops::with_portable(Choice::current), Choice::Portable));
    assert!(
        std::panic::catch_unwind(|| ops::with_portable(|| std::panic::resume_unwind(Box::new(())))).is_err()
    );
    assert!(matches!(Choice::current(), Choice::Fused(_)));
}

#[test]
fn the_gradient_check_finds_missing_and_wrong_gradients() {
    let x = [random(&mut fastrand::Rng::with_seed(4), &[3, 40], 1.0)];
    let error =
        |f: &dyn Fn(&[Tensor]) -> Result<Tensor>| check_gradients(f, &x, 1e-2).unwrap_err().to_string();
    assert!(error(&|x| x[0].detach().sqr()).contains("no gradient"));
    assert!(error(&|x| x[0].sqr()? + (x[0].detach() * 0.1)?).contains("of input 0"));
    assert!(error(&|x| x[0].to_dtype(DType::BF16)).contains("too coarse"));
    check_gradients(|x| x[0].to_dtype(DType::F64)?.sin(), &x, 1e-3).unwrap();
}

#[test]
fn layers_have_pytorchs_names_shapes_and_initial_values() -> Result<()> {
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
    let table = layers::Embedding::new(100, 25, vb.pp("table"))?;
    let x = table.forward(&Tensor::zeros((2, 4, 9), DType::U32, &Device::Cpu)?)?;
    let x = x.apply(&layers::RmsNorm::new(25, 1e-6, vb.pp("rms"))?)?;
    let x = x.apply(&layers::Linear::new(25, 200, vb.pp("fc"))?)?;
    let x = x.apply(&layers::LayerNorm::new(200, 1e-5, vb.pp("norm"))?)?;
    let x = x.apply(&layers::Conv2d::no_bias(4, 50, 2, vb.pp("conv"))?.stride(2).padding(1))?;
    assert_eq!(x.dims(), [2, 50, 5, 101]);

    let weights = map.data().lock().unwrap();
    let largest =
        |name: &str| numbers(&weights[name]).into_iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
    let expected: [(_, &[usize], _); 7] = [
        ("table.weight", &[100, 25], 2.0..=8.0),
        ("rms.weight", &[25], 1.0..=1.0),
        ("fc.weight", &[200, 25], 0.19..=0.2001),
        ("fc.bias", &[200], 0.17..=0.2001),
        ("norm.weight", &[200], 1.0..=1.0),
        ("norm.bias", &[200], 0.0..=0.0),
        ("conv.weight", &[50, 4, 2, 2], 0.23..=0.25),
    ];
    assert_eq!(weights.len(), expected.len());
    for (name, dims, range) in expected {
        assert!(weights[name].dims() == dims && range.contains(&largest(name)), "{name}");
    }
    Ok(())
}
