//! The verifier accepts a small valid program, and refuses each way of breaking it with a message that says what is wrong.

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, ErrorKind, MAX_OPERANDS, Scope};
use tenstow_ir::bytecode::Instruction::{self, *};
use tenstow_ir::bytecode::{Axis, Executable, HostFallback, InputSpec, KvCacheSpec, OutputSpec};
use tenstow_ir::bytecode::{MAX_RANK, PlaceId, ReturnValue, Route, StorageRegister};
use tenstow_ir::expr::{Entry, Function};
use tenstow_ir::{Expr, verify};

/// The verifier does not look at weights, so these programs describe theirs as `()`.
type Program = Executable<()>;

const INPUT: StorageRegister = StorageRegister::from_raw_unchecked(0);
const WEIGHT: StorageRegister = StorageRegister::from_raw_unchecked(1);
const RESULT: StorageRegister = StorageRegister::from_raw_unchecked(2);
const SPARE: StorageRegister = StorageRegister::from_raw_unchecked(3);
const NO_REGISTER: StorageRegister = StorageRegister::from_raw_unchecked(4);

const ZERO: Expr = Expr::from_raw_unchecked(0);
const ONE: Expr = Expr::from_raw_unchecked(1);
const LENGTH: Expr = Expr::from_raw_unchecked(2);
const NO_EXPR: Expr = Expr::from_raw_unchecked(3);

/// The position of the first instruction after the loads of [`valid`].
const ENTRY: usize = 2;

fn place(device: usize) -> PlaceId {
    PlaceId::global(device.into())
}

fn alloc(to: StorageRegister, shape: &[Expr]) -> Instruction {
    AllocStorage { to, dtype: DType::F32, shape: shape.into(), place: place(0) }
}

fn operand(position: usize, storage: StorageRegister) -> Instruction {
    AllocTensor { to: position.into(), storage, shape: vec![LENGTH], strides: vec![ONE], offset: ZERO }
}

/// A launch on the operands at these positions, of which the first is its input and the others are its outputs.
fn launch(operands: &[usize], dims: &[Expr], blame: &[usize]) -> Instruction {
    Launch {
        primitive: Primitive::Copy,
        inputs: vec![operands[0].into()],
        output: operands[1].into(),
        more_outputs: operands[2..].iter().map(|&position| position.into()).collect(),
        dims: dims.into(),
        node: "node".into(),
        blame: blame.iter().map(|&input| input.into()).collect(),
    }
}

fn copy() -> Instruction {
    launch(&[0, 1], &[], &[0])
}

fn device_copy(from: StorageRegister, to: StorageRegister, target_device: usize) -> Instruction {
    DeviceCopy { from, to, route: Route { from: place(0), to: place(target_device) }, node: "node".into() }
}

fn append(from: StorageRegister, to: StorageRegister, expected: Expr) -> Instruction {
    Append { from, to, expected, node: "node".into() }
}

fn ret(storage: StorageRegister, size: Expr) -> Instruction {
    Ret(vec![ReturnValue { storage, sizes: vec![size], rank: ONE }])
}

fn dynamic(symbol: usize) -> Axis {
    Axis::Dynamic { symbol: symbol.into(), label: "length".into() }
}

/// A program that copies a vector. It has one weight, one spare register and one spare symbol.
fn valid() -> Program {
    let code = vec![
        LoadInput { to: INPUT, input: 0.into(), place: place(0) },
        LoadConst { to: WEIGHT, weight: 0.into(), place: place(0) },
        alloc(RESULT, &[LENGTH]),
        operand(0, INPUT),
        operand(1, RESULT),
        copy(),
        ret(RESULT, LENGTH),
    ];
    Executable {
        device_count: 1,
        host: 0.into(),
        inputs: vec![InputSpec { name: "x".into(), dtype: DType::F32, axes: vec![dynamic(0)] }].into(),
        frozen_inputs: Vec::new(),
        strings: Default::default(),
        outputs: vec![OutputSpec {
            name: "y".into(),
            dtype: DType::F32,
            shape: vec![None],
            labels: Vec::new(),
            encoding: None,
        }]
        .into(),
        kv_caches: Vec::new(),
        expressions: vec![Entry::Fixed(0), Entry::Fixed(1), Entry::Symbol(0.into())].into(),
        weights: vec![()].into(),
        code: code.into(),
        fallbacks: Vec::new(),
        storage_registers: 4,
        symbols: 2,
        metadata: Default::default(),
        variance: Default::default(),
        reads_exactly: true,
        data_sizes: Default::default(),
    }
}

fn changed(change: impl FnOnce(&mut Program)) -> Program {
    let mut program = valid();
    change(&mut program);
    program
}

/// The valid program with `code` just after its loads.
fn with(code: &[Instruction]) -> Program {
    changed(|program| drop(program.code.raw.splice(ENTRY..ENTRY, code.iter().cloned())))
}

#[track_caller]
fn assert_refused(program: Program, message: &str) {
    let error = verify(&program).unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::InvalidModel, message));
}

/// Checks that the last of these instructions is refused when they come just after the loads.
#[track_caller]
fn assert_last_refused(code: &[Instruction], message: &str) {
    assert_refused(with(code), &format!("instruction {}: {message}", ENTRY + code.len() - 1));
}

#[test]
fn a_valid_program_is_accepted_with_every_kind_of_instruction() {
    verify(&valid()).unwrap();
    let code = [
        Check { zero: ZERO, node: "node".into(), message: "{}".into(), values: vec![LENGTH] },
        operand(0, WEIGHT),
        alloc(SPARE, &[ONE; MAX_RANK]),
        operand(1, SPARE),
        copy(),
        device_copy(SPARE, RESULT, 0),
        EndRegion,
        ReadDims { from: SPARE, first_symbol: 1.into() },
        SetDims(vec![(1.into(), LENGTH)]),
        append(SPARE, RESULT, ONE),
        Move { from: SPARE, to: RESULT },
        Kill(RESULT),
        If { condition: LENGTH, otherwise: (ENTRY + 14).into() },
        Goto(ENTRY.into()),
    ];
    verify(&with(&code)).unwrap();
}

#[test]
fn the_tables_must_agree_with_each_other() {
    assert_refused(changed(|program| program.host = 1.into()), "there is no device 1");
    let fallback = HostFallback { node: "node".into(), device: 1.into(), reason: String::new() };
    assert_refused(changed(|program| program.fallbacks.push(fallback)), "there is no device 1");
    let deep = vec![Axis::Fixed(1); MAX_RANK + 1];
    assert_refused(changed(|program| program.inputs[0].axes = deep), "there is no rank 65");
    for symbols in [&[1][..], &[0, 0], &[1, 0], &[0, 1, 2]] {
        let program = changed(|program| program.inputs[0].axes = symbols.iter().copied().map(dynamic).collect());
        assert_refused(program, "the axes of its inputs are not its first symbols");
    }
    let with_entry = |entry| changed(|program| program.expressions.extend([entry]));
    assert_refused(with_entry(Entry::Symbol(2.into())), "there is no symbol 2");
    assert_refused(with_entry(Entry::Apply(Function::Add, ONE, NO_EXPR)), "there is no earlier expression 3");
    assert_refused(with_entry(Entry::Apply(Function::Add, NO_EXPR, ONE)), "there is no earlier expression 3");
}

#[test]
fn every_index_of_an_instruction_must_exist() {
    assert_last_refused(&[LoadInput { to: SPARE, input: 1.into(), place: place(0) }], "there is no input 1");
    assert_last_refused(&[LoadConst { to: SPARE, weight: 1.into(), place: place(0) }], "there is no weight 1");
    assert_last_refused(&[operand(0, INPUT), operand(1, SPARE), launch(&[0, 1], &[], &[1])], "there is no input 1");
    assert_last_refused(&[ReadDims { from: SPARE, first_symbol: 3.into() }], "there is no symbol 3");
    assert_last_refused(&[alloc(SPARE, &[ONE; MAX_RANK + 1])], "there is no rank 65");
    for instruction in [
        LoadInput { to: SPARE, input: 0.into(), place: place(1) },
        AllocStorage { to: SPARE, dtype: DType::F32, shape: Vec::new(), place: place(1) },
        device_copy(SPARE, RESULT, 1),
    ] {
        assert_last_refused(&[instruction], "there is no device 1");
    }
    for instruction in [
        LoadConst { to: NO_REGISTER, weight: 0.into(), place: place(0) },
        alloc(NO_REGISTER, &[]),
        operand(0, NO_REGISTER),
        device_copy(NO_REGISTER, SPARE, 0),
        Kill(NO_REGISTER),
        Move { from: SPARE, to: NO_REGISTER },
        append(NO_REGISTER, SPARE, ONE),
        ReadDims { from: NO_REGISTER, first_symbol: 1.into() },
        ret(NO_REGISTER, ONE),
    ] {
        assert_last_refused(&[instruction], "there is no register 4");
    }
    let view = |size, stride, offset| AllocTensor {
        to: 0.into(),
        storage: INPUT,
        shape: vec![size],
        strides: vec![stride],
        offset,
    };
    for instruction in [
        Check { zero: NO_EXPR, node: "node".into(), message: String::new(), values: Vec::new() },
        Check { zero: ZERO, node: "node".into(), message: "{}".into(), values: vec![NO_EXPR] },
        alloc(SPARE, &[NO_EXPR]),
        view(NO_EXPR, ONE, ZERO),
        view(ONE, NO_EXPR, ZERO),
        view(ONE, ONE, NO_EXPR),
        append(SPARE, RESULT, NO_EXPR),
        SetDims(vec![(1.into(), NO_EXPR)]),
        If { condition: NO_EXPR, otherwise: (ENTRY + 1).into() },
        ret(RESULT, NO_EXPR),
    ] {
        assert_last_refused(&[instruction], "there is no expression 3");
    }
    let code = [operand(0, INPUT), operand(1, SPARE), launch(&[0, 1], &[NO_EXPR], &[])];
    assert_last_refused(&code, "there is no expression 3");
}

#[test]
fn inputs_and_weights_are_loaded_first_and_never_changed() {
    assert_last_refused(
        &[EndRegion, LoadInput { to: SPARE, input: 0.into(), place: place(0) }],
        "loads must come first",
    );
    for loaded in [INPUT, WEIGHT] {
        for code in [
            &[LoadConst { to: loaded, weight: 0.into(), place: place(0) }][..],
            &[alloc(loaded, &[])],
            &[operand(0, SPARE), operand(1, loaded), copy()],
            &[operand(0, SPARE), operand(1, RESULT), operand(2, loaded), launch(&[0, 1, 2], &[], &[])],
            &[device_copy(SPARE, loaded, 0)],
            &[Kill(loaded)],
            &[Move { from: loaded, to: SPARE }],
            &[Move { from: SPARE, to: loaded }],
            &[append(SPARE, loaded, ONE)],
            &[ret(loaded, LENGTH)],
        ] {
            assert_last_refused(code, &format!("register {loaded} holds an input or a weight"));
        }
    }
}

#[test]
fn a_launch_comes_just_after_its_operands() {
    assert_last_refused(&[operand(0, INPUT), Kill(SPARE)], "it comes between a launch and its operands");
    let lacks_stride = AllocTensor { to: 0.into(), storage: INPUT, shape: vec![ONE], strides: vec![], offset: ZERO };
    let too_many: Vec<_> = (0..=MAX_OPERANDS).map(|position| operand(position, INPUT)).collect();
    for code in [&[operand(1, INPUT)][..], &[operand(0, INPUT), operand(0, SPARE)], &[lacks_stride], &too_many] {
        assert_last_refused(code, "it is not the next operand of a launch");
    }
    for code in [
        &[copy()][..],
        &[operand(0, INPUT), copy()],
        &[operand(0, INPUT), operand(1, SPARE), operand(2, SPARE), copy()],
        &[operand(0, SPARE), operand(1, RESULT), launch(&[1, 0], &[], &[])],
        &[operand(0, INPUT), operand(1, SPARE), alloc(SPARE, &[]), copy()],
    ] {
        assert_last_refused(code, "its operands do not come just before it");
    }
}

#[test]
fn a_storage_is_a_buffer_or_a_texture_of_floats() {
    let alloc_in =
        |dtype, scope| AllocStorage { to: SPARE, dtype, shape: vec![], place: PlaceId { scope, ..place(0) } };
    verify(&with(&[alloc_in(DType::F16, Scope::Texture)])).unwrap();
    for (dtype, scope) in
        [(DType::I32, Scope::Texture), (DType::F32, Scope::TextureWeight), (DType::F32, Scope::Pinned)]
    {
        assert_last_refused(&[alloc_in(dtype, scope)], &format!("a {dtype} storage cannot have the scope {scope}"));
    }
}

#[test]
fn instructions_between_regions_keep_to_what_is_theirs() {
    assert_last_refused(&[Move { from: SPARE, to: SPARE }], "its source is its target");
    assert_last_refused(&[append(SPARE, SPARE, ONE)], "its source is its target");
    for from in [INPUT, WEIGHT] {
        let message = "it reads sizes from a weight or from an input of dynamic shape";
        assert_last_refused(&[ReadDims { from, first_symbol: 1.into() }], message);
    }
    let mut of_fixed_input = with(&[ReadDims { from: INPUT, first_symbol: 1.into() }]);
    of_fixed_input.inputs[0].axes = vec![Axis::Fixed(1)];
    verify(&of_fixed_input).unwrap();
    for symbol in [0, 2] {
        assert_last_refused(&[SetDims(vec![(symbol.into(), ONE)])], "it sets a symbol that it may not");
    }
}

#[test]
fn control_stays_inside_the_program_and_ends_with_its_outputs() {
    assert_last_refused(&[If { condition: ONE, otherwise: ENTRY.into() }], "only a goto may jump backwards");
    let end = (valid().code.len() + 1).into();
    for jump in [Goto((ENTRY - 1).into()), Goto(end), If { condition: ONE, otherwise: end }] {
        assert_last_refused(&[jump], "it jumps out of the program");
    }
    assert_last_refused(&[Ret(Vec::new())], "it returns another number of outputs");
    assert_refused(changed(|program| program.code.extend([EndRegion])), "it does not end by returning");
    assert_refused(changed(|program| program.code.clear()), "it does not end by returning");
}

#[test]
fn a_kv_cache_grows_along_a_dynamic_axis_in_a_program_of_one_region() {
    let keeping = |program, input: usize, output: usize, axis| Program {
        kv_caches: vec![KvCacheSpec { input: input.into(), output: output.into(), axis }],
        ..program
    };
    verify(&keeping(valid(), 0, 0, 0)).unwrap();
    assert_refused(keeping(valid(), 1, 0, 0), "there is no input 1");
    assert_refused(keeping(valid(), 0, 1, 0), "there is no output 1");
    assert_refused(keeping(valid(), 0, 0, 1), "output 0 cannot be a cache");
    for program in [
        with(&[EndRegion]),
        with(&[Move { from: SPARE, to: RESULT }]),
        changed(|program| program.inputs[0].axes = vec![Axis::Fixed(4)]),
        changed(|program| program.outputs[0].dtype = DType::F16),
        changed(|program| program.code[0] = LoadConst { to: INPUT, weight: 0.into(), place: place(0) }),
    ] {
        assert_refused(keeping(program, 0, 0, 0), "output 0 cannot be a cache");
    }
}
