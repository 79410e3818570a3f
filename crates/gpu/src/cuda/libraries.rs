//! Finding NVIDIA's libraries at run time, and binding their functions.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::Library;
use tenstow_core::{lock, sys};

/// The folders of packages that the Python in this process imports from.
static PYTHON_PACKAGES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has NVIDIA's pip packages looked for in `folders`, before any other Python's.
pub fn add_python_packages(folders: impl IntoIterator<Item = PathBuf>) {
    lock(&PYTHON_PACKAGES).extend(folders);
}

/// What each of NVIDIA's functions returns: zero, or a number for what went wrong. Each release adds numbers, so this
/// cannot be an enum.
pub(super) type Status = c_int;

/// Declares a struct of function pointers, with `bind`, which fills it from a library or names a function that it lacks.
/// Handles and device addresses are declared as `usize`.
macro_rules! functions {
    ($(#[$documentation:meta])* $name:ident { $($function:ident($($parameter:ty),*);)* }) => {
        $(#[$documentation])*
        #[allow(non_snake_case, clippy::type_complexity)]
        pub(super) struct $name {
            $(pub $function: unsafe extern "C" fn($($parameter),*) -> super::libraries::Status,)*
        }

        impl $name {
            fn bind(library: libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: each signature is that of NVIDIA's header, and the library is never unloaded once it is bound.
                let functions = unsafe {
                    Self { $($function: *library.get(stringify!($function)).map_err(|_| stringify!($function))?,)* }
                };
                std::mem::forget(library);
                Ok(functions)
            }
        }
    };
}

/// Calls a function of `$library.functions`, and has `$library.check` turn its status into a result.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $library.check(($library.functions.$function)($($argument),*), stringify!($function))
    };
}

/// Calls a function that writes its result through its first argument, checks its status, and returns that result.
macro_rules! fetch {
    ($library:expr, $function:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        $crate::cuda::libraries::call!($library, $function(&mut result $(, $argument)*)).map(|()| result)
    }};
}
pub(super) use {call, fetch, functions};

pub(super) fn load(path: impl AsRef<Path>) -> Option<Library> {
    // SAFETY: loading NVIDIA's libraries runs only their own initialisers.
    unsafe { sys::libraries::load(path.as_ref()) }
}

/// The major versions of the toolkit whose code a driver runs, the best first. Version 12 knows the most cards.
pub(super) fn majors(driver_version: c_int) -> impl Iterator<Item = c_int> {
    [12, 13, 11].into_iter().filter(move |&major| major <= driver_version / 1000)
}

/// The name of a component of the toolkit, such as `cublas`, for pip.
pub(super) fn package(component: &str, major: c_int) -> String {
    if major < 13 { format!("nvidia-{component}-cu{major}") } else { format!("nvidia-{component}") }
}

/// The paths to try for the library called `name`: the name alone, for the system's loader, and then files.
pub(super) fn candidates(name: String) -> impl Iterator<Item = PathBuf> {
    let by_name = std::iter::once(PathBuf::from(&name));
    let folders = sys::libraries::cuda_folders(lock(&PYTHON_PACKAGES).clone());
    by_name.chain(folders.map(move |folder| folder.join(&name)).filter(|path| path.is_file()))
}
