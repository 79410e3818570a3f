//! CUDA's host code, on a stand-in driver that does queued work as late as it may. The tests in `on_any_card`
//! use the machine's own driver under `TENSTOW_TEST_DEVICE=cuda`.

#![allow(unsafe_code)]

mod common;

use tenstow::{Device, ErrorKind, SharedTensor, pinned_vec};

use crate::common::coherence::{self, Machine};
use crate::common::gpus::{StandIn, open, poke};
use crate::common::random_steps;

const MIB: usize = 1 << 20;

mod on_any_card {
    use super::*;

    fn on_two_cards(check: fn(&Machine)) {
        let _stand_in = StandIn::unless_there_is_a_card();
        check(&Machine::with("cuda"));
    }

    #[test]
    fn random_operations_match_a_plain_model() {
        on_two_cards(random_steps::match_a_plain_model);
    }

    #[test]
    fn concurrent_readers_share_each_transfer() {
        on_two_cards(coherence::concurrent_readers_share_each_transfer);
    }

    #[test]
    fn safety_does_not_rest_on_drop() {
        on_two_cards(coherence::forgotten_guards_and_abandoned_writes_are_harmless);
        on_two_cards(coherence::memory_outlives_a_tensor_that_is_dropped_during_a_prefetch);
    }

    #[test]
    fn every_type_and_size_makes_the_round_trip() {
        on_two_cards(coherence::every_type_and_size_makes_the_round_trip);
    }

    #[test]
    fn staging_falls_back_when_pinning_is_capped() {
        let _stand_in = StandIn::unless_there_is_a_card();
        coherence::staging_falls_back_when_pinning_is_capped("cuda");
    }

    #[test]
    fn the_pool_reuses_blocks_keeps_to_its_limit_and_gives_everything_back() {
        let _stand_in = StandIn::unless_there_is_a_card();
        let gpu = Device::builder("cuda").memory_limit(10 * MIB).open().unwrap();
        for pool in [gpu.pool(), gpu.pinned().pool()] {
            (0..5).for_each(|_| drop(pool.reserve(8 * MIB).unwrap()));
            assert_eq!((pool.stats().driver_calls, pool.stats().hits), (1, 4));
            assert_eq!(pool.reserve(11 * MIB).unwrap_err().kind(), ErrorKind::OverLimit);
        }
        gpu.trim();
        assert_eq!((gpu.memory().reserved_bytes, gpu.memory().peak_bytes), (0, 8 * MIB));
    }
}

#[test]
fn pageable_memory_crosses_through_pinned_memory_while_kernels_wait() {
    let stand_in = StandIn::take();
    let (gpu, values) = (open("cuda"), (0..MIB as u32 + 5).collect::<Vec<_>>());
    let pageable_copies = StandIn::count("stand_in_pageable_copies");
    let mut busy = SharedTensor::from_slice(&gpu, &[0u32], &[1]).unwrap();
    let mut crossing = SharedTensor::from_slice(&gpu, &values, &[values.len()]).unwrap();
    crossing.read(&gpu.host()).unwrap();
    gpu.synchronize().unwrap();
    // SAFETY: the closure queues one write within the tensor.
    unsafe { busy.read_write(&gpu).unwrap().with_raw(|raw| poke(&gpu, raw, 9)) }.unwrap();
    let behind_the_write = stand_in.queued();

    crossing.write_only(&gpu).unwrap().copy_from_slice(&values).unwrap();
    assert!(crossing.read(&gpu.host()).unwrap().as_slice::<u32>().unwrap() == values);
    assert!(behind_the_write > 0 && stand_in.queued() == behind_the_write, "neither copy waits for the compute stream");
    assert_eq!(StandIn::count("stand_in_pageable_copies"), pageable_copies);
    assert_eq!(gpu.pinned().pool().stats().driver_calls, 2, "one pair of blocks serves every copy");
}

#[test]
fn nothing_waits_until_the_host_needs_the_data() {
    let stand_in = StandIn::take();
    let gpu = open("cuda");
    let at_first = stand_in.queued();
    let mut tensor = pinned_vec![in &gpu; 5u32; MIB].unwrap().into_tensor(&[MIB]).unwrap();
    tensor.prefetch(&gpu).unwrap();
    let after_upload = stand_in.queued();
    // SAFETY: the closure queues one write within the tensor.
    unsafe { tensor.read_write(&gpu).unwrap().with_raw(|raw| poke(&gpu, raw, 9)) }.unwrap();
    let after_kernel = stand_in.queued();
    tensor.prefetch(gpu.pinned()).unwrap();
    assert!(at_first < after_upload && after_upload < after_kernel && after_kernel < stand_in.queued());

    assert_eq!(tensor.read(&Device::cpu()).unwrap().as_slice::<u32>().unwrap()[..2], [9, 5]);
    assert_eq!(stand_in.queued(), at_first);
}

#[test]
fn a_forgotten_tensor_only_leaks() {
    let mut stand_in = StandIn::take();
    let gpu = open("cuda");
    let tensor = SharedTensor::from_slice(gpu.pinned(), &vec![1u8; MIB], &[MIB]).unwrap();
    tensor.prefetch(&gpu).unwrap();
    std::mem::forget(tensor);
    gpu.trim();
    assert_eq!(gpu.memory().reserved_bytes, 2 * MIB);
    stand_in.accept_leaks();
}

#[test]
fn too_large_over_the_limit_and_full_are_three_errors_after_which_the_pool_works() {
    let _stand_in = StandIn::take();
    for name in ["cuda:0", "cuda:1"] {
        let (limited, unlimited) = (Device::builder(name).memory_limit(10 * MIB).open().unwrap(), open(name));
        let held = unlimited.pool().reserve(128 * MIB).unwrap();
        let refusals = [
            (&unlimited, 256 * MIB + 1, ErrorKind::TooLarge, "largest allocation is 268435456 bytes"),
            (&limited, 11 * MIB, ErrorKind::OverLimit, "needs 11534336 bytes (11.0 MiB) more"),
            (&unlimited, 192 * MIB, ErrorKind::DeviceFull, "holds 134217728 bytes (128.0 MiB) of 268435456"),
        ];
        for (device, bytes, kind, figures) in refusals {
            drop(device.pool().reserve(MIB).unwrap());
            let refusal = device.pool().reserve(bytes).unwrap_err();
            assert!(refusal.kind() == kind && refusal.to_string().contains(figures), "{refusal}");
            assert_eq!(device.pool().reserve(MIB).unwrap().len(), MIB);
        }
        // What is cached makes way, in the device's other pools too.
        drop((held, limited.pinned().pool().reserve(8 * MIB).unwrap()));
        assert!(limited.pool().reserve(10 * MIB).is_ok() && unlimited.pool().reserve(192 * MIB).is_ok());
    }
}
