//! Files to samples, tokens, labels and each rank's micro-batches.
