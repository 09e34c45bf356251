//! Rows of a Parquet file, read a page at a time.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::basic::Compression;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use serde_json::{Map, Value, json};

use crate::Options;
use crate::error::{Checked, Problem, ensure};
use crate::names::unknown_format;

/// Rows that are decoded together. They keep their pages in memory.
const BATCH_ROWS: usize = 64;

pub struct Parquet {
    rows: RowIter<'static>,
    /// The columns that cannot affect a sample, and so are not decoded.
    skipped: Vec<String>,
    row: u32,
}

impl Parquet {
    pub fn open(file: File, options: &Options) -> Checked<Self> {
        let reader = guarded(|| SerializedFileReader::new(file))??;
        let mut columns = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
        ensure!(
            !columns.any(|column| matches!(column.compression(), Compression::BROTLI(_) | Compression::LZO)),
            "Brotli and LZO are not read; save it with Snappy, zstd, gzip or LZ4"
        );
        let schema = reader.metadata().file_metadata().schema();
        let (read, skipped): (Vec<_>, Vec<_>) =
            schema.get_fields().iter().cloned().partition(|column| options.reads(column.name()));
        let skipped: Vec<_> = skipped.iter().map(|column| column.name().to_owned()).collect();
        ensure!(!read.is_empty(), "it {}", unknown_format(&skipped));
        let projection = Type::group_type_builder(schema.name()).with_fields(read).build()?;
        let rows = RowIter::from_file_into(Box::new(reader)).project(Some(projection))?;
        Ok(Self { rows: rows.with_batch_size(BATCH_ROWS), skipped, row: 0 })
    }

    pub fn row(&self) -> u32 {
        self.row
    }

    pub fn next(&mut self, sample: &mut Vec<u8>) -> Checked<bool> {
        self.row = self.row.saturating_add(1);
        let Some(row) = guarded(|| self.rows.next())?.transpose()? else { return Ok(false) };
        let read = row.get_column_iter().map(|(name, field)| (name.clone(), value(field)));
        let row: Map<_, _> =
            read.chain(self.skipped.iter().map(|name| (name.clone(), Value::Null))).collect();
        serde_json::to_writer(sample, &row)?;
        Ok(true)
    }
}

/// The row reader panics on some damaged pages, and on types that it lacks.
fn guarded<T>(read: impl FnOnce() -> T) -> Checked<T> {
    catch_unwind(AssertUnwindSafe(read))
        .map_err(|_| Problem("the Parquet file is damaged, or a column has an unusual type".to_owned()))
}

fn value(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => json!(value),
        Field::Byte(value) => json!(value),
        Field::Short(value) => json!(value),
        Field::Int(value) => json!(value),
        Field::Long(value) => json!(value),
        Field::UByte(value) => json!(value),
        Field::UShort(value) => json!(value),
        Field::UInt(value) => json!(value),
        Field::ULong(value) => json!(value),
        Field::Float16(value) => json!(value.to_f32()),
        Field::Float(value) => json!(value),
        Field::Double(value) => json!(value),
        Field::Str(text) => json!(text),
        Field::Bytes(bytes) => {
            str::from_utf8(bytes.data()).map_or(json!({"bytes": bytes.len()}), Value::from)
        }
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        // A struct has the keys of every row, so a null is a key that this row lacks.
        Field::Group(group) => {
            let present = group.get_column_iter().filter(|(_, field)| **field != Field::Null);
            present.map(|(name, field)| (name.clone(), value(field))).collect()
        }
        Field::MapInternal(map) => {
            let key = |key: &Field| if let Field::Str(text) = key { text.clone() } else { key.to_string() };
            map.entries().iter().map(|entry| (key(&entry.0), value(&entry.1))).collect()
        }
        other => other.to_string().into(),
    }
}
