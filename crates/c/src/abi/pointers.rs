//! Arguments that point at the caller's variables and arrays.
//!
//! An array's length is another argument. An entry passes on that very length, for which the caller [vouches](super).

use std::ffi::{c_char, c_void};

use super::arguments::NULL;
use super::{FromC, ToC};
use crate::status::{Result, Status, require};

/// One of the caller's variables, for a result.
pub struct Out<C>(*mut C);

impl<C> FromC<*mut C> for Out<C> {
    type Raw = *mut C;

    unsafe fn from_c(raw: *mut C) -> std::result::Result<Self, &'static str> {
        if raw.is_null() { Err(NULL) } else { Ok(Self(raw)) }
    }
}

impl<C> Out<C> {
    pub fn set(&self, value: impl ToC<C>) {
        // SAFETY: it is not null, and the caller has lent it for the result.
        unsafe { self.0.write(value.to_c()) }
    }
}

impl Out<usize> {
    /// The length that the variable holds as the call starts, where the API says that it holds one.
    pub fn get(&self) -> usize {
        // SAFETY: it is not null, and the caller has set it.
        unsafe { self.0.read() }
    }
}

/// An array that the caller has filled. It may be null if it is empty.
pub struct Array<C>(*const C);

/// An array that the caller lends for results. It may be null if it is empty.
pub struct Buffer<C>(*mut C);

macro_rules! arrays {
    ($([$($generic:tt)*] $c:ty => $name:ident<$item:ty>;)*) => {$(
        impl<$($generic)*> FromC<$c> for $name<$item> {
            type Raw = $c;

            unsafe fn from_c(raw: $c) -> std::result::Result<Self, &'static str> {
                Ok(Self(raw.cast()))
            }
        }
    )*};
}

arrays! {
    [C] *const C => Array<C>;
    [] *const c_void => Array<u8>;
    [C] *mut C => Buffer<C>;
    [] *mut c_void => Buffer<u8>;
}

/// The items of an array, which is called `what`.
fn items<'a, C>(start: *const C, len: usize, what: &str) -> Result<&'a [C]> {
    check(start, len, what)?;
    // SAFETY: the array is not null, and has `len` items for as long as the call lasts.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } })
}

fn check<C>(start: *const C, len: usize, what: &str) -> Result {
    require!(len == 0 || !start.is_null(), "the array of {what} is null");
    require!(len <= isize::MAX as usize / size_of::<C>(), "no array has {len} {what}");
    Ok(())
}

fn converted<C: Copy, T: FromC<C, Raw = C>>(items: &[C], what: &str) -> Result<Vec<T>> {
    let convert = |(index, &raw)| {
        // SAFETY: the caller's promises cover the items of its arrays too.
        unsafe { T::from_c(raw) }.map_err(|fault| Status::invalid(format_args!("item {index} of the {what} {fault}")))
    };
    items.iter().enumerate().map(convert).collect()
}

impl<C: Copy> Array<C> {
    /// The items as they are. Errors call them `what`.
    pub fn slice(&self, len: usize, what: &str) -> Result<&[C]> {
        items(self.0, len, what)
    }

    /// The items, each converted as an argument is.
    pub fn read<'a, T: FromC<C, Raw = C> + 'a>(&'a self, len: usize, what: &str) -> Result<Vec<T>> {
        converted(self.slice(len, what)?, what)
    }
}

impl<C: Copy> Buffer<C> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The items as the call starts, where the API says that the caller sets them.
    pub fn read<'a, T: FromC<C, Raw = C> + 'a>(&'a self, len: usize, what: &str) -> Result<Vec<T>> {
        converted(items(self.0, len, what)?, what)
    }

    /// Writes the first `len` of `values`, or all if there are fewer.
    pub fn write(&self, len: usize, what: &str, values: impl IntoIterator<Item: ToC<C>>) -> Result {
        self.write_some(len, what, values.into_iter().map(Some))
    }

    /// Writes as [`Self::write`] does, but leaves the items for which there is no value.
    pub fn write_some<T: ToC<C>>(&self, len: usize, what: &str, values: impl Iterator<Item = Option<T>>) -> Result {
        check(self.0, len, what)?;
        for (index, value) in values.take(len).enumerate().filter_map(|(index, value)| Some((index, value?))) {
            // SAFETY: the array is not null, and has room for `len` items.
            unsafe { self.0.add(index).write(value.to_c()) };
        }
        Ok(())
    }

    pub fn as_ptr(&self) -> *mut C {
        self.0
    }
}

impl Buffer<c_char> {
    pub fn bytes(self) -> Buffer<u8> {
        Buffer(self.0.cast())
    }
}
