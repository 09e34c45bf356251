//! Train candle models under zero-partition.

mod gradcheck;
pub mod layers;
pub mod ops;

pub use gradcheck::check_gradients;
