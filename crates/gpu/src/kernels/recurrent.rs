//! RNN, GRU and LSTM: one kernel, which is called again for each step.

use tenstow_core::primitive::{GateFunction, Recurrence, RecurrentCell, Unary};
use tenstow_core::{DType, Launch, Operand};

use super::call::KernelCall;
use super::expressions::{constant, unary};
use super::target::Target;

/// The hidden units of a work-group.
const UNITS: usize = 8;
/// The most sequences that use a weight once it is loaded.
const ROWS: usize = 4;

/// Adds an operand as the buffer `name`, with `name_at(indices..)` for the position of an element.
fn indexed(call: &mut KernelCall, name: &str, position: usize, operand: &Operand, written: bool) {
    call.typed_buffer(name, position, operand.dtype, written);
    call.int(format_args!("{name}_offset"), operand.layout.offset);
    let (mut indices, mut sum) = (Vec::new(), format!("p.{name}_offset"));
    for (axis, &stride) in operand.layout.strides.iter().enumerate() {
        call.int(format_args!("{name}_stride{axis}"), stride);
        indices.push(format!("index{axis}"));
        sum += &format!(" + (index{axis}) * p.{name}_stride{axis}");
    }
    call.define(format_args!("{name}_at({})", indices.join(", ")), format_args!("({sum})"));
}

/// Adds the activations as `function0` and so on, and `clipped`.
fn functions(call: &mut KernelCall, recurrence: &Recurrence) {
    let number = |value: f32| constant(DType::F32, f64::from(value).into());
    call.include(
        "FUNCTION float between(float x, float low, float high) { return x < low ? low : x > high ? high : x; }\n",
    );
    call.define("clipped(x)", format_args!("between(x, {}, {})", number(-recurrence.clip), number(recurrence.clip)));
    for (index, &function) in recurrence.functions.iter().enumerate() {
        let result = match function {
            GateFunction::Sigmoid => unary(Unary::Sigmoid, DType::F32, "x"),
            GateFunction::Tanh => unary(Unary::Tanh, DType::F32, "x"),
            GateFunction::Relu => "x < 0.0f ? 0.0f : x".into(),
            GateFunction::HardSigmoid { slope, offset } => {
                format!("between(x * {} + {}, 0.0f, 1.0f)", number(slope), number(offset))
            }
        };
        call.include(&format!("FUNCTION float function{index}(float x) {{ return {result}; }}\n"));
    }
}

pub fn recurrent(target: Target, recurrence: &Recurrence, launch: Launch<'_>) -> KernelCall {
    let (mut call, cell) = (KernelCall::new(include_str!("source/recurrent.cl")), recurrence.cell);
    let [steps, directions, batch, hidden] = [0, 1, 2, 3].map(|axis| launch.output().layout.shape[axis]);
    let optional = recurrence.inputs();
    let required = ["projected", "weights", "first_hidden", "first_cell"].into_iter().zip(0..2 + cell.states());
    let others = [Some("vectors").zip(optional.vectors), Some("lengths").zip(optional.lengths)];
    for (name, position) in required.chain(others.into_iter().flatten()) {
        indexed(&mut call, name, position, &launch.inputs[position], false);
    }
    for (index, (name, output)) in ["out", "last_hidden", "last_cell"].into_iter().zip(launch.outputs).enumerate() {
        indexed(&mut call, name, launch.inputs.len() + index, output, true);
    }
    call.scratch("planes", "float", 2 * cell.rounds() * directions * batch * hidden * size_of::<f32>());
    functions(&mut call, recurrence);

    let rows = if batch == 1 { 1 } else { ROWS };
    let is_coupled = matches!(cell, RecurrentCell::Lstm { coupled: true, .. });
    call.defines(["GATES", "ROUNDS", "ROWS", "UNITS"], [cell.gates(), cell.rounds(), rows, UNITS]);
    call.define("IS_COUPLED", u8::from(is_coupled));
    let backwards = recurrence.backwards.iter().rev().fold(0, |bits, &flag| 2 * bits + usize::from(flag));
    call.ints(["steps", "directions", "batch", "hidden", "backwards"], [steps, directions, batch, hidden, backwards]);
    call.rounds = Some(1 + steps * cell.rounds());
    call.work_groups(directions * batch.div_ceil(rows) * hidden.div_ceil(UNITS), target.usual_work_group())
}
