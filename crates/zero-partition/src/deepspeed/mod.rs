//! Reads the checkpoints that DeepSpeed writes.
