//! The steps that an operation over NCCL is planned as.

use zero_device::Codec;
use zero_device::cuda::Span;

use super::binding::Transfer;

/// A launch or an NCCL group, with the arguments of the [`Stream`](zero_device::cuda::Stream) method that makes it.
pub(super) enum Step {
    Copy(Vec<(Option<Span>, Span)>),
    Nccl(Vec<Transfer>),
    Sum(Vec<(Span, bool, Vec<Span>)>),
    Encode(Vec<(Codec, Span, Span)>),
    Decode(Vec<(Codec, Vec<Span>, Span, bool)>),
}
