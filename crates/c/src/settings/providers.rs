//! ONNX Runtime's execution providers, as names for devices.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::str::FromStr;

use tenstow::{Device, MemoryLimit};

use super::options::{Options, Provider};
use crate::abi::{Array, Buffer, Object, Out, Unused};
use crate::status::{Result, Status};
use crate::values::allocator::{Allocation, Allocator};

const SUFFIX: &str = "ExecutionProvider";
const KINDS: [&str; 3] = ["CUDA", "CPU", "OpenCL"];

/// The providers whose driver is installed, though none is started. OpenCL is left out: ONNX Runtime has no such provider,
/// and Java's binding fails to start if it meets a name that it does not know.
pub fn available(names: Out<*mut *mut c_char>) -> Result<i32> {
    let installed = KINDS.iter().filter(|&&kind| kind != "OpenCL" && Device::has_driver(&kind.to_lowercase()));
    let found: Vec<_> = installed.map(|kind| format!("{kind}{SUFFIX}")).collect();
    names.set(Allocator::heap().texts(found.iter().map(String::as_str))?);
    Ok(found.len() as i32)
}

pub fn release_available(names: Buffer<*mut c_char>, len: i32) -> Result {
    let (len, heap) = (if names.is_null() { 0 } else { len.max(0) as usize }, Allocator::heap());
    names.read::<*mut c_char>(len, "names")?.into_iter().try_for_each(|name| heap.free(name.cast::<c_void>()))?;
    heap.free(names.as_ptr().cast())
}

/// The options of a provider, by ONNX Runtime's names. Only `device_id`, `gpu_mem_limit` and `use_tf32` have an effect.
#[derive(Default)]
pub struct ProviderOptions(BTreeMap<String, String>);

impl Object for ProviderOptions {
    type Handle = ort_sys::OrtCUDAProviderOptionsV2;
}

impl ProviderOptions {
    pub fn update(&mut self, keys: Array<*const c_char>, values: Array<*const c_char>, len: usize) -> Result {
        let (keys, values) = (keys.read::<&str>(len, "keys")?, values.read::<&str>(len, "values")?);
        self.0.extend(keys.into_iter().zip(values).map(|(key, value)| (key.into(), value.into())));
        Ok(())
    }

    pub fn as_text(&self, allocator: Allocator) -> Result<Allocation> {
        allocator.text(&self.0.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(";"))
    }

    fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        let refusal = |text| Status::invalid(format_args!("{key} should be a whole number, but is '{text}'"));
        self.0.get(key).map(|text| text.parse().map_err(|_| refusal(text))).transpose()
    }

    fn append_to(&self, options: &mut Options, kind: &str) -> Result {
        let (id, limit) = (self.number("device_id")?.unwrap_or(0), self.number("gpu_mem_limit")?);
        append(options, kind, id, limit, self.number::<u8>("use_tf32")?.is_some_and(|wanted| wanted != 0))
    }
}

/// Makes a device the session's, unless an earlier provider is. Programs fall back to the CPU if this fails, so a GPU is
/// tried here already.
fn append(options: &mut Options, kind: &str, id: i32, limit: Option<usize>, tf32: bool) -> Result {
    let device = if kind == "CPU" { "cpu".into() } else { format!("{}:{id}", kind.to_lowercase()) };
    Device::builder(&device).threads(1).open()?;
    // `SIZE_MAX` stands for no limit, and so does zero, which a C program's unset field holds.
    let limit = limit.filter(|bytes| (1..=isize::MAX as usize).contains(bytes)).map(MemoryLimit::Bytes);
    options.provider.get_or_insert(Provider { device, limit, tf32 });
    Ok(())
}

pub fn append_named(
    options: &mut Options,
    name: &str,
    keys: Array<*const c_char>,
    values: Array<*const c_char>,
    len: usize,
) -> Result {
    let kind = KINDS.iter().find(|kind| kind.eq_ignore_ascii_case(name.strip_suffix(SUFFIX).unwrap_or(name)));
    let kind = kind.ok_or_else(|| Status::not_implemented(format_args!("the execution provider '{name}'")))?;
    let mut given = ProviderOptions::default();
    given.update(keys, values, len)?;
    given.append_to(options, kind)
}

pub fn append_cpu(options: &mut Options, _use_arena: Unused) -> Result {
    append(options, "CPU", 0, None, false)
}

pub fn append_card(options: &mut Options, id: i32) -> Result {
    append(options, "CUDA", id, None, false)
}

pub fn append_cuda(options: &mut Options, given: &ProviderOptions) -> Result {
    given.append_to(options, "CUDA")
}

pub fn append_cuda_struct(options: &mut Options, given: &CudaFields) -> Result {
    append(options, "CUDA", given.device_id, Some(given.gpu_mem_limit), false)
}

/// The start of `OrtCUDAProviderOptions`, which the caller fills in. It has grown from version to version, and its enum may
/// hold any number.
#[repr(C)]
pub struct CudaFields {
    device_id: i32,
    _convolution_search: i32,
    gpu_mem_limit: usize,
}

impl Object for CudaFields {
    type Handle = ort_sys::OrtCUDAProviderOptions;
}
