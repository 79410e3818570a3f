//! Runs a language model token by token, on KV caches that stay in place.
//!
//! [`interface`] says what the model takes, [`sizing`] how much of a prompt one run can take within the limits, and
//! [`branches`] when the KV caches go stale.

mod branches;
mod interface;
mod sizing;

use std::sync::Arc;

use tenstow_core::memory::Cancellation;
use tenstow_core::{ErrorKind, Result, SharedTensor, ensure, error};
use tenstow_ir::decoder::CacheType;

use self::branches::Branches;
use self::interface::{FilledInputs, Interface};
pub use self::sizing::{DecoderPlan, plan_decoder};
use crate::module::Module;
use crate::run::{RunOptions, Session};

/// One sequence of a language model.
pub struct Decoder {
    module: Arc<Module>,
    interface: Interface,
    session: Session,
    inputs: FilledInputs,
    outputs: Vec<SharedTensor>,
    /// The sequence. The KV caches hold some first part of it, which is all of it unless a feed has failed.
    tokens: Vec<u32>,
    branches: Branches,
    /// The branches with which the KV caches were computed.
    taken: Vec<bool>,
    context: usize,
    /// The most tokens in one run.
    piece: usize,
}

impl Decoder {
    /// Gets all the memory for `context` positions, or for as many as the model has if those are fewer.
    pub fn new(module: &Arc<Module>, context: usize) -> Result<Self> {
        let interface = Interface::of(module)?;
        let context = sizing::clamp(module, &interface, context)?;
        let piece = sizing::piece_or_refusal(module, &interface, context)?;
        let session = Session::for_decoder(module, &interface.request(module, context, piece)?)?;
        let outputs = module.executable().outputs.iter().map(|spec| SharedTensor::new(spec.dtype, &[0])).collect();
        let inputs = FilledInputs::new(module.executable(), &interface);
        let (branches, tokens, taken) = (Branches::of(module.executable(), &interface), Vec::new(), Vec::new());
        let mut decoder = Self {
            module: Arc::clone(module),
            interface,
            session,
            inputs,
            outputs,
            tokens,
            branches,
            taken,
            context,
            piece,
        };
        // Streaming a weight takes room in the arena, so an eviction by another user of the device could stop the decoder.
        module.residency.set_reserved(true);
        // A first token gets the memory of the logits.
        decoder.feed(&[0])?;
        decoder.truncate(0);
        Ok(decoder)
    }

    /// Appends `tokens` to the sequence, and returns the logits of the last. After an error the sequence is as it was.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        let (held, context, vocabulary) = (self.length(), self.context, self.interface.vocabulary);
        ensure!(!tokens.is_empty(), InvalidInput, "there are no tokens to feed");
        ensure!(
            tokens.len() <= context - held,
            InvalidInput,
            "the context is full: it holds {held} of {context} tokens, and has no room for {} more",
            tokens.len()
        );
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(error!(
                InvalidInput,
                "token {token} is out of range: the vocabulary has 0 to {}",
                vocabulary - 1
            ));
        }
        self.session.cancellation().clear();
        self.tokens.extend(tokens);
        let mut outcome = self.catch_up();
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OverLimit) {
            // A run that outgrows the arena takes its room from the decoder's weights.
            self.module.residency.set_reserved(false);
            outcome = self.catch_up();
            self.module.residency.set_reserved(true);
        }
        if let Err(error) = outcome.and_then(|()| self.logits().map(drop)) {
            self.truncate(held);
            return Err(error);
        }
        self.logits()
    }

    /// Runs the tokens that the KV caches lack, a piece at a time.
    fn catch_up(&mut self) -> Result<()> {
        let (program, length) = (self.module.executable(), self.tokens.len());
        let taken = self.branches.taken(program, &self.interface, length);
        if taken != self.taken {
            self.session.truncate_kv_caches(0);
            self.taken = taken;
        }
        while let past = self.session.kv_length()
            && past < length
        {
            let mut ends = (past..length).step_by(self.piece).map(|start| length.min(start + self.piece));
            let is_like_last =
                |&end: &usize| end == length || self.branches.taken(program, &self.interface, end) == self.taken;
            // A run must take the branches of the whole sequence: by a longer mask if it can, and else by more tokens.
            let mask_length = ends.find(is_like_last).expect("the last piece is like itself");
            let end = if self.branches.takes_padding { length.min(past + self.piece) } else { mask_length };
            self.inputs.fill(past, &self.tokens[past..end], mask_length);
            let (inputs, outputs) = (self.inputs.named(program), &mut self.outputs);
            self.session.run_unless_cancelled(inputs, outputs, |tensor| tensor, RunOptions::default(), |_| Ok(()))?;
            let cached = self.session.kv_length();
            ensure!(
                cached == mask_length,
                Unsupported,
                "the model is no decoder: it caches {cached} positions for {end} tokens"
            );
            self.session.truncate_kv_caches(end);
        }
        Ok(())
    }

    fn logits(&self) -> Result<&[f32]> {
        let devices = self.module.devices();
        let rows = self.outputs[self.interface.logits].read(devices[devices.host()].global())?.as_slice::<f32>()?;
        // A program that was not compiled for a decoder returns a row for each token.
        Ok(&rows[rows.len().saturating_sub(self.interface.vocabulary)..])
    }

    /// Keeps only the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.session.truncate_kv_caches(length);
    }

    /// The number of tokens in the sequence.
    pub fn length(&self) -> usize {
        self.tokens.len()
    }

    /// The most tokens that the sequence can have.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of logits.
    pub fn vocabulary(&self) -> usize {
        self.interface.vocabulary
    }

    /// The type in which the KV caches are stored.
    pub fn cache(&self) -> CacheType {
        self.interface.cache
    }

    /// The flag that stops a feed.
    pub fn cancellation(&self) -> &Arc<Cancellation> {
        self.session.cancellation()
    }
}

/// The type in which a decoder would store the KV caches of `module`, or why it cannot run that.
pub fn decoder_cache(module: &Module) -> Result<CacheType> {
    Interface::of(module).map(|interface| interface.cache)
}
