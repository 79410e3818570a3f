//! What a command has to say, for people and for programs.

use std::io::{self, Write};

use serde_json::Value;
use tenstow::TensorInfo;
use tenstow_core::text;

pub struct Report {
    pub text: String,
    pub json: Value,
}

impl Report {
    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match as_json {
            true => writeln!(out, "{}", json_for_terminals(&self.json))?,
            false => self.text.lines().try_for_each(|line| writeln!(out, "{}", text::printable(line)))?,
        }
        out.flush()
    }
}

/// Why a command ended early.
pub enum Failure {
    Work(tenstow::Error),
    /// Standard output could not be written.
    Output(io::Error),
}

impl From<tenstow::Error> for Failure {
    fn from(error: tenstow::Error) -> Self {
        Self::Work(error)
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Output(cause)
    }
}

/// Formats a type and a shape, such as `int64 [?, 128]`.
pub fn signature(info: &TensorInfo) -> String {
    let sizes = info.shape.iter().map(|size| size.map_or("?".into(), |size| size.to_string()));
    format!("{} {}", info.dtype, if info.has_rank { text::shape(sizes) } else { "of any rank".into() })
}

/// Formats JSON with every control character escaped. JSON's grammar requires that only of the first 32.
fn json_for_terminals(value: &Value) -> String {
    text::escaped(&value.to_string(), |letter| format!("\\u{:04x}", u32::from(letter)))
}

/// Formats rows in aligned columns. `alignments` has `<` or `>` for each column.
pub fn table<const N: usize>(alignments: &str, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| text::printable(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(alignments.chars());
        let cells = cells.map(
            |((cell, width), side)| if side == '>' { format!("{cell:>width$}") } else { format!("{cell:width$}") },
        );
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
