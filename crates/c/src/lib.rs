//! Tenstow behind ONNX Runtime's C API, as `docs/c-api.md` describes it. It uses only the public items of `tenstow`.
//!
//! Each entry of the API is an ordinary Rust function. `abi` checks and converts its arguments and its result, and `table`
//! gives it its slot. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `status` | Errors as the API reports them |
//! | `abi` | The boundary: pointers, C's enums and panics end here |
//! | `pairs` | Lists of keys and values |
//! | `values` | Memory, allocators, types, tensors, sequences and maps |
//! | `settings` | Environments, the options of sessions and runs, and execution providers |
//! | `sessions` | Loading, describing and running models, and I/O binding |
//! | `table`, `missing` | Which function serves each entry, and the entries that none does |
//! | `exports` | The library's symbols |

mod abi;
mod exports;
mod missing;
mod pairs;
mod sessions;
mod settings;
mod status;
mod table;
mod values;
