//! The header of an `.npy` file: a Python dictionary with three keys.
//!
//! Only what an array of numbers needs is understood. A parser for all of Python's literals takes exponential time on
//! nested brackets.

use std::io::Read;

use tenstow_core::{Result, WithContext, bail, ensure, error};

/// The most axes that NumPy allows.
const MAX_AXES: usize = 64;
/// The longest header that is read, which is all that version 1 can hold. Only arrays of records need more.
const MAX_BYTES: u64 = u16::MAX as u64;

pub struct Header {
    /// The byte order and the type, such as `<f4`.
    pub description: String,
    pub is_fortran_order: bool,
    pub shape: Vec<usize>,
}

fn next(reader: &mut impl Read, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let found = reader.take(count).read_to_end(&mut bytes).context(|| "cannot read the array")?;
    ensure!(found as u64 == count, InvalidInput, "the array is truncated within its header");
    Ok(bytes)
}

impl Header {
    pub fn read(reader: &mut impl Read) -> Result<Self> {
        let width = match next(reader, 8)?[..] {
            [0x93, b'N', b'U', b'M', b'P', b'Y', version, _] => match version {
                1 => 2,
                2 | 3 => 4,
                _ => bail!(Unsupported, "expected an .npy array of version 1, 2 or 3, but it has version {version}"),
            },
            ref start => bail!(InvalidInput, "expected an .npy array, but it starts with \"{}\"", start.escape_ascii()),
        };
        let length = next(reader, width)?.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
        ensure!(
            length <= MAX_BYTES,
            InvalidInput,
            "the array's header claims {length} bytes, but may have {MAX_BYTES}"
        );
        let text = next(reader, length)?;
        Self::parse(&String::from_utf8_lossy(&text).replace('"', "'").split_whitespace().collect::<String>())
    }

    /// Parses the dictionary, from `text` that has only single quotes and no spaces.
    fn parse(text: &str) -> Result<Self> {
        let value = |key: &str| text.split_once(&format!("'{key}':")).map_or("", |(_, rest)| rest);
        let lacks = |key| error!(InvalidInput, "the array's header is damaged: it has no valid '{key}'");
        ensure!(
            !value("descr").starts_with('['),
            Unsupported,
            "expected an array of numbers, but this one has records"
        );
        let description = value("descr").strip_prefix('\'').and_then(|rest| rest.split_once('\''));
        let order =
            [("True", true), ("False", false)].into_iter().find(|(word, _)| value("fortran_order").starts_with(word));

        let sizes = value("shape").strip_prefix(['(', '[']).and_then(|rest| rest.split_once([')', ']']));
        // Python 2 wrote an L after a long integer.
        let size = |size: &str| size.trim_end_matches('L').parse().ok();
        let shape = sizes.and_then(|(sizes, _)| sizes.split_terminator(',').map(size).collect::<Option<Vec<_>>>());
        Ok(Self {
            description: description.ok_or_else(|| lacks("descr"))?.0.into(),
            is_fortran_order: order.ok_or_else(|| lacks("fortran_order"))?.1,
            shape: shape.filter(|shape| shape.len() <= MAX_AXES).ok_or_else(|| lacks("shape"))?,
        })
    }
}
