//! Text to tokens and back, by a folder's `tokenizer.json`.

use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;

use serde_json::Value;
use tenstow_core::{Result, WithContext, error};

use crate::model_folder::ModelFolder;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    end_tokens: Vec<u32>,
}

/// The special tokens that a folder's files name, such as `bos_token`, each with its text.
pub fn special_tokens(folder: &ModelFolder) -> Result<Vec<(String, String)>> {
    let mut tokens = Vec::new();
    for file in ["special_tokens_map.json", "tokenizer_config.json"] {
        for (name, value) in folder.json(file)?.as_object().into_iter().flatten() {
            if let Some(text) = value.as_str().or(value["content"].as_str()).filter(|_| name.ends_with("_token")) {
                tokens.push((name.clone(), text.to_owned()));
            }
        }
    }
    Ok(tokens)
}

impl Tokenizer {
    pub fn read(folder: &ModelFolder) -> Result<Self> {
        let path = folder.path("tokenizer.json");
        let json = folder.text("tokenizer.json")?.ok_or_else(|| error!(Io, "there is no {}", path.display()))?;
        let parse = || {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            // A file keeps these from training, and either would change the prompt.
            inner.with_padding(None).with_truncation(None)?;
            Ok(inner)
        };
        let inner = guarded(parse).context(|| format!("{} is not a valid tokenizer", path.display()))?;

        // Each file may list only some: often the end of a text is in one, and the end of a turn in another.
        let named = special_tokens(folder)?.into_iter().filter(|(name, _)| name == "eos_token");
        let mut end_tokens: Vec<_> = named.filter_map(|(_, text)| inner.token_to_id(&text)).collect();
        for file in ["genai_config.json", "generation_config.json", "config.json"] {
            let config = folder.json(file)?;
            for section in [&config, &config["model"], &config["text_config"]] {
                let ids = &section["eos_token_id"];
                let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
                end_tokens.extend(ids.iter().filter_map(Value::as_u64).filter_map(|id| u32::try_from(id).ok()));
            }
        }
        Ok(Self { inner, path, end_tokens })
    }

    /// Whether `token` ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    /// The tokens of a rendered chat template, which spells out its own special tokens.
    pub fn encode_chat(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode(text, false)?.get_ids().into())
    }

    /// The tokens of a text to continue, after the token with which the model expects a text to begin.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.encode(text, true)?;
        let (ids, is_added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let is_doubled = ids.len() > 1 && is_added[0] == 1 && ids[0] == ids[1];
        // The text goes on, so whatever the tokenizer adds to end it is left out.
        let end = is_added.iter().rposition(|&flag| flag == 0).map_or(ids.len(), |last| last + 1);
        Ok(ids[..end].iter().copied().skip(is_doubled.into()).collect())
    }

    /// A stream of the text that follows the tokens `before`.
    pub fn stream(&self, before: &[u32]) -> Result<TextStream<'_>> {
        Ok(TextStream { tokenizer: self, window: before.into(), known: before.len(), known_text: self.decode(before)? })
    }

    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<tokenizers::Encoding> {
        guarded(|| self.inner.encode_fast(text, add_special_tokens)).context(|| self.path.display())
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(tokens, true)).context(|| self.path.display())
    }
}

/// Calls `tokenizers`, which panics on some damaged files. Such a panic becomes an error, and prints nothing.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| Err("it is damaged".into())).map_err(|cause| error!(InvalidModel, "{cause}"))
}

/// Turns tokens into text as they come, in whole characters.
///
/// A token's text can depend on the one before, as a leading space does, so each is decoded after those last returned.
/// Unlike the stream of `tokenizers`, it can be finished, and it survives bytes that are not UTF-8.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    window: Vec<u32>,
    /// How many tokens at the start of the window have been returned already, and their text.
    known: usize,
    known_text: String,
}

impl TextStream<'_> {
    /// The text that `token` completes, which is empty in the middle of a character.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.pending()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        *self = self.tokenizer.stream(&self.window[self.known..])?;
        Ok(text)
    }

    /// The text that has not been returned, in which a broken character is U+FFFD.
    pub fn pending(&self) -> Result<String> {
        match self.tokenizer.decode(&self.window)?.strip_prefix(&self.known_text) {
            Some(text) => Ok(text.into()),
            // One stray byte spoils a whole run of byte tokens, the known ones too.
            None => self.tokenizer.decode(&self.window[self.known..]),
        }
    }
}
