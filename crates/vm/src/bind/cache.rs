//! The binding cache: the most recently used bindings of each region.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenstow_core::Result;
use tenstow_ir::bytecode::InstructionId;

use super::binder::{Env, bind};
use super::binding::Binding;
use super::registers::Registers;
use crate::module::Module;

/// How many bindings of one region are kept.
const MAX_PER_REGION: usize = 8;

#[derive(Default)]
pub(crate) struct BindingCache {
    /// The bindings of each region, by its first instruction. The most recently used is first.
    regions: BTreeMap<InstructionId, Vec<Arc<Binding>>>,
    /// How many bindings have been made, which gives each its serial number.
    made: u64,
    registers: Registers,
}

impl BindingCache {
    pub fn clear(&mut self) {
        self.regions.clear();
    }

    /// The binding of the region at `start` that holds in `env`. It is made if no recent one does.
    pub fn get<'a>(&'a mut self, module: &'a Module, start: InstructionId, env: Env<'a>) -> Result<Arc<Binding>> {
        let recent = self.regions.entry(start).or_default();
        let holds = |binding: &Arc<Binding>| {
            binding.residency == *env.residency
                && binding.symbols.iter().all(|&(symbol, value)| env.sizes.get(symbol) == value)
                && binding.inherited.iter().all(|&(register, extent)| (env.inherited)(register) == extent)
        };
        match recent.iter().position(holds) {
            Some(position) => recent[..=position].rotate_right(1),
            None => {
                self.made += 1;
                let _span = tracing::debug_span!("bind", region = start.index()).entered();
                let binding = Binding { serial: self.made, ..bind(module, start, env, &mut self.registers)? };
                recent.truncate(MAX_PER_REGION - 1);
                recent.insert(0, Arc::new(binding));
            }
        }
        Ok(Arc::clone(&recent[0]))
    }
}
