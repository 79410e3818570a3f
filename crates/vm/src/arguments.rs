//! Matches what the caller gives with what the program takes.

use tenstow_core::{DType, Result, bail, byte_size, ensure, text};

use tenstow_ir::bytecode::{Axis, Executable, InputSpec};

/// The sizes of one call's inputs. It is reused from call to call, so that a good call allocates nothing.
pub(crate) struct Arguments {
    pub symbols: Vec<i64>,
    given: Vec<bool>,
}

impl Arguments {
    pub fn new(specs: &[InputSpec]) -> Self {
        let axes = specs.iter().flat_map(|spec| &spec.axes);
        let symbols = axes.filter(|axis| matches!(axis, Axis::Dynamic { .. })).count();
        Self { symbols: vec![0; symbols], given: vec![false; specs.len()] }
    }

    pub fn clear(&mut self) {
        self.given.fill(false);
    }

    /// Takes one input, and returns its position among the program's.
    pub fn accept(&mut self, program: &Executable, name: &str, dtype: Option<DType>, shape: &[usize]) -> Result<usize> {
        let specs = &program.inputs;
        let Some(index) = specs.iter().position(|spec| spec.name == name) else {
            ensure!(
                !program.frozen_inputs.iter().any(|frozen| frozen == name),
                InvalidInput,
                "'{name}' is a weight of the model, and cannot be replaced, although the file lists it as an input"
            );
            let names = text::list(specs.iter().map(|spec| format!("'{}'", spec.name)));
            bail!(
                InvalidInput,
                "the model has no input '{name}'; it takes {}",
                if specs.is_empty() { "none" } else { &names }
            );
        };
        let spec = &specs[index];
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
        Ok(index)
    }

    /// Refuses a call that lacks an input for which `required` holds.
    pub fn expect_all(&self, specs: &[InputSpec], required: impl Fn(&InputSpec) -> bool) -> Result<()> {
        let missing = || specs.iter().zip(&self.given).filter(|&(spec, &given)| !given && required(spec));
        let describe =
            |(spec, _): (&InputSpec, _)| format!("'{}' ({} {})", spec.name, spec.dtype, text::shape(&spec.axes));
        match missing().count() {
            0 => Ok(()),
            1 => bail!(InvalidInput, "input {} is missing", text::list(missing().map(describe))),
            _ => bail!(InvalidInput, "inputs {} are missing", text::list(missing().map(describe))),
        }
    }
}

/// The shape that an input has for these symbols.
pub(crate) fn shape_of(spec: &InputSpec, symbols: &[i64]) -> tenstow_core::Shape {
    let size = |axis: &Axis| match *axis {
        Axis::Fixed(size) => size,
        Axis::Dynamic { symbol, .. } => symbols[symbol] as usize,
    };
    spec.axes.iter().map(size).collect()
}

/// The start of a message about a run that fails, with the inputs and their shapes.
pub(crate) fn refusal(specs: &[InputSpec], symbols: &[i64]) -> String {
    let inputs = specs.iter().map(|spec| format!("'{}' {}", spec.name, text::shape(shape_of(spec, symbols))));
    if specs.is_empty() {
        "the model cannot run".into()
    } else {
        format!("the model cannot run on {}", text::list(inputs))
    }
}
