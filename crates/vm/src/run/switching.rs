//! Runs a model whose calls may need different variants, in one set of arenas.

use std::sync::Arc;

use tenstow_core::{Result, SharedTensor};

use super::inputs::Input;
use super::session::{RunOptions, Session};
use crate::plan::PlannedInput;
use crate::variants::{Matcher, Variant, Variants};

/// A [`Session`] for each variant that has been called. The one that was called last holds the memory of them all.
pub struct ModelSession {
    variants: Arc<Variants>,
    current: Session,
    /// What tests calls against the current variant, unless there is only one or it is just an outline.
    matcher: Option<Matcher>,
    idle: Vec<Session>,
    /// Whether calls choose a variant. They do not if there is only one, or while its KV caches are kept.
    chooses: bool,
}

impl ModelSession {
    /// A session that has read the weights of the model's initial variant, unless they don't all fit.
    pub fn new(variants: &Arc<Variants>) -> Result<Self> {
        let (current, chooses) = match variants.initial() {
            Some(variant) => (Session::of_variant(variant)?, variants.is_open()),
            None => (Session::of_outline(variants.description()), true),
        };
        let matcher = variants.initial().filter(|_| chooses).map(|variant| Matcher::new(variant.module.executable()));
        Ok(Self { variants: Arc::clone(variants), current, matcher, idle: Vec::new(), chooses })
    }

    /// The session of the variant that was called last.
    pub fn current(&self) -> &Session {
        &self.current
    }

    /// Does [`Session::reserve`] on the variant for `inputs`. The arenas then serve every variant.
    pub fn reserve<'a>(
        &mut self,
        inputs: impl Iterator<Item = PlannedInput<'a>> + Clone,
        bounds: Option<&[(&str, i64)]>,
    ) -> Result<bool> {
        self.choose(inputs.clone().map(|input| (input.name, input.shape)))?;
        self.current.reserve(inputs, bounds)
    }

    /// Does [`Session::trim`], and drops the sessions of the other variants.
    pub fn trim(&mut self) -> Result<()> {
        self.current.trim().map(|()| self.idle.clear())
    }

    /// Does [`Session::keep_kv_caches`], after which the session stays with its current variant.
    pub fn keep_kv_caches(&mut self, batch: usize, capacity: usize) -> Result<()> {
        if self.chooses && self.matcher.is_none() {
            let first = Arc::clone(&self.variants.modules()?[0]);
            self.switch_to(&Variant { module: first, bindings: Default::default() })?;
        }
        self.current.keep_kv_caches(batch, capacity).map(|()| self.chooses = false)
    }

    /// Does [`Session::truncate_kv_caches`].
    pub fn truncate_kv_caches(&mut self, length: usize) {
        self.current.truncate_kv_caches(length);
    }

    /// Does [`Session::run_then`] on the variant for `inputs`.
    pub fn run_then<'a, T, R>(
        &mut self,
        inputs: impl Iterator<Item = (&'a str, Input<'a>)> + Clone,
        outputs: &mut [T],
        unwrap: fn(&mut T) -> &mut SharedTensor,
        options: RunOptions<'_, '_>,
        deliver: impl FnMut(&mut [T]) -> Result<R>,
    ) -> Result<R> {
        self.current.cancellation().clear();
        self.choose(inputs.clone().map(|(name, input)| (name, input.shape())))?;
        self.current.run_unless_cancelled(inputs, outputs, unwrap, options, deliver)
    }

    #[inline]
    fn choose<'a>(&mut self, inputs: impl Iterator<Item = (&'a str, &'a [usize])> + Clone) -> Result<()> {
        let program = self.current.module().executable();
        let suits = |matcher: &mut Matcher| matcher.suits(program, inputs.clone()).unwrap_or(false);
        if !self.chooses || self.matcher.as_mut().is_some_and(suits) {
            return Ok(());
        }
        self.switch_to(&self.variants.select(inputs)?)
    }

    fn switch_to(&mut self, variant: &Variant) -> Result<()> {
        let runs_variant = |session: &Session| Arc::ptr_eq(session.module(), &variant.module);
        if runs_variant(&self.current) {
            return Ok(());
        }
        let mut next = match self.idle.iter().position(runs_variant) {
            Some(position) => self.idle.swap_remove(position),
            None => Session::of_variant(variant)?,
        };
        next.take_over(&mut self.current);
        self.idle.push(std::mem::replace(&mut self.current, next));
        self.matcher = Some(Matcher::new(variant.module.executable()));
        Ok(())
    }
}
