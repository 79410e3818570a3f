//! The encoding of a program: numbers, strings, lists, records and choices.

use std::sync::Arc;

use tenstow_core::index::{Idx, IndexVec};
use tenstow_core::{Result, ensure, error};

/// A type that has an encoding. Each value takes at least one byte, so no count can pass the length of the input.
pub(super) trait Wire: Sized {
    fn write(&self, bytes: &mut Vec<u8>);
    fn read(bytes: &mut &[u8]) -> Result<Self>;
}

/// Reads one value and then more, up to `most` in all, until the bytes end.
pub(super) fn decode<T: Wire>(mut bytes: &[u8], most: usize) -> Result<Vec<T>> {
    let mut values = vec![T::read(&mut bytes)?];
    while !bytes.is_empty() && values.len() < most {
        values.push(T::read(&mut bytes)?);
    }
    ensure!(bytes.is_empty(), InvalidModel, "{} bytes follow its end", bytes.len());
    Ok(values)
}

fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8]> {
    bytes.split_off(..count).ok_or_else(|| error!(InvalidModel, "it ends too soon"))
}

/// Reads the count with which a record starts, and returns how many of the `optional` fields follow the `required` ones.
pub(super) fn expect_fields(bytes: &mut &[u8], name: &str, required: usize, optional: usize) -> Result<usize> {
    let found = usize::read(bytes)?;
    let more = found.checked_sub(required).filter(|&more| more <= optional);
    more.ok_or_else(|| error!(InvalidModel, "a {name} has {found} fields instead of {}", required + optional))
}

impl Wire for u128 {
    fn write(&self, bytes: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        bytes.push(rest as u8);
    }

    #[inline]
    fn read(bytes: &mut &[u8]) -> Result<Self> {
        let mut value = 0;
        for shift in (0..126).step_by(7) {
            let byte = take(bytes, 1)?[0];
            value |= Self::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(error!(InvalidModel, "a number is too long"))
    }
}

/// Encodes types as others. The way back may fail with `None`.
macro_rules! through {
    ($($type:ty as $other:ty: |$a:ident| $there:expr, |$b:ident| $back:expr;)*) => {$(
        impl Wire for $type {
            fn write(&self, bytes: &mut Vec<u8>) {
                let $a = self;
                <$other>::write(&$there, bytes);
            }

            fn read(bytes: &mut &[u8]) -> Result<Self> {
                let $b = <$other>::read(bytes)?;
                $back.ok_or_else(|| tenstow_core::error!(InvalidModel, "a {} is out of range", stringify!($type)))
            }
        }
    )*};
}
pub(super) use through;

through! {
    u64 as u128: |value| (*value).into(), |wide| wide.try_into().ok();
    u32 as u128: |value| (*value).into(), |wide| wide.try_into().ok();
    usize as u64: |value| *value as u64, |wide| wide.try_into().ok();
    bool as usize: |value| (*value).into(), |number| (number < 2).then_some(number == 1);
    i128 as u128: |value| (value << 1 ^ value >> 127) as u128, |folded| Some((folded >> 1) as i128 ^ -((folded & 1) as i128));
    i64 as i128: |value| (*value).into(), |wide| wide.try_into().ok();
    i32 as i128: |value| (*value).into(), |wide| wide.try_into().ok();
    f32 as u32: |value| value.to_bits(), |bits| Some(f32::from_bits(bits));
    f64 as u64: |value| value.to_bits(), |bits| Some(f64::from_bits(bits));
    Arc<str> as String: |value| value.to_string(), |text| Some(text.into());
}

impl Wire for String {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.len().write(bytes);
        bytes.extend_from_slice(self.as_bytes());
    }

    fn read(bytes: &mut &[u8]) -> Result<Self> {
        let len = usize::read(bytes)?;
        str::from_utf8(take(bytes, len)?).map(Into::into).map_err(|_| error!(InvalidModel, "a string is not UTF-8"))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.len().write(bytes);
        self.iter().for_each(|item| item.write(bytes));
    }

    fn read(bytes: &mut &[u8]) -> Result<Self> {
        let len = usize::read(bytes)?;
        let mut items = Vec::with_capacity(len.min(bytes.len()).min(1 << 12));
        (0..len).try_for_each(|_| T::read(bytes).map(|item| items.push(item))).map(|()| items)
    }
}

impl<I: Idx, T: Wire> Wire for IndexVec<I, T> {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.raw.write(bytes);
    }

    fn read(bytes: &mut &[u8]) -> Result<Self> {
        Vec::read(bytes).map(Self::from)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.is_some().write(bytes);
        self.iter().for_each(|item| item.write(bytes));
    }

    fn read(bytes: &mut &[u8]) -> Result<Self> {
        bool::read(bytes)?.then(|| T::read(bytes)).transpose()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.0.write(bytes);
        self.1.write(bytes);
    }

    fn read(bytes: &mut &[u8]) -> Result<Self> {
        Ok((A::read(bytes)?, B::read(bytes)?))
    }
}

/// Writes a record: the number of its fields, and then those. Each is a variable that holds a reference.
macro_rules! write_fields {
    ($bytes:ident: $($field:ident)*) => {
        <[&str]>::len(&[$(stringify!($field)),*]).write($bytes);
        $($field.write($bytes);)*
    };
}
pub(super) use write_fields;

/// Reads a record into variables. It may end anywhere after the semicolon, and the remaining fields get their defaults.
macro_rules! read_fields {
    ($bytes:ident, $name:ident: $($field:ident)* ; $($optional:ident)*) => {
        let required = <[&str]>::len(&[$(stringify!($field)),*]);
        let optional = <[&str]>::len(&[$(stringify!($optional)),*]);
        #[allow(unused)]
        let mut present = 0..$crate::stow::wire::expect_fields($bytes, stringify!($name), required, optional)?;
        $(let $field = Wire::read($bytes)?;)*
        $(let $optional = present.next().map(|_| Wire::read($bytes)).transpose()?.unwrap_or_default();)*
    };
}
pub(super) use read_fields;

/// Encodes structs as records, with their fields in the order given. New fields go at the end, after a semicolon, so
/// that older files, which lack them, can still be read.
macro_rules! records {
    ($($name:ident { $($field:ident),* $(; $($optional:ident),*)? })*) => {$(
        impl Wire for $name {
            fn write(&self, bytes: &mut Vec<u8>) {
                let Self { $($field,)* $($($optional),*)? } = self;
                $crate::stow::wire::write_fields!(bytes: $($field)* $($($optional)*)?);
            }

            fn read(bytes: &mut &[u8]) -> Result<Self> {
                $crate::stow::wire::read_fields!(bytes, $name: $($field)* ; $($($optional)*)?);
                Ok(Self { $($field,)* $($($optional),*)? })
            }
        }
    )*};
}
pub(super) use records;

/// Encodes enums as the code of their variant and then its fields, as a record. A variant gains fields as a struct does in
/// [`records`]: at the end, after a semicolon.
macro_rules! choices {
    ($($(#[$open:meta])? $name:ident {
        $($code:literal $variant:ident
            $({ $($field:ident),* $(; $($new_field:ident),*)? })?
            $(( $($item:ident),* $(; $($new_item:ident),*)? ))?
        ),* $(,)?
    })*) => {$(
        impl Wire for $name {
            fn write(&self, bytes: &mut Vec<u8>) {
                match self {$(
                    Self::$variant $({ $($field,)* $($($new_field),*)? })? $(( $($item,)* $($($new_item),*)? ))? => {
                        usize::write(&$code, bytes);
                        $crate::stow::wire::write_fields!(
                            bytes: $($($field)* $($($new_field)*)?)? $($($item)* $($($new_item)*)?)?
                        );
                    }
                )* $(_ => unreachable!("each variant has a code, though the enum is {}", stringify!($open)),)?}
            }

            fn read(bytes: &mut &[u8]) -> Result<Self> {
                match usize::read(bytes)? {
                    $($code => {
                        $crate::stow::wire::read_fields!(
                            bytes, $variant: $($($field)*)? $($($item)*)? ; $($($($new_field)*)?)? $($($($new_item)*)?)?
                        );
                        Ok(Self::$variant $({ $($field,)* $($($new_field),*)? })? $(( $($item,)* $($($new_item),*)? ))?)
                    })*
                    code => tenstow_core::bail!(InvalidModel, "no {} has the code {code}", stringify!($name)),
                }
            }
        }
    )*};
}
pub(super) use choices;

#[cfg(test)]
mod tests {
    use super::*;

    enum Old {
        Unit,
        Tuple(usize),
        Named { size: usize },
    }

    #[derive(Debug, PartialEq)]
    enum New {
        Unit { flag: bool },
        Tuple(usize, String),
        Named { size: usize, flag: bool, rest: Vec<usize> },
    }

    choices! {
        Old { 0 Unit, 1 Tuple(size), 2 Named { size } }
        New { 0 Unit { ; flag }, 1 Tuple(size; label), 2 Named { size; flag, rest } }
    }

    fn reread<T: Wire>(value: &impl Wire) -> Result<T> {
        let mut bytes = Vec::new();
        value.write(&mut bytes);
        decode(&bytes, 1).map(|mut values| values.remove(0))
    }

    #[test]
    fn a_variant_that_has_gained_fields_reads_its_older_form() {
        assert_eq!(reread::<New>(&Old::Unit).unwrap(), New::Unit { flag: false });
        assert_eq!(reread::<New>(&Old::Tuple(3)).unwrap(), New::Tuple(3, String::new()));
        let named = New::Named { size: 3, flag: false, rest: Vec::new() };
        assert_eq!(reread::<New>(&Old::Named { size: 3 }).unwrap(), named);
    }

    #[test]
    fn new_fields_are_kept_and_an_older_reader_refuses_them() {
        let named = New::Named { size: 3, flag: true, rest: vec![4, 5] };
        for value in [New::Unit { flag: true }, New::Tuple(3, "label".into()), named] {
            assert_eq!(reread::<New>(&value).unwrap(), value);
            assert!(reread::<Old>(&value).is_err_and(|error| error.to_string().contains("fields instead of")));
        }
    }
}
