//! Attention and cross-entropy on 8,192 tokens, with every allocation counted.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Device, Result, Tensor, Var};
use rayon::{ThreadPool, ThreadPoolBuilder};
use zero_candle::ops::{self, Rope};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps `dealloc`'s contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The most bytes that forward and backward add.
fn peak(pool: &ThreadPool, pass: impl Fn() -> Result<Tensor> + Sync) -> usize {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    pool.install(|| ops::backward(&pass()?)).unwrap();
    PEAK.load(Relaxed) - before
}

#[test]
fn memory_is_linear_in_length() -> Result<()> {
    const LEN: usize = 8192;
    const CLASSES: usize = 2048;
    let (x, head) =
        (Var::ones((LEN, 2), DType::F32, &Device::Cpu)?, Var::ones((CLASSES, 2), DType::F32, &Device::Cpu)?);
    let (labels, rope) = (Tensor::zeros(LEN, DType::I64, &Device::Cpu)?, Rope::new(2, 1e4));
    let attention = || ops::causal_attention(&x, &x, &x, &rope);
    let cross_entropy = || ops::cross_entropy(&x, &head, &labels, true);

    // A thread keeps its working memory, so each host op gets a new one.
    let pools = [(); 2].map(|()| ThreadPoolBuilder::new().num_threads(1).build().unwrap());
    // One fp32 copy of the scores, and of the logits. Unchunked ops hold several.
    let (scores, logits) = (4 * LEN * LEN, 4 * LEN * CLASSES);
    for (name, bytes, limit) in [
        ("attention", peak(&pools[0], attention), scores / 16),
        ("portable attention", peak(&pools[0], || ops::with_portable(attention)), scores / 4),
        ("cross-entropy", peak(&pools[1], cross_entropy), logits),
        ("portable cross-entropy", peak(&pools[0], || ops::with_portable(cross_entropy)), logits),
    ] {
        assert!(bytes < limit, "{name} took {bytes} bytes");
    }
    Ok(())
}
