//! Wording shared by messages and reports.

use std::fmt::Display;

/// Formats a shape, such as `[8, 128]`.
pub fn shape<T: Display>(dims: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", list(dims))
}

/// Joins the items with commas.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Joins the first few items with commas, and counts the others. A language model has hundreds of inputs.
pub fn brief_list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MOST: usize = 6;
    const SHOWN: usize = 3;
    let items: Vec<T> = items.into_iter().collect();
    match items.len() {
        ..=MOST => list(items),
        count => format!("{} and {} more", list(&items[..SHOWN]), count - SHOWN),
    }
}

/// `text` with its control characters written as `\n` or `\u{1b}`. Names come from files, and must neither break a line
/// nor steer a terminal.
pub fn printable(text: &str) -> String {
    escaped(text, |letter| letter.escape_default().collect())
}

/// `text` with `escape` applied to its control characters, which include those that reorder a line.
pub fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut result = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => result += &escape(letter),
            false => result.push(letter),
        }
    }
    result
}

/// Formats a size in the largest binary unit that it fills, such as `1.5 MiB`.
pub fn size(bytes: usize) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|&(shift, _)| bytes as u64 >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}

/// Formats a size to the byte, with its rounded form beside it.
pub fn exact_size(bytes: usize) -> String {
    if bytes < 1024 { format!("{bytes} bytes") } else { format!("{bytes} bytes ({})", size(bytes)) }
}

/// Reads a size such as `64MiB`, or says what it expected.
pub fn byte_count(text: &str) -> Result<usize, String> {
    const UNITS: [(&str, u64); 10] = [
        ("", 1),
        ("B", 1),
        ("KiB", 1 << 10),
        ("MiB", 1 << 20),
        ("GiB", 1 << 30),
        ("TiB", 1 << 40),
        ("kB", 1_000),
        ("MB", 1_000_000),
        ("GB", 1_000_000_000),
        ("TB", 1_000_000_000_000),
    ];
    let (number, unit) =
        text.split_at(text.find(|letter: char| !letter.is_ascii_digit() && letter != '.').unwrap_or(text.len()));
    let factor = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim())).map(|&(_, factor)| factor);
    match (number.parse::<f64>(), factor) {
        (Ok(number), Some(factor)) => Ok((number * factor as f64) as usize),
        _ => Err("expected a number of bytes, or a number with KiB, MiB, GiB, TiB, kB, MB, GB or TB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        for (text, bytes) in
            [("0", 0), ("1234567891", 1_234_567_891), ("64MiB", 64 << 20), ("1.5 gib", 3 << 29), ("2MB", 2_000_000)]
        {
            assert_eq!(byte_count(text), Ok(bytes));
        }
        assert!(["", "MiB", "-1", "64Mibs", "1.2.3"].iter().all(|text| byte_count(text).is_err()));
    }
}
