//! A Hugging Face model's folder, as far as it decides tokens.

mod class;
pub mod files;
pub mod templates;
pub mod tokenizer;
