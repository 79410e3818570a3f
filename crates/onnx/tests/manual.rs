//! Checks `docs/operators.md` against the operator registry, and rewrites it if `TENSTOW_UPDATE_DOCS` is set.

use std::collections::HashSet;

use tenstow_onnx::operators;

/// The newest version of ONNX that the operators follow.
const NEWEST_OPSET: i64 = 29;

const INTRODUCTION: &str = "\
# Operators

This page is generated from the code, by `TENSTOW_UPDATE_DOCS=1 cargo test -p tenstow-onnx manual`.

Each operator has the meaning of the model's opset. A model that needs any other operator is refused, with a list of
them all. Elements may be `bool`, integers of 8 to 64 bits, `float16`, `bfloat16`, `float32` or `float64`;
complex numbers and floats of under 8 bits are refused. Integers of 2 and 4 bits, and floats of 8 other than `float8e8m0`, may be
weights and results of nodes, but not inputs or outputs of the model or of a loop.

- **Opsets 1 to 6** are rewritten as later ones as the model loads. `Dropout` and `BatchNormalization` train there only if `is_test`
  is given as 0.
- **Models that ONNX Runtime has optimised** run, unless they were saved in its `com.microsoft.nchwc` layout, which is for one
  kind of processor; `ORT_ENABLE_EXTENDED` leaves that out. Its `.ort` files are refused.
- **Devices.** \"All\" is the CPU, OpenCL and CUDA. In a model on a GPU, the core of a \"CPU\" operator runs on the host, and
  `tenstow plan` lists it as a fallback.
- **Arguments that are data.** Shapes, axes, paddings, steps, scales and counts may be inputs or computed, and are
  read when the model runs. Their number may depend on data too, unless it decides a rank. Then it must follow from a slice's
  bounds, as in `t[i:i + 2]`, or from the rank that the graph declares for an output.
- **Quantised weights** of integers are multiplied and looked up as they are stored, when `DequantizeLinear` or `DequantizePacked` feeds
  a `MatMul`, `Gemm` or `Gather`. For a product, the scales must be one to the tensor, to a column, or to a block of a
  column. Otherwise each run makes the floats anew. Weights of up to 16,384 elements become floats as the model loads.
- **GGUF blocks** of `q4_0`, `q8_0`, `q8_1`, `q2_0` and `tq2_0` keep their size as weights. Other formats are held in 2, 4 or
  8 bits with plain scales, which takes up to 2.3 times their size; `q4_k` takes a third more.
- **Strings** can be labels, categories and constants, [within limits](classical-models.md#strings).
- **Random operators** draw anew on each run, and give the same numbers on every device. A `seed` fixes the sequence of
  draws from the loading of the model; it is not ONNX Runtime's sequence.
";

const NOT_SUPPORTED: &str = "
Not supported: `ImageDecoder`, `RegexFullMatch`, `StringConcat`, `StringNormalizer`,
`StringSplit`, and from `ai.onnx.ml` `CastMap` and `DictVectorizer`.
";

fn table(domain: &str, newest: i64) -> String {
    let mut operators: Vec<_> = operators().filter(|operator| operator.domain == domain).collect();
    operators.sort_by_key(|operator| operator.name);
    let rows = operators.into_iter().map(|operator| {
        let versions =
            if operator.since == newest { newest.to_string() } else { format!("{} to {newest}", operator.since) };
        let devices = if operator.is_on_host { "CPU" } else { "All" };
        format!("| {} | {versions} | {devices} | {} |\n", operator.name, operator.limits)
    });
    format!("| Operator | Opsets | Devices | Limits |\n|---|---|---|---|\n{}", rows.collect::<String>())
}

#[test]
fn the_manual_is_current() {
    let (standard, microsoft) = (table("", NEWEST_OPSET), table("com.microsoft", 1));
    let others = format!("## com.microsoft\n\n{microsoft}\n## ai.onnx.ml\n\n{}", table("ai.onnx.ml", 5));
    let page = format!("{INTRODUCTION}\n## ai.onnx\n\n{standard}{NOT_SUPPORTED}\n{others}");
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    if std::env::var_os("TENSTOW_UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == page;
    assert!(is_current, "docs/operators.md is out of date; run this test with TENSTOW_UPDATE_DOCS=1");
}

#[test]
fn no_operator_is_listed_twice() {
    let distinct: HashSet<_> = operators().map(|operator| (operator.domain, operator.name)).collect();
    assert_eq!(operators().count(), distinct.len());
}
