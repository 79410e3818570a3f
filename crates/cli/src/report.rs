//! What a command has to say, for people and for programs.

use std::io::{self, Write};

use serde_json::Value;
use tenstow::{DType, Encoding, TensorInfo};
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
    described(info.dtype, if info.has_rank { text::shape(sizes) } else { "of any rank".into() }, info.encoding.as_ref())
}

/// A type and a shape, with what the numbers stand for.
pub fn described(dtype: DType, shape: String, encoding: Option<&Encoding>) -> String {
    /// The most keys or sizes that are shown.
    const SHOWN: usize = 10;
    let (role, items): (_, Vec<_>) = match encoding {
        Some(Encoding::Strings) => return format!("string {shape}"),
        Some(Encoding::IntegerMaps(keys)) => ("for", keys.iter().map(i64::to_string).collect()),
        Some(Encoding::StringMaps(keys)) => ("for", keys.iter().map(|key| format!("'{key}'")).collect()),
        Some(Encoding::Sequence(sizes)) => ("in parts of", sizes.iter().map(usize::to_string).collect()),
        _ => return format!("{dtype} {shape}"),
    };
    let more = if items.len() > SHOWN { ", ..." } else { "" };
    format!("{dtype} {shape} {role} {}{more}", text::list(items.iter().take(SHOWN)))
}

/// The JSON `entry` of an input or an output, with what its numbers stand for.
pub fn with_encoding(mut entry: Value, encoding: Option<&Encoding>) -> Value {
    match encoding {
        Some(Encoding::Strings) => entry["dtype"] = "string".into(),
        Some(Encoding::IntegerMaps(keys)) => entry["keys"] = keys[..].into(),
        Some(Encoding::StringMaps(keys)) => entry["keys"] = keys[..].into(),
        Some(Encoding::Sequence(sizes)) => entry["parts"] = sizes[..].into(),
        _ => {}
    }
    entry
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
