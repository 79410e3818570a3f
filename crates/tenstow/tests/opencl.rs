//! Tensors and pools on two OpenCL devices.

mod common;

use tenstow::{Device, ErrorKind, SharedTensor};

use crate::common::coherence::{self, Machine};
use crate::common::random_steps;

#[test]
fn random_operations_match_a_plain_model() {
    random_steps::match_a_plain_model(&Machine::with("opencl"));
}

#[test]
fn concurrent_readers_share_each_transfer() {
    coherence::concurrent_readers_share_each_transfer(&Machine::with("opencl"));
}

#[test]
fn safety_does_not_rest_on_drop() {
    coherence::forgotten_guards_and_abandoned_writes_are_harmless(&Machine::with("opencl"));
    coherence::memory_outlives_a_tensor_that_is_dropped_during_a_prefetch(&Machine::with("opencl"));
}

#[test]
fn every_type_and_size_makes_the_round_trip() {
    coherence::every_type_and_size_makes_the_round_trip(&Machine::with("opencl"));
}

#[test]
fn staging_falls_back_when_pinning_is_capped() {
    coherence::staging_falls_back_when_pinning_is_capped("opencl");
}

#[test]
fn kernels_are_cached_in_the_folder_that_the_caller_gives() -> tenstow::Result<()> {
    let root = tempfile::tempdir().unwrap();
    let open = |folder| Device::builder("opencl").cache_folder(root.path().join(folder)).open_shared();
    let relu = |gpu: &Device| {
        let x = SharedTensor::from_slice(gpu, &[-1.0f32, 2.0], &[2])?;
        tenstow::ops::relu(gpu, &x)?.to_vec::<f32>()
    };
    let gpu = open("app/kernels")?;
    assert_eq!(relu(&gpu)?, [0.0, 2.0]);
    assert_eq!(std::fs::read_dir(root.path().join("app/kernels")).unwrap().count(), 1);
    assert_eq!(gpu, open("app/kernels")?);

    std::fs::write(root.path().join("file"), "").unwrap();
    let without_cache = open("file/kernels")?;
    assert_ne!(gpu, without_cache);
    assert_eq!(relu(&without_cache)?, [0.0, 2.0]);
    Ok(())
}

#[test]
fn limits_come_from_the_device_and_a_wrong_name_lists_the_right_ones() {
    let info = Device::list().into_iter().flatten().find(|info| info.name == "opencl:0").unwrap();
    let device = common::gpus::open("opencl");
    let refusal = device.pool().reserve(info.largest_allocation_bytes + 1).unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::TooLarge
            && refusal.to_string().contains(&info.largest_allocation_bytes.to_string())
    );
    assert!(
        Device::builder("opencl:99").open().unwrap_err().to_string().contains("this machine has opencl:0, opencl:1")
    );
    assert!(
        Device::builder("gpu").open().unwrap_err().to_string().contains("this build has cpu, opencl[:N], cuda[:N]")
    );
}

#[test]
fn an_operation_waits_for_a_copy_that_still_uses_the_block_it_is_given() -> tenstow::Result<()> {
    const COUNT: usize = 1 << 20;
    let (cpu, gpu) = (Device::cpu(), common::gpus::open("opencl"));
    let x = SharedTensor::from_slice(&cpu, &vec![1.0f32; COUNT], &[COUNT])?;
    for _ in 0..5 {
        // This is in the size class of the operation's arena, which holds a copy of `x` and some scratch.
        let mut leaving = SharedTensor::from_slice(&cpu, &vec![7.5f32; COUNT + 512], &[COUNT + 512])?;
        leaving.prefetch(&gpu)?;
        leaving.drop_device(&cpu)?;
        tenstow::ops::blas::asum(&cpu, &x)?;
        assert!(leaving.read(&cpu)?.as_slice::<f32>()?.iter().all(|&value| value == 7.5));
    }
    Ok(())
}

#[test]
fn a_device_at_its_limit_can_still_let_data_out() {
    let full = Device::builder("opencl:0").memory_limit(1 << 20).open().unwrap();
    let mut tensor = SharedTensor::from_slice(&full, &vec![3u8; 1 << 20], &[1 << 20]).unwrap();
    tensor.read_write(&common::gpus::open("opencl:1")).unwrap();
    assert!(tensor.read(&full.host()).unwrap().as_slice::<u8>().unwrap().iter().all(|&value| value == 3));
}
