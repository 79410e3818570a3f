//! The one error type.

use std::fmt;

use crate::text::printable;

/// The cause of an [`Error`], for programs that handle causes differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The model is damaged, or is not a model.
    InvalidModel,
    /// The model or the request is valid, but Tenstow cannot run it.
    Unsupported,
    /// An input or an argument has the wrong name, type, shape or value.
    InvalidInput,
    /// A tensor that holds no data was read.
    Uninitialized,
    /// One allocation is larger than the device can ever make.
    TooLarge,
    /// The allocation would pass the memory limit that was set for the device.
    OverLimit,
    /// The device itself has no room left.
    DeviceFull,
    /// The device does not exist, or its driver failed.
    Device,
    /// The run was stopped through its cancel handle.
    Cancelled,
}

/// What went wrong: a [kind](Error::kind) for programs and a message for people. Control characters in the names
/// that it quotes are escaped, so it is safe to print.
#[derive(Clone)]
pub struct Error(Box<Details>);

/// These are boxed so that a `Result<()>` fits in a register.
#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
}

/// A result whose error is Tenstow's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: printable(&message.into()) }))
    }

    /// The error with more lines, each indented.
    #[doc(hidden)]
    pub fn with_lines(mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        lines.into_iter().for_each(|line| self.0.message += &format!("\n  {}", printable(line.as_ref())));
        self
    }

    /// The kind of cause that the error has.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    #[cold]
    fn about(mut self, subject: &dyn fmt::Display) -> Self {
        self.0.message = format!("{}: {self}", printable(&subject.to_string()));
        self
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.0.kind).field("message", &self.0.message).finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// Says where an error happened.
pub trait WithContext<T> {
    /// Puts `subject` and a colon before the message.
    fn context<S: fmt::Display>(self, subject: impl FnOnce() -> S) -> Result<T>;
}

impl<T> WithContext<T> for Result<T> {
    #[inline]
    fn context<S: fmt::Display>(self, subject: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| error.about(&subject()))
    }
}

impl<T> WithContext<T> for std::io::Result<T> {
    fn context<S: fmt::Display>(self, subject: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| Error::new(ErrorKind::Io, format!("{}: {error}", subject())))
    }
}

/// Makes an [`Error`] from the name of a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)) };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => { if !$condition { $crate::bail!($($error)+); } };
}
