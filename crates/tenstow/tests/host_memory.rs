//! Tensors, pools and pinned memory on the CPU.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use tenstow::pinned::{PinnedAllocator, PinnedVec};
use tenstow::{DType, Device, ErrorKind, SharedTensor, ops, pinned_vec};

#[test]
fn borrows_that_would_break_coherence_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}

#[test]
fn everything_can_cross_threads() {
    fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<(
        SharedTensor,
        Device,
        tenstow::Buffer,
        tenstow::Model,
        tenstow::Session,
        PinnedVec<f32>,
        PinnedAllocator,
    )>();
}

#[test]
fn misuse_of_a_tensor_is_an_error() {
    let cpu = Device::cpu();
    let mut flags = SharedTensor::new(DType::Bool, &[2]);
    assert_eq!(cpu.memory().peak_bytes, 0);
    assert!(flags.write_only(&cpu).unwrap().copy_from_slice(&[true]).is_err());
    assert!(flags.write_only(&cpu).unwrap().fill(1u8).is_err());
    assert_eq!(flags.read(&cpu).map(drop).unwrap_err().kind(), ErrorKind::Uninitialized);
    flags.write_only(&cpu).unwrap().copy_from_bytes(&[1, 2]).unwrap();
    assert!(
        flags.read(&cpu).unwrap().as_slice::<bool>().is_err()
            && flags.read_write(&cpu).unwrap().into_slice::<bool>().is_err()
    );
    assert!(flags.reshape(&[3]).is_err() && flags.shape() == [2]);

    let others: Vec<_> = (0..16).map(|_| Device::cpu()).collect();
    let refusal = others.iter().try_for_each(|other| flags.prefetch(other.pinned())).unwrap_err();
    assert!(refusal.to_string().contains("at most 16 places"));
    flags.drop_device(&cpu).unwrap();
    flags.prefetch(others[15].pinned()).unwrap();

    flags.resize(&[usize::MAX, 2]);
    assert_eq!(flags.write_only(&cpu).map(drop).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(ops::not(&cpu, &flags).unwrap_err().kind(), ErrorKind::TooLarge);
}

#[test]
fn a_pool_accounts_for_every_byte() {
    let cpu = Device::cpu();
    let pool = cpu.pool();
    let buffers = [pool.reserve(1_000_000), pool.alloc(1_000_000), pool.reserve(0)].map(Result::unwrap);
    let stats = pool.stats();
    assert_eq!((stats.in_use_bytes, stats.driver_calls, stats.hits), (2_000_000, 2, 0));
    assert!(stats.padding_bytes <= 1_000_000 / 32 && stats.reserved_bytes == stats.in_use_bytes + stats.padding_bytes);
    drop(buffers);
    assert_eq!(pool.stats().reserved_bytes, 1_000_000 + stats.padding_bytes, "only the reserved block is cached");
    pool.trim();
    let after = pool.stats();
    assert_eq!((after.reserved_bytes, after.padding_bytes, after.peak_bytes), (0, 0, stats.reserved_bytes));
}

#[test]
fn rising_sizes_do_not_pile_up_in_the_cache() {
    let cpu = Device::cpu();
    (1..2000).for_each(|pages| drop(cpu.pool().reserve(pages * 1024).unwrap()));
    let stats = cpu.pool().stats();
    assert!(stats.peak_bytes <= stats.peak_in_use_bytes * 5 / 4 && stats.driver_calls < 250, "{stats:?}");
}

#[test]
fn a_pinned_vector_becomes_a_tensor_that_the_cpu_works_on_in_place() {
    let cpu = Device::cpu();
    let mut values = pinned_vec![in &cpu].unwrap();
    (0..1000).for_each(|index| values.push(index as f32).unwrap());
    values.truncate(6);
    let address = values.as_ptr();
    let mut tensor = values.into_tensor(&[2, 3]).unwrap();
    ops::blas::scal(&cpu, 2.0, &mut tensor).unwrap();
    let seen = tensor.read(&cpu).unwrap().as_slice::<f32>().unwrap();
    assert_eq!((seen, seen.as_ptr()), (&[0.0, 2.0, 4.0, 6.0, 8.0, 10.0][..], address));
    assert_eq!((cpu.traffic(), cpu.pinned().pool().stats().in_use_bytes), (Default::default(), 24));
    assert!(pinned_vec![1, 2, 3].unwrap().into_tensor(&[2]).is_err());
    assert_eq!(pinned_vec![true; 2].unwrap()[..], [true, true]);
    assert!(pinned_vec![].is_ok_and(|empty: PinnedVec<u8>| empty.is_empty()));
}

#[test]
fn the_allocator_serves_other_collections_and_says_why_it_refuses() {
    #[derive(Clone, Copy)]
    #[repr(align(4096))]
    struct Page(u8);
    let cpu = Device::builder("cpu").pinned_limit(1 << 20).open().unwrap();
    let allocator = PinnedAllocator::new(&cpu);
    let mut pages = allocator_api2::vec![in allocator.clone(); Page(1); 3];
    pages.push(Page(2));
    assert_eq!((pages.as_ptr().addr() % 4096, pages[0].0, pages[3].0), (0, 1, 2));
    assert!(pages.try_reserve(1000).is_err());
    assert!(allocator.last_error().unwrap().to_string().contains("cap of 1048576 bytes"));
    drop(pages);
    assert_eq!(cpu.pinned().pool().stats().in_use_bytes, 0);
}

/// Runs itself again with a lock limit of 1 MiB, and without root's exemption from it.
#[test]
fn the_systems_refusal_to_pin_names_its_limit() {
    if std::env::var_os("TENSTOW_TEST_LOCK_LIMIT").is_none() {
        let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
        let mut command = Command::new("prlimit");
        command.arg("--memlock=1048576").env("TENSTOW_TEST_LOCK_LIMIT", "1");
        command.args(["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"].iter().filter(|_| is_root));
        let output = command.arg(std::env::current_exe().unwrap()).arg("the_systems_refusal_to_pin").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let cpu = Device::cpu();
    let mut small = pinned_vec![in &cpu; 1u8; 600_000].unwrap();
    let refusal = small.resize(700_000, 2).unwrap_err();
    assert!(refusal.to_string().contains("may lock 1048576 bytes (1.0 MiB) (RLIMIT_MEMLOCK"), "{refusal}");
    assert!(small[..] == [1; 600_000]);
    drop(small);
    assert!(pinned_vec![in &cpu; 1u8; 700_000].is_ok(), "the cached pages were not unlocked");
}
