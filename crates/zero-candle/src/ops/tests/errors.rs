//! Bad arguments get an error that names them.

use candle_core::{DType, Device, Result, Tensor};

use crate::ops::{self, Attention, Lora, Rope};

fn zeros(dims: &[usize]) -> Tensor {
    Tensor::zeros(dims, DType::F32, &Device::Cpu).unwrap()
}

#[track_caller]
fn refused(result: Result<Tensor>, reason: &str) {
    let error = result.expect_err(reason).to_string();
    assert!(error.contains(reason), "{error}");
}

#[test]
fn shapes() {
    let (x, weight, rope) = (zeros(&[3, 4]), zeros(&[5, 4]), Rope::new(2, 1e4));
    refused(ops::linear(&x, &zeros(&[4, 5]), None, None), "`weight` has shape [4, 5]");
    refused(ops::linear(&zeros(&[]), &weight, None, None), "`x` has shape []");
    refused(ops::linear(&x, &weight, Some(&zeros(&[4])), None), "`bias` has shape [4]");
    refused(ops::linear(&x, &weight, None, Some(Lora::new(&x, &weight, 1.0))), "need [5, 3]");
    refused(ops::rms_norm(&x, &zeros(&[3]), 1e-5), "need [4]");
    refused(ops::swiglu(&x, &weight), "`up` has shape [5, 4]");
    refused(ops::add(&x, &weight), "`b` has shape [5, 4]");
    refused(ops::softmax(&zeros(&[]), 0), "out of range");
    refused(ops::rope(&zeros(&[4]), &rope), "[.., len, heads * 2]");
    refused(ops::causal_attention(&x, &weight, &weight, &rope), "`k` has shape [5, 4]");
    refused(ops::causal_attention(&zeros(&[3, 6]), &x, &x, &rope), "3 heads of 2");
    refused(ops::embedding(&zeros(&[4]), &x), "`table` has shape [4]");
    refused(ops::cross_entropy(&x, &weight, &x, false), "`labels` has shape [3, 4]");
    let image = zeros(&[1, 2, 3, 3]);
    refused(ops::conv2d(&x, &image, None, 1, 0), "[batch, in, height, width]");
    refused(ops::conv2d(&image, &zeros(&[1, 3, 1, 1]), None, 1, 0), "has 2 channels");
    refused(ops::conv2d(&image, &zeros(&[1, 2, 4, 1]), None, 1, 0), "does not fit");
    refused(ops::conv2d(&image, &image, None, 0, 0), "stride must be at least 1");
}

#[test]
fn attention_options() {
    let (x, plain) = (zeros(&[1, 3, 4]), || Attention::causal(2));
    let attend = |options| ops::attention(&x, &x, &x, &options);
    let bounds = |bounds: [[u32; 2]; 3]| plain().documents(&Tensor::new(&bounds, &Device::Cpu).unwrap());
    refused(attend(Attention::causal(0)), "[.., len, heads * 0]");
    refused(attend(plain().window(0)), "window is 0");
    refused(attend(plain().rope(&Rope::new(4, 1e4))), "the rope is for 4");
    refused(attend(plain().documents(&x)), "must be u32 of [1, 3, 2]");
    refused(attend(bounds([[0, 1], [1, 3], [1, 4]])), "positions 1 to 1 have the document bounds [1, 3]");
    refused(ops::document_bounds(&[[1, 2], [1, 1]], &Device::Cpu), "sequence 1 has 2 positions");
}

/// The result would be 2^44 bytes.
#[test]
fn a_result_too_large_for_memory() {
    let column = zeros(&[1 << 21, 1]);
    refused(ops::linear(&column, &column, None, None), "out of memory: cannot allocate 16777216.0 MiB");
}

#[test]
fn dtypes() {
    let x = zeros(&[3, 4]);
    let typed = |dtype| x.to_dtype(dtype).unwrap();
    refused(ops::linear(&x, &typed(DType::F16), None, None), "`x` is f32 but `weight` is f16");
    refused(ops::relu(&typed(DType::F64)), "`x` is f64");
    refused(ops::causal_attention(&x, &x, &typed(DType::BF16), &Rope::new(2, 1e4)), "`v` is bf16");
    refused(ops::embedding(&x, &x), "`ids` is f32");
}

#[test]
fn values() {
    let (x, weight) = (zeros(&[2, 4]), zeros(&[5, 4]));
    let ids = |ids: [i64; 2]| Tensor::new(&ids, &Device::Cpu).unwrap();
    refused(ops::embedding(&weight, &ids([4, 5])), "element 1 of `ids` is 5, but must be from 0 to 4");
    refused(ops::embedding(&weight, &ids([-100, 0])), "is -100");
    refused(ops::cross_entropy(&x, &weight, &ids([-100, -1]), false), "element 1 of `labels` is -1");
    refused(ops::dropout(&x, f64::NAN, 0), "from 0 to 1");
    refused(ops::rms_norm(&x, &zeros(&[4]), -1.0), "`eps` is -1");
    refused(ops::rope(&x, &Rope::new(3, 1e4)), "must be even");
    refused(ops::rope(&x, &Rope::new(4, -1.0)), "theta must be positive");
    refused(ops::linear(&x, &weight, None, Some(Lora::new(&x, &zeros(&[5, 2]), f64::NAN))), "must be finite");
}
