//! Runs a language model token by token, on KV caches that stay in place.
//!
//! [`interface`] says what the model takes, and [`sizing`] how much of a prompt one run can take within the limits.

mod interface;
mod sizing;

use std::sync::Arc;

use tenstow_core::memory::Cancellation;
use tenstow_core::{Result, SharedTensor, ensure, error};
use tenstow_ir::decoder::CacheType;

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
        Ok(Self { module: Arc::clone(module), interface, session, inputs, outputs, context, piece })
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
        let outcome = tokens.chunks(self.piece).try_for_each(|piece| self.run(piece));
        let devices = self.module.devices();
        let logits = outcome.and_then(|()| self.outputs[self.interface.logits].read(devices[devices.host()].global()));
        let logits =
            logits.and_then(|guard| guard.as_slice::<f32>()).inspect_err(|_| self.session.truncate_kv_caches(held))?;
        // A program that was not compiled for a decoder returns a row for each token.
        Ok(&logits[logits.len().saturating_sub(vocabulary)..])
    }

    fn run(&mut self, tokens: &[u32]) -> Result<()> {
        let (program, past) = (self.module.executable(), self.length());
        self.inputs.fill(past, tokens);
        self.session.run_unless_cancelled(
            self.inputs.named(program),
            &mut self.outputs,
            |tensor| tensor,
            None,
            |_| Ok(()),
        )?;
        let (grown, count) = (self.length().wrapping_sub(past), tokens.len());
        ensure!(
            grown == count,
            Unsupported,
            "the model is no decoder: {count} tokens add {grown} positions to its cache"
        );
        Ok(())
    }

    /// Keeps only the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        self.session.truncate_kv_caches(length);
    }

    /// The number of tokens in the sequence.
    pub fn length(&self) -> usize {
        self.session.kv_length()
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
