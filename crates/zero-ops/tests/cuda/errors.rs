//! Bad arguments, and values that the host cannot check. The simulator reports any access out of bounds.

use zero_ops::DType::{self, BF16, F32};
use zero_ops::cuda::{Attention, Conv, CrossEntropy, Linear, Norm, Result, Rotation, View};
use zero_simulator::Simulator;

use crate::gpu::{Gpu, on_simulator};

#[track_caller]
fn refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn arguments_that_do_not_fit_are_refused_by_name() {
    on_simulator(|gpu| {
        let (twelve, eight, half, ids) =
            (gpu.random(F32, 12), gpu.random(F32, 8), gpu.random(BF16, 12), gpu.upload(&[0u32; 3]));
        let (k, twelve, eight, half, ids) =
            (&gpu.kernels, twelve.view(), eight.view(), half.view(), View::new(&ids));
        refused(k.add(twelve, eight), "`b` has 8 elements");
        refused(k.add(twelve.range(0..0), twelve.range(0..0)), "`a` is empty");
        refused(k.cast(ids, F32), "`x` holds u32");
        refused(k.cast(twelve, DType::U8), "cannot be u8");
        refused(k.softmax(twelve, 0), "not whole rows");
        refused(k.norm(&Norm::rms(twelve, eight, 0.0)), "`x` has 12 elements");
        refused(k.linear(&Linear::new(twelve, half, 4)), "`weight` holds bf16");
        refused(k.linear(&Linear::new(twelve, eight, 4).bias(Some(eight))), "`bias` has 8 elements");
        refused(k.linear(&Linear::new(twelve, eight, 4).lora(eight, eight, 1.0, None)), "`b` has 8 elements");
        refused(k.attention(&Attention::new(twelve, eight, eight, 2, 3, 2, 2)), "3 heads cannot share 2");
        refused(k.attention(&Attention::new(eight, eight, eight, 2, 2, 2, 2).window(Some(0))), "window");
        refused(
            k.rope(eight, &Rotation::new(&[1.0], 4, 1).documents(Some(ids))),
            "`documents` has 3 elements",
        );
        refused(k.embedding(twelve, 4, eight), "`ids` holds fp32");
        refused(k.cross_entropy(&CrossEntropy::new(eight, twelve, 4, ids), [true; 2]), "`x` has 8 elements");
        refused(k.conv2d(&Conv::new(eight, [1, 1, 2, 4], twelve, [1, 3, 4])), "does not fit");
        refused(k.conv2d(&Conv::new(eight, [1, 1, 2, 4], eight, [1, 2, 4]).stride(0)), "stride");
        let foreign = k.stream().context().new_stream().unwrap().alloc_zeros::<f32>(4).unwrap();
        refused(k.cast(View::new(&foreign), BF16), "another stream");
    });
}

#[test]
fn bad_ids_labels_and_documents_touch_nothing_outside_their_arrays() {
    on_simulator(|gpu| {
        let (table, ids) = (gpu.random(F32, 12), gpu.upload(&[3i64, 1, -1]));
        let rows = gpu.read(&gpu.kernels.embedding(table.view(), 4, View::new(&ids)).unwrap());
        assert!(rows.iter().enumerate().all(|(index, value)| value.is_nan() == (index / 4 != 1)), "{rows:?}");
        let gradient = gpu.kernels.embedding_backward(3, 4, View::new(&ids), table.view(), None).unwrap();
        assert!(
            gpu.read(&gradient).iter().enumerate().all(|(index, &value)| (value == 0.0) == (index / 4 != 1))
        );
        let op = CrossEntropy::new(table.view(), table.view(), 4, View::new(&ids));
        assert!(gpu.read(&gpu.kernels.cross_entropy(&op, [true; 2]).unwrap().0)[0].is_nan());

        let len = 70;
        let nonsense: Vec<_> =
            (0..2 * len).map(|index| [u32::MAX, gpu.below(2 * len) as u32][index % 3 / 2]).collect();
        let nonsense = gpu.upload(&nonsense);
        for dim in [64, 4] {
            let x = gpu.random(BF16, len * dim);
            let op = Attention::new(x.view(), x.view(), x.view(), len, 1, 1, dim).causal(false);
            let op = op.documents(Some(View::new(&nonsense)));
            let (y, statistics) = gpu.kernels.attention(&op).unwrap();
            let gradients =
                gpu.kernels.attention_backward(&op, y.view(), statistics.view(), x.view()).unwrap();
            assert!(gradients.iter().all(|gradient| gpu.read(gradient).len() == len * dim));
        }
    });
}

#[test]
fn running_out_of_memory_names_the_remedy() {
    Simulator::new().memory(1 << 20).run(|| {
        let gpu = Gpu::open();
        let column = gpu.random(F32, 1024);
        refused(
            gpu.kernels.linear(&Linear::new(column.view(), column.view(), 1)),
            "needs 4.0 MiB more; use more GPUs",
        );
    });
}
