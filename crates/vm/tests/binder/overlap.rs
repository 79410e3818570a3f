//! Launches that read and write one storage. They run only if no kernel's threads could race.

use tenstow_core::ErrorKind;
use tenstow_core::primitive::{Epilogue, Primitive};
use tenstow_ir::bytecode::{Instruction, StorageRegister};

use crate::assembler::{Assembler, Loaded, View, X, add, counting, dense, negate, view};

/// The register of the storage that the launches share.
const Y: StorageRegister = StorageRegister::from_raw_unchecked(1);

/// A program that copies its input to `Y`, does one launch, and returns `Y`.
fn updating(length: usize, primitive: Primitive, inputs: &[View], output: View) -> Loaded {
    let mut code = Assembler::new();
    assert_eq!(code.compute(Primitive::Copy, &[X], length), Y);
    code.launch(primitive, inputs, output);
    code.ret(Y, length)
}

/// Checks that a launch on eight elements is refused because of the input at position `culprit`.
#[track_caller]
fn assert_overlaps(primitive: Primitive, inputs: &[View], output: View, culprit: usize) {
    let name = primitive.name();
    let message = format!("{name}: an output of {name} overlaps its input {culprit}, which it may not overwrite");
    updating(8, primitive, inputs, output).assert_refused(8, ErrorKind::InvalidModel, &message);
}

fn matmul() -> Primitive {
    Primitive::MatMul(Epilogue::default(), Default::default())
}

/// The 2 by 2 matrix that starts at `offset`.
fn square(storage: StorageRegister, offset: usize) -> View {
    view(storage, &[2, 2], &[2, 1], offset)
}

#[test]
fn a_matmul_may_not_write_any_part_of_its_lhs_or_rhs() {
    for offset in [0, 3] {
        assert_overlaps(matmul(), &[square(Y, 0), square(X, 0)], square(Y, offset), 0);
        assert_overlaps(matmul(), &[square(X, 0), square(Y, 0)], square(Y, offset), 1);
    }
    let mut adjacent = updating(8, matmul(), &[square(Y, 0), square(Y, 0)], square(Y, 4));
    assert_eq!(adjacent.run(8).unwrap(), [1.0, 2.0, 3.0, 4.0, 7.0, 10.0, 15.0, 22.0]);
}

#[test]
fn a_matmul_may_write_its_residual_only_exactly_in_place() {
    let with_residual = || Primitive::MatMul(Epilogue { residual: true, ..Epilogue::default() }, Default::default());
    let inputs = [square(X, 0), square(X, 0), square(Y, 4)];
    let mut in_place = updating(8, with_residual(), &inputs, square(Y, 4));
    assert_eq!(in_place.run(8).unwrap(), [1.0, 2.0, 3.0, 4.0, 12.0, 16.0, 22.0, 30.0]);
    assert_overlaps(with_residual(), &inputs, square(Y, 2), 2);
}

#[test]
fn a_map_may_not_write_a_shifted_transposed_or_broadcast_view_of_its_input() {
    assert_overlaps(negate(), &[view(Y, &[4], &[1], 0)], view(Y, &[4], &[1], 1), 0);
    assert_overlaps(negate(), &[view(Y, &[4], &[1], 3)], view(Y, &[4], &[1], 0), 0);
    assert_overlaps(negate(), &[square(Y, 0)], view(Y, &[2, 2], &[1, 2], 0), 0);
    assert_overlaps(add(), &[square(Y, 0), view(Y, &[2, 2], &[1, 2], 0)], square(Y, 0), 1);
    assert_overlaps(add(), &[dense(Y, &[2, 4]), dense(Y, &[4])], dense(Y, &[2, 4]), 1);
}

#[test]
fn a_copy_may_not_write_its_input() {
    assert_overlaps(Primitive::Copy, &[dense(Y, &[8])], dense(Y, &[8]), 0);
    assert_overlaps(Primitive::Copy, &[view(Y, &[8], &[-1], 7)], dense(Y, &[8]), 0);
    // The elements 0, 2, 4 and 1, 4, 7 have only one in common.
    assert_overlaps(Primitive::Copy, &[view(Y, &[3], &[2], 0)], view(Y, &[3], &[3], 1), 0);
}

#[test]
fn overlap_is_found_in_a_storage_from_an_earlier_region() {
    let mut code = Assembler::new();
    let y = code.alloc(8);
    code.push(Instruction::EndRegion);
    code.launch(negate(), &[view(y, &[4], &[1], 0)], view(y, &[4], &[1], 1));
    code.ret(y, 8).assert_refused(8, ErrorKind::InvalidModel, "overlaps its input 0, which it may not overwrite");
}

#[test]
fn a_map_runs_exactly_in_place() {
    // The longer one is shared among the device's threads.
    for length in [8, 1 << 20] {
        let whole = dense(Y, &[length]);
        let mut program = updating(length, add(), &[whole.clone(), whole.clone()], whole);
        assert!(program.run(length).unwrap().into_iter().eq(counting(length).into_iter().map(|value| 2.0 * value)));
    }
    let columns = || view(Y, &[2, 2], &[1, 4], 1);
    let mut strided = updating(8, negate(), &[columns()], columns());
    assert_eq!(strided.run(8).unwrap(), [1.0, -2.0, -3.0, 4.0, 5.0, -6.0, -7.0, 8.0]);
}

#[test]
fn interleaved_slices_of_one_storage_do_not_overlap() {
    let mut even_to_odd = updating(8, negate(), &[view(Y, &[4], &[2], 0)], view(Y, &[4], &[2], 1));
    assert_eq!(even_to_odd.run(8).unwrap(), [1.0, -1.0, 3.0, -3.0, 5.0, -5.0, 7.0, -7.0]);

    // These are the left and the right half of a 2 by 4 matrix.
    let half = |offset| view(Y, &[2, 2], &[4, 1], offset);
    let mut copy = updating(8, Primitive::Copy, &[half(2)], half(0));
    assert_eq!(copy.run(8).unwrap(), [3.0, 4.0, 3.0, 4.0, 7.0, 8.0, 7.0, 8.0]);
    let mut product = updating(8, matmul(), &[half(0), half(0)], half(2));
    assert_eq!(product.run(8).unwrap(), [1.0, 2.0, 11.0, 14.0, 5.0, 6.0, 35.0, 46.0]);
}
