//! A table for each series, named and laid out as DeepSpeed's `csv_monitor` has them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::series::{Scalar, Series};

pub struct Tables {
    folder: PathBuf,
    /// A series gets its file with its first value.
    files: HashMap<Series, File>,
}

impl Tables {
    /// Starts the tables in `folder` with `history`, the steps of the run so far. A table that begins in
    /// another way is another run's, and is kept under a numbered name.
    pub fn open(folder: &Path, history: &[(u64, Vec<Scalar>)]) -> io::Result<Self> {
        let mut files = HashMap::new();
        for series in Series::ALL {
            let values = history.iter().filter_map(|(samples, scalars)| {
                scalars.iter().find(|scalar| scalar.0 == series).map(|scalar| row(*samples, scalar.1))
            });
            let (path, rows) = (path(folder, series), values.collect::<String>());
            let text = header(series) + &rows;
            let is_ours =
                |old: Vec<u8>| !rows.is_empty() && old.iter().zip(text.bytes()).all(|(a, b)| *a == b);
            if path.exists() && !fs::read(&path).is_ok_and(is_ours) {
                set_aside(&path)?;
            }
            if !rows.is_empty() {
                files.insert(series, create(&path, &text)?);
            }
        }
        Ok(Self { folder: folder.to_owned(), files })
    }

    pub fn record(&mut self, samples: u64, scalars: &[Scalar]) -> io::Result<()> {
        for &(series, value) in scalars {
            let file = match self.files.entry(series) {
                Entry::Occupied(file) => file.into_mut(),
                Entry::Vacant(place) => place.insert(create(&path(&self.folder, series), &header(series))?),
            };
            file.write_all(row(samples, value).as_bytes())?;
        }
        Ok(())
    }
}

fn path(folder: &Path, series: Series) -> PathBuf {
    folder.join(series.tag().replace('/', "_") + ".csv")
}

fn header(series: Series) -> String {
    format!("step,{}\n", series.name())
}

fn row(samples: u64, value: f64) -> String {
    format!("{samples},{value:?}\n")
}

fn create(path: &Path, text: &str) -> io::Result<File> {
    let mut file = File::create(path)?;
    file.write_all(text.as_bytes())?;
    Ok(file)
}

fn set_aside(path: &Path) -> io::Result<()> {
    let mut numbered = (1..).map(|number: u64| path.with_extension(format!("{number}.csv")));
    fs::rename(path, numbered.find(|name| !name.exists()).expect("the numbers do not run out"))
}
