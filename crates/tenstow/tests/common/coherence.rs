//! Checks of `SharedTensor` that run on each kind of GPU.

use std::mem::forget;

use tenstow::{DType, Device, ErrorKind, Place, SharedTensor, pinned_vec};

use super::gpus::{open, pair, peek, poke};

/// The places, in order: the CPU, two pinned ones, and two GPUs.
const PLACES: usize = 5;
const PINNED: u8 = 0b00110;

pub struct Machine {
    /// The CPU and two GPUs.
    pub devices: [Device; 3],
}

impl Machine {
    pub fn with(kind: &str) -> Self {
        let [first, second] = pair(kind).map(|name| open(&name));
        Self { devices: [Device::cpu(), first, second] }
    }

    fn place(&self, index: usize) -> (&Device, Place<'_>) {
        let device = &self.devices[[0, 0, 1, 1, 2][index]];
        (device, if PINNED >> index & 1 == 1 { device.pinned() } else { device.into() })
    }

    /// The bytes uploaded, downloaded and copied within the host.
    pub fn traffic(&self) -> [usize; 3] {
        let all = self
            .devices
            .each_ref()
            .map(Device::traffic)
            .map(|t| [t.uploaded_bytes, t.downloaded_bytes, t.host_copied_bytes]);
        std::array::from_fn(|kind| all.iter().map(|one| one[kind] as usize).sum())
    }

    fn contents(&self, tensor: &SharedTensor, place: usize) -> tenstow::Result<Vec<u32>> {
        let (device, place) = self.place(place);
        // SAFETY: the closure only reads, and has finished when it returns.
        unsafe { tensor.read(place)?.with_raw(|raw| peek(device, raw)) }
    }
}

pub fn concurrent_readers_share_each_transfer(machine: &Machine) {
    for round in 0..30 {
        let values: Vec<u32> = (0..[100, 50_000][round % 2]).map(|index| index * 3 + round as u32).collect();
        let tensor = SharedTensor::from_slice(machine.place(0).1, &values, &[values.len()]).unwrap();
        let (before, start) = (machine.traffic(), std::sync::Barrier::new(6));
        std::thread::scope(|scope| {
            for thread in 0..6 {
                let (tensor, values, start) = (&tensor, &values, &start);
                scope.spawn(move || {
                    start.wait();
                    for place in (0..PLACES).map(|step| (step + thread + round) % PLACES) {
                        assert!(machine.contents(tensor, place).unwrap() == *values);
                    }
                });
            }
        });
        // Each of the two GPUs and the two pinned places is filled once, from the host.
        let bytes = 4 * values.len();
        assert_eq!(machine.traffic(), [before[0] + 2 * bytes, before[1], before[2] + 2 * bytes]);
    }
}

/// No guard has a destructor today, and this holds any future one to the same promise.
#[allow(clippy::forget_non_drop)]
pub fn forgotten_guards_and_abandoned_writes_are_harmless(machine: &Machine) {
    let values: Vec<u32> = (0..40_000).collect();
    for (from, to) in (0..PLACES).flat_map(|from| (0..PLACES).map(move |to| (from, to))) {
        let (device, place) = machine.place(to);
        let mut tensor = SharedTensor::from_slice(machine.place(from).1, &values, &[values.len()]).unwrap();
        forget(tensor.read(place).unwrap());
        forget(tensor.read_write(place).unwrap());
        assert!(machine.contents(&tensor, from).unwrap() == values);

        forget(tensor.write_only(place).unwrap());
        assert_eq!(machine.contents(&tensor, to).unwrap_err().kind(), ErrorKind::Uninitialized);
        tensor.write_only(place).unwrap().fill(7u32).unwrap();
        let halfway = |raw| {
            // SAFETY: this is one write within the tensor.
            unsafe { poke(device, raw, 1) };
            std::panic::resume_unwind(Box::new("halfway"))
        };
        // SAFETY: the closure only queues that write.
        let write = std::panic::AssertUnwindSafe(|| unsafe { tensor.write_only(place).unwrap().with_raw(halfway) });
        assert!(std::panic::catch_unwind(write).is_err());
        assert_eq!(machine.contents(&tensor, from).unwrap_err().kind(), ErrorKind::Uninitialized);
    }
}

pub fn memory_outlives_a_tensor_that_is_dropped_during_a_prefetch(machine: &Machine) {
    const LENGTH: usize = 100_000;
    for (from, to) in (0..PLACES).flat_map(|from| (0..PLACES).map(move |to| (from, to))) {
        for trim in [false, true] {
            let tensor = SharedTensor::from_slice(machine.place(from).1, &[1u32; LENGTH], &[LENGTH]).unwrap();
            tensor.prefetch(machine.place(to).1).unwrap();
            drop(tensor);
            machine.devices.iter().filter(|_| trim).for_each(Device::trim);
            // The next owners of those blocks must not be overwritten by the old copy.
            let vector = pinned_vec![in &machine.devices[1]; 3u32; LENGTH].unwrap();
            let next = SharedTensor::from_slice(machine.place(to).1, &[2u32; LENGTH], &[LENGTH]).unwrap();
            assert!(
                machine.contents(&next, from).unwrap() == [2; LENGTH]
                    && machine.contents(&next, to).unwrap() == [2; LENGTH]
            );
            machine.devices.iter().for_each(Device::trim);
            assert!(vector[..] == [3; LENGTH]);
        }
    }
}

pub fn every_type_and_size_makes_the_round_trip(machine: &Machine) {
    fn round_trip<T: tenstow::Element + PartialEq>(machine: &Machine, value: T) {
        for length in [0, 1, 77, 20_001] {
            let mut tensor = SharedTensor::new(T::DTYPE, &[length]);
            tensor.write_only(machine.place(3).1).unwrap().fill(value).unwrap();
            assert!(tensor.read_write(machine.place(4).1).unwrap().as_mut_slice::<T>().is_err());
            assert!(tensor.read(machine.place(0).1).unwrap().as_slice::<T>().unwrap() == vec![value; length]);
        }
    }
    round_trip(machine, true);
    round_trip(machine, -3i8);
    round_trip(machine, tenstow::f16::from_f32(0.1));
    round_trip(machine, tenstow::bf16::from_f32(0.1));
    round_trip(machine, 0.1f32);
    round_trip(machine, 0.1f64);
    round_trip(machine, u64::MAX);
}

/// Moves 64 MiB from the CPU over two GPUs and back.
pub fn staging_falls_back_when_pinning_is_capped(kind: &str) {
    let values: Vec<u32> = (0..16 << 20).collect();
    for cap in [1 << 20, 0] {
        let [first, second] = pair(kind).map(|name| Device::builder(&name).pinned_limit(cap).open().unwrap());
        let cpu = Device::cpu();
        let mut tensor = SharedTensor::from_slice(&cpu, &values, &[values.len()]).unwrap();
        tensor.read_write(&first).unwrap();
        tensor.read_write(&second).unwrap();
        assert!(tensor.read(&cpu).unwrap().as_slice::<u32>().unwrap() == values);
        assert!(first.pinned().pool().stats().peak_bytes <= cap);
        assert_eq!(first.traffic().pageable_stagings > 0, cap == 0);

        let refusal = tensor.read(first.pinned()).map(drop).unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::OverLimit && refusal.to_string().contains(&format!("cap of {cap} bytes")),
            "{refusal}"
        );
    }
}
