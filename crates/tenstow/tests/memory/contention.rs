//! Threads that share a limit. None is refused memory that another is about to give up.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tenstow::{Device, Model, Session, SharedTensor, ops};

use crate::common::{FLOAT, Onnx};
use crate::gates::{Job, PATIENCE};
use crate::{
    MIB, alone, assert_close, cpu, decoder, floats, language_model, logits, outer_product, run_square, serial_cpu,
};

/// Allocates `bytes` as soon as `is_under_way` shows that `free` has begun on a second thread, which must succeed.
/// Says whether `free` had still not returned by then. Freeing has no span at which a [`Job`] could pause.
fn allocates_during(
    device: &Device,
    bytes: usize,
    free: impl FnOnce() + Send,
    is_under_way: impl Fn() -> bool,
) -> bool {
    let has_returned = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let freeing = scope.spawn(|| {
            free();
            has_returned.store(true, SeqCst);
        });
        while !is_under_way() && !freeing.is_finished() {
            // Unlike spinning, waking from a sleep interrupts the other thread even if the two share a core.
            std::thread::sleep(Duration::from_micros(20));
        }
        let overlaps = !has_returned.load(SeqCst);
        device.pool().alloc(bytes).unwrap();
        overlaps
    })
}

/// Repeats `attempt` five times, and then until it has said that its threads overlapped. Fails if they never do.
#[track_caller]
fn repeat_until_overlapped(mut attempt: impl FnMut() -> bool) {
    let (start, mut has_overlapped) = (Instant::now(), (0..5).filter(|_| attempt()).count() > 0);
    while !has_overlapped {
        assert!(start.elapsed() < PATIENCE, "the threads never overlapped");
        has_overlapped = attempt();
    }
}

fn in_use(device: &Device) -> usize {
    device.pool().stats().in_use_bytes
}

#[test]
fn two_models_share_memory_that_only_one_fits() {
    let (_alone, device) = (alone(), cpu(100 * MIB));
    let mut sessions = [(); 2].map(|()| outer_product(&device).session().unwrap());
    let expected = floats(&run_square(&mut sessions[0], MIB).unwrap());
    let run = |session: &mut Session| assert_eq!(floats(&run_square(session, 60 * MIB).unwrap()), expected);
    (0..4).for_each(|index| run(&mut sessions[index % 2]));
    std::thread::scope(|scope| {
        sessions.iter_mut().for_each(|session| drop(scope.spawn(|| (0..4).for_each(|_| run(session)))))
    });
    assert!(device.memory().peak_bytes <= 100 * MIB);
}

#[test]
fn eight_threads_share_one_tight_limit() {
    let (_alone, bytes) = (alone(), language_model());
    let mut reference = Model::from_bytes(bytes.clone(), &Device::cpu()).unwrap().session().unwrap();
    let requests: Vec<Vec<i64>> = (1..6).map(|size| (0..size * size * 2).collect()).collect();
    let expected: Vec<_> = requests.iter().map(|ids| logits(&mut reference, ids).unwrap()).collect();
    // Each thread may hold its largest output of 1 MB. Beside those, there is room for one arena.
    let device = cpu(12 * MIB);
    let models = [(); 2].map(|()| Model::from_bytes(bytes.clone(), &device).unwrap());
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let (model, requests, expected) = (&models[thread % 2], &requests, &expected);
            scope.spawn(move || {
                let mut session = model.session().unwrap();
                for request in (thread..thread + 12).map(|index| index % requests.len()) {
                    assert_close(&logits(&mut session, &requests[request]).unwrap(), &expected[request]);
                }
            });
        }
    });
    assert!(device.memory().peak_bytes <= 12 * MIB);
}

#[test]
fn runs_of_several_regions_that_each_fit_all_finish() {
    // 3 MB outlive the first region, and the second takes 3 MB more.
    let nodes = "
        column = Transpose x
        square = Mul x column
        found = NonZero x
        count = Size found
        scale = Cast count to=1
        turned = Transpose square
        product = MatMul square turned
        most = ReduceMax product
        y = Mul most scale";
    let bytes = Onnx::default().input("x", FLOAT, &[1, -1]).nodes(nodes).finish(&["y"]);
    let (_alone, model) = (alone(), Model::from_bytes(bytes, &cpu(8 * MIB)).unwrap());
    let expected = floats(&run_square(&mut model.session().unwrap(), 3 * MIB).unwrap());
    let run = || {
        let mut session = model.session().unwrap();
        (0..6).for_each(|_| assert_eq!(floats(&run_square(&mut session, 3 * MIB).unwrap()), expected));
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(run))));
}

#[test]
fn a_run_waits_for_a_session_that_is_loading_its_weights() {
    let (_alone, device) = (alone(), serial_cpu(12 * MIB));
    let mut running = outer_product(&device).session().unwrap();
    let (model, watched) = (Model::from_bytes(language_model(), &device).unwrap(), device.clone());
    std::thread::scope(|scope| {
        let loading = Job::paused(scope, move |_| in_use(&watched) > 9 * MIB, || model.session());
        let run = Job::waiting(scope, || run_square(&mut running, 6 * MIB));
        loading.finish().unwrap();
        run.finish().unwrap();
    });
}

#[test]
fn a_cache_waits_for_the_run_that_holds_its_room() {
    let (_alone, device) = (alone(), serial_cpu(100 * MIB));
    let mut running = outer_product(&device).session().unwrap();
    let mut keeping = Model::from_bytes(decoder(), &device).unwrap().session().unwrap();
    std::thread::scope(|scope| {
        let run = Job::holding(scope, || run_square(&mut running, 60 * MIB));
        let keep = Job::waiting(scope, || keeping.keep_cache(1, 60 * MIB / 128));
        run.finish().unwrap();
        keep.finish().unwrap();
    });
}

#[test]
fn memory_that_is_on_its_way_back_is_not_refused() {
    let (_alone, device) = (alone(), cpu(100 * MIB));
    let model = outer_product(&device);
    let ways: [&(dyn Fn(Session) + Sync); 4] =
        [&drop, &|mut session| session.trim().unwrap(), &|_session| device.trim(), &|_session| {
            drop(device.pool().alloc(45 * MIB).unwrap())
        }];
    for give_up in ways {
        repeat_until_overlapped(|| {
            let mut session = model.session().unwrap();
            run_square(&mut session, 60 * MIB).unwrap();
            allocates_during(&device, 45 * MIB, || give_up(session), || in_use(&device) < 60 * MIB)
        });
    }
    repeat_until_overlapped(|| {
        drop(SharedTensor::from_slice(&device, &vec![1u8; 60 * MIB], &[60 * MIB]).unwrap());
        let has_begun = AtomicBool::new(false);
        let trim = || {
            has_begun.store(true, SeqCst);
            device.pool().trim();
        };
        allocates_during(&device, 45 * MIB, trim, || has_begun.load(SeqCst))
    });
}

#[test]
fn the_weights_of_a_model_that_is_being_dropped_are_not_refused() {
    let (_alone, bytes, device) = (alone(), language_model(), cpu(12 * MIB));
    repeat_until_overlapped(|| {
        let session = Model::from_bytes(bytes.clone(), &device).unwrap().session().unwrap();
        let loaded = in_use(&device);
        allocates_during(&device, 11 * MIB, || drop(session), || in_use(&device) < loaded)
    });
}

#[test]
fn eager_operations_share_memory_that_only_one_fits() {
    let (_alone, device, length) = (alone(), cpu(8 * MIB), 3 * MIB / 4);
    let x = SharedTensor::from_slice(&device, &vec![2.0f32; length], &[length]).unwrap();
    let norm = || floats(&ops::blas::nrm2(&device, &x).unwrap());
    assert_close(&norm(), &[2.0 * (length as f32).sqrt()]);
    assert!(device.memory().peak_bytes > 6 * MIB, "it needs no arena");
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..20).for_each(|_| drop(norm()))))));
}
