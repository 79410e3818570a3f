//! The crate's entry point, which takes a model from its file to a graph of primitives.

use std::collections::BTreeSet;
use std::path::Path;

use tenstow_compiler::{Builder, Graph};
use tenstow_core::{Backend, ErrorKind, Result, WithContext};

use crate::file::tensors::Origin;
use crate::file::{self, proto};
use crate::lower::inputs::{self, Sample};
use crate::{lower, ops};

/// The ranks that are tried for inputs that declare none, the commonest first.
const LIKELY_RANKS: [usize; 6] = [2, 4, 1, 3, 0, 5];
/// The sizes that are tried for dynamic axes, by their position: a batch or another axis of 1, and short vectors.
const LIKELY_SIZES: [[usize; 4]; 7] =
    [[2; 4], [1, 64, 64, 64], [64, 1, 64, 64], [64, 64, 1, 1], [1; 4], [3; 4], [4; 4]];

/// A parsed ONNX model.
pub struct OnnxFile {
    /// An import uses this up, and the next one parses the file again, so a model that waits for variants holds little.
    model: proto::Model,
    origin: Origin,
}

/// What a model is before any call of it is known.
pub enum Imported {
    /// The default variant. It overrides no initializer, and squeezes no dynamic axis unless the model needs that.
    Default(Graph),
    /// The model has no default variant. This graph only tells its inputs, its outputs and its metadata.
    Outline(Graph),
}

impl OnnxFile {
    /// Parses the file at `path`. Its weights stay there until a device needs them.
    pub fn open(path: &Path) -> Result<Self> {
        let (model, origin) = file::parse_file(path).context(|| path.display())?;
        Ok(Self { model, origin })
    }

    /// Parses a model that is in memory. Such a model cannot have external data.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        let (model, origin) = file::parse_bytes(bytes)?;
        Ok(Self { model, origin })
    }

    /// The model's protobuf message, until it is imported.
    pub fn model(&self) -> &proto::Model {
        &self.model
    }

    /// The external data files that the model names, relative to its folder, until it is imported.
    pub fn data_locations(&self) -> BTreeSet<&str> {
        file::external::locations(&self.model)
    }

    /// Lowers the variant of the model for a call like `sample`. `evaluator` is a CPU back end, which folds small
    /// constants.
    pub fn import(&mut self, evaluator: &dyn Backend, sample: &Sample<'_>) -> Result<Graph> {
        let (graph, _) = self.lower(evaluator, sample);
        self.in_file(graph)
    }

    /// Lowers the default variant, if there is one. A model that seems to run on no input at all is refused.
    pub fn import_default(&mut self, evaluator: &dyn Backend) -> Result<Imported> {
        let inputs = self.model.graph.as_ref().map(inputs::required).expect("this is the first import");
        let imported = match inputs.iter().all(|(_, rank)| rank.is_some()) {
            true => match self.lower(evaluator, &[]) {
                (Err(error), true) if error.kind() != ErrorKind::TooLarge => self.outline(evaluator, &inputs, &[0]),
                (graph, _) => graph.map(Imported::Default),
            },
            false => self.outline(evaluator, &inputs, &LIKELY_RANKS),
        };
        self.in_file(imported)
    }

    /// Tries likely samples, with each of `open_ranks` for the inputs that declare none, until one can be lowered. If they
    /// fail in different ways another may still do, and the outline is then what the file declares.
    fn outline(&mut self, evaluator: &dyn Backend, inputs: &Inputs, open_ranks: &[usize]) -> Result<Imported> {
        let mut errors = Vec::new();
        for &rank in open_ranks {
            for sizes in LIKELY_SIZES {
                let (graph, is_specialized) = with_sample(inputs, rank, sizes, |sample| self.lower(evaluator, sample));
                match graph {
                    // Few sizes suit such a model, whereas a rank that works says nothing of the one that is meant.
                    Ok(graph) if inputs.iter().all(|(_, rank)| rank.is_some()) => return Ok(Imported::Default(graph)),
                    Ok(graph) => return Ok(Imported::Outline(graph)),
                    Err(error) if errors.is_empty() && error.kind() == ErrorKind::TooLarge => return Err(error),
                    Err(error) => errors.push(error),
                }
                if !is_specialized {
                    break;
                }
            }
        }
        let (mut builder, first) = (Builder::without_folding(), errors.swap_remove(0));
        if errors.iter().all(|error| error.to_string() == first.to_string()) {
            return Err(first);
        }
        let model = self.take_model()?;
        let outline = with_sample(inputs, 0, [1; 4], |sample| lower::model::outline(&mut builder, &model, sample));
        outline.map(|()| Imported::Outline(builder.finish())).map_err(|_| first)
    }

    /// Lowers one variant, and says whether the outcome depended on the sizes of `sample`.
    fn lower(&mut self, evaluator: &dyn Backend, sample: &Sample<'_>) -> (Result<Graph>, bool) {
        let (mut builder, model) = (Builder::new(evaluator), self.take_model());
        let outcome =
            model.and_then(|model| lower::model::lower(&mut builder, model, &mut self.origin, ops::find, sample));
        self.origin.forget_constants();
        let is_specialized = builder.is_specialized();
        (outcome.map(|()| builder.finish()), is_specialized)
    }

    fn take_model(&mut self) -> Result<proto::Model> {
        let model = std::mem::take(&mut self.model);
        if model.graph.is_some() { Ok(model) } else { file::parse_again(&mut self.origin) }
    }

    fn in_file<T>(&self, outcome: Result<T>) -> Result<T> {
        match self.origin.path() {
            Some(path) => outcome.context(|| path.display()),
            None => outcome,
        }
    }
}

/// The inputs that a run must give, with their declared ranks.
type Inputs = [(String, Option<usize>)];

/// Calls `lower` with a sample in which the first axes have `sizes` and any others the last of those, and an input with no
/// declared rank has `open_rank`.
fn with_sample<T>(inputs: &Inputs, open_rank: usize, sizes: [usize; 4], lower: impl FnOnce(&Sample<'_>) -> T) -> T {
    let rank = |declared: &Option<usize>| declared.unwrap_or(open_rank);
    let mut sizes = sizes.to_vec();
    sizes.resize(inputs.iter().map(|(_, declared)| rank(declared)).max().unwrap_or(0), sizes[3]);
    lower(&inputs.iter().map(|(name, declared)| (&name[..], &sizes[..rank(declared)])).collect::<Vec<_>>())
}
