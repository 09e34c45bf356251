//! How data files are read.

use encoding_rs::Encoding;

use crate::names::{FORMATS, is_known};
use crate::{Error, Result};

/// What a data file cannot say about itself.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Each field, and the column that it is taken from.
    pub(crate) columns: Vec<(String, String)>,
    pub(crate) encoding: Option<&'static Encoding>,
}

impl Options {
    /// Fields under their own names, in UTF-8 or as a byte-order mark says.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes a sample's `field` from its `column`. An empty `column` makes samples lack the field.
    ///
    /// # Errors
    /// If samples have no such field, or it is mapped already.
    pub fn column(mut self, field: &str, column: &str) -> Result<Self> {
        if !is_known(field) {
            let advice = match is_known(column) {
                true => format!("the field comes first, as in {column}={field}"),
                false => format!("the usual ones are {}, input and system", FORMATS.concat().join(", ")),
            };
            return Err(Error::Argument(format!("`{field}` is not a field of a sample; {advice}")));
        }
        if self.columns.iter().any(|(mapped, _)| mapped == field) {
            return Err(Error::Argument(format!("`{field}` is given two columns; keep one")));
        }
        self.columns.push((field.to_owned(), column.to_owned()));
        Ok(self)
    }

    /// Reads files without a byte-order mark in this encoding, such as `windows-1252` or `gbk`.
    ///
    /// # Errors
    /// If the WHATWG Encoding Standard has no such label.
    pub fn encoding(self, label: &str) -> Result<Self> {
        let unknown = || format!("{label:?} is not an encoding; try windows-1252, gbk, shift_jis or utf-16");
        let encoding = Encoding::for_label_no_replacement(label.as_bytes());
        Ok(Self { encoding: Some(encoding.ok_or_else(|| Error::Argument(unknown()))?), ..self })
    }

    pub(crate) fn maps(&self, column: &str) -> bool {
        self.columns.iter().any(|(_, mapped)| mapped == column)
    }

    /// Whether a column can affect a sample.
    pub(crate) fn reads(&self, column: &str) -> bool {
        is_known(column) || self.maps(column)
    }
}
