//! What becomes of a product's sums: the epilogue, and where K is split, a second call that first adds up the parts.

use tenstow_core::primitive::{Activation, Binary, IntegerGemm, Primitive};
use tenstow_core::{DType, Result};

use super::product::Product;
use crate::kernels::call::KernelCall;
use crate::kernels::expressions::{binary, constant, unary};
use crate::kernels::quantized::{dequantized, quantized};

/// Adds the function `activate`.
pub fn activate(call: &mut KernelCall, activation: Activation) {
    let number = |value: f32| constant(DType::F32, f64::from(value).into());
    let body = match activation {
        Activation::Unary(op) => format!("return {};", unary(op, DType::F32, "x")),
        Activation::Clamp(low, high) => {
            let [raised, lowered] = [(Binary::Max, low), (Binary::Min, high)]
                .map(|(op, bound)| binary(op, DType::F32, "x", &number(bound)));
            format!("x = {raised}; return {lowered};")
        }
    };
    call.include(&format!("FUNCTION float activate(float x) {{ {body} }}\n"));
}

/// Adds the input at `position`, which broadcasts to `[groups, columns]`, with `name_of(group, column)`.
pub fn per_column(call: &mut KernelCall, name: &str, position: usize, product: &Product<'_>) -> Result<()> {
    let operand = &product.launch.inputs[position];
    let groups = product.launch.output().layout.shape.last().map_or(1, |channels| channels / product.columns);
    let view = operand.layout.broadcast_to(&[groups, product.columns])?;
    call.typed_buffer(name, position, operand.dtype, false);
    call.int(format_args!("{name}_offset"), view.offset);
    call.ints([&format!("{name}_stride"), &format!("{name}_step")], [view.strides[0], view.strides[1]]);
    let at = format!("p.{name}_offset + (group) * p.{name}_stride + (column) * p.{name}_step");
    call.define(format_args!("{name}_of(group, column)"), format_args!("{name}_get({at})"));
    Ok(())
}

/// Starts a call with the product's sizes and spaces, for K in `splits` parts.
fn sized(body: &'static str, product: &Product<'_>, splits: usize) -> KernelCall {
    let &Product { batch, rows, k_size, columns, .. } = product;
    let (mut call, total) = (KernelCall::new(body), if product.is_integer() { "int" } else { "float" });
    call.ints(["rows", "k_size", "columns", "splits"], [rows, k_size, columns, splits]);
    call.int("outputs", batch * rows * columns);
    call.space("batch", &mut product.batch_starts.clone());
    call.space("row", &mut product.row_starts.clone());
    call.define("Total", total);
    if splits > 1 {
        call.scratch("parts", total, 4 * splits * batch * rows * columns);
    }
    call
}

/// Adds the output and the epilogue's inputs, with `finish.cl`.
fn epilogue(call: &mut KernelCall, product: &Product<'_>) -> Result<()> {
    let Product { launch, epilogue, .. } = *product;
    call.typed_buffer("out", launch.inputs.len(), launch.output().dtype, true);
    if let Some(bias) = epilogue.bias_input() {
        call.buffer("bias", bias, "float", false);
        call.int("bias_offset", launch.inputs[bias].layout.offset);
    }
    match (epilogue.residual_input(), launch.primitive) {
        (Some(position), &Primitive::IntegerGemm(IntegerGemm { residual: Some(quantization), .. })) => {
            dequantized(call, "residual", position, (launch.inputs[position].dtype, quantization));
        }
        (Some(position), _) => {
            call.buffer("residual", position, "float", false);
            call.define("residual_value(at)", "residual[at]");
        }
        (None, _) => {}
    }
    match epilogue.activation {
        Some(activation) => activate(call, activation),
        None => call.define("activate(x)", "(x)"),
    }
    match launch.primitive.output_quantization() {
        Some(quantization) => quantized(call, launch.output().dtype, quantization),
        None => call.define("quantized(x)", "(x)"),
    }
    if let Primitive::IntegerGemm(settings) = launch.primitive {
        // The scales follow the two zero points.
        for (name, position) in
            ["scale", "second_scale"].into_iter().zip(epilogue.next_input() + 2..).take(settings.scales)
        {
            per_column(call, name, position, product)?;
        }
    }
    call.define("Element", if launch.output().dtype == DType::I32 { "int" } else { "float" });
    Ok(())
}

/// The calls of a product whose K is in `splits` parts. `complete` adds the factors to the call of `body`, which leaves
/// its sums in `parts` if it has that buffer, and otherwise finishes them.
pub fn calls(
    body: &'static str,
    product: &Product<'_>,
    splits: usize,
    complete: impl FnOnce(KernelCall) -> Result<KernelCall>,
) -> Result<Vec<KernelCall>> {
    let start = |body, finishes: bool| -> Result<KernelCall> {
        let mut call = sized(body, product, splits);
        if finishes {
            epilogue(&mut call, product)?;
        }
        call.include(include_str!("../source/finish.cl"));
        Ok(call)
    };
    let mut calls = vec![complete(start(body, splits == 1)?)?];
    if splits > 1 {
        let outputs = product.batch * product.rows * product.columns;
        calls.push(start(include_str!("../source/split_k.cl"), true)?.items(outputs));
    }
    Ok(calls)
}
