//! The loop that feeds a decoder its own tokens.

use std::time::{Duration, Instant};

use tenstow::Decoder;
use tenstow_core::ensure;

use super::sampler::Sampler;
use super::tokenizer::Tokenizer;
use crate::report::Failure;

pub struct Generator<'a> {
    decoder: Decoder,
    tokenizer: &'a Tokenizer,
    sampler: Sampler,
    max_tokens: usize,
    /// The tokens that are in the decoder's KV cache.
    cached: Vec<u32>,
}

/// Why a reply ended.
#[derive(Clone, Copy)]
pub enum Stop {
    End,
    MaxTokens,
    Context,
}

pub struct Reply {
    pub text: String,
    pub stop: Stop,
    /// The reply's tokens, without the one that ends it.
    pub tokens: usize,
    /// The prompt's tokens that were in the KV cache already.
    pub reused: usize,
    /// Feeding the rest of the prompt.
    pub reading: Pace,
    /// Feeding the reply's own tokens, with sampling and printing.
    pub writing: Pace,
}

pub struct Pace {
    pub tokens: usize,
    time: Duration,
}

impl Pace {
    pub fn tokens_per_second(&self) -> Option<f64> {
        (self.tokens > 0).then(|| self.tokens as f64 / self.time.as_secs_f64())
    }
}

impl<'a> Generator<'a> {
    pub fn new(decoder: Decoder, tokenizer: &'a Tokenizer, sampler: Sampler, max_tokens: usize) -> Self {
        Self { decoder, tokenizer, sampler, max_tokens, cached: Vec::new() }
    }

    pub fn context(&self) -> usize {
        self.decoder.context()
    }

    /// Generates what follows `prompt`, and gives `show` each piece of its text. If `is_continuation`, the text joins on
    /// to the prompt's, so it keeps a space at its start.
    pub fn reply(
        &mut self,
        prompt: &[u32],
        is_continuation: bool,
        mut show: impl FnMut(&str) -> std::io::Result<()>,
    ) -> Result<Reply, Failure> {
        let context = self.context();
        check_prompt(prompt, context)?;
        // The last token is fed even if it is cached, since its logits are needed.
        let reused = self.cached.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.decoder.truncate(reused);
        self.cached.truncate(reused);

        let (start, unread) = (Instant::now(), &prompt[reused..]);
        let mut logits = tracing::info_span!("prompt").in_scope(|| self.decoder.feed(unread))?;
        self.cached.extend(unread);
        let reading = Pace { tokens: unread.len(), time: start.elapsed() };

        let mut stream = self.tokenizer.stream(if is_continuation { prompt } else { &[] })?;
        let (start, mut text, mut tokens) = (Instant::now(), String::new(), 0);
        let mut emit = |piece: String| {
            text += &piece;
            show(&piece)
        };
        let stop = loop {
            let token = self.sampler.pick(logits)?;
            if self.tokenizer.is_end(token) {
                break Stop::End;
            }
            emit(stream.push(token)?)?;
            tokens += 1;
            if tokens == self.max_tokens {
                break Stop::MaxTokens;
            }
            if self.cached.len() == context {
                break Stop::Context;
            }
            logits = self.decoder.feed(&[token])?;
            self.cached.push(token);
        };
        emit(stream.pending()?)?;
        let writing = Pace { tokens: self.cached.len() - prompt.len(), time: start.elapsed() };
        Ok(Reply { text, stop, tokens, reused, reading, writing })
    }
}

/// Refuses a prompt that a decoder with this context cannot take.
pub fn check_prompt(prompt: &[u32], context: usize) -> tenstow::Result<()> {
    let len = prompt.len();
    ensure!(len > 0, InvalidInput, "the prompt has no tokens");
    ensure!(len <= context, InvalidInput, "the prompt has {len} tokens, but the context holds {context}");
    Ok(())
}
