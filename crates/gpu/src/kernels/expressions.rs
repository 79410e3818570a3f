//! Element types and their functions, as C. Arguments are plain names, so an expression may repeat them.

use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Scalar};

/// How the elements of a type lie in memory, in C.
pub struct Stored {
    /// The C type of a stored element.
    pub element: &'static str,
    /// The function from a stored element to its compute type. It is empty if none is needed.
    pub decode: &'static str,
    /// The function from the compute type to a stored element. It is empty if none is needed.
    pub encode: &'static str,
}

pub fn stored(dtype: DType) -> Stored {
    match dtype {
        DType::F16 => Stored { element: "u16", decode: "float_of_half", encode: "half_of_float" },
        DType::BF16 => Stored { element: "u16", decode: "float_of_bfloat", encode: "bfloat_of_float" },
        DType::Bool => Stored { element: "u8", decode: "!!", encode: "" },
        _ => Stored { element: compute_type(dtype), decode: "", encode: "" },
    }
}

/// The C type that `dtype` computes in.
pub fn compute_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F64 => "double",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::U8 | DType::Bool => "u8",
        DType::U16 => "u16",
        DType::U32 => "u32",
        DType::U64 => "u64",
        _ => "float",
    }
}

/// The unsigned type of the same size as `dtype`, for moving elements unchanged.
pub fn bits(dtype: DType) -> DType {
    [DType::U8, DType::U16, DType::U32, DType::U64][dtype.size().ilog2() as usize]
}

fn is_signed(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64)
}

pub fn constant(dtype: DType, value: Scalar) -> String {
    match compute_type(dtype) {
        "float" => format!("float_of_bits({:#x}u)", (value.as_f64() as f32).to_bits()),
        "double" => format!("double_of_bits({:#x}ul)", value.as_f64().to_bits()),
        whole => format!("(({whole}){:#x}ul)", value.as_i128() as u64),
    }
}

/// Wraps `expression` so that its value is rounded to one that `dtype` holds.
pub fn rounded(dtype: DType, expression: String) -> String {
    let Stored { decode, encode, .. } = stored(dtype);
    if encode.is_empty() {
        format!("({})({expression})", compute_type(dtype))
    } else {
        format!("{decode}({encode}({expression}))")
    }
}

pub fn cast(from: DType, to: DType, x: &str) -> String {
    match to {
        DType::Bool => format!("{x} != 0"),
        DType::U64 if from.is_float() => format!("saturate_u64({x})"),
        _ if from.is_float() && to.is_integer() => format!("saturate_i64({x})"),
        _ => format!("({}){x}", compute_type(to)),
    }
}

pub fn unary(op: Unary, dtype: DType, x: &str) -> String {
    let number = |value: f64| constant(dtype, value.into());
    let (zero, one, half) = (number(0.0), number(1.0), number(0.5));
    let sigmoid = |of: &str| format!("{one} / ({one} + exp(-{of}))");
    match op {
        Unary::Not if dtype == DType::Bool => format!("!{x}"),
        Unary::Not => format!("~{x}"),
        Unary::Neg if dtype.is_float() => format!("-{x}"),
        Unary::Neg => format!("0 - (u64){x}"),
        Unary::Abs if dtype.is_float() => format!("fabs({x})"),
        Unary::Abs => format!("{x} < 0 ? 0 - (u64){x} : (u64){x}"),
        Unary::Sign => format!("{x} > 0 ? {one} : {x} < 0 ? -{one} : {x}"),
        Unary::Sqrt if compute_type(dtype) == "float" => format!("exact_root({x})"),
        Unary::Round => format!("rint({x})"),
        Unary::Sigmoid => sigmoid(x),
        Unary::Silu => format!("{x} * ({})", sigmoid(x)),
        Unary::Softplus => format!("fmax({x}, {zero}) + log1p(exp(-fabs({x})))"),
        Unary::Gelu => format!("{half} * {x} * ({one} + erf({x} * {}))", number(std::f64::consts::FRAC_1_SQRT_2)),
        Unary::GeluTanh => {
            let slope = number((8.0 / std::f64::consts::PI).sqrt());
            format!("{x} * ({})", sigmoid(&format!("({slope} * ({x} + {} * {x} * {x} * {x}))", number(0.044_715))))
        }
        Unary::HardSwish => format!("{x} * fmin(fmax({x} / {} + {half}, {zero}), {one})", number(6.0)),
        // The others have C's names.
        _ => format!("{op:?}({x})").to_lowercase(),
    }
}

pub fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    // Unsigned arithmetic wraps, where signed overflow would be undefined.
    let wrapping =
        |sign: &str| if dtype.is_float() { format!("{a} {sign} {b}") } else { format!("(u64){a} {sign} (u64){b}") };
    let is_minus_one = if is_signed(dtype) { format!("{b} == -1") } else { "0".into() };
    let rest = if dtype.is_float() {
        format!("fmod({a}, {b})")
    } else {
        format!("({b} == 0 || {is_minus_one} ? 0 : {a} % {b})")
    };
    let widened = if is_signed(dtype) { "i64" } else { "u64" };
    match op {
        Binary::Add => wrapping("+"),
        Binary::Sub => wrapping("-"),
        Binary::Mul => wrapping("*"),
        Binary::Div if compute_type(dtype) == "float" => format!("exact_quotient({a}, {b})"),
        Binary::Div if dtype.is_float() => format!("{a} / {b}"),
        Binary::Div => format!("{b} == 0 ? 0 : {is_minus_one} ? 0 - (u64){a} : (u64)({a} / {b})"),
        Binary::Rem => rest,
        Binary::Mod => format!("{rest} != 0 && ({rest} < 0) != ({b} < 0) ? {rest} + {b} : {rest}"),
        Binary::Pow if dtype.is_float() => format!("pow({a}, {b})"),
        Binary::Pow => format!("{b} < 0 && {a} != 1 && {a} != -1 ? 0 : whole_power((u64){a}, (u64){b})"),
        Binary::Min => format!("{a} < {b} || {a} != {a} ? {a} : {b}"),
        Binary::Max => format!("max_or_nan({a}, {b})"),
        Binary::LogAddExp => format!("fmax({a}, {b}) + log1p(exp({a} == {b} ? 0 : -fabs({a} - {b})))"),
        Binary::And => format!("{a} & {b}"),
        Binary::Or => format!("{a} | {b}"),
        Binary::Xor => format!("{a} ^ {b}"),
        Binary::ShiftLeft => format!("(u64){b} < 64 ? (u64){a} << {b} : 0"),
        Binary::ShiftRight => format!("(u64){b} < 64 ? ({widened}){a} >> {b} : ({widened}){a} >> 63 >> 1"),
        Binary::Equal => format!("{a} == {b}"),
        Binary::Less => format!("{a} < {b}"),
        Binary::LessOrEqual => format!("{a} <= {b}"),
    }
}
