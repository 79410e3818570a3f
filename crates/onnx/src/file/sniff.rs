//! Explains why a file is not an ONNX model, by its magic number or by where it breaks off.

use tenstow_core::{Error, error};

/// The error for a file that failed to parse with `cause`. It names the file's real format if that is a known one.
pub(super) fn diagnose(bytes: &[u8], cause: &str) -> Error {
    let text = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    let kind = match bytes {
        [] => "an empty file",
        _ if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer; run `git lfs pull` to fetch the model",
        _ if text.starts_with(b"<") => "an HTML or XML page, as a failed download leaves",
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a PyTorch checkpoint or an .npz file",
        [0x80, 2..=5, ..] => "a Python pickle, such as a PyTorch checkpoint",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds weights but no graph",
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
