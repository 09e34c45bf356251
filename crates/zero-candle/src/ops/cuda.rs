//! The ops on an NVIDIA GPU: from candle's tensors to `zero-ops`' views, and from its arrays back.
//!
//! The kernels run on candle's own stream and allocate as candle does, so nothing is copied, uploaded or awaited.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, D, DType, Error, Result, Shape, Storage, Tensor};
use zero_ops::cuda::{self as kernels, Array, Kernels, Rotation, View};
use zero_ops::host::Direction;
use zero_ops::{Gelu, Mask};

use super::attention::{Attend, Heads};
use super::conv::Convolution;
use super::cross_entropy::CrossEntropy;
use super::graph::Gradients;
use super::input::{Input, read};
use super::linear::{Linear, Role};
use super::norm::Norm;
use super::rope::Rope;
use crate::storage::our_dtype;

type Launched<T> = std::result::Result<T, kernels::Error>;

impl Input<'_> {
    fn view(&self) -> View<'_> {
        let (Storage::Cuda(storage), range) = self.elements() else {
            unreachable!("ops check their arguments' devices")
        };
        match &storage.slice {
            CudaStorageSlice::F32(values) => View::new(values),
            CudaStorageSlice::BF16(values) => View::new(values),
            CudaStorageSlice::F16(values) => View::new(values),
            CudaStorageSlice::U32(values) => View::new(values),
            CudaStorageSlice::I64(values) => View::new(values),
            _ => unreachable!("ops check their arguments' dtypes"),
        }
        .range(range)
    }
}

/// The kernels on one of candle's devices.
pub(super) struct Gpu {
    kernels: Kernels,
    device: CudaDevice,
}

thread_local! {
    /// The last device that this thread used on each GPU. cuBLAS is best with a handle for each thread, too.
    static LOADED: RefCell<Vec<Arc<Gpu>>> = const { RefCell::new(Vec::new()) };
}

impl Gpu {
    /// Loads the kernels, unless this thread has them for `device`.
    pub fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        LOADED.with_borrow_mut(|loaded| {
            if let Some(gpu) = loaded.iter().find(|gpu| gpu.device.id() == device.id()) {
                return Ok(Arc::clone(gpu));
            }
            let ordinal = |device: &CudaDevice| device.cuda_stream().context().ordinal();
            loaded.retain(|gpu| ordinal(&gpu.device) != ordinal(device));
            let kernels = Kernels::new(device.cuda_stream()).map_err(Error::wrap)?;
            Ok(Arc::clone(loaded.push_mut(Arc::new(Self { kernels, device: device.clone() }))))
        })
    }

    fn tensor(&self, values: Array, shape: impl Into<Shape>) -> Result<Tensor> {
        let slice = match values.dtype() {
            zero_ops::DType::BF16 => values.into_slice().map(CudaStorageSlice::BF16),
            zero_ops::DType::F16 => values.into_slice().map(CudaStorageSlice::F16),
            _ => values.into_slice().map(CudaStorageSlice::F32),
        };
        let storage = CudaStorage { slice: slice.map_err(Error::wrap)?, device: self.device.clone() };
        Ok(Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false))
    }

    /// What backward needs of a kernel's results, as a flat tensor.
    fn flat(&self, values: Array) -> Result<Tensor> {
        let len = values.len();
        self.tensor(values, len)
    }

    /// A kernel's result, in the shape of `other`.
    fn like(&self, values: Launched<Array>, other: &Tensor) -> Result<Tensor> {
        self.tensor(values.map_err(Error::wrap)?, other.shape())
    }

    /// A kernel's results, in the shapes of `arguments`.
    fn gradients<const N: usize>(
        &self,
        values: Launched<[impl Into<Option<Array>>; N]>,
        arguments: [Option<&Tensor>; N],
    ) -> Result<Gradients<N>> {
        let values = values.map_err(Error::wrap)?.map(Into::into);
        super::graph::gradients(values, arguments, |values, shape| self.tensor(values, shape))
    }

    pub fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.like(self.kernels.cast(Input::new(x)?.view(), our_dtype(dtype)?), x)
    }

    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.like(self.kernels.add(Input::new(a)?.view(), Input::new(b)?.view()), a)
    }

    pub fn where_positive(&self, test: &Tensor, value: &Tensor) -> Result<Tensor> {
        self.like(self.kernels.where_positive(Input::new(test)?.view(), Input::new(value)?.view()), value)
    }

    pub fn swiglu(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        self.like(self.kernels.swiglu(Input::new(gate)?.view(), Input::new(up)?.view()), gate)
    }

    pub fn swiglu_backward(&self, gate: &Tensor, up: &Tensor, dy: &Tensor) -> Result<Gradients<2>> {
        let arguments = [Some(gate), Some(up)];
        read!(view: gate, up, dy);
        self.gradients(self.kernels.swiglu_backward(gate, up, dy), arguments)
    }

    pub fn gelu(&self, x: &Tensor, form: Gelu) -> Result<Tensor> {
        self.like(self.kernels.gelu(Input::new(x)?.view(), form), x)
    }

    pub fn gelu_backward(&self, x: &Tensor, dy: &Tensor, form: Gelu) -> Result<Tensor> {
        self.like(self.kernels.gelu_backward(Input::new(x)?.view(), Input::new(dy)?.view(), form), x)
    }

    pub fn dropout(&self, x: &Tensor, mask: Mask) -> Result<Tensor> {
        self.like(self.kernels.dropout(Input::new(x)?.view(), mask), x)
    }

    pub fn softmax(&self, x: &Tensor) -> Result<Tensor> {
        self.like(self.kernels.softmax(Input::new(x)?.view(), x.dim(D::Minus1)?), x)
    }

    pub fn softmax_backward(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        read!(view: dy);
        self.like(self.kernels.softmax_backward(Input::new(x)?.view(), dy, x.dim(D::Minus1)?), x)
    }

    pub fn squared_error(&self, x: &Tensor, target: &Tensor) -> Result<Tensor> {
        read!(view: x, target);
        self.tensor(self.kernels.squared_error(x, target).map_err(Error::wrap)?, ())
    }

    pub fn squared_error_backward(&self, x: &Tensor, target: &Tensor, upstream: &Tensor) -> Result<Tensor> {
        read!(view: target, upstream);
        self.like(self.kernels.squared_error_backward(Input::new(x)?.view(), target, upstream), x)
    }

    pub fn rope(&self, x: &Tensor, rope: &Rope, direction: Direction) -> Result<Tensor> {
        self.rotate(x, rope, None, direction)
    }

    fn rotate(
        &self,
        x: &Tensor,
        rope: &Rope,
        documents: Option<&Tensor>,
        direction: Direction,
    ) -> Result<Tensor> {
        read!(view: ; documents);
        let rotation =
            Rotation::new(rope.frequencies(), x.dim(D::Minus2)?, x.dim(D::Minus1)? / rope.head_dim());
        let rotation = rotation.documents(documents).back(direction == Direction::Back);
        self.like(self.kernels.rope(Input::new(x)?.view(), &rotation), x)
    }

    pub fn embedding(&self, table: &Tensor, ids: &Tensor, dims: &[usize]) -> Result<Tensor> {
        let width = table.dim(1)?;
        read!(view: table, ids);
        self.tensor(self.kernels.embedding(table, width, ids).map_err(Error::wrap)?, dims)
    }

    pub fn embedding_backward(
        &self,
        table: &Tensor,
        ids: &Tensor,
        dy: &Tensor,
        padding: Option<u32>,
    ) -> Result<Tensor> {
        let (count, width) = table.dims2()?;
        read!(view: ids, dy);
        self.like(self.kernels.embedding_backward(count, width, ids, dy, padding), table)
    }

    pub fn norm(&self, op: &Norm) -> Result<Tensor> {
        with_norm(op, |norm| self.like(self.kernels.norm(norm), &op.x))
    }

    pub fn norm_backward(&self, op: &Norm, dy: &Tensor) -> Result<Gradients<3>> {
        let wanted = op.wanted();
        read!(view: dy);
        with_norm(op, |norm| {
            self.gradients(self.kernels.norm_backward(norm, dy, wanted.map(|x| x.is_some())), wanted)
        })
    }

    pub fn linear(&self, op: &Linear) -> Result<(Tensor, Option<Tensor>)> {
        let (y, inner) = with_linear(op, |layer| self.kernels.linear(layer).map_err(Error::wrap))?;
        Ok((self.tensor(y, op.output_dims())?, inner.map(|inner| self.flat(inner)).transpose()?))
    }

    pub fn linear_backward_inputs(&self, op: &Linear, dy: &Tensor) -> Result<Gradients<3>> {
        read!(view: dy);
        let [dx, d_bias, d_inner] = with_linear(op, |layer| {
            self.kernels.linear_backward_inputs(layer, dy, op.wanted()).map_err(Error::wrap)
        })?;
        let [dx, d_bias] = self.gradients(Ok([dx, d_bias]), [Some(&op.x), op.bias.as_deref()])?;
        Ok([dx, d_bias, d_inner.map(|d_inner| self.flat(d_inner)).transpose()?])
    }

    pub fn matrix_gradient(&self, role: Role, matrix: &Tensor, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let (dims, dtype) = (matrix.dims2()?.into(), our_dtype(matrix.dtype())?);
        read!(view: x, dy);
        let gradient = match role {
            Role::Weight => self.kernels.weight_gradient(x, dy, dims),
            Role::LoraA(mask) => self.kernels.lora_a_gradient(x, mask, dy, dims, dtype),
            Role::LoraB => self.kernels.lora_b_gradient(x, dy, dims, dtype),
        };
        self.like(gradient, matrix)
    }

    pub fn conv2d(&self, op: &Convolution, dims: &[usize]) -> Result<Tensor> {
        self.tensor(with_conv(op, |conv| self.kernels.conv2d(conv).map_err(Error::wrap))?, dims)
    }

    pub fn conv2d_backward(&self, op: &Convolution, dy: &Tensor) -> Result<Gradients<3>> {
        let wanted = op.wanted();
        read!(view: dy);
        with_conv(op, |conv| {
            self.gradients(self.kernels.conv2d_backward(conv, dy, wanted.map(|x| x.is_some())), wanted)
        })
    }

    /// The queries and the keys of `op`, or their gradients, rotated by its rope if it has one.
    fn rotate_for(&self, op: &Attend, x: Tensor, direction: Direction) -> Result<Tensor> {
        let Some(rope) = &op.options.rope else { return Ok(x) };
        self.rotate(&x, rope, op.options.documents.as_ref(), direction)
    }

    /// Replaces the queries and keys of `op` by their rotations. Returns the output, and the softmax's statistics.
    pub fn attention(&self, op: &mut Attend) -> Result<(Tensor, Tensor)> {
        op.q = self.rotate_for(op, op.q.clone(), Direction::Forward)?;
        op.k = self.rotate_for(op, op.k.clone(), Direction::Forward)?;
        let (y, statistics) =
            with_attention(op, |attention| self.kernels.attention(attention).map_err(Error::wrap))?;
        Ok((self.tensor(y, op.q.shape())?, self.flat(statistics)?))
    }

    pub fn attention_backward(
        &self,
        op: &Attend,
        y: &Tensor,
        statistics: &Tensor,
        dy: &Tensor,
    ) -> Result<Gradients<3>> {
        read!(view: y, statistics, dy);
        let [dq, dk, dv] = with_attention(op, |attention| {
            let values = self.kernels.attention_backward(attention, y, statistics, dy);
            self.gradients(values, [&op.q, &op.k, &op.v].map(Some))
        })?;
        let back =
            |gradient: Option<_>| gradient.map(|x| self.rotate_for(op, x, Direction::Back)).transpose();
        Ok([back(dq)?, back(dk)?, dv])
    }

    /// The loss and, if `for_backward`, the fp32 gradients for an upstream gradient of one.
    pub fn cross_entropy(&self, op: &CrossEntropy, for_backward: bool) -> Result<(Tensor, Gradients<2>)> {
        let (x, head, labels) = (&op.x, &op.head, &op.labels);
        let wanted = [x, head].map(|argument| for_backward && argument.wanted());
        read!(view: x, head, labels);
        let arguments = kernels::CrossEntropy::new(x, head, op.head.dim(1)?, labels);
        let (loss, units) = self.kernels.cross_entropy(&arguments, wanted).map_err(Error::wrap)?;
        Ok((self.tensor(loss, ())?, self.gradients(Ok(units), [Some(&op.x), Some(&op.head)])?))
    }

    pub fn cross_entropy_backward(
        &self,
        op: &CrossEntropy,
        units: &Gradients<2>,
        upstream: &Tensor,
    ) -> Result<Gradients<2>> {
        let [dx, d_head] = if op.expects_backward { units.clone() } else { self.cross_entropy(op, true)?.1 };
        let dtype = our_dtype(op.x.dtype())?;
        read!(view: upstream);
        let scaled =
            |unit: Tensor| self.like(self.kernels.scale(Input::new(&unit)?.view(), upstream, dtype), &unit);
        Ok([dx.map(scaled).transpose()?, d_head.map(scaled).transpose()?])
    }
}

fn with_norm<T>(op: &Norm, f: impl FnOnce(&kernels::Norm<'_>) -> Result<T>) -> Result<T> {
    let (x, weight, bias) = (&op.x, &op.weight, op.bias.as_deref());
    read!(view: x, weight; bias);
    f(&if op.centred {
        kernels::Norm::layer(x, weight, bias, op.eps)
    } else {
        kernels::Norm::rms(x, weight, op.eps)
    })
}

fn with_linear<T>(op: &Linear, f: impl FnOnce(&kernels::Linear<'_>) -> Result<T>) -> Result<T> {
    let (x, weight, bias) = (&op.x, &op.weight, op.bias.as_deref());
    read!(view: x, weight; bias);
    let layer = kernels::Linear::new(x, weight, op.weight.dim(1)?).bias(bias);
    let Some(adapter) = &op.adapter else { return f(&layer) };
    let (a, b) = (&adapter.a, &adapter.b);
    read!(view: a, b);
    f(&layer.lora(a, b, adapter.scale, adapter.mask))
}

fn with_conv<T>(op: &Convolution, f: impl FnOnce(&kernels::Conv<'_>) -> Result<T>) -> Result<T> {
    let (x, weight, bias) = (&op.x, &op.weight, op.bias.as_deref());
    let (images, (out, _, down, across)) = (x.dims4()?.into(), weight.dims4()?);
    read!(view: x, weight; bias);
    f(&kernels::Conv::new(x, images, weight, [out, down, across])
        .bias(bias)
        .stride(op.stride)
        .padding(op.padding))
}

fn with_attention<T>(op: &Attend, f: impl FnOnce(&kernels::Attention<'_>) -> Result<T>) -> Result<T> {
    let Attend { q, k, v, options, heads: Heads { len, kv, group, dim, .. } } = op;
    let documents = options.documents.as_ref();
    read!(view: q, k, v; documents);
    f(&kernels::Attention::new(q, k, v, *len, kv * group, *kv, *dim)
        .causal(options.causal)
        .window(options.window)
        .scale(options.scale)
        .documents(documents))
}
