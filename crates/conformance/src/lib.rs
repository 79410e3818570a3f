//! The tests that every back end must pass, and that reach below the public API. This crate has no code but its tests.
//!
//! | Test | Checks | Add here |
//! |---|---|---|
//! | `primitives` | Each primitive on each back end, against plain arithmetic | The cases of a new primitive |
//! | `failures` | That a driver may refuse any allocation | A new job that allocates |
//!
//! A test that needs only the public API belongs to the `tenstow` crate.
