//! The codecs against their twins.

use zero_kernels::twin;

use super::{Operand, TRAINABLE, Trial, draw};
use crate::{Code, Codec, DType, DecodeJob, EncodeJob, Result};

/// Each format in whole and partial blocks, flat and in rows, from the start of a row and from its middle.
fn cases(trial: &mut Trial<'_>) -> Vec<(Codec, DType, usize)> {
    let shapes = |&code: &Code| {
        let (flat, ragged) = (Codec::new(code, 64), Codec::new(code, 128).in_rows(301).skip(2));
        [(flat, 0), (flat, 1), (flat, 4161), (Codec::new(code, 7), 300), (ragged, 777)]
    };
    let with_dtype = |(codec, len)| (codec, TRAINABLE[trial.rng.usize(..3)], len);
    Code::ALL.iter().flat_map(shapes).map(with_dtype).collect()
}

/// Arbitrary bytes that start on a multiple of four.
fn blocks(trial: &mut Trial<'_>, codec: Codec, len: usize) -> Result<Operand> {
    let skew = trial.skew.replace(4 * trial.rng.usize(..4));
    let operand = trial.any_bits(DType::U8, codec.bytes(len));
    trial.skew = skew;
    operand
}

pub(super) fn encode(trial: &mut Trial<'_>) -> Result<()> {
    let mut all = Vec::new();
    for (codec, dtype, len) in cases(trial) {
        let exponents = [-12..8, -3..0, -140..-120][trial.rng.usize(..3)].clone();
        let from = trial.operand(dtype, len, |rng| match rng.usize(..2000) {
            0 => f32::NAN,
            1 => f32::INFINITY,
            _ => draw(rng, exponents.clone()),
        })?;
        let shared = trial.rng.usize(..4) == 0;
        let magnitudes = shared.then(|| trial.operand(DType::F32, codec.blocks(len), |rng| rng.f32()));
        all.push((codec, from, magnitudes.transpose()?, blocks(trial, codec, len)?));
    }
    let jobs = all.iter_mut().map(|(codec, from, magnitudes, to)| EncodeJob {
        codec: *codec,
        from: from.ours(),
        magnitudes: magnitudes.as_ref().map(Operand::ours),
        to: to.ours_mut(),
    });
    trial.device.encode(jobs.collect())?;
    for (codec, from, magnitudes, to) in &mut all {
        let magnitudes = magnitudes.as_ref().map(|all| all.twins().typed()).transpose()?;
        twin::encode(*codec, from.twins().host()?, magnitudes, to.twins_mut().typed()?);
        trial.compare(to)?;
    }
    Ok(())
}

pub(super) fn decode(trial: &mut Trial<'_>) -> Result<()> {
    let mut all = Vec::new();
    for (codec, dtype, len) in cases(trial) {
        let count = [1, 1, 0, 3][trial.rng.usize(..4)];
        let terms = (0..count).map(|_| blocks(trial, codec, len)).collect::<Result<Vec<_>>>()?;
        all.push((codec, terms, trial.numbers(dtype, len, -12..8)?, trial.rng.bool()));
    }
    let jobs = all.iter_mut().map(|(codec, terms, to, fresh)| {
        DecodeJob::sum(*codec, terms.iter().map(Operand::ours).collect(), to.ours_mut(), *fresh)
    });
    trial.device.decode(jobs.collect())?;
    for (codec, terms, to, fresh) in &mut all {
        let terms = terms.iter().map(|term| term.twins().typed()).collect::<Result<Vec<_>>>()?;
        twin::decode(*codec, &terms, to.twins_mut().host()?, *fresh);
        trial.compare(to)?;
    }
    Ok(())
}
