//! The binding cache: the most recently used bindings of each region.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tenstow_core::{Result, lock};
use tenstow_ir::bytecode::InstructionId;
use tenstow_ir::dim::SymbolId;

use super::binder::{Binder, Env};
use super::binding::{Binding, Squeeze};
use super::growth::{Growth, GrowthRecorder};
use super::registers::Registers;
use crate::module::Module;

/// How many bindings of one region are kept for each session.
const PER_SESSION: usize = 8;
/// How many are kept for all the sessions together under a limit, which does not count them.
const UNDER_LIMIT: usize = 16;

struct Entry {
    binding: Arc<Binding>,
    /// How to adapt the binding to another length of the KV caches, if that is known and possible.
    growth: Option<Growth>,
}

/// The bindings of each region, by its first instruction. The most recently used is first.
///
/// Clones share them, and must all serve one module.
#[derive(Clone, Default)]
pub(crate) struct Bindings(Arc<Mutex<BTreeMap<InstructionId, Vec<Entry>>>>);

/// One session's way to its bindings.
#[derive(Default)]
pub(crate) struct BindingCache {
    bindings: Bindings,
    registers: Registers,
}

impl BindingCache {
    pub fn new(bindings: Bindings) -> Self {
        Self { bindings, registers: Registers::default() }
    }

    pub fn clear(&mut self) {
        lock(&self.bindings.0).clear();
    }

    /// How the region at `start` was squeezed when it last ran with the sizes of `env`, if it was.
    pub fn last_squeeze(&self, start: InstructionId, env: &Env<'_>) -> Option<Squeeze> {
        let regions = lock(&self.bindings.0);
        let mut recent = regions.get(&start)?.iter().map(|entry| &entry.binding);
        recent
            .find(|binding| has_same_work(binding, env) && has_same_sizes(binding, env))
            .filter(|binding| binding.is_settled.load(Relaxed))
            .map(|binding| binding.squeeze)
    }

    /// The binding of the region at `start` that holds in `env`. Unless a recent one does, or can grow to, it is made.
    pub fn get(&mut self, module: &Module, start: InstructionId, mut env: Env<'_>) -> Result<Arc<Binding>> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let mut regions = lock(&self.bindings.0);
        let recent = regions.entry(start).or_default();
        let holds = |Entry { binding, .. }: &Entry| has_same_memory(binding, &env) && has_same_sizes(binding, &env);
        if let Some(position) = recent.iter().position(holds) {
            recent[..=position].rotate_right(1);
            return Ok(Arc::clone(&recent[0].binding));
        }
        // A binding of the same work for other weights or tiles is out of date, and goes before the new one is made.
        recent.retain(|Entry { binding, .. }| !(has_same_work(binding, &env) && has_same_sizes(binding, &env)));
        let shorter =
            recent.iter().enumerate().find_map(|(at, entry)| Some((at, grown_symbols(&entry.binding, module, &env)?)));
        let (shorter, growing) = shorter.map(|(position, symbols)| (recent.remove(position), symbols)).unzip();
        drop(regions);

        let grown = shorter.and_then(|Entry { binding, growth }| {
            let growth = growth.filter(|growth| Some(&growth.symbols) == growing.as_ref())?;
            let _span = tracing::debug_span!("grow", region = start.index()).entered();
            let binder = Binder::new(module, Arc::into_inner(binding)?, env.reborrow(), &mut self.registers);
            binder.grow(&growth).map(|binding| Entry { binding: Arc::new(binding), growth: Some(growth) })
        });
        let entry = match grown {
            Some(entry) => entry,
            None => {
                let _span = tracing::debug_span!("bind", region = start.index()).entered();
                let recorder = growing.map(|symbols| GrowthRecorder::new(symbols, &module.executable().expressions));
                let (binding, growth) =
                    Binder::new(module, Binding::default(), env, &mut self.registers).bind(start, recorder)?;
                Entry { binding: Arc::new(Binding { serial: SERIALS.fetch_add(1, Relaxed), ..binding }), growth }
            }
        };
        let (binding, mut regions) = (Arc::clone(&entry.binding), lock(&self.bindings.0));
        let recent = regions.entry(start).or_default();
        recent.truncate(self.capacity(module) - 1);
        recent.insert(0, entry);
        Ok(binding)
    }

    fn capacity(&self, module: &Module) -> usize {
        // Bindings that are shared also have a holder that is no session.
        let wanted = PER_SESSION * (Arc::strong_count(&self.bindings.0) - 1).max(1);
        if module.residency.pools.limited.is_empty() { wanted } else { wanted.min(UNDER_LIMIT) }
    }
}

fn has_same_sizes(binding: &Binding, env: &Env<'_>) -> bool {
    binding.symbols.iter().all(|&(symbol, value)| env.sizes.get(symbol) == value)
}

/// Whether the inherited storages, the caller's textures and the wanted outputs are as `binding` takes them to be.
fn has_same_work(binding: &Binding, env: &Env<'_>) -> bool {
    binding.texture_edges == env.texture_edges
        && binding.demand.as_ref() == env.demand
        && binding.inherited.iter().all(|&(register, extent)| (env.inherited)(register) == extent)
}

/// Whether the weights and the squeeze are too.
fn has_same_memory(binding: &Binding, env: &Env<'_>) -> bool {
    binding.residency == *env.residency && binding.squeeze == env.squeeze && has_same_work(binding, env)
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
