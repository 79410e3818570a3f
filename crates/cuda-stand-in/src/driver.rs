//! The driver's functions. Out-pointers are references here, since the driver's callers must pass valid ones.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::cell::RefCell;
use std::ffi::c_char;
use std::sync::Arc;

use crate::cubin::Cubin;
use crate::export::{NOT_READY, OUT_OF_MEMORY, Status, UNKNOWN, export, require};
use crate::machine::{DeviceBlock, Event, Machine, Module, Stream, StreamPosition, Work};

const INVALID_VALUE: u32 = 1;
const INVALID_DEVICE: u32 = 101;
const INVALID_IMAGE: u32 = 200;
const INVALID_CONTEXT: u32 = 201;
const NO_BINARY_FOR_GPU: u32 = 209;
const INVALID_HANDLE: u32 = 400;
const NOT_SUPPORTED: u32 = 801;
const CAPTURE_UNSUPPORTED: u32 = 900;

thread_local! {
    /// This thread's stack of contexts. Card `n` has context `n + 1`.
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn setting(name: &str, usual: i32) -> i32 {
    std::env::var(name).map_or(usual, |value| value.parse().expect("a setting is a number"))
}

fn card_bytes() -> usize {
    (setting("STAND_IN_MEBIBYTES", 256) as usize) << 20
}

pub fn context() -> Result<usize, u32> {
    CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)
}

impl Machine {
    fn stream(&self, handle: usize) -> Result<usize, u32> {
        let (index, context) = (handle.wrapping_sub(1), context()?);
        require(
            self.streams.get(index).is_some_and(|stream| !stream.destroyed && stream.context == context),
            INVALID_HANDLE,
        )?;
        Ok(index)
    }

    pub fn queue(&mut self, handle: usize, work: Work) -> Status {
        let stream = self.stream(handle)?;
        let is_launch = matches!(work, Work::Launch { .. } | Work::Gemm(_));
        match &mut self.streams[stream].captured {
            Some(captured) => captured.push(work),
            None => {
                self.launches += usize::from(is_launch);
                self.streams[stream].queued.push_back(work);
            }
        }
        Ok(())
    }

    /// Queues a copy to or from the host. One with pageable memory has finished when the call returns.
    fn copy(&mut self, handle: usize, host: usize, bytes: usize, work: Work) -> Status {
        self.queue(handle, work)?;
        if !self.is_pinned(host, bytes) {
            self.pageable_copies += 1;
            self.run_until(self.end_of(handle - 1));
        }
        Ok(())
    }

    fn fill(&mut self, stream: usize, to: usize, pattern: &[u8], pitch: usize, count: usize) -> Status {
        require(to.is_multiple_of(pattern.len()) && count > 0, INVALID_VALUE)?;
        self.queue(stream, Work::Fill { to, pattern: pattern.into(), pitch, count })
    }

    fn free_bytes(&self, context: usize) -> usize {
        let blocks = self.device.values().filter(|block| block.context == context);
        card_bytes() - blocks.map(|block| block.bytes.len()).sum::<usize>()
    }

    fn allocate(&mut self, bytes: usize, exists: bool) -> Result<usize, u32> {
        let context = context()?;
        require(bytes > 0, INVALID_VALUE)?;
        require(bytes <= self.free_bytes(context) && self.may_allocate(), OUT_OF_MEMORY)?;
        let address = self.fresh_address(bytes);
        self.device.insert(address, DeviceBlock { bytes: vec![0xCD; bytes], context, exists, is_ordered: !exists });
        Ok(address)
    }

    fn recorded(&self, event: usize) -> Result<Option<StreamPosition>, u32> {
        self.events.get(&event).map(|event| event.recorded).ok_or(INVALID_HANDLE)
    }
}

export! {
    cuInit(_machine, flags: u32) { require(flags == 0, INVALID_VALUE)? }
    cuDriverGetVersion(_machine, version: &mut i32) { *version = setting("STAND_IN_VERSION", 12_000) }
    cuGetErrorName(_machine, status: u32, name: &mut *const c_char) {
        *name = if status == UNKNOWN { c"CUDA_ERROR_UNKNOWN".as_ptr() } else { std::ptr::null() };
    }
    cuDeviceGetCount(_machine, count: &mut i32) { *count = 2 }
    cuDeviceGet(_machine, device: &mut i32, index: i32) {
        require((0..2).contains(&index), INVALID_DEVICE)?;
        *device = index;
    }
    cuDeviceGetName(_machine, name: &mut [u8; 9], _length: i32, _device: i32) { *name = *b"stand-in\0" }
    cuDeviceTotalMem_v2(_machine, bytes: &mut usize, _device: i32) { *bytes = card_bytes() }
    cuDeviceGetAttribute(_machine, value: &mut i32, attribute: u32, device: i32) {
        const MULTIPROCESSORS: u32 = 16;
        const MAJOR_VERSION: u32 = 75;
        const MINOR_VERSION: u32 = 76;
        const MEMORY_POOLS_SUPPORTED: u32 = 115;
        let first = setting("STAND_IN_ARCHITECTURE", 90);
        *value = match attribute {
            MULTIPROCESSORS => [132, 4],
            MAJOR_VERSION => [first / 10, 7],
            MINOR_VERSION => [first % 10, 5],
            MEMORY_POOLS_SUPPORTED => [1, 0],
            _ => [1, 1],
        }[device as usize];
    }
    cuDevicePrimaryCtxRetain(machine, context: &mut usize, device: i32) {
        (*context, machine.retained) = (device as usize + 1, machine.retained + 1);
    }
    cuDevicePrimaryCtxRelease_v2(machine, _device: i32) { machine.retained = machine.retained.checked_sub(1).ok_or(INVALID_CONTEXT)? }
    cuCtxPushCurrent_v2(_machine, context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }
    cuCtxPopCurrent_v2(_machine, popped: Option<&mut usize>) {
        let context = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
        popped.into_iter().for_each(|popped| *popped = context);
    }

    cuMemGetInfo_v2(machine, free: &mut usize, total: &mut usize) {
        (*free, *total) = (machine.free_bytes(context()?), card_bytes());
    }

    cuCtxSynchronize(machine) {
        let context = context()?;
        require(machine.streams.iter().all(|stream| stream.captured.is_none()), CAPTURE_UNSUPPORTED)?;
        machine.synchronizations += 1;
        for stream in 0..machine.streams.len() {
            if machine.streams[stream].context == context {
                machine.run_until(machine.end_of(stream));
            }
        }
    }

    cuStreamCreate(machine, stream: &mut usize, _flags: u32) {
        machine.streams.push(Stream { context: context()?, ..Stream::default() });
        *stream = machine.streams.len();
    }
    cuStreamDestroy_v2(machine, handle: usize) {
        let stream = machine.stream(handle)?;
        machine.run_until(machine.end_of(stream));
        machine.streams[stream].destroyed = true;
    }
    cuStreamSynchronize(machine, stream: usize) {
        machine.synchronizations += 1;
        machine.run_until(machine.end_of(machine.stream(stream)?));
    }
    cuStreamWaitEvent(machine, stream: usize, event: usize, _flags: u32) {
        machine.recorded(event)?.map_or(Ok(()), |position| machine.queue(stream, Work::Wait(position)))?;
    }

    cuStreamBeginCapture_v2(machine, handle: usize, _mode: u32) {
        let stream = machine.stream(handle)?;
        require(machine.streams[stream].captured.replace(Vec::new()).is_none(), INVALID_VALUE)?;
    }
    cuStreamEndCapture(machine, handle: usize, graph: &mut usize) {
        let stream = machine.stream(handle)?;
        let commands = machine.streams[stream].captured.take().ok_or(INVALID_VALUE)?;
        *graph = machine.fresh_address(0);
        machine.graphs.insert(*graph, commands);
    }
    cuGraphInstantiate_v2(machine, instance: &mut usize, graph: usize, _node: usize, _log: usize, _length: usize) {
        let commands = machine.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        *instance = machine.fresh_address(0);
        machine.graphs.insert(*instance, commands);
    }
    cuGraphLaunch(machine, instance: usize, handle: usize) {
        let (commands, stream) = (machine.graphs.get(&instance).ok_or(INVALID_VALUE)?.clone(), machine.stream(handle)?);
        machine.launches += 1;
        machine.streams[stream].queued.extend(commands);
    }
    cuGraphDestroy(machine, graph: usize) { machine.graphs.remove(&graph).ok_or(INVALID_VALUE)? }
    cuGraphExecDestroy(machine, instance: usize) { machine.graphs.remove(&instance).ok_or(INVALID_VALUE)? }

    cuEventCreate(machine, event: &mut usize, _flags: u32) {
        *event = machine.fresh_address(0);
        machine.events.insert(*event, Event { context: context()?, recorded: None });
    }
    cuEventRecord(machine, event: usize, stream: usize) {
        let (position, context) = (machine.end_of(machine.stream(stream)?), context()?);
        let event = machine.events.get_mut(&event).filter(|event| event.context == context).ok_or(INVALID_HANDLE)?;
        event.recorded = Some(position);
    }
    cuEventQuery(machine, event: usize) {
        let is_reached = |position: StreamPosition| machine.streams[position.stream].done >= position.count;
        require(machine.recorded(event)?.is_none_or(is_reached), NOT_READY)?;
    }
    cuEventSynchronize(machine, event: usize) {
        machine.synchronizations += 1;
        machine.recorded(event)?.into_iter().for_each(|position| machine.run_until(position));
    }
    cuEventDestroy_v2(machine, event: usize) { machine.events.remove(&event).ok_or(INVALID_HANDLE)? }

    cuMemAlloc_v2(machine, address: &mut usize, bytes: usize) { *address = machine.allocate(bytes, true)? }
    // The real call would wait for the device. Not waiting here shows a caller that relies on it.
    cuMemFree_v2(machine, address: usize) { machine.device.remove(&address).ok_or(INVALID_VALUE)? }
    cuMemAllocAsync(machine, address: &mut usize, bytes: usize, stream: usize) {
        require(context()? == 1, NOT_SUPPORTED)?;
        require(bytes <= machine.ordered_bytes, OUT_OF_MEMORY)?;
        *address = machine.allocate(bytes, false)?;
        machine.queue(stream, Work::Allocate(*address))?;
    }
    cuMemFreeAsync(machine, address: usize, stream: usize) { machine.queue(stream, Work::Free(address))? }
    cuMemHostAlloc(machine, address: &mut usize, bytes: usize, _flags: u32) {
        require(context().is_ok() && bytes > 0, INVALID_VALUE)?;
        require(machine.may_allocate(), OUT_OF_MEMORY)?;
        let mut block = vec![u128::MAX / 5; bytes.div_ceil(16) + 3].into_boxed_slice();
        let start = block.as_mut_ptr().expose_provenance();
        machine.pinned.insert(start, block);
        *address = start.next_multiple_of(64);
    }
    cuMemFreeHost(machine, address: usize) {
        let start = *machine.pinned.range(address - 48..=address).next_back().ok_or(INVALID_VALUE)?.0;
        require(!machine.is_awaited(start), INVALID_VALUE)?;
        machine.pinned.remove(&start);
    }

    cuModuleLoadData(machine, module: &mut usize, image: *const u8) {
        // SAFETY: the caller passes a whole image.
        let cubin = unsafe { Cubin::read(image) }.ok_or(INVALID_IMAGE)?;
        let architecture = [setting("STAND_IN_ARCHITECTURE", 90), 75][context()? - 1];
        require(i32::from(cubin.architecture) == architecture, NO_BINARY_FOR_GPU)?;
        *module = machine.fresh_address(0);
        machine.modules.insert(*module, Module { context: context()?, cubin: Arc::new(cubin) });
    }
    cuModuleGetFunction(_machine, function: &mut usize, module: usize, _name: *const u8) { *function = module }
    cuFuncGetAttribute(_machine, threads: &mut i32, attribute: u32, _function: usize) {
        require(attribute == 0, INVALID_VALUE)?;
        *threads = 1024;
    }
    cuModuleUnload(machine, module: usize) { machine.modules.remove(&module).ok_or(INVALID_HANDLE)? }
    cuLaunchKernel(
        machine, function: usize, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared: u32, stream: usize,
        parameters: *const *const u8, extra: usize
    ) {
        let grid_fits = (1..1 << 31).contains(&x) && [y, z].iter().all(|size| (1..=65_535).contains(size));
        require(grid_fits && (1..=1024).contains(&(width * height * depth)) && depth <= 64 && extra == 0, INVALID_VALUE)?;
        let module = machine.modules.get(&function).filter(|module| context() == Ok(module.context));
        let cubin = &module.ok_or(INVALID_HANDLE)?.cubin;
        require(cubin.shared_bytes + shared as usize <= 48 << 10, INVALID_VALUE)?;
        assert!([y, z, height, depth] == [1; 4], "the stand-in runs only launches of one dimension");
        // SAFETY: the caller passes a pointer for each parameter, to as many bytes as it has.
        let value = |(index, &size)| unsafe { std::slice::from_raw_parts(*parameters.add(index), size) }.to_vec();
        let arguments = cubin.parameter_sizes.iter().enumerate().map(value).collect();
        machine.queue(stream, Work::Launch { module: function, blocks: x, threads: width, arguments })?;
    }

    cuMemcpyHtoDAsync_v2(machine, to: usize, from: usize, bytes: usize, stream: usize) {
        machine.copy(stream, from, bytes, Work::Upload { from, to, bytes })?;
    }
    cuMemcpyDtoHAsync_v2(machine, to: usize, from: usize, bytes: usize, stream: usize) {
        machine.copy(stream, to, bytes, Work::Download { from, to, bytes })?;
    }
    cuMemcpyDtoDAsync_v2(machine, to: usize, from: usize, bytes: usize, stream: usize) {
        machine.queue(stream, Work::Copy { from, to, bytes })?;
    }
    cuMemsetD8Async(machine, to: usize, value: u8, count: usize, stream: usize) { machine.fill(stream, to, &[value], 1, count)? }
    cuMemsetD16Async(machine, to: usize, value: u16, count: usize, stream: usize) { machine.fill(stream, to, &value.to_ne_bytes(), 2, count)? }
    cuMemsetD32Async(machine, to: usize, value: u32, count: usize, stream: usize) { machine.fill(stream, to, &value.to_ne_bytes(), 4, count)? }
    cuMemsetD2D32Async(machine, to: usize, pitch: usize, value: u32, width: usize, height: usize, stream: usize) {
        require(pitch >= 4 * width && pitch.is_multiple_of(4), INVALID_VALUE)?;
        machine.fill(stream, to, &value.to_ne_bytes().repeat(width), pitch, height)?;
    }
}

/// Refuses NVRTC, which asks any driver that it finds for private functions to cache what it compiles.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: usize, _name: usize) -> u32 {
    NOT_SUPPORTED
}
