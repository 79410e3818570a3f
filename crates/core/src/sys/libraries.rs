//! What each system calls the GPUs' libraries, and where it keeps them.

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
