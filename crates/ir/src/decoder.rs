//! What the inputs of a language model mean. The compiler fits a program to decoding by them, and the VM fills them.

use std::fmt;
use std::str::FromStr;

use tenstow_core::index::IndexSlice;
use tenstow_core::{DType, Error, Result, bail, ensure, error, text};

use crate::bytecode::{Axis, InputId, InputSpec};

/// How a decoder stores the keys and values of its KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheType {
    /// Four bytes for each value.
    F32,
    /// Two bytes for each value, in IEEE half precision.
    #[default]
    F16,
    /// One byte for each value, and a scale of four bytes for each head at each position.
    Int8,
}

impl CacheType {
    /// The type of the KV cache's elements.
    #[doc(hidden)]
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Int8 => DType::I8,
        }
    }
}

/// Prints `f32`, `f16` or `int8`.
impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Int8 => "int8",
        })
    }
}

/// Reads `f32`, `f16` or `int8`.
impl FromStr for CacheType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::F32, Self::F16, Self::Int8].into_iter().find(|known| known.to_string() == name);
        known.ok_or_else(|| error!(InvalidInput, "the cache must be f16, f32 or int8, not '{name}'"))
    }
}

/// What a decoder puts into an input that is no KV cache. Each such input has its sequence along its last axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The new tokens.
    Tokens,
    /// A one for each past token and each new one.
    Mask,
    /// The position of each new token.
    Positions,
}

/// The inputs of a language model, apart from its KV caches.
#[derive(Clone, Debug)]
pub struct DecoderInputs {
    /// The input that takes the tokens.
    pub tokens: InputId,
    /// Each input that has a role, `tokens` among them.
    pub roles: Vec<(InputId, Role)>,
}

impl DecoderInputs {
    /// Tells the roles from the names that exporters use. The tokens may have any name if no other input could be them.
    pub fn find(inputs: &IndexSlice<InputId, [InputSpec]>) -> Result<Self> {
        let role = |spec: &InputSpec| match (spec.dtype.is_integer(), spec.axes.len()) {
            (_, 2) if spec.name.contains("mask") && spec.axes[1].symbol().is_some() => Some(Role::Mask),
            (true, 1..=3) if spec.name.contains("position") => Some(Role::Positions),
            (true, 1 | 2) if !spec.name.contains("mask") => Some(Role::Tokens),
            _ => None,
        };
        let mut roles: Vec<_> = inputs.iter_enumerated().filter_map(|(id, spec)| Some((id, role(spec)?))).collect();
        if let Some(named) = inputs.position(|spec| spec.name == "input_ids") {
            roles.retain(|&(id, role)| role != Role::Tokens || id == named);
        }
        let [&(tokens, _)] = roles.iter().filter(|(_, role)| *role == Role::Tokens).collect::<Vec<_>>()[..] else {
            bail!(Unsupported, "the model is no decoder: it has no input of tokens called 'input_ids'");
        };
        let (InputSpec { name, axes, .. }, is_free) =
            (&inputs[tokens], |axis: &Axis| !matches!(axis, Axis::Fixed(0 | 2..)));
        ensure!(
            axes.iter().all(is_free),
            Unsupported,
            "the model is no decoder: '{name}' has the fixed shape {}, so it cannot take one token at a time",
            text::shape(axes)
        );
        Ok(Self { tokens, roles })
    }

    /// Refuses a model that has no KV cache, or has an input that is none and has no role either.
    pub fn require_caches(
        &self,
        inputs: &IndexSlice<InputId, [InputSpec]>,
        kv_caches: impl IntoIterator<Item = InputId>,
        is_one_region: bool,
    ) -> Result<()> {
        ensure!(
            is_one_region,
            Unsupported,
            "a decoder cannot run a model that has a loop, or a size that depends on data"
        );
        let kv_caches: Vec<_> = kv_caches.into_iter().collect();
        let has_bfloat16_rows = inputs.iter().any(|spec| spec.dtype == DType::BF16 && spec.axes.len() > 2);
        ensure!(!has_bfloat16_rows, Unsupported, "a decoder cannot keep a KV cache of bfloat16");
        ensure!(
            !kv_caches.is_empty(),
            Unsupported,
            "the model is no decoder with a KV cache: none of its outputs is an input with the new positions appended, \
             by one Concat or by an attention operator"
        );
        let is_known = |id: InputId| kv_caches.contains(&id) || self.roles.iter().any(|&(known, _)| known == id);
        let unknown: Vec<_> = inputs.iter_enumerated().filter(|&(id, _)| !is_known(id)).collect();
        ensure!(
            unknown.is_empty(),
            Unsupported,
            "a decoder fills tokens, masks, positions and KV caches, but the model also takes {}",
            text::brief_list(unknown.iter().map(|(_, spec)| format!("'{}'", spec.name)))
        );
        Ok(())
    }
}

/// The position of the logits among the outputs with these names. `is_kv_cache` is given such a position.
pub fn find_logits<'a>(names: impl Iterator<Item = &'a str>, is_kv_cache: impl Fn(usize) -> bool) -> Result<usize> {
    let others = names.enumerate().filter(|&(position, _)| !is_kv_cache(position));
    let logits = others.min_by_key(|&(_, name)| name != "logits").map(|(position, _)| position);
    logits.ok_or_else(|| error!(Unsupported, "the model is no decoder: it returns no logits"))
}
