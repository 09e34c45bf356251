//! Typed buffers, their pool and the devices that compute on them.
