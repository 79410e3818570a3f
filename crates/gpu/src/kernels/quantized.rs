//! Reads and writes quantised bytes as the floats that they stand for.

use tenstow_core::DType;
use tenstow_core::primitive::{Quantization, byte_range};

use super::call::KernelCall;

/// Adds the scale and the zero point as arguments, so that layers which differ only in those share a kernel.
fn parameters(call: &mut KernelCall, name: &str, Quantization { scale, zero }: Quantization) {
    call.int(format_args!("{name}_scale_bits"), scale.to_bits());
    call.int(format_args!("{name}_zero"), zero);
    call.define(format_args!("{name}_scale"), format_args!("float_of_bits((u32)p.{name}_scale_bits)"));
}

/// Adds `quantized(x)`, which is the byte of `dtype` for a float of the output.
pub fn quantized(call: &mut KernelCall, dtype: DType, quantization: Quantization) {
    let [low, high] = byte_range(dtype).expect("a quantised output is bytes");
    parameters(call, "out", quantization);
    let shifted = "rint(exact_quotient(x, out_scale)) + (float)p.out_zero";
    call.define("quantized(x)", format_args!("(int)fmin(fmax({shifted}, {low}.0f), {high}.0f)"));
}

/// Adds the input at `position`, with `name_value(at)`, which is the float for one of its bytes.
pub fn dequantized(call: &mut KernelCall, name: &str, position: usize, (dtype, quantization): (DType, Quantization)) {
    call.typed_buffer(name, position, dtype, false);
    parameters(call, name, quantization);
    call.define(
        format_args!("{name}_value(at)"),
        format_args!("((float)((int){name}[at] - p.{name}_zero) * {name}_scale)"),
    );
}

/// Adds input 0 and the output, with the macros of [`KernelCall::pixels`] for `x` and `out`.
pub fn pixels(call: &mut KernelCall, output_position: usize, [from, to]: [(DType, Quantization); 2]) {
    dequantized(call, "x", 0, from);
    call.typed_buffer("out", output_position, to.0, true);
    quantized(call, to.0, to.1);
    call.defines(["x_spot(position)", "out_spot(position)"], ["(position)"; 2]);
    let lanes = [0, 1, 2, 3].map(|lane| format!("x_value((at) + (channel) + min({lane}, (count) - 1))")).join(", ");
    call.define("x_load(at, channel, count)", format_args!("make_float4({lanes})"));
    let store =
        |(lane, name)| format!("if ((count) > {lane}) out[(at) + (channel) + {lane}] = quantized((value).{name});");
    let stores: Vec<_> = (0..).zip(["x", "y", "z", "w"]).map(store).collect();
    call.define("out_store(at, channel, count, value)", format_args!("{{ {} }}", stores.join(" ")));
}
