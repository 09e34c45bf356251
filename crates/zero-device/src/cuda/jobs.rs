//! Jobs on the GPU: each list becomes one table, and one launch on the compute stream.
//!
//! A job's borrows are what make these launches sound. A buffer that can be borrowed is in no flight that
//! writes to it, one that can be borrowed mutably is in none at all, and outputs overlap nothing.

use std::sync::Arc;

use zero_kernels::cuda::{Adam, BlockSum, Momentum, Operand, SUMS_PER_MULTIPROCESSOR, Squares, Table};

use super::{Gpu, Span, transfer};
use crate::{
    AdamJob, CopyJob, DType, Error, MomentumJob, Result, SquareSum, SumJob, Survey, View, ViewMut, host,
};

fn spans(gpu: &Gpu, views: &[View<'_>]) -> Result<Vec<Span>> {
    views.iter().map(|&view| gpu.span(view)).collect()
}

pub(crate) fn copy(gpu: &Arc<Gpu>, jobs: Vec<CopyJob<'_>>) -> Result<()> {
    let (mut on_host, mut on_gpu) = (Vec::new(), Vec::new());
    let (mut up, mut down): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) = Default::default();
    for CopyJob { from, to } in jobs {
        match (from.buffer.is_on_host(), to.buffer.is_on_host()) {
            (true, true) => on_host.push(CopyJob { from, to }),
            (false, false) => on_gpu.push((Some(gpu.span(from)?), gpu.span(to.as_view())?)),
            _ if from.dtype() != to.dtype() => {
                return Err(Error::WrongDType { wanted: to.dtype(), found: from.dtype() });
            }
            (true, false) => up.extend([(from.host()?.bytes(), gpu.span(to.as_view())?)]),
            (false, true) => down.extend([(gpu.span(from)?, to.host()?.bytes())]),
        }
    }
    // SAFETY: see the module's documentation.
    unsafe {
        gpu.compute().copy(on_gpu)?;
        transfer::upload(gpu, &up.0, &up.1)?;
        transfer::download(gpu, &down.0, &mut down.1)?;
    }
    host::copy(on_host)
}

pub(crate) fn accumulate(gpu: &Gpu, jobs: Vec<SumJob<'_>>) -> Result<()> {
    let jobs = jobs.iter().map(|job| Ok((gpu.span(job.sum.as_view())?, job.fresh, spans(gpu, &job.terms)?)));
    let jobs = jobs.collect::<Result<Vec<_>>>()?;
    // SAFETY: see the module's documentation.
    unsafe { gpu.compute().accumulate(jobs) }
}

pub(crate) fn survey(gpu: &Arc<Gpu>, gradients: &[View<'_>], scalars: &[View<'_>]) -> Result<Survey> {
    let row = |span: Span| Squares { values: span.address(), len: span.len() };
    let table: Table<_> = spans(gpu, gradients)?.into_iter().map(row).collect();
    let scalars = spans(gpu, scalars)?;
    let blocks = table.tiles().min((gpu.multiprocessors * SUMS_PER_MULTIPROCESSOR) as u64);

    // The blocks' sums and the scalars lie side by side, to be read in one copy.
    let middle = blocks as usize * size_of::<BlockSum>();
    let report = gpu.allocate(DType::U8, middle + scalars.len() * size_of::<f32>())?;
    let span = gpu.span(report.view())?;
    let slots = span.carve(middle, DType::F32, scalars.len());
    let read = |bytes: &[u8]| {
        let (sums, scalars) = bytes.split_at(middle);
        let sums = bytemuck::cast_slice::<u8, BlockSum>(sums).iter().map(|&sum| sum.into());
        Survey {
            squares: sums.fold(SquareSum::default(), SquareSum::merge),
            scalars: bytemuck::pod_collect_to_vec(scalars),
        }
    };
    // SAFETY: `report` is new and has room for every block's sum. See the module's documentation for the rest.
    unsafe {
        gpu.compute().launch(&table, blocks, Some(span))?;
        gpu.compute()
            .copy(scalars.iter().zip(0..).map(|(&from, at)| (Some(from), slots.range(at..at + 1))))?;
        gpu.compute().download(span, read)
    }
}

pub(crate) fn adam(gpu: &Gpu, jobs: Vec<AdamJob<'_>>) -> Result<()> {
    let span = |view: &ViewMut<'_>| gpu.span(view.as_view());
    let row = |job: &AdamJob<'_>| {
        Ok(Adam {
            gradient: gpu.span(job.gradient)?.address(),
            master: span(&job.master)?.address(),
            mean: span(&job.mean)?.address(),
            variance: span(&job.variance)?.address(),
            weight: job.weight.as_ref().map(span).transpose()?.map_or(Operand::NONE, Span::operand),
            len: job.gradient.len(),
            step: job.step,
        })
    };
    let table = jobs.iter().map(row).collect::<Result<Table<_>>>()?;
    // SAFETY: `AdamJob::check` compared the lengths and dtypes. See the module's documentation for the rest.
    unsafe { gpu.compute().launch(&table, u64::MAX, None) }
}

pub(crate) fn momentum(gpu: &Gpu, jobs: Vec<MomentumJob<'_>>) -> Result<()> {
    let span = |view: &ViewMut<'_>| gpu.span(view.as_view());
    let row = |job: &MomentumJob<'_>| {
        Ok(Momentum {
            gradient: gpu.span(job.gradient)?.address(),
            master: span(&job.master)?.address(),
            moment: job.moment.as_ref().map(span).transpose()?.map_or(0, |moment| moment.address()),
            weight: job.weight.as_ref().map(span).transpose()?.map_or(Operand::NONE, Span::operand),
            len: job.gradient.len(),
            step: job.step,
        })
    };
    let table = jobs.iter().map(row).collect::<Result<Table<_>>>()?;
    // SAFETY: `MomentumJob::check` compared the lengths and dtypes. See the module's documentation for the rest.
    unsafe { gpu.compute().launch(&table, u64::MAX, None) }
}
