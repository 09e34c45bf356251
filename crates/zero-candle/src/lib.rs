//! Train candle models under zero-partition.
