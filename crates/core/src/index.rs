//! Typed indices, so that the position of a device cannot be taken for that of a register or a symbol.

#[doc(hidden)]
pub use index_vec::define_index_type;
pub use index_vec::{Idx, IndexSlice, IndexVec};

/// Declares types that index an [`IndexVec`]. Each prints as its number, and its default is zero.
#[macro_export]
macro_rules! index_types {
    ($($(#[$doc:meta])* $visibility:vis struct $name:ident;)*) => {$(
        $crate::index::define_index_type! {
            $(#[$doc])*
            $visibility struct $name = usize;
            DEFAULT = $name::from_raw_unchecked(0);
            DISPLAY_FORMAT = "{}";
        }
    )*};
}
