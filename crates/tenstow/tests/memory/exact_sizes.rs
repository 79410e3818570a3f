//! A request that fits the limit succeeds, without the padding of its class, and plans keep their promises.

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use tenstow::pinned::{PinnedAllocator, PinnedVec};
use tenstow::{DType, Device, ErrorKind, Input, Model, Result, SharedTensor, ops};

use crate::common::{FLOAT, INT64, Onnx};
use crate::{alone, floats};

const KIB: usize = 1 << 10;

fn open(name: &str, limit: usize) -> Device {
    Device::builder(name).threads(1).memory_limit(limit).open().unwrap()
}

/// Each way to hold `bytes` bytes of a device. The first four are its own memory, and the others are pinned.
fn hold(way: usize, device: &Device, bytes: usize) -> Result<Box<dyn Send>> {
    let tensor = |place: tenstow::Place<'_>| SharedTensor::from_slice(place, &vec![1u8; bytes], &[bytes]);
    Ok(match way {
        0 => Box::new(device.pool().reserve(bytes)?),
        1 => Box::new(device.pool().alloc(bytes)?),
        2 => Box::new(tensor(device.into())?),
        3 => {
            let mut tensor = SharedTensor::new(DType::U8, &[bytes]);
            tensor.write_only(device)?.fill(1u8)?;
            Box::new(tensor)
        }
        4 => Box::new(tensor(device.pinned())?),
        5 => Box::new(PinnedVec::<u8>::with_capacity(device, bytes)?),
        _ => {
            let allocator = PinnedAllocator::new(device);
            let mut vector = allocator_api2::vec::Vec::<u8, _>::new_in(allocator.clone());
            vector.try_reserve_exact(bytes).map_err(|_| allocator.last_error().unwrap())?;
            Box::new(vector)
        }
    })
}

#[test]
fn requests_fill_a_limit_or_a_cap_to_the_byte() {
    let _alone = alone();
    // No request here has room for its padding, if its class has any.
    let fillings: [&[usize]; 4] = [&[9_999_000, 1000], &[KIB, 7 * KIB], &[KIB; 8], &[KIB; 70]];
    // The CPU has only the first ways, since it may lock little memory.
    let ways = (0..7).map(|way| ("opencl", way)).chain((0..4).map(|way| ("cpu", way)));
    for ((name, way), sizes) in ways.flat_map(|way| fillings.map(|sizes| (way, sizes))) {
        let total = sizes.iter().sum();
        let capped = (way >= 4).then(|| Device::builder(name).pinned_limit(total).open().unwrap());
        for device in capped.into_iter().chain([open(name, total)]) {
            let _held: Vec<_> = sizes.iter().map(|&bytes| hold(way, &device, bytes).unwrap()).collect();
            assert_eq!(device.memory().reserved_bytes, total, "{name}, way {way}, {sizes:?}");
            assert_eq!(hold(way, &device, 1).err().unwrap().kind(), ErrorKind::OverLimit);
        }
    }
}

#[test]
fn an_operation_fits_beside_its_operand() {
    let _alone = alone();
    for (name, length, limit) in [("cpu", 256, 8 * KIB), ("opencl", 257, 2400), ("cpu", 1_240_000, 10_000_000)] {
        let device = open(name, limit);
        let x = SharedTensor::from_slice(&device, &vec![2.0f32; length], &[length]).unwrap();
        assert!(floats(&ops::neg(&device, &x).unwrap()) == vec![-2.0; length]);
    }
}

/// A model with an arena and several outputs of different sizes, which starts with a loop if it `has_regions`.
fn branching(has_regions: bool) -> Vec<u8> {
    let mut model = Onnx::default().input("x", FLOAT, &[1, -1]).input("other", FLOAT, &[-1]).weight("w", &[10]);
    if has_regions {
        let body = Onnx::default().input("i", INT64, &[]).input("going", 9, &[]).input("h", FLOAT, &[1, -1]);
        let body = body.nodes("next = Sin h").graph(&["going", "next"]);
        model = model.scalar("trips", 3).nodes("row = Loop trips _ x").subgraph("body", body);
    } else {
        model = model.nodes("row = Sin x");
    }
    let nodes = "
        column = Transpose row
        square = Mul row column
        sums = ReduceMax square axes=0
        most = ReduceMax sums
        ten = Mul most w
        scaled = Mul other most
        twice = Concat other other axis=0";
    model.nodes(nodes).finish(&["sums", "ten", "scaled", "twice"])
}

#[test]
fn a_run_fits_a_limit_that_is_the_sum_of_its_exact_sizes() {
    let (_alone, shapes) = (alone(), [("x", &[1, 1581][..]), ("other", &[0])]);
    let plan = Model::from_bytes(branching(false), &open("cpu", usize::MAX)).unwrap().plan(&shapes).unwrap();
    let plan = &plan.devices[0];
    // The weight is streamed, or else it takes the same room.
    let limit = plan.arena_bytes + plan.output_bytes + plan.weight_bytes;
    assert!(plan.peak_bytes > limit + 64 * KIB, "nothing is padded");
    let x = [1.0f32; 1581];
    let inputs = [("x", Input::from_slice(&x, shapes[0].1)), ("other", Input::from_slice(&x[..0], &[0]))];
    for limit in (limit..plan.peak_bytes).step_by(20_011) {
        Model::from_bytes(branching(false), &open("cpu", limit)).unwrap().session().unwrap().run(&inputs).unwrap();
    }
}

#[test]
fn a_run_works_under_every_limit_from_its_least_up_and_peaks_as_planned() {
    let _alone = alone();
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 40,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    };
    let other_length = prop_oneof![0..40usize, 0..12_000usize];
    let cases = (0..5, any::<bool>(), 1..150usize, other_length, prop::collection::vec(0.0..1.1, 6));
    let outcome = TestRunner::new(config).run(&cases, |(device, has_regions, length, other_length, shares)| {
        let (name, bytes) = (if device == 0 { "opencl" } else { "cpu" }, branching(has_regions));
        let shapes = [("x", &[1, length][..]), ("other", &[other_length])];
        let load = |device: &Device| Model::from_bytes(bytes.clone(), device);
        let plan = load(&open(name, usize::MAX))?.plan(&shapes)?.devices.remove(0);
        let (least, room) = (plan.minimum_limit_bytes, (plan.peak_bytes - plan.minimum_limit_bytes) as f64);
        let between = shares.iter().map(|share| least + (share * room) as usize);
        for limit in [least - 1, least, least + 1, plan.peak_bytes].into_iter().chain(between) {
            let device = open(name, limit);
            let (model, host) = (load(&device)?, device.host());
            let run = |reserves: bool| {
                let ones =
                    |shape: &[usize]| SharedTensor::from_slice(&host, &vec![1.0f32; shape.iter().product()], shape);
                let (x, other, mut session) = (ones(shapes[0].1)?, ones(shapes[1].1)?, model.session()?);
                if reserves {
                    session.reserve(&shapes)?;
                }
                let mut run = || session.run(&[("x", (&x).into()), ("other", (&other).into())]).map(drop);
                run()?;
                let peak = device.memory().peak_bytes;
                run().map(|()| peak)
            };
            if limit < least {
                prop_assert_eq!(run(false).map_err(|error| error.kind()), Err(ErrorKind::OverLimit));
                continue;
            }
            let planned = model.plan(&shapes)?.devices.remove(0);
            prop_assert_eq!((run(false)?, least), (planned.peak_bytes, planned.minimum_limit_bytes), "under {}", limit);
            // A reservation keeps the largest arena of all regions at once, which the least limit has no room for.
            if !has_regions {
                device.trim();
                run(true)?;
            }
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn an_operation_that_does_not_fit_says_why_in_its_own_words() {
    let (_alone, cpu) = (alone(), open("cpu", 4 * KIB));
    let x = SharedTensor::from_vec(&cpu, vec![1f32; 1024], &[1024]).unwrap();
    let message = tenstow::ops::neg(&cpu, &x).unwrap_err().to_string();
    assert!(
        message.starts_with("neg: no room") && message.lines().count() == 3 && !message.contains("model"),
        "{message}"
    );
}
