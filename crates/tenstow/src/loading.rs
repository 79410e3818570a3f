//! Takes a model's file to its variants.

use std::path::Path;

use tenstow_compiler::{Graph, Options};
use tenstow_core::{Devices, Result};
use tenstow_cpu::{CpuBackend, Isa};
use tenstow_ir::bytecode::Executable;
use tenstow_onnx::{Imported, OnnxFile, Sample};
use tenstow_vm::{Variants, stow};

use crate::loaded_files::DataFiles;

/// A function that makes the program of a graph.
pub(crate) type Compile = Box<dyn Fn(Graph, &Devices) -> Result<Executable> + Send>;

pub(crate) fn compile_whole() -> Compile {
    Box::new(|graph, devices| Ok(tenstow_compiler::compile(graph, devices, Options::default())))
}

/// Opens the `.stow` file at `path`, or imports the ONNX file there and has `compile` make its programs.
pub(crate) fn open(path: &Path, devices: &Devices, compile: Compile) -> Result<(Variants, DataFiles)> {
    let _span = tracing::info_span!("load", ?path).entered();
    if stow::is_stow(path) {
        return Ok((Variants::stored(stow::open(path, devices)?), DataFiles::default()));
    }
    let file = OnnxFile::open(path)?;
    let data = DataFiles::stamp(path, file.data_locations());
    Ok((import(file, devices, compile)?, data))
}

/// Compiles the default variant of `file`, and keeps the means to compile others.
pub(crate) fn import(mut file: OnnxFile, devices: &Devices, compile: Compile) -> Result<Variants> {
    let evaluator = || CpuBackend::new(Isa::available()[0], 1);
    let own_devices = devices.clone();
    let optimise = move |graph| tracing::info_span!("optimise").in_scope(|| compile(graph, &own_devices));
    let (program, make): (_, fn(_, _, _) -> _) =
        match tracing::info_span!("import").in_scope(|| file.import_default(&evaluator()))? {
            Imported::Default(graph) => (optimise(graph)?, Variants::with_default),
            Imported::Outline(graph) => (optimise(graph)?, Variants::with_outline),
        };
    let compile_variant = move |sample: &Sample<'_>| {
        optimise(tracing::info_span!("import").in_scope(|| file.import(&evaluator(), sample))?)
    };
    make(program, devices, Box::new(compile_variant))
}
