//! One node of candle's graph, for a value that is computed already.
//!
//! candle's custom ops see storages, not tensors, and take at most three. So the value's storage is moved into
//! a custom op's result, and parents past three hang on a chain of scalars.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, InplaceOp1, Layout, MetalStorage, Result, Shape, Storage,
    Tensor,
};
use parking_lot::Mutex;

use super::{Backward, pass};

/// Makes `value` a child of `parents`, of which there is at least one. `backward` gives an entry for each.
pub(super) fn link(
    name: &'static str,
    parents: &[Tensor],
    value: Tensor,
    backward: Backward,
) -> Result<Tensor> {
    if parents.len() > 3 {
        let handed_on = Arc::new(Mutex::new(HashMap::new()));
        let received = Arc::clone(&handed_on);
        let receive = move |_: &Tensor| Ok(received.lock().remove(&pass::current()).unwrap_or_default());
        let rest =
            link(name, &parents[2..], Tensor::zeros((), DType::F32, value.device())?, Box::new(receive))?;
        let signal = rest.detach();
        let backward = move |dy: &Tensor| {
            let mut gradients = backward(dy)?;
            handed_on.lock().insert(pass::current(), gradients.split_off(2));
            gradients.push(Some(signal.clone()));
            Ok(gradients)
        };
        return link(name, &[parents[0].clone(), parents[1].clone(), rest], value, Box::new(backward));
    }
    let value = if is_whole(&value) { value } else { value.force_contiguous()? };
    let node = Node { name, shape: value.shape().clone(), storage: Mutex::new(None), backward };
    // Flat, because candle refuses in-place ops on the zero strides that an empty tensor can have.
    value.flatten_all()?.inplace_op1(&node)?;
    // A parent that is repeated to make up the three gets no second gradient.
    let parent = |index: usize| &parents[index.min(parents.len() - 1)];
    parent(0).apply_op3(parent(1), parent(2), node)
}

pub(super) fn is_whole(tensor: &Tensor) -> bool {
    tensor.is_contiguous() && tensor.layout().start_offset() == 0
}

/// Takes the value's storage as an in-place op, and gives it back as a custom op's result.
struct Node {
    name: &'static str,
    shape: Shape,
    storage: Mutex<Option<Storage>>,
    backward: Backward,
}

impl Node {
    fn take<S>(&self, storage: &mut S, wrap: fn(S) -> Storage) -> Result<()>
    where
        S: BackendStorage<Device: BackendDevice<Storage = S>>,
    {
        let spare = storage.device().zeros_impl(&Shape::from(1), DType::U8)?;
        *self.storage.lock() = Some(wrap(std::mem::replace(storage, spare)));
        Ok(())
    }
}

macro_rules! move_storage {
    ($($method:ident: $variant:ident($storage:ty)),*) => {
        impl InplaceOp1 for Node {
            fn name(&self) -> &'static str {
                self.name
            }

            $(fn $method(&self, storage: &mut $storage, _: &Layout) -> Result<()> {
                self.take(storage, Storage::$variant)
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
