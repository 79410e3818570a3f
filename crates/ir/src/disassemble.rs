//! The disassembler, which lists bytecode as text for people to read.

use std::collections::HashSet;
use std::fmt;

use tenstow_core::primitive::{Activation, Masking, Primitive};
use tenstow_core::{Packing, text};

use crate::Expr;
use crate::bytecode::{Axis, Executable, Instruction, InstructionId, PlaceId, ReturnValue};
use crate::dim::SymbolId;
use crate::expr::Entry;

/// A primitive's name with what has been fused into it, such as `matmul+bias+gelu`.
pub fn summary(primitive: &Primitive) -> String {
    let mut parts = vec![primitive.name().to_owned()];
    if let Some(epilogue) = primitive.epilogue() {
        parts.extend(epilogue.bias.then(|| "bias".into()));
        parts.extend(epilogue.residual.then(|| "residual".into()));
        parts.extend(epilogue.activation.map(|activation| match activation {
            Activation::Clamp(0.0, f32::INFINITY) => "relu".into(),
            Activation::Clamp(..) => "clamp".into(),
            Activation::Unary(op) => format!("{op:?}").to_lowercase(),
        }));
    }
    parts.extend(primitive.output_quantization().map(|_| "quantize".into()));
    parts.extend(matches!(primitive, Primitive::Attention { allows_bf16: true, .. }).then(|| "bf16".into()));
    parts.join("+")
}

/// The settings of attention that differ from the plain kind's, each after a space.
fn attention_settings(softcap: f32, masking: &Masking) -> String {
    let Masking { before, after, flags, offsets, lengths, fill, replaces } = *masking;
    let settings = [
        (softcap > 0.0).then(|| format!("softcap {softcap}")),
        after.map(|after| if after == 0 { "causal".into() } else { format!("after {after}") }),
        before.map(|before| format!("before {before}")),
        flags.then(|| "flags".into()),
        offsets.then(|| "offsets".into()),
        lengths.then(|| "lengths".into()),
        (fill != f32::NEG_INFINITY).then(|| format!("{} {fill:e}", if replaces { "sets" } else { "adds" })),
    ];
    settings.into_iter().flatten().map(|setting| format!(" {setting}")).collect()
}

impl Executable {
    fn expression(&self, expression: Expr) -> String {
        match self.expressions[expression] {
            Entry::Fixed(value) => value.to_string(),
            Entry::Symbol(symbol) => format!("n{symbol}"),
            Entry::Apply(..) => format!("d{}", expression.index()),
        }
    }

    fn sizes(&self, expressions: &[Expr]) -> String {
        text::shape(expressions.iter().map(|&expression| self.expression(expression)))
    }

    fn instruction(&self, instruction: &Instruction) -> String {
        let place = |place: &PlaceId| format!("@{}:{}", place.device, place.scope);
        match instruction {
            Instruction::Check { zero, node, .. } => format!("check {} == 0  ; {node}", self.expression(*zero)),
            Instruction::LoadInput { to, input, place: at } => {
                format!("s{to} = load_input i{input} {}", place(at))
            }
            Instruction::DeviceCopy { from, to, route, node } => {
                format!("device_copy s{from} {} -> s{to} {}  ; {node}", place(&route.from), place(&route.to))
            }
            Instruction::LoadConst { to, weight, place: at } => {
                let weight = &self.weights[*weight];
                let packing = match weight.packing {
                    Packing::Strided => String::new(),
                    Packing::Panels { width, interleaved: true, .. } => format!(" in interleaved panels of {width}"),
                    Packing::Panels { width, .. } => format!(" in panels of {width}"),
                };
                format!(
                    "s{to} = load_const {}{}{packing} {}",
                    weight.dtype,
                    text::shape(&weight.layout.shape),
                    place(at)
                )
            }
            Instruction::AllocStorage { to, dtype, shape, place: at } => {
                format!("s{to} = alloc_storage {dtype}{} {}", self.sizes(shape), place(at))
            }
            Instruction::AllocTensor { to, storage, shape, strides, offset } => {
                let (shape, strides, offset) = (self.sizes(shape), self.sizes(strides), self.expression(*offset));
                format!("t{to} = alloc_tensor s{storage} {shape} strides {strides} offset {offset}")
            }
            Instruction::Launch { primitive, inputs, output, more_outputs, dims, node, .. } => {
                let detail = match primitive {
                    Primitive::Map(program) => format!(" {{{program}}}"),
                    Primitive::Reduce { op, .. } | Primitive::Cumulative { op, .. } => format!(" {op:?}"),
                    Primitive::Host(routine) => format!(" {routine:?}"),
                    Primitive::Attention { softcap, masking, .. } => {
                        let offset = dims.first().map(|&offset| format!(" offset {}", self.expression(offset)));
                        attention_settings(*softcap, masking) + &offset.unwrap_or_default()
                    }
                    _ if dims.is_empty() => String::new(),
                    _ => format!(" {}", self.sizes(dims)),
                };
                let tensor = |register| format!("t{register}");
                let inputs = text::list(inputs.iter().map(tensor));
                let outputs = text::list([output].into_iter().chain(more_outputs).map(tensor));
                format!("launch {}{detail} ({inputs}) -> {outputs}  ; {node}", summary(primitive))
            }
            Instruction::Kill(storage) => format!("kill s{storage}"),
            Instruction::Move { from, to } => format!("s{to} = move s{from}"),
            Instruction::Append { from, to, node, .. } => format!("append s{from} to s{to}  ; {node}"),
            Instruction::ReadDims { from, first_symbol } => format!("n{first_symbol}.. = read_dims s{from}"),
            Instruction::SetDims(values) => {
                let assignment =
                    |&(symbol, value): &(SymbolId, Expr)| format!("n{symbol} = {}", self.expression(value));
                format!("set_dims {}", text::list(values.iter().map(assignment)))
            }
            Instruction::If { condition, otherwise } => format!("if {} else L{otherwise}", self.expression(*condition)),
            Instruction::Goto(target) => format!("goto L{target}"),
            Instruction::EndRegion => "end_region".into(),
            Instruction::Ret(outputs) => {
                let output = |output: &ReturnValue| format!("s{} {}", output.storage, self.sizes(&output.sizes));
                format!("ret {}", text::list(outputs.iter().map(output)))
            }
        }
    }
}

impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (register, input) in self.inputs.iter().enumerate() {
            let axes = input.axes.iter().map(|axis| match axis {
                Axis::Fixed(size) => size.to_string(),
                Axis::Dynamic { symbol, .. } => format!("n{symbol}"),
            });
            writeln!(
                f,
                "i{register} = input {}{}  ; {}",
                input.dtype,
                text::shape(axes),
                text::printable(&input.name)
            )?;
        }
        for (index, &entry) in self.expressions.iter().enumerate() {
            if let Entry::Apply(function, a, b) = entry {
                writeln!(f, "d{index} = {function:?}({}, {})", self.expression(a), self.expression(b))?;
            }
        }
        let target = |instruction: &Instruction| match *instruction {
            Instruction::If { otherwise: target, .. } | Instruction::Goto(target) => Some(target),
            _ => None,
        };
        let targets: HashSet<InstructionId> = self.code.iter().filter_map(target).collect();
        for (index, instruction) in self.code.iter_enumerated() {
            if targets.contains(&index) {
                writeln!(f, "L{index}:")?;
            }
            writeln!(f, "{}", text::printable(&self.instruction(instruction)))?;
        }
        Ok(())
    }
}
