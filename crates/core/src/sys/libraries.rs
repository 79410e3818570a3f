//! What each system calls the GPUs' libraries, and where it keeps them.

use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

pub use super::os::{load, this_program};

/// The OpenCL libraries to try, the best first. A bare name goes to the system's loader.
pub const OPENCL: &[&str] = if cfg!(windows) {
    &["OpenCL.dll"]
} else if cfg!(target_vendor = "apple") {
    &["/System/Library/Frameworks/OpenCL.framework/OpenCL"]
} else if cfg!(target_os = "android") {
    &[
        // An app can load a vendor's library only by a name that its manifest declares.
        "libOpenCL.so",
        "libOpenCL-pixel.so",
        "libOpenCL-car.so",
        "libGLES_mali.so",
        "libmali.so",
        "libPVROCL.so",
        // A program that a shell starts does not search the vendor's folders.
        "/vendor/lib64/libOpenCL.so",
        "/system/vendor/lib64/libOpenCL.so",
        "/system/lib64/libOpenCL.so",
        "/vendor/lib64/libOpenCL-pixel.so",
        "/vendor/lib64/egl/libGLES_mali.so",
        "/system/vendor/lib64/egl/libGLES_mali.so",
        "/vendor/lib64/libPVROCL.so",
    ]
} else {
    &["libOpenCL.so.1"]
};

/// What to do where none of [`OPENCL`] can be loaded.
pub const GET_OPENCL: &str = if cfg!(target_os = "android") {
    "the app's manifest must have <uses-native-library android:name=\"libOpenCL.so\" android:required=\"false\"/>, \
    and the device's maker must ship that library"
} else if cfg!(target_os = "linux") {
    "install an OpenCL loader (on Debian, ocl-icd-libopencl1) and your GPU's OpenCL driver"
} else {
    GET_AN_OPENCL_DRIVER
};

/// What to do where OpenCL loads but has no device.
pub const GET_AN_OPENCL_DRIVER: &str = if cfg!(any(target_os = "android", target_vendor = "apple")) {
    "the driver is part of the system and cannot be installed, so use the CPU"
} else if cfg!(target_os = "linux") {
    "install your GPU's OpenCL driver, or PoCL (on Debian, pocl-opencl-icd) to run OpenCL on the CPU"
} else {
    "install your GPU's driver from its maker"
};

/// NVIDIA's driver.
pub const CUDA: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// What to do where [`CUDA`] is missing or too old.
pub const GET_CUDA: &str = if cfg!(any(target_os = "android", target_vendor = "apple")) {
    "this system has no CUDA, so use OpenCL or the CPU"
} else {
    "install NVIDIA's driver, version 460 or later (no toolkit is needed)"
};

/// The name of NVRTC in a major version of the toolkit.
pub fn nvrtc(major: i32) -> String {
    match (cfg!(windows), major) {
        (true, 11) => "nvrtc64_112_0.dll".into(),
        (true, _) => format!("nvrtc64_{major}0_0.dll"),
        (false, 11) => "libnvrtc.so.11.2".into(),
        (false, _) => format!("libnvrtc.so.{major}"),
    }
}

/// The built-ins that lie beside the NVRTC at `path`.
pub fn nvrtc_builtins(path: &Path) -> Vec<PathBuf> {
    let prefix = if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so" };
    path.parent().map(|folder| children(folder, prefix)).unwrap_or_default()
}

/// The name of cuBLASLt in a major version of the toolkit.
pub fn cublas(major: i32) -> String {
    if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") }
}

/// Where NVIDIA's libraries are when [`load`] doesn't find them by name: in a toolkit, or in a Python's packages. Of those,
/// the folders in `own_packages` come first.
pub fn cuda_folders(own_packages: Vec<PathBuf>) -> impl Iterator<Item = PathBuf> {
    let named = [listed("CUDA_HOME"), listed("CUDA_PATH")].concat();
    let (toolkits, in_package): (_, &[_]) = if cfg!(windows) {
        let roots = [named, within(listed("CONDA_PREFIX"), &["Library", ""])].concat();
        ([listed("PATH"), within(roots, &["bin", r"bin\x64"])].concat(), &["bin", r"bin\x86_64"])
    } else {
        let roots = [named, children("/usr/local".as_ref(), "cuda")].concat();
        ([within(roots, &["lib64"]), within(listed("CONDA_PREFIX"), &["lib"])].concat(), &["lib"])
    };
    let sites = own_packages.into_iter().chain(listed("PYTHONPATH")).chain(python_packages());
    let packages = sites.flat_map(move |site| within(children(&site.join("nvidia"), ""), in_package));
    // A relative folder would make the working folder a place to load code from.
    toolkits.into_iter().chain(packages).filter(|folder| folder.is_absolute())
}

/// The folders of packages of the Pythons that the environment points to, and of the user's own.
fn python_packages() -> impl Iterator<Item = PathBuf> {
    let on_path = listed("PATH").into_iter().filter_map(|folder| Some(folder.parent()?.to_owned()));
    let per_user = match cfg!(windows) {
        true => listed("APPDATA").iter().flat_map(|data| children(&data.join("Python"), "Python3")).collect(),
        false => within(listed("HOME"), &[".local"]),
    };
    let prefixes = listed("VIRTUAL_ENV").into_iter().chain(listed("CONDA_PREFIX")).chain(on_path).chain(per_user);
    prefixes.flat_map(|prefix| match cfg!(windows) {
        true => within([prefix], &[r"Lib\site-packages", "site-packages"]),
        false => {
            let pythons = ["lib", "lib64"].map(|lib| children(&prefix.join(lib), "python3"));
            within(pythons.concat(), &["site-packages", "dist-packages"])
        }
    })
}

/// The folders that an environment variable lists.
fn listed(variable: &str) -> Vec<PathBuf> {
    var_os(variable).iter().flat_map(split_paths).collect()
}

/// Each of `names` in each of `folders`.
fn within(folders: impl IntoIterator<Item = PathBuf>, names: &[&str]) -> Vec<PathBuf> {
    folders.into_iter().flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}

/// The entries of `folder` whose names start with `prefix`, sorted.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
