//! The ops on a CPU: from candle's tensors to `zero-ops`' slices, and from its buffers back.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, D, DType, Device, Error, Result, Shape, Storage, Tensor};
use zero_ops::host::{self as kernels, Cpu, Direction, Pass};
use zero_ops::{Buffer, Gelu, Mask, Slice};

use super::attention::Attend;
use super::cross_entropy::CrossEntropy;
use super::graph::Gradients;
use super::input::{Input, read};
use super::linear::{Linear, Role};
use super::norm::Norm;
use super::rope::Rope;
use crate::storage::{host_storage, our_dtype};

impl Input<'_> {
    fn slice(&self) -> Slice<'_> {
        let (storage, range) = self.elements();
        match storage {
            Storage::Cpu(CpuStorage::F32(values)) => Slice::new(&values[range]),
            Storage::Cpu(CpuStorage::BF16(values)) => Slice::new(&values[range]),
            Storage::Cpu(CpuStorage::F16(values)) => Slice::new(&values[range]),
            _ => unreachable!("ops check their arguments' devices and dtypes"),
        }
    }
}

fn tensor(values: Buffer, shape: impl Into<Shape>) -> Result<Tensor> {
    let storage = Storage::Cpu(host_storage(values).map_err(Error::msg)?);
    Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
}

/// What backward needs of a kernel's results, as a flat tensor.
fn flat(values: Buffer) -> Result<Tensor> {
    let len = values.len();
    tensor(values, len)
}

/// A kernel's result, in the shape of `other`.
fn like(values: kernels::Result<Buffer>, other: &Tensor) -> Result<Tensor> {
    tensor(values.map_err(Error::wrap)?, other.shape())
}

/// A kernel's results, in the shapes of `arguments`.
fn gradients<const N: usize>(
    values: kernels::Result<[impl Into<Option<Buffer>>; N]>,
    arguments: [Option<&Tensor>; N],
) -> Result<Gradients<N>> {
    super::graph::gradients(values.map_err(Error::wrap)?.map(Into::into), arguments, tensor)
}

fn indices(tensor: &Tensor) -> Result<Vec<i64>> {
    tensor.to_dtype(DType::I64)?.to_vec1()
}

pub fn cast(cpu: Cpu, x: &Tensor, dtype: DType) -> Result<Tensor> {
    like(cpu.cast(Input::new(x)?.slice(), our_dtype(dtype)?), x)
}

pub fn add(cpu: Cpu, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    like(cpu.add(Input::new(a)?.slice(), Input::new(b)?.slice()), a)
}

pub fn where_positive(cpu: Cpu, test: &Tensor, value: &Tensor) -> Result<Tensor> {
    like(cpu.where_positive(Input::new(test)?.slice(), Input::new(value)?.slice()), value)
}

pub fn swiglu(cpu: Cpu, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    like(cpu.swiglu(Input::new(gate)?.slice(), Input::new(up)?.slice()), gate)
}

pub fn swiglu_backward(cpu: Cpu, gate: &Tensor, up: &Tensor, dy: &Tensor) -> Result<Gradients<2>> {
    let arguments = [Some(gate), Some(up)];
    read!(slice: gate, up, dy);
    gradients(cpu.swiglu_backward(gate, up, dy), arguments)
}

pub fn gelu(cpu: Cpu, x: &Tensor, form: Gelu) -> Result<Tensor> {
    like(cpu.gelu(Input::new(x)?.slice(), form), x)
}

pub fn gelu_backward(cpu: Cpu, x: &Tensor, dy: &Tensor, form: Gelu) -> Result<Tensor> {
    like(cpu.gelu_backward(Input::new(x)?.slice(), Input::new(dy)?.slice(), form), x)
}

pub fn dropout(cpu: Cpu, x: &Tensor, mask: Mask) -> Result<Tensor> {
    like(cpu.dropout(Input::new(x)?.slice(), mask, our_dtype(x.dtype())?), x)
}

pub fn softmax(cpu: Cpu, x: &Tensor) -> Result<Tensor> {
    like(cpu.softmax(Input::new(x)?.slice(), x.dim(D::Minus1)?), x)
}

pub fn softmax_backward(cpu: Cpu, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    like(cpu.softmax_backward(Input::new(x)?.slice(), Input::new(dy)?.slice(), x.dim(D::Minus1)?), x)
}

pub fn squared_error(cpu: Cpu, x: &Tensor, target: &Tensor) -> Result<Tensor> {
    read!(slice: x, target);
    Tensor::new(cpu.squared_error(x, target).map_err(Error::wrap)?, &Device::Cpu)
}

pub fn squared_error_backward(cpu: Cpu, x: &Tensor, target: &Tensor, upstream: &Tensor) -> Result<Tensor> {
    read!(slice: target);
    like(cpu.squared_error_backward(Input::new(x)?.slice(), target, upstream.to_scalar()?), x)
}

pub fn rope(cpu: Cpu, x: &Tensor, rope: &Rope, direction: Direction) -> Result<Tensor> {
    let (len, heads) = (x.dim(D::Minus2)?, x.dim(D::Minus1)? / rope.head_dim());
    like(cpu.rope(Input::new(x)?.slice(), len, heads, &rope.tables(len).angles, direction), x)
}

pub fn embedding(cpu: Cpu, table: &Tensor, ids: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let rows = cpu.embedding(Input::new(table)?.slice(), table.dim(1)?, &indices(ids)?);
    tensor(rows.map_err(Error::wrap)?, dims)
}

pub fn embedding_backward(
    cpu: Cpu,
    table: &Tensor,
    ids: &Tensor,
    dy: &Tensor,
    padding: Option<u32>,
) -> Result<Tensor> {
    let ((count, width), padding) = (table.dims2()?, padding.map(|row| row as usize));
    like(cpu.embedding_backward(count, width, &indices(ids)?, Input::new(dy)?.slice(), padding), table)
}

fn with_norm<T>(op: &Norm, f: impl FnOnce(&kernels::Norm<'_>) -> Result<T>) -> Result<T> {
    let (x, weight, bias) = (&op.x, &op.weight, op.bias.as_deref());
    read!(slice: x, weight; bias);
    f(&if op.centred {
        kernels::Norm::layer(x, weight, bias, op.eps)
    } else {
        kernels::Norm::rms(x, weight, op.eps)
    })
}

pub fn norm(cpu: Cpu, op: &Norm) -> Result<Tensor> {
    with_norm(op, |norm| like(cpu.norm(norm), &op.x))
}

pub fn norm_backward(cpu: Cpu, op: &Norm, dy: &Tensor) -> Result<Gradients<3>> {
    let wanted = op.wanted();
    read!(slice: dy);
    with_norm(op, |norm| gradients(cpu.norm_backward(norm, dy, wanted.map(|x| x.is_some())), wanted))
}

fn with_linear<T>(op: &Linear, f: impl FnOnce(&kernels::Linear<'_>) -> Result<T>) -> Result<T> {
    let (x, weight, bias) = (&op.x, &op.weight, op.bias.as_deref());
    read!(slice: x, weight; bias);
    let layer = kernels::Linear::new(x, weight, op.weight.dim(1)?).bias(bias);
    let Some(adapter) = &op.adapter else { return f(&layer) };
    let (a, b) = (&adapter.a, &adapter.b);
    read!(slice: a, b);
    f(&layer.lora(a, b, adapter.scale, adapter.mask))
}

pub fn linear(cpu: Cpu, op: &Linear) -> Result<(Tensor, Option<Tensor>)> {
    let (y, inner) = with_linear(op, |layer| cpu.linear(layer).map_err(Error::wrap))?;
    Ok((tensor(y, op.output_dims())?, inner.map(flat).transpose()?))
}

pub fn linear_backward_inputs(cpu: Cpu, op: &Linear, dy: &Tensor) -> Result<Gradients<3>> {
    read!(slice: dy);
    let [dx, d_bias, d_inner] =
        with_linear(op, |layer| cpu.linear_backward_inputs(layer, dy, op.wanted()).map_err(Error::wrap))?;
    let [dx, d_bias] = gradients(Ok([dx, d_bias]), [Some(&op.x), op.bias.as_deref()])?;
    Ok([dx, d_bias, d_inner.map(flat).transpose()?])
}

pub fn matrix_gradient(cpu: Cpu, role: Role, matrix: &Tensor, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let (dims, dtype) = (matrix.dims2()?.into(), our_dtype(matrix.dtype())?);
    read!(slice: x, dy);
    let gradient = match role {
        Role::Weight => cpu.weight_gradient(x, dy, dims, dtype),
        Role::LoraA(mask) => cpu.lora_a_gradient(x, mask, dy, dims, dtype),
        Role::LoraB => cpu.lora_b_gradient(x, dy, dims, dtype),
    };
    like(gradient, matrix)
}

fn with_attention<T>(op: &Attend, f: impl FnOnce(&kernels::Attention<'_>) -> Result<T>) -> Result<T> {
    let Attend { q, k, v, options, heads } = op;
    let (tables, documents) =
        (options.rope.as_ref().map(|rope| rope.tables(heads.len)), op.host_documents()?);
    read!(slice: q, k, v);
    f(&kernels::Attention::new(q, k, v, heads.len, heads.kv * heads.group, heads.kv, heads.dim)
        .causal(options.causal)
        .window(options.window)
        .scale(options.scale)
        .documents(documents.as_deref())
        .rope(tables.as_ref().map(|tables| &tables.angles)))
}

pub fn attention(cpu: Cpu, op: &Attend) -> Result<Tensor> {
    with_attention(op, |attention| like(cpu.attention(attention), &op.q))
}

pub fn attention_backward(cpu: Cpu, op: &Attend, dy: &Tensor) -> Result<Gradients<3>> {
    read!(slice: dy);
    with_attention(op, |attention| {
        gradients(cpu.attention_backward(attention, dy), [&op.q, &op.k, &op.v].map(Some))
    })
}

/// The pass over the head, which prepares the gradients if `for_backward`.
pub fn cross_entropy(cpu: Cpu, op: &CrossEntropy, for_backward: bool) -> Result<Pass> {
    let (x, head, labels) = (&op.x, &op.head, indices(&op.labels)?);
    let wanted = [x, head].map(|argument| for_backward && argument.wanted());
    read!(slice: x, head);
    cpu.cross_entropy(&kernels::CrossEntropy::new(x, head, op.head.dim(1)?, &labels), wanted)
        .map_err(Error::wrap)
}

pub fn cross_entropy_backward(
    cpu: Cpu,
    op: &CrossEntropy,
    pass: Option<&Pass>,
    upstream: &Tensor,
) -> Result<Gradients<2>> {
    let Some(pass) = pass else {
        return cross_entropy_backward(cpu, op, Some(&cross_entropy(cpu, op, true)?), upstream);
    };
    let values = cpu.cross_entropy_backward(pass, Input::new(&op.head)?.slice(), upstream.to_scalar()?);
    gradients(values, [Some(&op.x), Some(&op.head)])
}
