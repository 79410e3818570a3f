//! Matches what the caller gives with what the program takes.

use std::sync::Arc;

use tenstow_core::index::IndexVec;
use tenstow_core::{DType, Error, Result, Shape, bail, byte_size, ensure, text};
use tenstow_ir::bytecode::{Axis, Executable, InputId, InputSpec};
use tenstow_ir::dim::SymbolId;

use crate::bind::TextureEdge;
use crate::demand::Demand;

/// The sizes of one call's inputs. It is reused from call to call, so that a good call allocates nothing.
#[derive(Clone, PartialEq)]
pub(crate) struct Arguments {
    /// The size of each dynamic axis.
    pub symbols: IndexVec<SymbolId, i64>,
    /// The inputs and outputs that kernels are to reach in the caller's textures.
    pub texture_edges: Vec<TextureEdge>,
    /// What the call asks for, unless that is every output.
    pub demand: Option<Arc<Demand>>,
    /// Whether the program is an eager operation, whose inputs are not what its caller sees. Messages then leave them
    /// out.
    pub is_operation: bool,
    given: IndexVec<InputId, bool>,
    /// The input after the one that was last taken by name.
    next: InputId,
}

impl Arguments {
    pub fn new(program: &Executable) -> Self {
        let (symbols, given) = (vec![0; program.dynamic_axes()].into(), vec![false; program.inputs.len()].into());
        Self { symbols, texture_edges: Vec::new(), demand: None, is_operation: false, given, next: InputId::new(0) }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.given.raw.fill(false);
        self.texture_edges.clear();
        self.next = InputId::new(0);
    }

    /// Takes one input, and returns its position among the program's.
    #[inline]
    pub fn accept(
        &mut self,
        program: &Executable,
        name: &str,
        dtype: Option<DType>,
        shape: &[usize],
    ) -> Result<InputId> {
        let specs = &program.inputs;
        // Inputs usually come in the program's order, and then there is no search.
        let expected = specs.get(self.next).is_some_and(|spec| spec.name == name).then_some(self.next);
        let Some(index) = expected.or_else(|| specs.position(|spec| spec.name == name)) else {
            ensure!(
                !program.frozen_inputs.iter().any(|frozen| frozen == name),
                InvalidInput,
                "'{name}' is a weight of the model, and cannot be replaced, although the file lists it as an input"
            );
            ensure!(
                program.variance.input(name).is_none(),
                InvalidInput,
                "'{name}' cannot be overridden here: a session that keeps a KV cache stays with one variant of its model"
            );
            let names = text::brief_list(specs.iter().map(|spec| format!("'{}'", spec.name)));
            bail!(
                InvalidInput,
                "the model has no input '{name}'; it takes {}",
                if specs.is_empty() { "none" } else { &names }
            );
        };
        self.next = index + 1;
        self.accept_at(program, index, dtype, shape).map(|()| index)
    }

    /// Takes the input at a position among the program's.
    pub fn accept_at(
        &mut self,
        program: &Executable,
        index: InputId,
        dtype: Option<DType>,
        shape: &[usize],
    ) -> Result<()> {
        let spec @ InputSpec { name, .. } = &program.inputs[index];
        ensure!(!self.given[index], InvalidInput, "input '{name}' was given twice");
        let dtype = dtype.unwrap_or(spec.dtype);
        ensure!(dtype == spec.dtype, InvalidInput, "input '{name}' must be {}, but it is {dtype}", spec.dtype);
        let shapes = || (text::shape(&spec.axes), text::shape(shape));
        if shape.len() != spec.axes.len() {
            let ((wanted, given), rank) = (shapes(), spec.axes.len());
            bail!(
                InvalidInput,
                "input '{name}' must have rank {rank}, as in {wanted}, but has rank {}: {given}",
                shape.len()
            );
        }
        byte_size(dtype, shape)?;
        for (position, (axis, &size)) in spec.axes.iter().zip(shape).enumerate() {
            match *axis {
                Axis::Dynamic { symbol, .. } => self.symbols[symbol] = size as i64,
                Axis::Fixed(fixed) if fixed == size => {}
                Axis::Fixed(_) => {
                    let (wanted, given) = shapes();
                    bail!(
                        InvalidInput,
                        "input '{name}' must have shape {wanted}, but has {given} (axis {position} differs)"
                    );
                }
            }
        }
        self.given[index] = true;
        Ok(())
    }

    /// Refuses a call that lacks an input for which `required` holds.
    pub fn expect_all(&self, program: &Executable, required: impl Fn(&InputSpec) -> bool) -> Result<()> {
        let missing = || program.inputs.iter().zip(&self.given).filter(|&(spec, &given)| !given && required(spec));
        let describe =
            |(spec, _): (&InputSpec, _)| format!("'{}' ({} {})", spec.name, spec.dtype, text::shape(&spec.axes));
        match missing().count() {
            0 => Ok(()),
            1 => bail!(InvalidInput, "input {} is missing", text::brief_list(missing().map(describe))),
            _ => bail!(InvalidInput, "inputs {} are missing", text::brief_list(missing().map(describe))),
        }
    }

    /// The shape that an input has in this call.
    pub fn shape(&self, spec: &InputSpec) -> Shape {
        spec.shape(|symbol| self.symbols[symbol])
    }

    /// The start of a message about a run that fails, with the inputs and their shapes.
    pub fn refusal(&self, program: &Executable) -> String {
        match program.inputs.is_empty() {
            _ if self.is_operation => "it cannot run".into(),
            true => "the model cannot run".into(),
            false => format!("the model cannot run on {}", self.listed(program)),
        }
    }

    /// The error for a run that does not fit a limit: its `cause`, and then a line with the inputs.
    pub fn with_inputs(&self, program: &Executable, cause: Error) -> Error {
        let inputs = (!program.inputs.is_empty() && !self.is_operation)
            .then(|| format!("the inputs are {}", self.listed(program)));
        cause.with_lines(inputs)
    }

    fn listed(&self, program: &Executable) -> String {
        text::brief_list(program.inputs.iter().map(|spec| format!("'{}' {}", spec.name, text::shape(self.shape(spec)))))
    }
}
