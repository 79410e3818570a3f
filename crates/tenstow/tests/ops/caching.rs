//! What a device keeps of the operations that it has compiled.

use std::cell::Cell;
use std::sync::Once;

use tenstow::{DType, Device, Result, SharedTensor, ops};
use tracing::{Subscriber, span};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::{check, device, known};

thread_local! {
    static COMPILED: Cell<usize> = const { Cell::new(0) };
}

/// Counts bindings, since an operation is bound once, after it has been compiled.
struct Counter;

impl<S: Subscriber> Layer<S> for Counter {
    fn on_new_span(&self, span: &span::Attributes<'_>, _: &span::Id, _: Context<'_, S>) {
        COMPILED.set(COMPILED.get() + usize::from(span.metadata().name() == "bind"));
    }
}

/// How many operations `work` compiles.
fn compilations(work: impl FnOnce() -> Result<()>) -> usize {
    static COUNT: Once = Once::new();
    COUNT.call_once(|| tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Counter)).unwrap());
    let before = COMPILED.get();
    work().unwrap();
    COMPILED.get() - before
}

#[test]
fn a_new_number_compiles_nothing() {
    let device = device();
    let x = known(&device, DType::F32, &[4]).tensor;
    assert_eq!(compilations(|| (0..9).try_for_each(|number| ops::mul(&device, &x, number).map(drop))), 1);
}

#[test]
fn a_new_offset_compiles_nothing() {
    let device = device();
    let (x, y) = (known(&device, DType::F32, &[40, 64]), known(&device, DType::F32, &[32, 32]));
    let mut results = Vec::new();
    // The first offset is the best aligned, so a kernel that came to rely on that would fail at the others.
    let compiled = compilations(|| {
        for [row, column] in [[0, 0], [0, 1], [8, 2], [3, 32], [1, 7]] {
            let part = || x.tensor.view().slice(0, row..row + 32, 1)?.slice(1, column..column + 32, 1);
            let difference = ops::sub(&device, part()?.slice(1, .., -1)?, &y.tensor);
            results.push((row, column, difference, ops::matmul(&device, part()?, part()?)));
        }
        Ok(())
    });
    assert_eq!(compiled, 2);
    for (row, column, difference, product) in results {
        let part = |i: usize, j: usize| x.at(&[row + i, column + j]);
        check(&device, difference, &[32, 32], |at| part(at[0], 31 - at[1]) - y.at(at));
        check(&device, product, &[32, 32], |at| (0..32).map(|k| part(at[0], k) * part(k, at[1])).sum());
    }
}

#[test]
fn the_host_of_a_device_keeps_its_operations() {
    let device = device();
    let x = known(&device, DType::F32, &[4]).tensor;
    assert_eq!(compilations(|| (0..3).try_for_each(|_| ops::neg(&device.host().host(), &x).map(drop))), 1);
}

#[test]
fn most_operations_stay_when_a_few_too_many_take_turns() {
    let cpu = Device::cpu();
    let x = SharedTensor::from_slice(&cpu, &[1u8; 550], &[550]).unwrap();
    let round = || (0..550).try_for_each(|len| ops::not(&cpu, x.view().slice(0, ..len, 1)?).map(drop));
    assert_eq!(compilations(round), 550);
    let again = compilations(round);
    assert!((1..110).contains(&again), "{again} were compiled again");
}

#[test]
fn a_call_does_not_wait_for_another_on_its_device() {
    let device = device();
    let x = known(&device, DType::F32, &[4]);
    // The parts are asked for while the call is under way.
    let parts = std::iter::once_with(|| {
        let other = || check(&device, ops::neg(&device, &x.tensor), &[4], |at| -x.at(at));
        std::thread::scope(|scope| drop([scope.spawn(other), scope.spawn(other)]));
        other();
        &x.tensor
    });
    check(&device, ops::concat(&device, parts, 0), &[4], |at| x.at(at));
}

#[test]
fn compiled_operations_hold_no_memory() {
    let device = device();
    (1000..1004)
        .for_each(|count| drop(ops::dropout(&device, &known(&device, DType::F32, &[count]).tensor, 0.5, 1).unwrap()));
    assert_eq!(device.pool().stats().in_use_bytes, 0);
}

#[test]
fn concatenations_of_many_parts_do_not_pile_up() {
    let cpu = Device::cpu();
    let x = SharedTensor::from_slice(&cpu, &[1u8], &[1]).unwrap();
    let round = || (1000..1008).try_for_each(|count| ops::concat(&cpu, vec![&x; count], 0).map(drop));
    assert_eq!(compilations(round), 8);
    assert!(compilations(round) >= 4);
}
