//! What lies where in an arena, for people to look at.

use std::sync::Arc;

use tenstow_alloc::Lifetime;
use tenstow_core::{DType, Shape};

use crate::binding::{Binding, Work};
use tenstow_ir::bytecode::Instruction;
use tenstow_ir::disassemble;

/// A tensor, or a kernel's scratch, in an arena.
#[derive(Clone, Debug)]
pub struct Tenant {
    /// The node of the model that first writes it.
    pub node: Arc<str>,
    /// That node's primitive with what was fused into it, or `scratch`.
    pub operation: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The shape that the node writes, if that is all of it.
    pub shape: Option<Shape>,
    /// Where it starts.
    pub offset: usize,
    /// Its size and its steps.
    pub lifetime: Lifetime,
}

/// Those of the device at this position.
pub(crate) fn tenants(code: &[Instruction], binding: &Binding, device: usize) -> Vec<Tenant> {
    let (share, mut writers) = (&binding.shares[device], vec![None; binding.storages.len()]);
    for step in binding.steps.iter().rev() {
        writers[binding.operands[step.operands.end - 1]] = Some((step, false));
        writers[binding.fresh[step.fresh.end - 1]] = Some((step, true));
        if matches!(step.work, Work::Load(_) | Work::Rows(_)) {
            let staging =
                binding.fresh[step.fresh.clone()].iter().filter(|&&own| binding.storages[own].dtype == DType::U8);
            staging.for_each(|&own| _ = writers[own].get_or_insert((step, true)));
        }
    }
    let tenant = |(&index, &lifetime): (&usize, &Lifetime)| {
        let (storage, writer) = (&binding.storages[index], writers[index]);
        let is_read = writer.is_some_and(|(step, _)| matches!(step.work, Work::Load(_) | Work::Rows(_)));
        let (node, operation) = match writer.map(|(step, is_scratch)| (&code[step.instruction], is_scratch)) {
            Some((Instruction::Launch { node, .. }, true)) => (Arc::clone(node), "scratch".into()),
            Some((Instruction::Launch { node, .. }, _)) if is_read => (Arc::clone(node), "load".into()),
            Some((Instruction::Launch { node, primitive, .. }, _)) => {
                (Arc::clone(node), disassemble::summary(primitive))
            }
            Some((Instruction::DeviceCopy { node, .. }, _)) => (Arc::clone(node), "device_copy".into()),
            _ => ("no node".into(), "unwritten".into()),
        };
        let is_whole = |shape: &Shape| shape.iter().product::<usize>() * storage.dtype.size() == storage.bytes;
        let written = writer.filter(|&(_, is_scratch)| !is_scratch).map(|(step, _)| step.output_shape.clone());
        Tenant {
            node,
            operation,
            dtype: storage.dtype,
            shape: written.filter(is_whole),
            offset: storage.offset,
            lifetime,
        }
    };
    share.storages.iter().zip(&share.lifetimes).map(tenant).collect()
}
