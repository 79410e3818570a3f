//! `OrtSession`: loading a model, and what it declares.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ort_sys::OrtMemoryInfo;
use tenstow::{Device, Model};

use super::queue::Queue;
use super::runner::Runner;
use super::signature::Declared;
use crate::abi::{Array, Buffer, Object};
use crate::settings::environment::{Environment, SharedWeights};
use crate::settings::options::Options;
use crate::status::{Result, Status, item_at, require};
use crate::values::allocator::{Allocation, Allocator};
use crate::values::encoding::declared_type;
use crate::values::memory_info::MemoryInfo;
use crate::values::types::Type;
use crate::values::value::require_host;

pub struct Session {
    /// A binding, or a run that ends later, holds it too.
    pub(super) runner: Arc<Runner>,
    pub(super) queue: Queue,
    fixed_axes: BTreeMap<String, i64>,
}

impl Object for Session {
    type Handle = ort_sys::OrtSession;
}

// The lists that a session describes, each through the same entries.
pub const INPUTS: u8 = 0;
pub const INITIALIZERS: u8 = 1;
pub const OUTPUTS: u8 = 2;

impl Session {
    fn open(
        environment: &Environment,
        options: Option<&Options>,
        shares_weights: bool,
        load: impl FnOnce(&Device) -> tenstow::Result<Model>,
    ) -> Result<Self> {
        let options = options.cloned().unwrap_or_default();
        let device = options.open_device(environment, shares_weights)?;
        let runner = Arc::new(Runner::new(load(&device)?, device)?);
        Ok(Self { runner, queue: Queue::default(), fixed_axes: options.fixed_axes })
    }

    pub fn from_path(environment: &Environment, path: PathBuf, options: Option<&Options>) -> Result<Self> {
        Self::from_path_sharing(environment, path, options, None)
    }

    pub fn from_path_sharing(
        environment: &Environment,
        path: PathBuf,
        options: Option<&Options>,
        shared: Option<&SharedWeights>,
    ) -> Result<Self> {
        Self::open(environment, options, shared.is_some(), |device| Model::load(path, device))
    }

    pub fn from_bytes(
        environment: &Environment,
        bytes: Array<u8>,
        len: usize,
        options: Option<&Options>,
    ) -> Result<Self> {
        Self::from_bytes_sharing(environment, bytes, len, options, None)
    }

    /// The caller may free the bytes as soon as this returns, so they are copied.
    pub fn from_bytes_sharing(
        environment: &Environment,
        bytes: Array<u8>,
        len: usize,
        options: Option<&Options>,
        shared: Option<&SharedWeights>,
    ) -> Result<Self> {
        let (bytes, mut copy) = (bytes.slice(len, "the model's bytes")?, Vec::new());
        copy.try_reserve_exact(len).map_err(|_| Status::out_of_memory(len))?;
        copy.extend_from_slice(bytes);
        Self::open(environment, options, shared.is_some(), |device| Model::from_bytes(copy, device))
    }

    fn declared<const LIST: u8>(&self) -> &Declared {
        match LIST {
            INPUTS => &self.runner.signature.inputs,
            INITIALIZERS => &self.runner.signature.initializers,
            _ => &self.runner.signature.outputs,
        }
    }

    pub fn count<const LIST: u8>(&self) -> Result<usize> {
        Ok(self.declared::<LIST>().list.len())
    }

    pub fn name<const LIST: u8>(&self, index: usize, allocator: Allocator) -> Result<Allocation> {
        let Declared { list, what, .. } = self.declared::<LIST>();
        allocator.text(&item_at(list, index, what)?.name)
    }

    pub fn declared_type<const LIST: u8>(&self, index: usize) -> Result<Type> {
        let Declared { list, what, .. } = self.declared::<LIST>();
        Ok(declared_type(item_at(list, index, what)?, |axis| self.fixed_axes.get(axis).copied()))
    }

    /// Where a program should make its values, which is always the host.
    pub fn memory_infos<const LIST: u8>(&self, infos: Buffer<*const OrtMemoryInfo>, len: usize) -> Result {
        let Declared { list, what, .. } = self.declared::<LIST>();
        require!(len == list.len(), "the model's {what}s number {}, not {len}", list.len());
        infos.write(len, "memory infos", std::iter::repeat(Allocator::heap().memory_info()?))
    }

    pub fn allocator(&self, info: &MemoryInfo) -> Result<Allocator> {
        require_host(info, "an allocator")?;
        Ok(Allocator::reporting_on(&self.runner.device, info.clone()))
    }
}
