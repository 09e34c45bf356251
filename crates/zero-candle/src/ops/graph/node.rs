//! Nodes of candle's graph, for values that are computed already.
//!
//! candle's custom ops see storages, not tensors, and take at most three. So the value's storage is moved into
//! a custom op's result, and parents past three hang on a chain of tokens.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::backend::BackendDevice;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Device, InplaceOp1, Layout, MetalStorage, Result, Shape,
    Storage, Tensor,
};
use parking_lot::Mutex;

use super::pass;

type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// An empty child of `parents`, of which there is at least one. `backward` gives an entry for each.
pub(super) fn token(name: &'static str, parents: &[Tensor], backward: Backward) -> Result<Tensor> {
    if parents.len() > 3 {
        let handed_on = Arc::new(Mutex::new(HashMap::new()));
        let received = Arc::clone(&handed_on);
        let receive = move |_: &Tensor| Ok(received.lock().remove(&pass::current()).unwrap_or_default());
        let rest = token(name, &parents[2..], Box::new(receive))?;
        let signal = rest.detach();
        let backward = move |dy: &Tensor| {
            let mut gradients = backward(dy)?;
            handed_on.lock().insert(pass::current(), gradients.split_off(2));
            gradients.push(Some(signal.clone()));
            Ok(gradients)
        };
        return token(name, &[parents[0].clone(), parents[1].clone(), rest], Box::new(backward));
    }
    // A parent that is repeated to make up the three gets no second gradient.
    let parent = |index: usize| &parents[index.min(parents.len() - 1)];
    parent(0).apply_op3(parent(1), parent(2), Node::new(name, Shape::from(0), parent(0).device(), backward)?)
}

/// Makes `value`, whose storage it takes, the child of `token`.
pub(super) fn output(
    name: &'static str,
    token: &Tensor,
    value: Tensor,
    backward: Backward,
) -> Result<Tensor> {
    let value = if is_whole(&value) { value } else { value.force_contiguous()? };
    let node = Node::new(name, value.shape().clone(), value.device(), backward)?;
    // Flat, because candle refuses in-place ops on the zero strides that an empty tensor can have.
    value.flatten_all()?.inplace_op1(&node)?;
    token.apply_op3(token, token, node)
}

pub(super) fn is_whole(tensor: &Tensor) -> bool {
    tensor.is_contiguous() && tensor.layout().start_offset() == 0
}

/// Gives its storage away as a custom op's result. As an in-place op, it first trades that for a tensor's.
struct Node {
    name: &'static str,
    shape: Shape,
    storage: Mutex<Option<Storage>>,
    backward: Backward,
}

impl Node {
    /// With a storage that is good for no elements.
    fn new(name: &'static str, shape: Shape, device: &Device, backward: Backward) -> Result<Self> {
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuStorage::F32(Vec::new())),
            #[cfg(feature = "candle-cuda")]
            Device::Cuda(device) => {
                Storage::Cuda(crate::storage::no_memory(device, candle_core::cuda::CudaStorageSlice::F32))
            }
            #[cfg(not(feature = "candle-cuda"))]
            Device::Cuda(device) => Storage::Cuda(device.zeros_impl(&Shape::from(1), DType::F32)?),
            Device::Metal(device) => Storage::Metal(device.zeros_impl(&Shape::from(1), DType::F32)?),
        };
        Ok(Self { name, shape, storage: Mutex::new(Some(storage)), backward })
    }
}

macro_rules! move_storage {
    ($($method:ident: $variant:ident($storage:ty)),*) => {
        impl InplaceOp1 for Node {
            fn name(&self) -> &'static str {
                self.name
            }

            $(fn $method(&self, storage: &mut $storage, _: &Layout) -> Result<()> {
                match &mut *self.storage.lock() {
                    Some(Storage::$variant(own)) => std::mem::swap(own, storage),
                    _ => candle_core::bail!("{}: the result is not on its own device", self.name),
                }
                Ok(())
            })*
        }

        impl CustomOp3 for Node {
            fn name(&self) -> &'static str {
                self.name
            }

            $(fn $method(
                &self, _: &$storage, _: &Layout, _: &$storage, _: &Layout, _: &$storage, _: &Layout,
            ) -> Result<($storage, Shape)> {
                match self.storage.lock().take() {
                    Some(Storage::$variant(storage)) => Ok((storage, self.shape.clone())),
                    _ => candle_core::bail!("{}: the result is not on its arguments' device", self.name),
                }
            })*

            fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, _: &Tensor, dy: &Tensor) -> Result<Three> {
                let mut gradients = (self.backward)(dy)?.into_iter();
                Ok([(); 3].map(|()| gradients.next().flatten()).into())
            }
        }
    };
}
move_storage!(cpu_fwd: Cpu(CpuStorage), cuda_fwd: Cuda(CudaStorage), metal_fwd: Metal(MetalStorage));

type Three = (Option<Tensor>, Option<Tensor>, Option<Tensor>);
