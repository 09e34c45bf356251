//! What files and their samples train as. Ids, masks and templates' values are checked against transformers'.

mod chats;
mod dealing;
mod fields;
mod files;
mod fuzz;
mod support;
mod tokenizers;
