//! Finding NVIDIA's libraries at run time, and binding their functions.

use std::env::{split_paths, var_os};
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::Library;
use tenstow_core::lock;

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
    unsafe { Library::new(path.as_ref()) }.ok()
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
    by_name.chain(folders().map(move |folder| folder.join(&name)).filter(|path| path.is_file()))
}

/// The entries of `folder` whose names start with `prefix`, sorted.
pub(super) fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Where the libraries are when the system's loader doesn't know them: in a toolkit, or in a Python's packages.
fn folders() -> impl Iterator<Item = PathBuf> {
    let listed = |variable| var_os(variable).iter().flat_map(split_paths).collect::<Vec<_>>();
    let toolkits = [listed("CUDA_HOME"), listed("CUDA_PATH"), children("/usr/local".as_ref(), "cuda")].concat();
    let toolkits = toolkits.into_iter().map(|root| root.join("lib64"));
    let conda = listed("CONDA_PREFIX").into_iter().map(|prefix| prefix.join("lib"));

    let on_path = listed("PATH").into_iter().filter_map(|folder| Some(folder.parent()?.to_owned()));
    let per_user = listed("HOME").into_iter().map(|home| home.join(".local"));
    let prefixes = listed("VIRTUAL_ENV").into_iter().chain(listed("CONDA_PREFIX")).chain(on_path).chain(per_user);
    let pythons = prefixes.flat_map(|prefix| ["lib", "lib64"].map(|lib| children(&prefix.join(lib), "python3")));
    let sites = pythons.flatten().flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let own = lock(&PYTHON_PACKAGES).clone();
    let packages =
        own.into_iter().chain(listed("PYTHONPATH")).chain(sites).flat_map(|site| children(&site.join("nvidia"), ""));

    // A relative folder would make the working folder a place to load code from.
    toolkits.chain(conda).chain(packages.map(|package| package.join("lib"))).filter(|folder| folder.is_absolute())
}
