//! NVIDIA's run-time compiler, from a toolkit or from pip.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null;

use tenstow_core::sys::libraries::{nvrtc, nvrtc_builtins};
use tenstow_core::{Result, bail, ensure, error};

use super::libraries::{Status, call, candidates, fetch, functions, load, majors, package};

functions! {
    /// The functions of `nvrtc.h` that are used.
    Functions {
        nvrtcCompileProgram(usize, c_int, *const *const c_char);
        nvrtcCreateProgram(*mut usize, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
        nvrtcDestroyProgram(*mut usize);
        nvrtcGetCUBIN(usize, *mut c_char);
        nvrtcGetCUBINSize(usize, *mut usize);
        nvrtcGetNumSupportedArchs(*mut c_int);
        nvrtcGetPTX(usize, *mut c_char);
        nvrtcGetPTXSize(usize, *mut usize);
        nvrtcGetProgramLog(usize, *mut c_char);
        nvrtcGetProgramLogSize(usize, *mut usize);
        nvrtcGetSupportedArchs(*mut c_int);
    }
}

/// A kernel for one kind of card.
pub(super) struct Binary {
    pub cubin: Vec<u8>,
    /// The kernel as PTX text, from which its signature is read.
    pub ptx: Vec<u8>,
}

/// An NVRTC that can compile for one kind of card.
pub(super) struct Nvrtc {
    functions: Functions,
    /// The card's compute capability, such as 90.
    architecture: c_int,
}

impl Nvrtc {
    /// Finds the first NVRTC that knows the card, among the versions whose cubins this driver loads.
    pub fn find(driver_version: c_int, architecture: c_int) -> Result<Self> {
        let mut rejection = None;
        for path in majors(driver_version).flat_map(|major| candidates(nvrtc(major))) {
            let Some(library) = load(&path) else { continue };
            let bound = Functions::bind(library).map_err(|missing| error!(Device, "it is too old to have {missing}"));
            match bound.and_then(|functions| Self { functions, architecture }.if_it_knows_the_card()) {
                Ok(nvrtc) => {
                    // NVRTC loads these by name, which outside the loader's path succeeds only if they are loaded already.
                    nvrtc_builtins(&path).into_iter().filter_map(load).for_each(std::mem::forget);
                    return Ok(nvrtc);
                }
                Err(cause) => rejection = rejection.or(Some(format!("{} cannot be used: {cause}", path.display()))),
            }
        }
        let (major, minor) = (driver_version / 1000, driver_version % 1000 / 10);
        let cause = rejection.unwrap_or_else(|| format!("none for CUDA {major}.{minor} or earlier was found"));
        // Version 13 has dropped the cards before sm_75, and is the first to know some later ones.
        let wanted = package("cuda-nvrtc", major.min(if architecture > 90 { 13 } else { 12 }));
        bail!(
            Device,
            "the kernels need NVRTC to compile them, but {cause}; \
            install the CUDA toolkit or run `pip install --upgrade {wanted}`"
        )
    }

    fn if_it_knows_the_card(self) -> Result<Self> {
        // SAFETY: the list has as many entries as the first call says.
        let known = unsafe {
            let mut known = vec![0; fetch!(self, nvrtcGetNumSupportedArchs())? as usize];
            call!(self, nvrtcGetSupportedArchs(known.as_mut_ptr())).map(|()| known)
        }?;
        ensure!(known.contains(&self.architecture), Device, "it does not know sm_{}", self.architecture);
        Ok(self)
    }

    fn check(&self, status: Status, function: &str) -> Result<()> {
        ensure!(status == 0, Device, "{function} failed with {status}");
        Ok(())
    }

    pub fn compile(&self, source: &str) -> Result<Binary> {
        let text = |text: &str| CString::new(text).expect("generated text has no NUL");
        // Only a real architecture, `sm_` and not `compute_`, gives a cubin.
        let (source, architecture) = (text(source), text(&format!("--gpu-architecture=sm_{}", self.architecture)));
        // A product and a sum that became one instruction would round once, where the CPU rounds twice.
        let options = [architecture.as_ptr(), c"--fmad=false".as_ptr()];

        // SAFETY: strings end in NUL and outlive their calls, and there are no headers. Each output gets a buffer of
        // the size that the call before it gave. The program is this thread's alone, and is destroyed after its last use.
        unsafe {
            let mut program = fetch!(self, nvrtcCreateProgram(source.as_ptr(), null(), 0, null(), null()))?;
            macro_rules! output {
                ($sizer:ident, $getter:ident) => {{
                    let mut size = 0;
                    call!(self, $sizer(program, &mut size)).and_then(|()| {
                        let mut bytes = vec![0u8; size];
                        call!(self, $getter(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
                    })
                }};
            }
            let binary = match call!(self, nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr())) {
                Ok(()) => output!(nvrtcGetCUBINSize, nvrtcGetCUBIN)
                    .and_then(|cubin| Ok(Binary { cubin, ptx: output!(nvrtcGetPTXSize, nvrtcGetPTX)? })),
                Err(cause) => {
                    let log = output!(nvrtcGetProgramLogSize, nvrtcGetProgramLog).unwrap_or_default();
                    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                    Err(error!(Device, "{cause} for sm_{}:", self.architecture).with_lines(log.trim().lines()))
                }
            };
            call!(self, nvrtcDestroyProgram(&mut program)).and(binary)
        }
    }
}
