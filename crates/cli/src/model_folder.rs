//! A model's folder, as ONNX Runtime GenAI and Hugging Face lay it out.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::Value;
use tenstow_core::{Result, WithContext, error};

/// Where Hugging Face keeps a repository's ONNX files, apart from its tokenizer and configuration.
const SUBFOLDER: &str = "onnx";

/// `path` itself, or the one model in it if it is a folder.
pub fn model_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    let config = ModelFolder(path.into()).json("genai_config.json")?;
    let named = config["model"]["decoder"]["filename"].as_str().map(|name| path.join(name));
    if let Some(file) = named.filter(|file| file.is_file()) {
        return Ok(file);
    }
    let mut files = models_in(path)?;
    if path.join(SUBFOLDER).is_dir() {
        files.extend(models_in(&path.join(SUBFOLDER))?);
    }
    files.sort();
    match files.len() {
        0 => Err(error!(Io, "{} is a folder with no .onnx or .stow file", path.display())),
        1 => Ok(files.remove(0)),
        _ => Err(error!(InvalidInput, "{} holds several models; name one of them:", path.display())
            .with_lines(files.iter().map(|file| file.to_string_lossy()))),
    }
}

fn models_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = io::Result::context(paths, || folder.display())?;
    // An archive from macOS has a hidden `._model.onnx` beside each file.
    let is_hidden = |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    paths.retain(|path| path.extension().is_some_and(|end| end == "onnx" || end == "stow") && !is_hidden(path));
    Ok(paths)
}

/// The folder that holds a model's tokenizer and configuration.
pub(crate) struct ModelFolder(PathBuf);

impl ModelFolder {
    /// The folder of the model `file`: the one that it lies in, or the one above a Hugging Face `onnx` folder.
    #[cfg(feature = "generate")]
    pub fn of(file: &Path) -> Self {
        // Links are not followed, since those of Hugging Face's cache lead out of the folder.
        let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
        let own = file.parent().unwrap_or(&file);
        let above = own.parent().filter(|_| own.ends_with(SUBFOLDER) && !own.join("tokenizer.json").exists());
        Self(above.unwrap_or(own).into())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// The text of the file `name` without a byte order mark, if there is such a file.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let path = self.path(name);
        match fs::read_to_string(&path) {
            Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))),
            // A link that leads nowhere is a download that broke off, not a file that the model lacks.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            Err(cause) => Err(error!(Io, "cannot read {}: {cause}", path.display())),
        }
    }

    /// The contents of the JSON file `name`, or null if there is no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        let Some(text) = self.text(name)? else { return Ok(Value::Null) };
        serde_json::from_str(&without_non_finite_numbers(&text))
            .map_err(|cause| error!(InvalidModel, "{} is not valid JSON: {cause}", self.path(name).display()))
    }
}

/// `json` with null for each `Infinity` and `NaN`, which Python writes into configurations although JSON has neither.
fn without_non_finite_numbers(json: &str) -> String {
    let (mut result, mut is_quoted) = (String::with_capacity(json.len()), false);
    for piece in json.split_inclusive('"') {
        match is_quoted {
            true => result += piece,
            false => result += &piece.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null"),
        }
        let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        is_quoted ^= backslashes % 2 == 0;
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_that_are_not_finite_become_null() {
        let (given, wanted) =
            (r#"["a\"NaN\\", NaN, "Infinity", -Infinity]"#, r#"["a\"NaN\\", null, "Infinity", null]"#);
        assert_eq!(without_non_finite_numbers(given), wanted);
    }
}
