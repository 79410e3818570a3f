//! The binder on bytecode that no compiler wrote: lifetimes, branches, regions, bounds and checks.

mod assembler;
mod overlap;

use tenstow_core::ErrorKind::{InvalidInput, InvalidModel};
use tenstow_core::primitive::Primitive;
use tenstow_ir::bytecode::Instruction;
use tenstow_vm::Coverage;
use tenstow_vm::{ArenaAllocation, Plan};

use crate::assembler::{Assembler, X, add, counting, dense, negate, view};

/// The length of the large storages. Each is larger than any kernel's scratch, which is in the arena too.
const LENGTH: usize = 1 << 16;
const BYTES: usize = 4 * LENGTH;

/// The storages in a plan's arena, in the order in which their lives start.
fn temporaries(plan: &Plan) -> Vec<&ArenaAllocation> {
    let mut storages: Vec<_> = plan.allocations.iter().filter(|part| part.operation != "scratch").collect();
    storages.sort_by_key(|part| part.lifetime.first);
    storages
}

fn times(factor: f32, length: usize) -> Vec<f32> {
    counting(length).into_iter().map(|value| factor * value).collect()
}

#[test]
fn a_chain_of_temporaries_needs_room_for_only_two() {
    let mut code = Assembler::new();
    let mut latest = code.compute(negate(), &[X], LENGTH);
    for _ in 0..4 {
        let next = code.compute(add(), &[latest, latest], LENGTH);
        code.kill(std::mem::replace(&mut latest, next));
    }
    let mut program = code.ret(latest, LENGTH);
    let plan = program.plan(LENGTH).unwrap();
    assert_eq!((plan.arena_bytes / BYTES, plan.arena_floor_bytes / BYTES, plan.output_bytes), (2, 2, BYTES));
    let allocations = temporaries(&plan);
    let lifetimes: Vec<_> = allocations.iter().map(|part| part.lifetime.first..=part.lifetime.last).collect();
    assert_eq!(lifetimes, [0..=1, 1..=2, 2..=3, 3..=4]);
    assert!(allocations.windows(2).all(|pair| pair[0].offset.abs_diff(pair[1].offset) >= BYTES));
    assert_eq!(program.run(LENGTH).unwrap(), times(-16.0, LENGTH));
}

#[test]
fn a_storage_keeps_its_part_of_the_arena_until_it_is_killed() {
    let mut code = Assembler::new();
    let kept = code.compute(negate(), &[X], LENGTH);
    let doubled = code.compute(add(), &[X, X], LENGTH);
    let quadrupled = code.compute(add(), &[doubled, doubled], LENGTH);
    code.kill(doubled);
    let y = code.compute(add(), &[kept, quadrupled], LENGTH);
    code.kill(kept);
    code.kill(quadrupled);
    let mut program = code.ret(y, LENGTH);
    assert_eq!(program.plan(LENGTH).unwrap().arena_bytes / BYTES, 3);
    assert_eq!(program.run(LENGTH).unwrap(), times(3.0, LENGTH));
}

#[test]
fn a_branch_on_a_size_is_followed_at_bind_time() {
    let mut code = Assembler::new();
    let y = code.compute(Primitive::Copy, &[X], 4);
    let is_longer = code.length_minus(4);
    code.unless_zero(is_longer, |code| {
        // This reads beyond the short input, so binding it for that input would fail.
        let negated = code.compute(negate(), &[X], LENGTH);
        code.launch(Primitive::Copy, &[view(negated, &[4], &[1], 4)], dense(y, &[4]));
        code.kill(negated);
    });
    let mut program = code.ret(y, 4);
    let cases = [(4, 0, 1, [1.0, 2.0, 3.0, 4.0]), (LENGTH, 1, 3, [-5.0, -6.0, -7.0, -8.0])];
    // The second round finds both bindings among the session's recent ones.
    for (length, storages, launches, expected) in cases.into_iter().cycle().take(4) {
        let plan = program.plan(length).unwrap();
        assert_eq!((plan.coverage, temporaries(&plan).len()), (Coverage::Exact, storages));
        assert_eq!(program.run(length).unwrap(), expected);
        assert_eq!(program.launches(), launches);
    }
}

#[test]
fn a_storage_that_outlives_its_region_is_a_block_of_its_own() {
    let mut code = Assembler::new();
    let survivor = code.compute(negate(), &[X], LENGTH);
    code.push(Instruction::EndRegion);
    let temporary = code.compute(add(), &[survivor, survivor], LENGTH);
    let y = code.compute(add(), &[survivor, temporary], LENGTH);
    code.kill(survivor);
    code.kill(temporary);
    let mut program = code.ret(y, LENGTH);
    let plan = program.plan(LENGTH).unwrap();
    assert_eq!((plan.coverage, plan.arena_bytes / BYTES, temporaries(&plan).len()), (Coverage::Exact, 1, 1));
    assert_eq!(program.run(LENGTH).unwrap(), times(-3.0, LENGTH));
    program.device.trim();
    assert_eq!(program.device.pool().stats().in_use_bytes, 0);
}

#[test]
fn a_storage_from_an_earlier_region_can_be_returned() {
    let mut code = Assembler::new();
    let y = code.compute(negate(), &[X], 4);
    code.push(Instruction::EndRegion);
    let mut program = code.ret(y, 4);
    assert_eq!(program.run(4).unwrap(), times(-1.0, 4));
    assert_eq!(program.launches(), 1);
}

#[test]
fn a_storage_whose_register_is_given_another_is_refused() {
    let mut code = Assembler::new();
    let y = code.compute(negate(), &[X], 4);
    code.alloc_in(y, 4);
    code.ret(y, 4).assert_refused(4, InvalidModel, "a storage outlives its region, and cannot");
}

#[test]
fn a_view_must_lie_inside_its_storage() {
    let reading = |stride, offset| {
        let mut code = Assembler::new();
        let y = code.alloc(4);
        code.launch(Primitive::Copy, &[view(X, &[4], &[stride], offset)], dense(y, &[4]));
        code.ret(y, 4)
    };
    assert_eq!(reading(2, 1).run(8).unwrap(), [2.0, 4.0, 6.0, 8.0]);
    assert_eq!(reading(-1, 3).run(8).unwrap(), [4.0, 3.0, 2.0, 1.0]);
    for (stride, offset) in [(1, 5), (2, 2), (-1, 2), (0, 8), (1, usize::MAX), (isize::MAX, 0), (isize::MIN, 0)] {
        reading(stride, offset).assert_refused(8, InvalidModel, "a view lies outside storage 1");
    }

    let mut code = Assembler::new();
    let y = code.alloc(4);
    code.launch(Primitive::Copy, &[dense(X, &[5])], dense(y, &[5]));
    code.ret(y, 4).assert_refused(8, InvalidModel, "a view lies outside storage 0");
}

#[test]
fn a_storage_cannot_be_used_after_it_is_killed_or_moved() {
    let message = "storage 1 is used while it is not alive";
    for is_moved in [false, true] {
        let mut code = Assembler::new();
        let (gone, y) = (code.compute(negate(), &[X], 4), code.alloc(4));
        code.push(if is_moved { Instruction::Move { from: gone, to: y } } else { Instruction::Kill(gone) });
        code.launch(negate(), &[dense(gone, &[4])], dense(y, &[4]));
        code.ret(y, 4).assert_refused(4, InvalidModel, message);
    }

    let mut code = Assembler::new();
    let y = code.alloc(4);
    code.kill(y);
    code.push(Instruction::EndRegion);
    code.ret(y, 4).assert_refused(4, InvalidModel, message);
}

#[test]
fn an_output_must_be_its_whole_storage() {
    for length in [3, 5] {
        let mut code = Assembler::new();
        let y = code.compute(negate(), &[X], 4);
        code.ret(y, length).assert_refused(4, InvalidModel, "output 0 does not fit its storage");
    }
}

#[test]
fn a_negative_size_is_refused() {
    let mut code = Assembler::new();
    let y = code.compute(negate(), &[X], 4);
    code.alloc_in(y, -1);
    code.ret(y, 4).assert_refused(4, InvalidInput, "an axis would have size -1");
}

#[test]
fn a_failed_check_refuses_the_input_before_any_launch_and_leaves_the_session_working() {
    let mut code = Assembler::new();
    let y = code.compute(negate(), &[X], 4);
    let (zero, values) = (code.length_minus(4), vec![code.length_minus(0), code.fixed(4)]);
    code.push(Instruction::Check { zero, node: "guard".into(), message: "{} is not {}".into(), values });
    let mut program = code.ret(y, 4);
    for _ in 0..2 {
        program.assert_refused(6, InvalidInput, "guard: 6 is not 4");
        assert_eq!(program.run(4).unwrap(), times(-1.0, 4));
    }
}

#[test]
fn a_kv_cache_cannot_be_returned_with_a_shape_that_it_has_no_room_for() {
    let returning = |length| {
        let mut code = Assembler::new();
        code.declare_kv_cache();
        let present = code.alloc(2);
        code.ret(present, length).run_with_kv_cache(4)
    };
    assert_eq!(returning(2).unwrap(), 2);
    assert!(returning(5).unwrap_err().to_string().ends_with("output 0 does not fit its storage"));
}
