//! A table for each series, named and laid out as DeepSpeed's `csv_monitor` has them.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::scalars::{Scalar, Scalars};

const PREFIX: &str = "Train_Samples_";

/// Each series' values by the samples before them.
type Rows = BTreeMap<String, BTreeMap<u64, f64>>;

#[derive(Debug)]
pub(crate) struct Tables {
    folder: PathBuf,
    /// A series gets its file with its first value.
    files: BTreeMap<String, File>,
}

impl Tables {
    /// Starts the tables in `folder` for a run that has seen `done` samples, and whose earlier attempts recorded
    /// `history`. Its own tables lose their rows past `done`. Another run's are kept under numbered names.
    pub(crate) fn open(folder: &Path, done: u64, history: &[(u64, &[Scalar])]) -> io::Result<Self> {
        let mut known = Rows::new();
        for &(samples, values) in history {
            values
                .iter()
                .for_each(|&(name, value)| _ = known.entry(column(name)).or_default().insert(samples, value));
        }
        let mut rows = read(folder)?;
        if !are_of_one_run(&rows, &known, done) {
            std::mem::take(&mut rows).keys().try_for_each(|name| set_aside(&path(folder, name)))?;
        }
        let old: Vec<_> = rows.keys().cloned().collect();
        known.into_iter().for_each(|(name, values)| rows.entry(name).or_default().extend(values));

        let mut files = BTreeMap::new();
        for (name, values) in rows {
            let text: String = values.range(..=done).map(|(&samples, &value)| row(samples, value)).collect();
            if !text.is_empty() {
                files.insert(name.clone(), create(folder, &name, &text)?);
            } else if old.contains(&name) {
                fs::remove_file(path(folder, &name))?;
            }
        }
        Ok(Self { folder: folder.to_owned(), files })
    }

    pub(crate) fn record(&mut self, samples: u64, values: &[Scalar]) -> io::Result<()> {
        for &(name, value) in values {
            let file = match self.files.entry(column(name)) {
                Entry::Occupied(file) => file.into_mut(),
                Entry::Vacant(place) => place.insert(create(&self.folder, &column(name), "")?),
            };
            file.write_all(row(samples, value).as_bytes())?;
        }
        Ok(())
    }
}

/// Whether no loss in the `tables` contradicts the `known` ones. A run that starts afresh needs one that agrees.
fn are_of_one_run(tables: &Rows, known: &Rows, done: u64) -> bool {
    let (losses, known) = (tables.get(Scalars::LOSS).into_iter().flatten(), known.get(Scalars::LOSS));
    let agreements = losses.filter_map(|(samples, loss)| Some(known?.get(samples)? == loss));
    agreements.min().unwrap_or(done > 0)
}

/// The tables in `folder`, but for numbered ones and for a row that a crash cut short.
fn read(folder: &Path) -> io::Result<Rows> {
    let mut rows = Rows::new();
    for entry in fs::read_dir(folder)? {
        let file = entry?.file_name();
        let name = file.to_str().and_then(|file| file.strip_prefix(PREFIX)?.strip_suffix(".csv"));
        let Some(name) = name.filter(|name| *name == column(name)) else { continue };
        let bytes = fs::read(folder.join(&file))?;
        let parse = |line: &str| {
            let (samples, value) = line.strip_suffix('\n')?.trim_end().split_once(',')?;
            samples.parse().ok().zip(value.parse().ok())
        };
        rows.insert(
            name.to_owned(),
            String::from_utf8_lossy(&bytes).split_inclusive('\n').filter_map(parse).collect(),
        );
    }
    Ok(rows)
}

/// A series' name as part of a file's, and as a cell that no spreadsheet takes for more than text.
fn column(name: &str) -> String {
    name.replace(|letter: char| !letter.is_alphanumeric(), "_")
}

fn path(folder: &Path, column: &str) -> PathBuf {
    folder.join(format!("{PREFIX}{column}.csv"))
}

fn row(samples: u64, value: f64) -> String {
    format!("{samples},{value:?}\n")
}

/// Replaces a table in one move, since its rows may be kept nowhere else.
fn create(folder: &Path, column: &str, rows: &str) -> io::Result<File> {
    let partial = folder.join(".table.partial");
    let mut file = File::create(&partial)?;
    write!(file, "step,{column}\n{rows}")?;
    fs::rename(partial, path(folder, column)).map(|()| file)
}

fn set_aside(path: &Path) -> io::Result<()> {
    let mut numbered = (1..).map(|number: u64| path.with_extension(format!("{number}.csv")));
    fs::rename(path, numbered.find(|name| !name.exists()).expect("the numbers do not run out"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The folder's files after a run of three steps, an evaluation after the last, and then a new start.
    fn after(done: u64, losses: &[f64]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let mut tables = Tables::open(folder.path(), 0, &[]).unwrap();
        (1..=3).for_each(|step| tables.record(step, &[(Scalars::LOSS, step as f64)]).unwrap());
        tables.record(3, &[("=eval/loss", 0.5)]).unwrap();

        let values: Vec<_> = losses.iter().map(|&loss| [(Scalars::LOSS, loss)]).collect();
        let history: Vec<_> = (1..).zip(values.iter().map(|values| &values[..])).collect();
        Tables::open(folder.path(), done, &history).unwrap();
        let files = fs::read_dir(&folder).unwrap().map(Result::unwrap).map(|file| {
            let text = fs::read_to_string(file.path()).unwrap().replace('\n', " ");
            format!("{}: {text}", &file.file_name().to_str().unwrap()[PREFIX.len()..])
        });
        let mut files: Vec<_> = files.collect();
        files.sort();
        files
    }

    #[test]
    fn a_resumed_runs_tables_are_cut_back_with_no_copy() {
        for history in [&[][..], &[1.0], &[1.0, 2.0, 3.0]] {
            assert_eq!(after(2, history), ["train_loss.csv: step,train_loss 1,1.0 2,2.0 "]);
        }
        assert_eq!(after(0, &[1.0, 2.0]), [""; 0]);
    }

    #[test]
    fn another_runs_tables_are_kept() {
        let kept = [
            "_eval_loss.1.csv: step,_eval_loss 3,0.5 ",
            "train_loss.1.csv: step,train_loss 1,1.0 2,2.0 3,3.0 ",
        ];
        assert_eq!(after(0, &[]), kept);
        assert_eq!(after(2, &[1.0, 7.0]), [kept[0], kept[1], "train_loss.csv: step,train_loss 1,1.0 2,7.0 "]);
    }
}
