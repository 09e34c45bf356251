//! Pipeline stages and schedules on top of zero-partition.
