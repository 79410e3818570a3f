//! What tests ask of the stand-in.

use crate::machine::machine;

/// Lets only `count` more allocations succeed.
#[unsafe(no_mangle)]
extern "C" fn stand_in_allow_allocations(count: usize) {
    machine().allowance = count;
}

/// Lets `count` more calls succeed and has the next one fail. Returns what was left of the count before.
#[unsafe(no_mangle)]
extern "C" fn stand_in_fail_call(count: usize) -> usize {
    std::mem::replace(&mut machine().calls_until_failure, count)
}

/// Counts the commands that are still queued.
#[unsafe(no_mangle)]
extern "C" fn stand_in_queued() -> usize {
    machine().streams.iter().map(|stream| stream.queued.len()).sum()
}

/// Counts the times so far that the host has waited for a stream or an event.
#[unsafe(no_mangle)]
extern "C" fn stand_in_synchronizations() -> usize {
    machine().synchronizations
}

/// Counts the bytes that are allocated on the cards, those whose free is still queued included.
#[unsafe(no_mangle)]
extern "C" fn stand_in_card_bytes() -> usize {
    machine().device.values().map(|block| block.bytes.len()).sum()
}

/// Counts the misuses that have been found so far.
#[unsafe(no_mangle)]
extern "C" fn stand_in_faults() -> usize {
    machine().faults
}

/// Counts the contexts, streams, events, modules, descriptors and allocations that are alive.
#[unsafe(no_mangle)]
extern "C" fn stand_in_objects() -> usize {
    let machine = machine();
    let streams = machine.streams.iter().filter(|stream| !stream.destroyed).count();
    machine.retained
        + streams
        + machine.events.len()
        + machine.modules.len()
        + machine.graphs.len()
        + machine.descriptors.len()
        + machine.device.len()
        + machine.pinned.len()
}

/// Counts the copies so far that had pageable memory at one end.
#[unsafe(no_mangle)]
extern "C" fn stand_in_pageable_copies() -> usize {
    machine().pageable_copies
}

/// Counts the GEMMs that cuBLAS has been given so far.
#[unsafe(no_mangle)]
extern "C" fn stand_in_products() -> usize {
    machine().gemms
}

/// Counts the times so far that the host has queued a kernel, a GEMM or a graph.
#[unsafe(no_mangle)]
extern "C" fn stand_in_launches() -> usize {
    machine().launches
}

/// Has the stream-ordered allocator refuse more than `bytes` at once.
#[unsafe(no_mangle)]
extern "C" fn stand_in_limit_ordered_allocations(bytes: usize) {
    machine().ordered_bytes = bytes;
}
