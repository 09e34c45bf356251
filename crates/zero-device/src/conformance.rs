//! Every kernel of a device against its scalar twin, bit for bit.
//!
//! ```
//! zero_device::conformance::check(&zero_device::Device::host(), 7)?;
//! # Ok::<(), zero_device::Error>(())
//! ```

mod codec;

use std::ops::Range;

use fastrand::Rng;
use zero_kernels::{AdamShard, MomentumShard, twin};

use crate::{
    AdamJob, AdamStep, Buffer, CopyJob, DType, Device, Error, MomentumJob, MomentumStep, Result, SquareSum,
    SumJob, View, ViewMut,
};

/// Around a vector, a round of a block's threads, and a tile.
const LENGTHS: [usize; 13] = [0, 1, 2, 3, 4, 5, 17, 511, 513, 4093, 4096, 4097, 9001];
const TRAINABLE: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

type Check = fn(&mut Trial<'_>) -> Result<()>;

/// Runs each kernel on many jobs at once, of awkward lengths and alignments, with data made from `seed`.
///
/// # Errors
/// [`Error::WrongResult`] if a result differs from the twin's in anything but a NaN's payload, or if a kernel
/// wrote beside its output. Also if the device fails.
pub fn check(device: &Device, seed: u64) -> Result<()> {
    let checks: [(&str, Check); 8] = [
        ("pack", pack),
        ("cast", cast),
        ("accumulate", accumulate),
        ("norm", norm),
        ("Adam", adam),
        ("SGD and Lion", momentum),
        ("encode", codec::encode),
        ("decode", codec::decode),
    ];
    let mut rng = Rng::with_seed(seed);
    for (kernel, check) in checks {
        for skew in [Some(0), Some(rng.usize(1..4)), None] {
            check(&mut Trial { device, kernel, skew, rng: rng.fork() })?;
        }
    }
    Ok(())
}

fn pack(trial: &mut Trial<'_>) -> Result<()> {
    let mut cases: Vec<_> = LENGTHS.into_iter().map(|len| (DType::U8, len)).collect();
    cases.extend(DType::ALL.iter().map(|&dtype| (dtype, LENGTHS[trial.rng.usize(..LENGTHS.len())])));
    cases.extend(TRAINABLE.map(|dtype| (dtype, 8193)));
    copies(trial, cases.into_iter().map(|(dtype, len)| (dtype, dtype, len)))
}

fn cast(trial: &mut Trial<'_>) -> Result<()> {
    let pairs = TRAINABLE.into_iter().flat_map(|from| TRAINABLE.map(|to| (from, to)));
    let pairs = pairs.filter(|(from, to)| from != to);
    copies(trial, pairs.flat_map(|(from, to)| LENGTHS.map(|len| (from, to, len))))
}

fn copies(trial: &mut Trial<'_>, cases: impl Iterator<Item = (DType, DType, usize)>) -> Result<()> {
    let pairs = cases.map(|(from, to, len)| Ok((trial.any_bits(from, len)?, trial.any_bits(to, len)?)));
    let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
    trial.device.copy(
        pairs.iter_mut().map(|(from, to)| CopyJob { from: from.ours(), to: to.ours_mut() }).collect(),
    )?;
    for (from, to) in &mut pairs {
        let (from, twins) = (from.twins().host()?, to.twins_mut().host()?);
        if from.dtype() == twins.dtype() {
            twins.bytes().copy_from_slice(from.bytes());
        } else {
            twin::cast(from, twins);
        }
        trial.compare(to)?;
    }
    Ok(())
}

fn accumulate(trial: &mut Trial<'_>) -> Result<()> {
    let mut cases = Vec::new();
    for (index, len) in LENGTHS.into_iter().enumerate() {
        let terms = TRAINABLE.into_iter().cycle().skip(index).take(trial.rng.usize(..5));
        let terms = terms.map(|dtype| trial.numbers(dtype, len, -12..8)).collect::<Result<Vec<_>>>()?;
        cases.push((trial.numbers(DType::F32, len, -12..8)?, trial.rng.bool(), terms));
    }
    let jobs = cases.iter_mut().map(|(sum, fresh, terms)| SumJob {
        sum: sum.ours_mut(),
        fresh: *fresh,
        terms: terms.iter().map(Operand::ours).collect(),
    });
    trial.device.accumulate(jobs.collect())?;
    for (sum, fresh, terms) in &mut cases {
        let terms = terms.iter().map(|term| term.twins().host()).collect::<Result<Vec<_>>>()?;
        twin::accumulate(sum.twins_mut().typed()?, *fresh, &terms);
        trial.compare(sum)?;
    }
    Ok(())
}

fn norm(trial: &mut Trial<'_>) -> Result<()> {
    let scalar = trial.numbers(DType::F32, 1, 0..1)?;
    // Subnormals, values across the digits' places, and the largest ones.
    for exponents in [-150..-120, -40..10, -3..0, 60..127] {
        let operands = LENGTHS.into_iter().map(|len| trial.numbers(DType::F32, len, exponents.clone()));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let mut wanted = SquareSum::default();
        for operand in &operands {
            wanted = wanted.merge(twin::square_sum(operand.twins().typed()?));
        }
        let views: Vec<_> = operands.iter().map(Operand::ours).collect();
        let survey = trial.device.survey(&views, &[scalar.ours()])?;
        trial.expect(survey.squares == wanted, || format!("{:?} instead of {wanted:?}", survey.squares))?;
        trial.expect(survey.scalars == scalar.twins().typed::<f32>()?, || "another scalar".into())?;
    }
    for (bad, at) in [(f32::INFINITY, 0), (f32::NEG_INFINITY, 4098), (f32::NAN, trial.rng.usize(..4099))] {
        let mut operand = trial.numbers(DType::F32, 4099, -3..0)?;
        let (bad, to) = (Buffer::from_vec(vec![bad]), operand.ours_mut().range(at..at + 1));
        trial.device.copy(vec![CopyJob { from: bad.view(), to }])?;
        let norm = trial.device.survey(&[operand.ours()], &[])?.squares.norm();
        trial.expect(norm.is_none(), || format!("a finite norm, though element {at} is not"))?;
    }
    Ok(())
}

fn adam(trial: &mut Trial<'_>) -> Result<()> {
    let mut cases = Vec::new();
    for len in LENGTHS {
        let step: AdamStep = bytemuck::cast(std::array::from_fn::<_, 10, _>(|_| trial.rng.f32()));
        // In the second range the moments reach the subnormals, which are flushed.
        let exponents = if trial.rng.bool() { -12..8 } else { -135..-60 };
        let mut numbers = |dtype| trial.numbers(dtype, len, exponents.clone());
        let parts = [numbers(DType::F32)?, numbers(DType::F32)?, numbers(DType::F32)?];
        let variance = trial.operand(DType::F32, len, |rng| draw(rng, exponents.clone()).abs())?;
        let weight =
            TRAINABLE.get(trial.rng.usize(..4)).map(|&dtype| trial.any_bits(dtype, len)).transpose()?;
        cases.push((step, parts, variance, weight));
    }
    let jobs = cases.iter_mut().map(|(step, [gradient, master, mean], variance, weight)| AdamJob {
        step: *step,
        gradient: gradient.ours(),
        master: master.ours_mut(),
        mean: mean.ours_mut(),
        variance: variance.ours_mut(),
        weight: weight.as_mut().map(Operand::ours_mut),
    });
    trial.device.adam(jobs.collect())?;
    for (step, [gradient, master, mean], variance, weight) in &mut cases {
        let shard = AdamShard {
            gradient: gradient.twins().typed()?,
            master: master.twins_mut().typed()?,
            mean: mean.twins_mut().typed()?,
            variance: variance.twins_mut().typed()?,
            weight: weight.as_mut().map(|weight| weight.twins_mut().host()).transpose()?,
        };
        twin::adam(*step, shard);
        [master, mean, variance].into_iter().chain(weight).try_for_each(|output| trial.compare(output))?;
    }
    Ok(())
}

fn momentum(trial: &mut Trial<'_>) -> Result<()> {
    let mut cases = Vec::new();
    for len in LENGTHS {
        let [gradient_scale, l2, shrink, lr, a, b, c, d] = std::array::from_fn(|_| trial.rng.f32());
        let signed = trial.rng.u64(..2);
        let step = MomentumStep { gradient_scale, l2, shrink, lr, direction: [a, b], carry: [c, d], signed };
        // In the second range moments are flushed, and some directions round to zero.
        let exponents = if trial.rng.bool() { -12..8 } else { -152..-120 };
        let (has_moment, dtype) = (trial.rng.usize(..3) > 0, TRAINABLE.get(trial.rng.usize(..4)));
        let mut numbers = || trial.numbers(DType::F32, len, exponents.clone());
        let (gradient, master, moment) = (numbers()?, numbers()?, has_moment.then(numbers).transpose()?);
        cases.push((
            step,
            gradient,
            master,
            moment,
            dtype.map(|&dtype| trial.any_bits(dtype, len)).transpose()?,
        ));
    }
    let jobs = cases.iter_mut().map(|(step, gradient, master, moment, weight)| MomentumJob {
        step: *step,
        gradient: gradient.ours(),
        master: master.ours_mut(),
        moment: moment.as_mut().map(Operand::ours_mut),
        weight: weight.as_mut().map(Operand::ours_mut),
    });
    trial.device.momentum(jobs.collect())?;
    for (step, gradient, master, moment, weight) in &mut cases {
        let shard = MomentumShard {
            gradient: gradient.twins().typed()?,
            master: master.twins_mut().typed()?,
            moment: moment.as_mut().map(|moment| moment.twins_mut().typed()).transpose()?,
            weight: weight.as_mut().map(|weight| weight.twins_mut().host()).transpose()?,
        };
        twin::momentum(*step, shard);
        moment.iter().chain(&*weight).chain([&*master]).try_for_each(|output| trial.compare(output))?;
    }
    Ok(())
}

fn draw(rng: &mut Rng, exponents: Range<i32>) -> f32 {
    ((rng.f64() - 0.5) * 2f64.powi(rng.i32(exponents) + 1)) as f32
}

/// A range of the same buffer on the device and on the host, with margins that must not change.
struct Operand {
    ours: Buffer,
    twins: Buffer,
    range: Range<usize>,
}

impl Operand {
    fn ours(&self) -> View<'_> {
        self.ours.view().range(self.range.clone())
    }

    fn ours_mut(&mut self) -> ViewMut<'_> {
        self.ours.view_mut().range(self.range.clone())
    }

    fn twins(&self) -> View<'_> {
        self.twins.view().range(self.range.clone())
    }

    fn twins_mut(&mut self) -> ViewMut<'_> {
        self.twins.view_mut().range(self.range.clone())
    }
}

struct Trial<'a> {
    device: &'a Device,
    kernel: &'static str,
    /// How many elements into its buffer every operand starts, unless each draws its own number.
    skew: Option<usize>,
    rng: Rng,
}

impl Trial<'_> {
    /// `len` elements and their margins, from `make`, which is told how many that is.
    fn place(&mut self, len: usize, make: impl FnOnce(&mut Rng, usize) -> Result<Buffer>) -> Result<Operand> {
        let (before, after) = (self.skew.unwrap_or_else(|| self.rng.usize(..16)), self.rng.usize(..2) * 16);
        let twins = make(&mut self.rng, before + len + after)?;
        Ok(Operand { ours: self.device.cast(&twins, twins.dtype())?, twins, range: before..before + len })
    }

    fn any_bits(&mut self, dtype: DType, len: usize) -> Result<Operand> {
        self.place(len, |rng, len| {
            let mut buffer = Device::host().zeros(dtype, len)?;
            rng.fill(buffer.host_mut()?.bytes());
            Ok(buffer)
        })
    }

    fn operand(&mut self, dtype: DType, len: usize, value: impl Fn(&mut Rng) -> f32) -> Result<Operand> {
        self.place(len, |rng, len| {
            Device::host().cast(&Buffer::from_vec((0..len).map(|_| value(rng)).collect()), dtype)
        })
    }

    fn numbers(&mut self, dtype: DType, len: usize, exponents: Range<i32>) -> Result<Operand> {
        self.operand(dtype, len, |rng| draw(rng, exponents.clone()))
    }

    fn expect(&self, right: bool, what: impl FnOnce() -> String) -> Result<()> {
        let device = format!("{:?}", self.device);
        if right { Ok(()) } else { Err(Error::WrongResult { device, kernel: self.kernel, what: what() }) }
    }

    fn compare(&self, operand: &Operand) -> Result<()> {
        let fetched = operand.ours.fetch()?;
        let (ours, twins) = (fetched.as_ref().unwrap_or(&operand.ours).host()?, operand.twins.host()?);
        let computed = |at| !["pack", "encode"].contains(&self.kernel) && operand.range.contains(&at);
        let differs = |&at: &usize| {
            ours.range(at..at + 1).bytes() != twins.range(at..at + 1).bytes()
                && !(computed(at) && twin::get(ours, at).is_nan() && twin::get(twins, at).is_nan())
        };
        let wrong = (ours.bytes() != twins.bytes()).then(|| (0..ours.len()).find(differs)).flatten();
        self.expect(wrong.is_none(), || {
            format!(
                "a wrong element {} of a {:?}, written at {:?}",
                wrong.unwrap_or(0),
                operand.ours,
                operand.range
            )
        })
    }
}
