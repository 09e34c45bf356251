//! What a program with candle's CUDA back end needs in order to load, though it computes nothing with it.

use super::{Handle, Out, call, put};
use crate::finding::found;

macro_rules! refused {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            call(stringify!($name), |_| Err(found!(Misuse, "this call is not simulated")))
        }
    )*};
}

refused!(
    cuCtxDestroy_v2,
    cuModuleLoad,
    cublasDgemmStridedBatched,
    curandGenerateNormal,
    curandGenerateNormalDouble,
    curandGenerateUniform,
    curandGenerateUniformDouble
);

/// candle makes a generator for each device. Its numbers would not be cuRAND's, so drawing them is refused.
#[unsafe(no_mangle)]
extern "C" fn curandCreateGenerator(generator: Out<'_, Handle>, _kind: u32) -> i32 {
    call("curandCreateGenerator", |machine| put(generator, machine.objects.new_handle()))
}

#[unsafe(no_mangle)]
extern "C" fn curandSetStream(_: Handle, stream: Handle) -> i32 {
    call("curandSetStream", |machine| machine.stream(stream).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn curandSetPseudoRandomGeneratorSeed(_: Handle, _seed: u64) -> i32 {
    call("curandSetPseudoRandomGeneratorSeed", |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn curandDestroyGenerator(_: Handle) -> i32 {
    call("curandDestroyGenerator", |_| Ok(()))
}
