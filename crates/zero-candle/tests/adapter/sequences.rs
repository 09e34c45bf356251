//! Attention on many threads and across ranks, and functions in tiles, against the same on one.

use candle_core::{DType, Device, Result, Tensor, Var};
use zero_candle::ops::{self, Attention, Rope};
use zero_partition::Job;

fn random(rng: &mut fastrand::Rng, dims: &[usize]) -> Result<Tensor> {
    let values = (0..dims.iter().product()).map(|_: usize| 2.0 * rng.f32() - 1.0).collect();
    Tensor::from_vec(values, dims, &Device::Cpu)
}

fn numbers(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// `f` of all but the last of `tensors`, and its gradients when the last is the output's.
fn differentiate(tensors: &[Tensor], f: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let (dy, inputs) = tensors.split_last().unwrap();
    let inputs = inputs.iter().map(|x| Ok(Var::from_tensor(x)?.into_inner())).collect::<Result<Vec<_>>>()?;
    let y = f(&inputs)?;
    let gradients = ops::backward_from(&[(&y, dy)])?;
    Ok([y.detach()].into_iter().chain(inputs.iter().map(|x| gradients.get(x).unwrap().clone())).collect())
}

#[track_caller]
fn assert_close(got: &[Tensor], want: &[Tensor], tolerance: f32, what: &str) -> Result<()> {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        assert_eq!((got.dims(), got.dtype()), (want.dims(), want.dtype()), "{what}: result {index}");
        for (got, want) in numbers(got)?.into_iter().zip(numbers(want)?) {
            assert!(
                (got - want).abs() <= tolerance * want.abs().max(1.0),
                "{what}: result {index}: {got}, not {want}"
            );
        }
    }
    Ok(())
}

/// Queries, keys, values and the output's gradient.
fn attention_inputs([batch, len, heads, kv, dim]: [usize; 5], dtype: DType) -> Result<Vec<Tensor>> {
    let mut rng = fastrand::Rng::with_seed((len * heads) as u64);
    [heads, kv, kv, heads]
        .iter()
        .map(|heads| random(&mut rng, &[batch, len, heads * dim])?.to_dtype(dtype))
        .collect()
}

fn attend(tensors: &[Tensor], options: &Attention) -> Result<Vec<Tensor>> {
    differentiate(tensors, |x| ops::attention(&x[0], &x[1], &x[2], options))
}

#[test]
fn more_threads_than_key_heads_change_no_bit() -> anyhow::Result<()> {
    let (len, causal) = (413, Attention::causal(32).rope(&Rope::new(32, 1e4)));
    let documents = ops::document_bounds(&[[5, 290, 1, 117]], &Device::Cpu)?;
    let all = [
        causal.clone(),
        causal.clone().window(70),
        causal.documents(&documents),
        Attention::bidirectional(32),
    ];
    for (options, kv) in all.iter().flat_map(|options| [(options, 1), (options, 3)]) {
        let inputs = attention_inputs([1, len, 6, kv, 32], DType::F32)?;
        let on = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
            anyhow::Ok(pool.install(|| attend(&inputs, options))?)
        };
        let alone = on(1)?;
        assert_close(&ops::with_portable(|| attend(&inputs, options))?, &alone, 1e-4, "portable")?;
        for threads in [2, 5, 16] {
            assert_close(&on(threads)?, &alone, 0.0, &format!("{threads} threads, {kv} key heads"))?;
        }
    }
    Ok(())
}

#[test]
fn a_scale_is_that_of_the_queries() -> Result<()> {
    let (inputs, plain) = (attention_inputs([2, 9, 4, 2, 16], DType::F32)?, Attention::causal(16));
    let want = differentiate(&inputs, |x| ops::attention(&(&x[0] * 3.0)?, &x[1], &x[2], &plain))?;
    let scaled = plain.clone().scale(0.75);
    assert_close(&attend(&inputs, &scaled)?, &want, 1e-5, "fused")?;
    assert_close(&ops::with_portable(|| attend(&inputs, &scaled))?, &want, 1e-5, "portable")?;
    assert!(attend(&inputs, &plain.scale(0.0)).unwrap_err().to_string().contains("must be positive"));
    Ok(())
}

#[test]
fn ranks_that_share_sequences_attend_as_one_does() -> anyhow::Result<()> {
    // Heads that divide; groups that are cut; fewer key heads, fewer query heads, and fewer positions than ranks.
    let shapes = [
        [2, 12, 8, 4, 8],
        [2, 13, 9, 3, 8],
        [1, 10, 10, 5, 8],
        [3, 7, 4, 1, 8],
        [1, 9, 1, 1, 8],
        [2, 2, 6, 2, 8],
    ];
    for ranks in [2, 3, 4] {
        Job::new().threads(ranks, |comm| {
            for shape @ [batch, len, ..] in shapes {
                let documents = ops::document_bounds(&vec![[len / 3, len - len / 3]; batch], &Device::Cpu)?;
                let decoder = Attention::causal(8).rope(&Rope::new(8, 50.0)).window(5).documents(&documents);
                // In bf16, each of a key head's ranks rounds its part of the gradient.
                let cases =
                    [(decoder, DType::F32, 1e-5), (Attention::bidirectional(8), DType::BF16, 2_f32.powi(-6))];
                for (options, dtype, tolerance) in cases {
                    let share = |all: &[Tensor]| {
                        all.iter().map(|x| ops::sequence_share(x, &comm, 0.0)).collect::<Result<Vec<_>>>()
                    };
                    let inputs = attention_inputs(shape, dtype)?;
                    let want = share(&attend(&inputs, &options)?)?;
                    let got = attend(&share(&inputs)?, &options.across(&comm, len))?;
                    assert_close(&got[..2], &want[..2], 0.0, &format!("{shape:?} on {ranks} ranks"))?;
                    assert_close(&got, &want, tolerance, &format!("{shape:?} on {ranks} ranks"))?;
                }
            }
            let whole = attention_inputs(shapes[0], DType::F32)?;
            let refusal = attend(&whole, &Attention::causal(8).across(&comm, 12)).unwrap_err().to_string();
            assert!(refusal.contains("use `sequence_share`"), "{refusal}");
            let labels = Tensor::zeros((1, 12), DType::U32, &Device::Cpu)?;
            let refusal = ops::sequence_share(&labels, &comm, -100.0).unwrap_err().to_string();
            assert!(refusal.contains("cannot hold the padding -100"), "{refusal}");
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn tiles_give_the_whole_functions_value_and_gradients() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let shapes: [&[usize]; 4] = [&[2, 11, 6], &[9, 6], &[4, 9], &[2, 11, 4]];
    let tensors = shapes.iter().map(|dims| random(&mut rng, dims)).collect::<Result<Vec<_>>>()?;
    // With an op of candle's own in the middle.
    let mlp = |x: &Tensor, up: &Tensor, down: &Tensor| {
        ops::linear(&ops::linear(x, up, None, None)?.tanh()?, down, None, None)
    };
    let want = differentiate(&tensors, |x| mlp(&x[0], &x[1], &x[2]))?;
    for tile in [1, 5, 22, 100] {
        let tiled = |x: &[Tensor]| {
            let (up, down) = (x[1].clone(), x[2].clone());
            ops::in_tiles(&x[0], &[&x[1], &x[2], &x[1]], tile, move |rows, first| {
                assert_eq!((first % tile, rows.dims()), (0, &[tile.min(22 - first), 6][..]));
                mlp(rows, &up, &down)
            })
        };
        assert_close(&differentiate(&tensors, tiled)?, &want, 1e-5, &format!("tiles of {tile}"))?;
    }
    let refusal = ops::in_tiles(&tensors[0], &[], 5, |rows, _| rows.sum_keepdim(0)).unwrap_err().to_string();
    assert!(refusal.contains("as many rows"), "{refusal}");
    Ok(())
}
