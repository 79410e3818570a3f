//! Explains why a file is not an ONNX model, by its magic number or by where it breaks off.

use tenstow_core::{Error, error};

/// The error for a file that failed to parse with `cause`. It names the file's real format if that is a known one.
pub(super) fn diagnose(bytes: &[u8], cause: &str) -> Error {
    let text = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    let kind = match bytes {
        [] => "an empty file",
        _ if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer; run `git lfs pull` to fetch the model",
        _ if text.starts_with(b"<") && holds(&text, b"ir_version") => {
            "ONNX as text; convert it with onnx.load and onnx.save"
        }
        _ if text.starts_with(b"<") && holds(&text, b"<net ") => "an OpenVINO model",
        _ if text.starts_with(b"<") => "an HTML or XML page, as a failed download leaves",
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "an ORT-format file, which only ONNX Runtime reads; use the .onnx file that it was converted from"
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a PyTorch checkpoint, a Keras model or an .npz file",
        [0x1f, 0x8b, ..] => "a gzip archive; unpack it first",
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', ..] => {
            "a compressed archive; unpack it first"
        }
        _ if bytes.get(257..262) == Some(b"ustar") => "a tar archive; unpack it first",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file, such as a Keras model",
        [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => "an ExecuTorch program",
        [b'f', b't', b'r', b't', ..] | [b'p', b't', b'r', b't', ..] => "a TensorRT engine",
        [b'R', b'T', b'E', b'N', ..] => "an RTen model",
        [b'l', b'm', b'g', b'g', ..] => "a GGML file",
        _ if text.starts_with(b"7767517") => "an ncnn model",
        _ if text.starts_with(b"ir_version") => "ONNX as text; convert it with onnx.load and onnx.save",
        [0x80, 2..=5, ..] => "a Python pickle, such as a PyTorch checkpoint",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds weights but no graph",
        _ if text.starts_with(b"{") => "JSON, such as a model's configuration",
        // The first node of a graph names itself and then its operator.
        [0x0a, ..] if holds(bytes, b"\x12\x0bPlaceholder") || holds(bytes, b"\x12\x05Const") => {
            "a TensorFlow graph; convert it with tf2onnx"
        }
        // After its schema's version come a graph's metadata and its list of operators.
        [0x08, 1, 0x12, ..] if holds(bytes, b"\x12\x05dtype") || holds(bytes, b"\x22\x05serve") => {
            "a TensorFlow SavedModel; convert it with tf2onnx"
        }
        // A model starts with its IR version.
        [0x08, ..] => {
            return match declared_length(bytes).filter(|&length| length > bytes.len() as u64) {
                Some(length) => error!(
                    InvalidModel,
                    "the file is truncated: expected at least {length} bytes, but it has {}",
                    bytes.len()
                ),
                None => error!(InvalidModel, "the ONNX file is truncated or damaged: {cause}"),
            };
        }
        _ => &format!("something else, which starts with \"{}\"", bytes[..bytes.len().min(16)].escape_ascii()),
    };
    error!(InvalidModel, "expected an ONNX model, but this is {kind}")
}

/// Whether `part` lies near the start of `bytes`.
fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).take(4096).any(|window| window == part)
}

/// The least length that the file must have, going by the length prefixes of the model's top-level fields.
fn declared_length(bytes: &[u8]) -> Option<u64> {
    let mut rest = bytes;
    while !rest.is_empty() {
        let key = prost::decode_length_delimiter(&mut rest).ok()?;
        let value = prost::decode_length_delimiter(&mut rest).ok()?;
        match (key & 7, rest.get(value..)) {
            (0, _) => {}
            (2, Some(after)) => rest = after,
            (2, None) => return ((bytes.len() - rest.len()) as u64).checked_add(value as u64),
            _ => return None,
        }
    }
    Some(bytes.len() as u64)
}
