//! Runs a language model token by token, on KV caches that stay in place.
//!
//! [`interface`] says what the model takes, and [`sizing`] how much of a prompt one run can take within the limits.

mod branches;
mod interface;
mod sizing;

use std::sync::Arc;

use tenstow_core::memory::Cancellation;
use tenstow_core::{Result, SharedTensor, ensure, error};
use tenstow_ir::decoder::CacheType;

use self::branches::Branches;
use self::interface::{FilledInputs, Interface};
pub use self::sizing::{DecoderPlan, plan_decoder};
use crate::module::Module;
use crate::run::Session;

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
        let context = interface.clamp(context)?;
        let piece = sizing::piece_or_refusal(module, &interface, context)?;
        let session = Session::for_decoder(module, &interface.request(module, context, piece)?)?;
        let outputs = module.executable().outputs.iter().map(|spec| SharedTensor::new(spec.dtype, &[0])).collect();
        let inputs = FilledInputs::new(module.executable(), &interface);
        let (branches, tokens, taken) = (Branches::of(module.executable(), &interface), Vec::new(), Vec::new());
        Ok(Self {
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
        })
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
        if let Err(error) = self.catch_up().and_then(|()| self.logits().map(drop)) {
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
        for past in (self.session.kv_length()..length).step_by(self.piece) {
            let end = length.min(past + self.piece);
            let is_like_last = end == length || self.branches.taken(program, &self.interface, end) == self.taken;
            let mask_length = if is_like_last { end } else { length };
            self.inputs.fill(past, &self.tokens[past..end], mask_length);
            let (inputs, outputs) = (self.inputs.named(program), &mut self.outputs);
            self.session.run_unless_cancelled(inputs, outputs, |tensor| tensor, None, |_| Ok(()))?;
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
