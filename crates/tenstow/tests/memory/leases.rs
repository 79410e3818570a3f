//! Runs that wait for memory, start again or are cancelled, with their threads in a known order.

use std::thread::{Scope, scope};

use tenstow::{Device, ErrorKind, Input, Model, Outputs, Result, Session, SharedTensor};

use crate::common::{FLOAT, Onnx};
use crate::gates::Job;
use crate::{MIB, alone, floats, outer_product, run_square, serial_cpu};

const LIMIT: usize = 25 * MIB;
/// The arena of the run that is in the way. The limit has room for one large output beside it, but not for two.
const HELD: usize = 10 * MIB;
/// An arena that fits neither beside `HELD` nor beside a large output.
const LARGE_ARENA: usize = 18 * MIB;
/// The length of the input for which each output of [`two_regions`] takes 9 MiB.
const LENGTH: usize = 1536;

/// A model whose first region needs next to nothing, and whose last has two square outputs. `source` is the operator
/// that makes their row from the input.
fn two_regions(device: &Device, source: &str) -> Session {
    let nodes = format!(
        "row = {source}
        found = NonZero row
        count = Size found
        scale = Cast count to=1
        scaled = Mul row scale
        column = Transpose x
        product = Mul scaled column
        sum = Add scaled column"
    );
    let bytes = Onnx::default().input("x", FLOAT, &[1, -1]).nodes(&nodes).finish(&["product", "sum"]);
    Model::from_bytes(bytes, device).unwrap().session().unwrap()
}

fn inputs() -> [(&'static str, Input<'static>); 1] {
    [("x", Input::from_slice(&[2.0f32; LENGTH], &[1, LENGTH]))]
}

/// Runs [`two_regions`], and returns the first row of its first output. The outputs go before the lease does.
fn first_row(session: &mut Session) -> Result<Vec<f32>> {
    session.run_then(&inputs(), &[0, 1], &mut [], |outputs| Ok(floats(&outputs[0])[..LENGTH].to_vec()))
}

/// Starts a run that holds `HELD` bytes until it is finished.
fn holder<'scope>(scope: &'scope Scope<'scope, '_>, device: &Device) -> Job<'scope, ()> {
    let mut session = outer_product(device).session().unwrap();
    Job::holding(scope, move || drop(run_square(&mut session, HELD).unwrap()))
}

#[test]
fn a_run_that_starts_again_holds_nothing_meanwhile() {
    let (_alone, device) = (alone(), serial_cpu(LIMIT));
    let (mut restarting, mut large) = (two_regions(&device, "Neg x"), outer_product(&device).session().unwrap());
    let expected = first_row(&mut two_regions(&Device::cpu(), "Neg x")).unwrap();
    scope(|scope| {
        let holder = holder(scope, &device);
        let restarting = Job::holding(scope, || first_row(&mut restarting));
        let large = Job::waiting(scope, || run_square(&mut large, LARGE_ARENA));
        // The last region gets one of its outputs and not the other, so its run queues behind the large one.
        restarting.resume_until_waiting();
        assert!(device.memory().peak_bytes > HELD + 9 * MIB, "the run never held an output");
        holder.finish();
        large.finish().unwrap();
        assert_eq!(restarting.finish().unwrap(), expected);
    });
}

#[test]
fn a_run_that_starts_again_gives_up_the_copies_of_its_inputs() {
    let (_alone, device) = (alone(), Device::builder("opencl").memory_limit(LIMIT).open().unwrap());
    let nodes = "
        most = ReduceMax ballast
        found = NonZero most
        count = Size found
        scale = Cast count to=1
        scaled = Mul x scale
        column = Transpose x
        product = Mul scaled column";
    let model = Onnx::default().input("x", FLOAT, &[1, -1]).input("ballast", FLOAT, &[-1]).nodes(nodes);
    let mut restarting = Model::from_bytes(model.finish(&["product"]), &device).unwrap().session().unwrap();
    let mut large = outer_product(&device).session().unwrap();
    // The copy of these 8 MiB fits beside `HELD` or beside the output, but not beside both or beside `LARGE_ARENA`.
    let ballast = vec![1.0f32; 2 * MIB];
    let inputs = [inputs()[0], ("ballast", Input::from_slice(&ballast, &[2 * MIB]))];
    let mut run = || restarting.run_then(&inputs, &[0], &mut [], |_| Ok(()));
    // A thread that is building kernels can look as if it were waiting for memory, so they are built first.
    run().unwrap();
    run_square(&mut large, LARGE_ARENA).unwrap();
    scope(|scope| {
        let holder = holder(scope, &device);
        let restarting = Job::holding(scope, run);
        let large = Job::waiting(scope, || run_square(&mut large, LARGE_ARENA));
        restarting.resume_until_waiting();
        holder.finish();
        large.finish().unwrap();
        restarting.finish().unwrap();
    });
}

#[test]
fn a_run_that_fits_because_its_inputs_are_one_tensor_waits() {
    let (_alone, device) = (alone(), Device::builder("opencl").memory_limit(LIMIT).open().unwrap());
    let model = Onnx::default().input("a", FLOAT, &[-1]).input("b", FLOAT, &[-1]).nodes("sum = Add a b");
    let mut session = Model::from_bytes(model.finish(&["sum"]), &device).unwrap().session().unwrap();
    // The limit holds these 9 MiB twice, but not three times.
    let length = 9 * MIB / 4;
    let tensor = SharedTensor::from_slice(&device, &vec![1.0f32; length], &[length]).unwrap();
    let mut run = || session.run(&[("a", Input::from(&tensor)), ("b", Input::from(&tensor))]).map(drop);
    run().unwrap();
    scope(|scope| {
        let (holder, waiting) = (holder(scope, &device), Job::waiting(scope, run));
        holder.finish();
        waiting.finish().unwrap();
    });
}

#[test]
fn a_run_that_starts_again_counts_its_launches_once() {
    let (_alone, device) = (alone(), serial_cpu(LIMIT));
    let profile = |session: &mut Session| {
        let times = session.profile(&inputs(), &mut Outputs::default()).unwrap();
        (times.into_iter().map(|time| (time.node, time.operation, time.shape)).collect::<Vec<_>>(), session.usage())
    };
    let mut session = two_regions(&device, "Neg x");
    let expected = profile(&mut session);
    scope(|scope| {
        let holder = holder(scope, &device);
        let restarting = Job::waiting(scope, || profile(&mut session));
        assert!(restarting.launches() > 0, "the run waits before its first region");
        holder.finish();
        assert_eq!(restarting.finish(), expected);
    });
}

#[test]
fn a_seeded_model_of_several_regions_draws_the_same_numbers_under_contention() {
    let (_alone, device) = (alone(), serial_cpu(LIMIT));
    let [mut undisturbed, mut contended] = [(); 2].map(|()| two_regions(&device, "RandomUniformLike x seed=7"));
    let [first, second] = [(); 2].map(|()| first_row(&mut undisturbed).unwrap());
    assert!(first != second, "a repeated draw would go unnoticed");
    scope(|scope| {
        let holder = holder(scope, &device);
        let drawing = Job::waiting(scope, || first_row(&mut contended));
        holder.finish();
        assert!(drawing.finish().unwrap() == first);
    });
    assert!(first_row(&mut contended).unwrap() == second);
}

#[test]
fn cancelling_stops_a_run_that_waits_wherever_it_is_in_the_queue() {
    let (_alone, device) = (alone(), serial_cpu(LIMIT));
    let mut sessions = [(); 3].map(|()| outer_product(&device).session().unwrap());
    let expected = floats(&run_square(&mut sessions[0], MIB).unwrap());
    let handles = sessions.each_ref().map(Session::cancel_handle);
    scope(|scope| {
        let holder = holder(scope, &device);
        let [front, middle, back] =
            sessions.each_mut().map(|session| Job::waiting(scope, || run_square(session, LARGE_ARENA)));
        for (job, handle) in [(middle, &handles[1]), (front, &handles[0])] {
            handle.cancel();
            assert_eq!(job.finish().unwrap_err().kind(), ErrorKind::Cancelled);
        }
        assert_eq!((holder.launches(), back.launches()), (1, 0));
        holder.finish();
        assert_eq!(floats(&back.finish().unwrap()), expected);
    });
    for session in &mut sessions {
        assert_eq!(floats(&run_square(session, LARGE_ARENA).unwrap()), expected);
    }
}

#[test]
fn cancelling_stops_a_run_that_waits_to_start_again() {
    let (_alone, device) = (alone(), serial_cpu(LIMIT));
    let mut session = two_regions(&device, "Neg x");
    let (expected, handle) = (first_row(&mut session).unwrap(), session.cancel_handle());
    scope(|scope| {
        let _holder = holder(scope, &device);
        let restarting = Job::waiting(scope, || first_row(&mut session));
        assert!(restarting.launches() > 0, "the run waits before its first region");
        handle.cancel();
        assert_eq!(restarting.finish().unwrap_err().kind(), ErrorKind::Cancelled);
    });
    assert_eq!(first_row(&mut session).unwrap(), expected);
}

#[test]
fn a_run_waits_for_outputs_that_are_being_delivered() {
    let (_alone, device) = (alone(), serial_cpu(LIMIT));
    let (mut delivering, mut large) = (two_regions(&device, "Neg x"), outer_product(&device).session().unwrap());
    scope(|scope| {
        let deliver = |_outputs| Ok(tracing::trace_span!("deliver"));
        let delivering = Job::paused(
            scope,
            |name| name == "deliver",
            move || delivering.run_then(&inputs(), &[0, 1], &mut [], deliver),
        );
        let large = Job::waiting(scope, || run_square(&mut large, LARGE_ARENA));
        delivering.finish().unwrap();
        large.finish().unwrap();
    });
}
