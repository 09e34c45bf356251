//! Dtypes and the arithmetic of the zero-partition runtime.
