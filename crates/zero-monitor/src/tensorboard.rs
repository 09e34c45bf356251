//! TensorBoard's event files: `Event` protocol buffers, each framed as a TFRecord.
//!
//! The few fields that scalars need are encoded here, which spares the build a protobuf compiler.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process;
use std::time::{Duration, SystemTime};

use crate::scalars::Scalar;

/// Field numbers of `Event`, `SessionLog`, `Summary` and `Summary.Value`.
const WALL_TIME: u8 = 1;
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;
const STATUS: u8 = 1;
const VALUE: u8 = 1;
const TAG: u8 = 1;
const SIMPLE_VALUE: u8 = 2;

const STATUS_START: u64 = 1;

#[derive(Debug)]
pub(crate) struct Events(File);

impl Events {
    /// Starts a new file in `folder`. It tells TensorBoard to hide what older files hold from `first` on, which is
    /// how a resumed run replaces the steps past its checkpoint.
    pub(crate) fn create(folder: &Path, first: u64) -> io::Result<Self> {
        // TensorBoard reads a folder's files in the order of their names.
        let (now, pid) = (now(), process::id());
        let name = format!("events.out.tfevents.{}.{:09}.{pid}", now.as_secs(), now.subsec_nanos());
        let mut events = Self(File::create_new(folder.join(name))?);
        events.append(0, FILE_VERSION, b"brain.Event:2")?;
        events.append(first, SESSION_LOG, &Message::default().integer(STATUS, STATUS_START).0)?;
        Ok(events)
    }

    pub(crate) fn record(&mut self, samples: u64, scalars: &[Scalar]) -> io::Result<()> {
        let value = |&(name, value): &Scalar| {
            Message::default()
                .bytes(TAG, format!("Train/Samples/{name}").as_bytes())
                .float(SIMPLE_VALUE, value as f32)
        };
        let summary =
            scalars.iter().map(value).fold(Message::default(), |all, value| all.bytes(VALUE, &value.0));
        self.append(samples, SUMMARY, &summary.0)
    }

    fn append(&mut self, step: u64, field: u8, contents: &[u8]) -> io::Result<()> {
        let event = Message::default().double(WALL_TIME, now().as_secs_f64()).integer(STEP, step);
        self.0.write_all(&frame(&event.bytes(field, contents).0))
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn frame(record: &[u8]) -> Vec<u8> {
    let checksum =
        |bytes: &[u8]| crc_fast::crc32_iscsi(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let len = (record.len() as u64).to_le_bytes();
    [&len[..], &checksum(&len), record, &checksum(record)].concat()
}

/// A protocol buffer whose field numbers are below 16.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u8, value: u64) -> Self {
        self.key(field, 0).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.key(field, 1).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, bytes: &[u8]) -> Self {
        self.key(field, 2).varint(bytes.len() as u64).raw(bytes)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.key(field, 5).raw(&value.to_le_bytes())
    }

    fn key(self, field: u8, wire_type: u8) -> Self {
        self.raw(&[field << 3 | wire_type])
    }

    fn varint(self, value: u64) -> Self {
        match value {
            ..0x80 => self.raw(&[value as u8]),
            _ => self.raw(&[value as u8 | 0x80]).varint(value >> 7),
        }
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}
