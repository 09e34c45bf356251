//! TensorBoard, CSV, timelines and loss curves for zero-partition jobs.
