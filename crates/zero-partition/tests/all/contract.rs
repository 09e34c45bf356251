//! The test kit passes a sound adapter, and names each fault that is planted in it.

use anyhow::Result;
use zero_partition::testing::check_model;
use zero_partition::*;

use crate::toy::{Tape, Tensor, Toy, micro_batch, tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// The loss depends on the number of calls so far.
    OwnRandomness,
    /// Each weight is installed once, and kept.
    StaleWeights,
    OtherLossWithoutTape,
    OtherGradientInReplay,
    LossyExport,
    DoubledGradient,
    GradientOfAnotherUnit,
    /// The loss's gradient is taken to be 1.
    IgnoredSeed,
    NotANumber,
    /// A split backward pass loses what it should defer.
    NothingDeferred,
}

struct Planted {
    toy: Toy,
    fault: Fault,
    calls: usize,
    installed: Vec<ParamId>,
}

fn scaled(values: &Tensor, factor: f32) -> Result<Tensor> {
    Ok(tensor(values.buffer.as_slice::<f32>()?.iter().map(|value| value * factor).collect()))
}

impl Model for Planted {
    type Tensor = Tensor;
    /// With whether it is a replay's.
    type Tape = (Tape, bool);

    fn params(&self) -> &[ParamSpec] {
        self.toy.params()
    }

    fn units(&self) -> &[UnitSpec] {
        self.toy.units()
    }

    fn install(&mut self, id: ParamId, full: Buffer) -> Result<()> {
        if self.fault == Fault::StaleWeights && self.installed.contains(&id) {
            return Ok(());
        }
        self.installed.push(id);
        self.toy.install(id, full)
    }

    fn evict(&mut self, id: ParamId) -> Result<Option<Buffer>> {
        if self.fault == Fault::StaleWeights { Ok(None) } else { self.toy.evict(id) }
    }

    fn forward(
        &mut self,
        unit: usize,
        inputs: &[Tensor],
        context: &Context<'_, Tensor>,
    ) -> Result<(Vec<Tensor>, Option<Self::Tape>)> {
        self.calls += 1;
        let (mut outputs, tape) = self.toy.forward(unit, inputs, context)?;
        match self.fault {
            Fault::OwnRandomness => outputs[0] = scaled(&outputs[0], self.calls as f32)?,
            Fault::OtherLossWithoutTape if !context.records() => outputs[0] = scaled(&outputs[0], 0.5)?,
            Fault::NotANumber => outputs[0] = scaled(&outputs[0], f32::NAN)?,
            _ => {}
        }
        Ok((outputs, tape.map(|tape| (tape, context.is_replay()))))
    }

    fn backward(
        &mut self,
        (tape, replay): Self::Tape,
        mut gradients: Vec<Option<Tensor>>,
        sink: &mut GradSink,
    ) -> Result<Vec<Option<Tensor>>> {
        if self.fault == Fault::DoubledGradient || (self.fault == Fault::OtherGradientInReplay && replay) {
            gradients[0] = gradients[0].as_ref().map(|gradient| scaled(gradient, 2.0)).transpose()?;
        }
        if self.fault == Fault::IgnoredSeed && gradients.len() == 1 {
            gradients[0] = Some(tensor(vec![1f32]));
        }
        if self.fault == Fault::GradientOfAnotherUnit {
            sink.put(ParamId::new(1), Buffer::from_vec(vec![0f32; 3]));
        }
        self.toy.backward(tape, gradients, sink)
    }

    fn splits_backward(&self) -> bool {
        self.fault == Fault::NothingDeferred
    }

    fn backward_inputs(
        &mut self,
        _: Self::Tape,
        gradients: Vec<Option<Tensor>>,
        _: &mut GradSink,
    ) -> Result<(Vec<Option<Tensor>>, Option<Deferred>)> {
        Ok((gradients, None))
    }

    fn dtype(&self, tensor: &Tensor) -> Result<DType> {
        self.toy.dtype(tensor)
    }

    fn export(&self, tensor: &Tensor) -> Result<Shaped> {
        let lossy = self.fault == Fault::LossyExport && tensor.differentiable;
        self.toy.export(&if lossy { scaled(tensor, 1.001)? } else { tensor.clone() })
    }

    fn import(&self, tensor: Shaped) -> Result<Tensor> {
        self.toy.import(tensor)
    }
}

fn check(fault: Fault) -> zero_partition::Result<()> {
    let build = || {
        let params = [("a", 5), ("b", 3)].map(|(name, len)| ParamSpec::new(name, [len], DType::F32));
        Ok(Planted { toy: Toy::new(params.into(), &[&[0, 1], &[0]]), fault, calls: 0, installed: Vec::new() })
    };
    check_model(build, |index| Ok(micro_batch(0, index)))
}

#[test]
fn sound_adapters_pass() -> Result<()> {
    check(Fault::None)?;
    for evicts_under_tape in [true, false] {
        let build = || {
            let mut toy = Toy::tangled();
            toy.evicts_under_tape = evicts_under_tape;
            Ok(toy)
        };
        check_model(build, |index| Ok(micro_batch(0, index)))?;
    }
    Ok(())
}

#[test]
fn each_planted_fault_is_named() {
    for (fault, words) in [
        (Fault::OwnRandomness, "when the pass is repeated"),
        (Fault::IgnoredSeed, "do not double"),
        (Fault::NotANumber, "not finite"),
        (Fault::StaleWeights, "keep no copy of a weight"),
        (Fault::OtherLossWithoutTape, "when no tape is asked for"),
        (Fault::OtherGradientInReplay, "when units are recomputed"),
        (Fault::NothingDeferred, "when the backward pass is split"),
        (Fault::LossyExport, "exported and imported"),
        (Fault::DoubledGradient, "the gradient of `a` gives a slope"),
        (Fault::GradientOfAnotherUnit, "the gradient of `b` in unit `u1` is not wanted"),
    ] {
        let error = check(fault).expect_err(words);
        assert!(
            matches!(error, Error::Contract { .. }) && error.to_string().contains(words),
            "{fault:?}: {error}"
        );
    }
}

/// Each seed gives the parameter another name, and so other values and other random directions.
fn check_gradient(
    seed: usize,
    dtype: DType,
    on_gradient: fn(ParamId, &mut [f32]),
) -> zero_partition::Result<()> {
    let build = || {
        let len = 8 + seed * 7 % 120;
        let mut toy = Toy::new(vec![ParamSpec::new(format!("w{seed}"), [len], dtype)], &[&[0], &[]]);
        toy.on_gradient = on_gradient;
        Ok(toy)
    };
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let inputs: Vec<f32> = (0..256).map(|_| rng.f32() - 0.5).collect();
    check_model(build, |_| Ok(MicroBatch::new(256.0).input("x", tensor(inputs.clone()))))
}

#[test]
fn a_gradient_that_is_partly_wrong_is_caught_every_time() -> Result<()> {
    type Spoil = fn(ParamId, &mut [f32]);
    let gross: [(&str, Spoil); 3] = [
        ("every other element zeroed", |_, all| all.iter_mut().step_by(2).for_each(|one| *one = 0.0)),
        ("the second half zeroed", |_, all| all.split_at_mut(all.len() / 2).1.fill(0.0)),
        ("a third negated", |_, all| all.iter_mut().step_by(3).for_each(|one| *one = -*one)),
    ];
    let subtle: [(&str, Spoil); 4] = [
        ("one element zeroed", |_, all| all[3] = 0.0),
        ("half of it halved", |_, all| all.iter_mut().step_by(2).for_each(|one| *one /= 2.0)),
        ("shifted by one", |_, all| all.rotate_left(1)),
        ("replaced by its mean", |_, all| all.fill(all.iter().sum::<f32>() / all.len() as f32)),
    ];
    for seed in 0..std::env::var("ZERO_FUZZ_ITERATIONS").map_or(Ok(10), |count| count.parse())? {
        let half = [DType::BF16, DType::F16][seed % 2];
        for (dtype, faults) in [(DType::F32, [&gross[..], &subtle].concat()), (half, gross.into())] {
            check_gradient(seed, dtype, |_, _| {})?;
            for (fault, spoil) in faults {
                let error = check_gradient(seed, dtype, spoil).err().map(|error| error.to_string());
                assert!(
                    error.is_some_and(|error| error.contains("the gradient of `w")),
                    "{fault}, {dtype}, seed {seed}"
                );
            }
        }
    }
    Ok(())
}
