//! Running language models token by token.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenstow_compiler::compile_decoder;
use tenstow_core::{Result, ensure};
use tenstow_ir::decoder::CacheType;
use tenstow_vm::Module;

use crate::{CancelHandle, Device, Model, Plan};

/// One sequence of a language model, with its KV cache in place on the device.
///
/// It makes masks and positions itself, takes a long prompt in pieces, and computes only the last position's logits.
///
/// ```no_run
/// use tenstow::{Decoder, Device};
///
/// let mut decoder = Decoder::builder("model.onnx", 2048).open(&Device::cpu())?;
/// let mut tokens = vec![504, 3575, 282, 4649, 314];
/// for _ in 0..20 {
///     let logits = decoder.feed(&tokens[decoder.len()..])?;
///     let likeliest = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
///     tokens.extend(likeliest.map(|token| token as u32));
/// }
/// # Ok::<(), tenstow::Error>(())
/// ```
pub struct Decoder(tenstow_vm::Decoder);

impl Decoder {
    /// Starts to describe a decoder of the ONNX or `.stow` file at `path`, with room for `context` tokens. A model that has
    /// fewer positions gets room for just those.
    ///
    /// The model takes `input_ids` and its past keys and values, and perhaps `attention_mask` and `position_ids`. Its files
    /// must stay as they are for as long as [`Model::load`] says.
    pub fn builder(path: impl AsRef<Path>, context: usize) -> DecoderBuilder {
        DecoderBuilder { path: path.as_ref().into(), context, cache: None }
    }

    /// Appends `tokens` to the sequence, and returns the logits of the token that would follow them.
    ///
    /// It is an error if there are no tokens, if one is not in the vocabulary, or if the context has no room for them all.
    /// After any error the sequence is as it was.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        let _span = tracing::debug_span!("run").entered();
        self.0.feed(tokens)
    }

    /// Keeps only the first `len` tokens, or all if there are fewer. Zero starts a new text.
    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    /// The number of tokens in the sequence.
    pub fn len(&self) -> usize {
        self.0.length()
    }

    /// Whether the sequence has no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most tokens that the sequence can have.
    pub fn context(&self) -> usize {
        self.0.context()
    }

    /// The number of tokens that the model knows, which is the number of logits.
    pub fn vocab_size(&self) -> usize {
        self.0.vocabulary()
    }

    /// The type in which the KV cache is stored.
    pub fn cache(&self) -> CacheType {
        self.0.cache()
    }

    /// A handle with which another thread can stop a [feed](Decoder::feed).
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle(Arc::clone(self.0.cancellation()))
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Decoder");
        fields.field("len", &self.len()).field("context", &self.context()).field("cache", &self.cache());
        fields.finish_non_exhaustive()
    }
}

/// Opens, plans or saves a [`Decoder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DecoderBuilder {
    path: PathBuf,
    context: usize,
    cache: Option<CacheType>,
}

impl DecoderBuilder {
    /// Sets the type in which the KV cache is stored, which is otherwise [`CacheType::F16`].
    ///
    /// A `.stow` file has the type that it was saved with, and so does a model in which more than attention reads the cache.
    /// Asking those for another is an error.
    pub fn cache(self, cache: CacheType) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Opens the decoder, and gets all its memory, which nothing else on the device can then take. If that does not fit the device's limit, the error names the longest
    /// context that does.
    pub fn open(&self, device: &Device) -> Result<Decoder> {
        tenstow_vm::Decoder::new(&self.load(device)?.1, self.context).map(Decoder)
    }

    /// The memory that the decoder takes. It allocates no tensor and reads no weight.
    pub fn plan(&self, device: &Device) -> Result<DecoderPlan> {
        let (_, module) = self.load(device)?;
        let _span = tracing::debug_span!("plan").entered();
        let tenstow_vm::DecoderPlan { context, cache, cache_bytes, piece, fits, longest_context, devices } =
            tenstow_vm::plan_decoder(&module, self.context)?;
        let memory = Plan::new(devices, Vec::new(), module.devices());
        Ok(DecoderPlan { context, cache, cache_bytes, piece, fits, longest_context, memory })
    }

    /// Writes the decoder's program and its packed weights as a `.stow` file, as [`Model::save`] does. The file serves any
    /// context.
    pub fn save(&self, device: &Device, path: impl AsRef<Path>) -> Result<()> {
        self.load(device)?.0.save(path)
    }

    /// The model, and the one variant of it that a decoder runs.
    fn load(&self, device: &Device) -> Result<(Model, Arc<Module>)> {
        let cache = self.cache.unwrap_or_default();
        // A decoder reserves its module's weights, and lets them go again, so it shares that with nothing.
        let model = Model::load_with(
            &self.path,
            device,
            Box::new(move |graph, devices| compile_decoder(graph, devices, cache)),
        )?;
        let module = model.variants.modules()?.swap_remove(0);
        let stored = tenstow_vm::decoder_cache(&module)?;
        let reason = match cache {
            _ if tenstow_vm::stow::is_stow(&self.path) => format!("it was compiled with {stored}"),
            CacheType::Int8 => "that takes one which only attention reads, with a row for each head".into(),
            _ => format!("more than attention reads it, so it stays {stored}"),
        };
        let path = self.path.display();
        ensure!(
            self.cache.is_none_or(|wanted| wanted == stored),
            Unsupported,
            "the KV cache of {path} cannot be {cache}: {reason}"
        );
        Ok((model, module))
    }
}

/// The memory of a [`Decoder`], from [`DecoderBuilder::plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DecoderPlan {
    /// The most tokens that the decoder holds: those asked for, or as many as the model has positions.
    pub context: usize,
    /// The type in which the KV cache is stored.
    pub cache: CacheType,
    /// The size of the KV cache, which is part of the peak.
    pub cache_bytes: usize,
    /// The most tokens of a prompt that go through the model together.
    pub piece: usize,
    /// Whether the decoder fits the device's limit.
    pub fits: bool,
    /// The longest context that fits the device's limit, if it has one. It is zero if none does.
    pub longest_context: Option<usize>,
    /// The memory on each device, for the piece that fills the context.
    pub memory: Plan,
}
