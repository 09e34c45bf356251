//! Putting a finished result into candle's graph, with a backward function of any number of arguments.
//!
//! candle's custom ops see storages, not tensors, and take at most three. So an op computes its result from
//! detached arguments first, and [`record`] then moves that result's storage into a custom op's output. Only
//! the arguments that need a gradient become its parents; past three, they hang on a chain of empty nodes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::backprop::GradStore;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Error, InplaceOp1, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, TensorId,
};
use parking_lot::Mutex;

/// One entry for each argument. Those of arguments that need none are dropped.
pub(super) type Gradients<const N: usize> = [Option<Tensor>; N];

/// An argument outside the graph. It shares the tensor's storage, so it sees a weight freed and restored.
#[derive(Clone)]
pub(super) struct Argument {
    value: Tensor,
    wanted: bool,
}

impl Argument {
    pub fn new(tensor: &Tensor) -> Self {
        Self { value: tensor.detach(), wanted: tensor.track_op() }
    }

    /// Another value whose gradient is needed whenever this one's is.
    pub fn with_value(&self, value: Tensor) -> Self {
        Self { value, wanted: self.wanted }
    }

    /// Whether it needs a gradient.
    pub fn wanted(&self) -> bool {
        self.wanted
    }

    /// Computes the gradient if it is needed.
    pub fn gradient(&self, compute: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
        self.wanted.then(compute).transpose()
    }
}

impl Deref for Argument {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.value
    }
}

/// Returns `output` as a function of `arguments`, whose gradients `backward` makes from the output's.
///
/// The output's storage is taken, so nothing but an argument may share it.
pub(super) fn record<const N: usize>(
    name: &'static str,
    arguments: [Option<&Tensor>; N],
    output: Tensor,
    backward: impl Fn(&Tensor) -> Result<Gradients<N>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tracked = arguments.map(|argument| argument.filter(|tensor| tensor.track_op()));
    let wanted = tracked.map(|argument| argument.is_some());
    let backward = move |dy: &Tensor| {
        let gradients = backward(dy)?.into_iter().zip(wanted).filter(|(_, wanted)| *wanted);
        gradients.map(|(gradient, _)| gradient.ok_or(Error::BackwardNotSupported { op: name })).collect()
    };
    link(name, &tracked.into_iter().flatten().collect::<Vec<_>>(), output, Box::new(backward))
}

/// The result of an op that has nothing to compute: zeros, with zeros for gradients.
pub(super) fn record_empty<const N: usize>(
    name: &'static str,
    arguments: [Option<&Tensor>; N],
    output: Tensor,
) -> Result<Tensor> {
    let kept = arguments.map(|argument| argument.map(Argument::new));
    record(name, arguments, output, move |_| {
        let mut gradients = [const { None }; N];
        for (gradient, argument) in gradients.iter_mut().zip(&kept) {
            if let Some(argument) = argument {
                *gradient = argument.gradient(|| argument.zeros_like())?;
            }
        }
        Ok(gradients)
    })
}

type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Tensor>> + Send + Sync>;

fn link(name: &'static str, parents: &[&Tensor], output: Tensor, backward: Backward) -> Result<Tensor> {
    let Some(&last) = parents.last() else { return Ok(output) };
    if parents.len() > 3 {
        let handed_on = Arc::new(Mutex::new(Vec::new()));
        let token = Tensor::zeros((), DType::F32, output.device())?;
        let received = Arc::clone(&handed_on);
        let rest =
            link(name, &parents[2..], token, Box::new(move |_| Ok(std::mem::take(&mut *received.lock()))))?;
        let backward = move |dy: &Tensor| {
            let mut gradients = backward(dy)?;
            *handed_on.lock() = gradients.split_off(2);
            gradients.push(Tensor::zeros((), DType::F32, dy.device())?);
            Ok(gradients)
        };
        return link(name, &[parents[0], parents[1], &rest], output, Box::new(backward));
    }
    let owned = is_whole(&output) && !parents.iter().any(|parent| share_storage(parent, &output));
    let output = if owned { output } else { output.force_contiguous()? };
    let node = Node { name, shape: output.shape().clone(), storage: Mutex::new(None), backward };
    // Flat, because candle refuses in-place ops on the zero strides that an empty tensor can have.
    output.flatten_all()?.inplace_op1(&node)?;
    // A parent that is repeated to make up the three gets no second gradient.
    parents[0].apply_op3(parents.get(1).unwrap_or(&last), last, node)
}

fn is_whole(tensor: &Tensor) -> bool {
    tensor.is_contiguous() && tensor.layout().start_offset() == 0
}

fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
    address(a) == address(b)
}

/// Takes the output's storage as an in-place op, and gives it back as a custom op's result.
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

            fn bwd(&self, a: &Tensor, b: &Tensor, c: &Tensor, _: &Tensor, dy: &Tensor) -> Result<Three> {
                self.gradients([a, b, c], dy)
            }
        }
    };
}
move_storage!(cpu_fwd: Cpu(CpuStorage), cuda_fwd: Cuda(CudaStorage), metal_fwd: Metal(MetalStorage));

type Three = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

thread_local! {
    /// The gradients of variables, while [`backward`] runs.
    static COLLECTED: RefCell<Option<HashMap<TensorId, Tensor>>> = const { RefCell::new(None) };
}

impl Node {
    fn gradients(&self, parents: [&Tensor; 3], dy: &Tensor) -> Result<Three> {
        let mut for_candle = [None, None, None];
        for ((gradient, parent), slot) in (self.backward)(dy)?.into_iter().zip(parents).zip(&mut for_candle) {
            // What `backward` returns must be a tensor of its own, as candle's gradients are.
            let direct = parent.is_variable() && is_whole(&gradient) && !share_storage(&gradient, dy);
            *slot = COLLECTED.with_borrow_mut(|collected| match collected {
                Some(collected) if direct => {
                    let earlier = collected.remove(&parent.id());
                    collected.insert(parent.id(), sum(earlier.as_ref(), gradient)?);
                    Ok::<_, Error>(None)
                }
                _ => Ok(Some(gradient)),
            })?;
        }
        Ok(for_candle.into())
    }
}

fn sum(earlier: Option<&Tensor>, gradient: Tensor) -> Result<Tensor> {
    match earlier {
        Some(earlier) => earlier.detach().add(&gradient),
        None => Ok(gradient),
    }
}

/// Like [`Tensor::backward`], but quicker and leaner when large weights train.
///
/// candle adds each gradient to a new tensor of zeros. Here the gradients that this module's ops make for
/// variables go into the result as they are.
///
/// # Errors
/// If an op's backward fails, for instance because a weight is not gathered.
pub fn backward(output: &Tensor) -> Result<GradStore> {
    struct Restore(Option<HashMap<TensorId, Tensor>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            COLLECTED.set(self.0.take());
        }
    }
    let _restore = Restore(COLLECTED.replace(Some(HashMap::new())));
    let mut gradients = output.backward()?;
    for (id, gradient) in COLLECTED.take().into_iter().flatten() {
        gradients.insert_id(id, sum(gradients.get_id(id), gradient)?);
    }
    Ok(gradients)
}
