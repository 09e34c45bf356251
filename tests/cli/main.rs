//! Drives the `zero` binary as a user would.

mod bad_input;
mod data;
mod doctor;
mod hub;
mod job;
mod layouts;
mod models;
mod reference;
mod support;
