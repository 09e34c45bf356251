//! Programs written against the API as it was released. They must build and run without a change: a release adds
//! programs here, and nothing edits them.

mod candle_model;
mod fine_tune;
mod own_loop;
