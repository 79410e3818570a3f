//! The binding cache: the most recently used bindings of each region.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenstow_core::Result;
use tenstow_ir::bytecode::InstructionId;
use tenstow_ir::dim::SymbolId;

use super::binder::{Binder, Env};
use super::binding::Binding;
use super::growth::{Growth, GrowthRecorder};
use super::registers::Registers;
use crate::module::Module;

/// How many bindings of one region are kept.
const MAX_PER_REGION: usize = 8;

struct Entry {
    binding: Arc<Binding>,
    /// How to adapt the binding to another length of the KV caches, if that is known and possible.
    growth: Option<Growth>,
}

#[derive(Default)]
pub(crate) struct BindingCache {
    /// The bindings of each region, by its first instruction. The most recently used is first.
    regions: BTreeMap<InstructionId, Vec<Entry>>,
    /// How many bindings have been made, which gives each its serial number.
    made: u64,
    registers: Registers,
}

impl BindingCache {
    pub fn clear(&mut self) {
        self.regions.clear();
    }

    /// The binding of the region at `start` that holds in `env`. Unless a recent one does, or can grow to, it is made.
    pub fn get(&mut self, module: &Module, start: InstructionId, mut env: Env<'_>) -> Result<Arc<Binding>> {
        let recent = self.regions.entry(start).or_default();
        let holds = |Entry { binding, .. }: &Entry| {
            has_same_memory(binding, &env)
                && binding.symbols.iter().all(|&(symbol, value)| env.sizes.get(symbol) == value)
        };
        if let Some(position) = recent.iter().position(holds) {
            recent[..=position].rotate_right(1);
            return Ok(Arc::clone(&recent[0].binding));
        }

        let shorter =
            recent.iter().enumerate().find_map(|(at, entry)| Some((at, grown_symbols(&entry.binding, module, &env)?)));
        let (position, growing) = shorter.unzip();
        let grown = position.map(|position| recent.remove(position)).and_then(|Entry { binding, growth }| {
            let growth = growth.filter(|growth| Some(&growth.symbols) == growing.as_ref())?;
            let _span = tracing::debug_span!("grow", region = start.index()).entered();
            let binder = Binder::new(module, Arc::into_inner(binding)?, env.reborrow(), &mut self.registers);
            binder.grow(&growth).map(|binding| Entry { binding: Arc::new(binding), growth: Some(growth) })
        });
        let entry = match grown {
            Some(entry) => entry,
            None => {
                self.made += 1;
                let _span = tracing::debug_span!("bind", region = start.index()).entered();
                let recorder = growing.map(|symbols| GrowthRecorder::new(symbols, &module.executable().expressions));
                let (binding, growth) =
                    Binder::new(module, Binding::default(), env, &mut self.registers).bind(start, recorder)?;
                Entry { binding: Arc::new(Binding { serial: self.made, ..binding }), growth }
            }
        };
        recent.truncate(MAX_PER_REGION - 1);
        recent.insert(0, entry);
        Ok(Arc::clone(&recent[0].binding))
    }
}

/// Whether the weights, the inherited storages and the caller's textures are as `binding` takes them to be.
fn has_same_memory(binding: &Binding, env: &Env<'_>) -> bool {
    binding.residency == *env.residency
        && binding.texture_edges == env.texture_edges
        && binding.inherited.iter().all(|&(register, extent)| (env.inherited)(register) == extent)
}

/// The symbols that have changed since `binding` was made, in order, if all have by as much as the KV caches' length.
fn grown_symbols(binding: &Binding, module: &Module, env: &Env<'_>) -> Option<Vec<SymbolId>> {
    let spec = env.kv_caches.first().filter(|_| has_same_memory(binding, env))?.spec;
    let length = module.executable().inputs[spec.input].axes[spec.axis].symbol()?;
    let changes = || binding.symbols.iter().map(|&(symbol, value)| (symbol, env.sizes.get(symbol).wrapping_sub(value)));
    let (_, amount) = changes().find(|&(symbol, _)| symbol == length)?;
    let changed = changes().filter(|&(_, change)| change != 0);
    let mut symbols: Vec<_> =
        changed.map(|(symbol, change)| (change == amount).then_some(symbol)).collect::<Option<_>>()?;
    symbols.sort_unstable();
    Some(symbols)
}
