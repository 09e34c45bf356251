//! `zero import`.
