//! Files to samples, tokens, labels and each rank's micro-batches, for any framework.
//!
//! An [`Encoder`] has a Hugging Face model's tokenizer and chat templates, and gives the ids that transformers 5
//! gives. A [`Dataset`] checks every sample of its files once, and keeps only an index. A [`Dealer`] says which samples
//! each rank gets in each step, and a [`Loader`] tokenizes them ahead of the training thread.
//!
//! ```
//! use zero_data::{Dataset, Dealer, Encoder, Loader, Options};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (model, file) = (folder.path(), folder.path().join("data.jsonl"));
//! std::fs::write(&file, r#"{"input_ids": [1, 7, 2], "completion_mask": [0, 1, 1]}"#)?;
//! let (vocab_size, seq_len) = (32_000, 2048);
//! let data = Dataset::open(&[file], &Options::new(), &Encoder::new(model, vocab_size, seq_len))?;
//!
//! let (global_batch, micro_batch, seed) = (8, 2, 0);
//! let dealer = Dealer::new(data.len(), global_batch, micro_batch, Some(seed));
//! let (rank, ranks) = (0, 3);
//! for micro_batches in Loader::start(&data, &dealer, rank, ranks, 1..=dealer.steps_per_epoch())? {
//!     assert_eq!(micro_batches?[0][0].labels(), [zero_data::IGNORED_LABEL, 7, 2]);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod chat;
mod dataset;
mod deal;
mod encoder;
mod error;
mod findings;
mod model;
mod names;
mod options;
mod read;
mod sample;
mod shuffle;
mod summary;

pub use self::dataset::Dataset;
pub use self::deal::{Dealer, Loader, Packing, Size};
pub use self::encoder::Encoder;
pub use self::error::{Error, Result};
pub use self::model::files::{Additions, TokenizerFiles};
pub use self::options::Options;
pub use self::sample::{IGNORED_LABEL, Sample};
pub use self::summary::Counts;
