//! The variants of a model, and the choice between them.
//!
//! A program has fixed ranks and fixed weights. Where a call can change those, the model has a program for each kind of
//! call, which is compiled when it is first needed.

use std::sync::{Arc, Mutex};

use tenstow_core::{Devices, Error, ErrorKind, Result, WithContext, ensure, error, lock, text};
use tenstow_ir::bytecode::{Declaration, Executable, InputSpec};
use tenstow_ir::expr::Evaluator;

use crate::bind::Bindings;
use crate::exec::Arguments;
use crate::module::{MAX_VARIANTS, Module};

/// The names and shapes of a call's inputs.
type Call<'a> = [(&'a str, &'a [usize])];

/// Compiles the variant for a call.
pub type Compiler = Box<dyn FnMut(&Call<'_>) -> Result<Executable> + Send>;

/// One program of a model.
#[derive(Clone)]
pub struct Variant {
    /// The program on its devices.
    pub module: Arc<Module>,
    /// What the model's sessions have worked out for recent shapes.
    pub(crate) bindings: Bindings,
}

impl Variant {
    fn new(module: Module) -> Self {
        Self { module: Arc::new(module), bindings: Bindings::default() }
    }
}

/// The programs of one model, which share its weights. Most models have just one.
pub struct Variants {
    /// The first variant, or else an outline that is never chosen.
    first: Variant,
    is_outline: bool,
    state: Mutex<State>,
}

struct State {
    /// In the order in which they were made, so that each has the weights of those before it.
    compiled: Vec<Variant>,
    compiler: Option<Compiler>,
}

impl Variants {
    /// The variants of a `.stow` file, to which none can be added.
    pub fn stored(modules: Vec<Module>) -> Self {
        Self::of(modules.into_iter().map(Variant::new).collect(), None)
    }

    /// A model whose default variant is `program`. It keeps `compiler` only if there can be others.
    pub fn with_default(program: Executable, devices: &Devices, compiler: Compiler) -> Result<Self> {
        let compiler = program.variance.is_open().then_some(compiler);
        Ok(Self::of(vec![Variant::new(Module::new(program, devices)?)], compiler))
    }

    /// A model that has no variant until it is called, and of which `outline` tells the inputs and outputs.
    pub fn with_outline(outline: Executable, devices: &Devices, compiler: Compiler) -> Result<Self> {
        let state = Mutex::new(State { compiled: Vec::new(), compiler: Some(compiler) });
        Ok(Self { first: Variant::new(Module::new(outline, devices)?), is_outline: true, state })
    }

    fn of(compiled: Vec<Variant>, compiler: Option<Compiler>) -> Self {
        Self { first: compiled[0].clone(), is_outline: false, state: Mutex::new(State { compiled, compiler }) }
    }

    /// A module that tells the model's devices, inputs, outputs and metadata.
    pub fn description(&self) -> &Arc<Module> {
        &self.first.module
    }

    /// The variant that the model had from the start, if it had one.
    pub fn initial(&self) -> Option<&Variant> {
        (!self.is_outline).then_some(&self.first)
    }

    /// Whether calls may need different variants.
    pub fn is_open(&self) -> bool {
        self.is_outline || self.first.module.executable().variance.is_open()
    }

    /// The variants so far, in the order in which they were made. It is an error if there is none.
    pub fn modules(&self) -> Result<Vec<Arc<Module>>> {
        let modules: Vec<_> = lock(&self.state).compiled.iter().map(|variant| Arc::clone(&variant.module)).collect();
        if modules.is_empty() {
            let inputs = &self.first.module.executable().variance.inputs;
            let reason = match inputs.iter().find(|input| input.shape.is_none() && !input.has_default) {
                Some(input) => format!("input '{}' declares no rank", input.name),
                None => "its ranks depend on the sizes of its inputs".into(),
            };
            return Err(error!(InvalidInput, "the model can be compiled only for given shapes, since {reason}"));
        }
        Ok(modules)
    }

    /// The variant for a call on such inputs, which is compiled now if need be. Those whose shape is fixed may be left out.
    pub fn select<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Result<Variant> {
        if !self.is_open() {
            return Ok(self.first.clone());
        }
        let (call, State { compiled, compiler }) = (Vec::from_iter(inputs), &mut *lock(&self.state));
        let mut nearest = None;
        for variant in compiled.iter().filter(|variant| differences(variant.module.executable(), &call).is_empty()) {
            let program = variant.module.executable();
            if Matcher::new(program).suits(program, call.iter().copied())? {
                return Ok(variant.clone());
            }
            nearest = nearest.or(Some(variant));
        }
        let Some(compiler) = compiler else {
            // A guard may fail for a branch that is not taken. If it is, a check there names the node.
            return nearest.cloned().ok_or_else(|| not_stored(compiled, &call));
        };
        ensure!(compiled.len() < MAX_VARIANTS, Unsupported, "the model would need more than {MAX_VARIANTS} variants");
        let _span = tracing::info_span!("variant").entered();
        let shapes = || text::brief_list(call.iter().map(|(name, shape)| format!("'{name}' {}", text::shape(*shape))));
        let program = compiler(&call).map_err(|error| match error.kind() {
            ErrorKind::InvalidModel => error!(InvalidInput, "the model cannot run on {}: {error}", shapes()),
            _ => error,
        })?;
        Matcher::new(&program).suits(&program, call.iter().copied())?;
        let module = Module::after(compiled.last().map(|latest| &*latest.module), program, self.first.module.devices());
        compiled.push(Variant::new(module.context(|| format!("its variant for {}", shapes()))?));
        Ok(compiled[compiled.len() - 1].clone())
    }
}

/// Tests calls against one program, without allocating for those that it suits.
pub(crate) struct Matcher {
    arguments: Arguments,
    sizes: Evaluator,
}

impl Matcher {
    pub fn new(program: &Executable) -> Self {
        let mut sizes = Evaluator::default();
        if let Some(guard) = program.variance.guard {
            // The first evaluation allocates all that later ones need.
            sizes = Evaluator::new(program.symbols, &program.expressions);
            sizes.begin();
            sizes.value(&program.expressions, guard);
        }
        Self { arguments: Arguments::new(program), sizes }
    }

    /// Whether the guard of `program` holds for these inputs. It is an error if the program does not take them.
    pub fn suits<'a>(
        &mut self,
        program: &Executable,
        inputs: impl IntoIterator<Item = (&'a str, &'a [usize])>,
    ) -> Result<bool> {
        let Self { arguments, sizes } = self;
        arguments.clear();
        inputs.into_iter().try_for_each(|(name, shape)| arguments.accept(program, name, None, shape).map(drop))?;
        arguments.expect_all(program, |spec| !spec.is_fixed() || program.variance.input(&spec.name).is_some())?;
        let Some(guard) = program.variance.guard else { return Ok(true) };
        arguments.symbols.iter_enumerated().for_each(|(symbol, &size)| sizes.set(symbol, size));
        sizes.begin();
        Ok(sizes.value(&program.expressions, guard) == 0)
    }
}

/// How a call or a program takes an input that variants differ in.
#[derive(PartialEq)]
enum Form {
    Absent,
    /// It is given, and has this rank if the file declares none.
    Given(Option<usize>),
}

impl Form {
    fn new(declared: &Declaration, rank: Option<usize>) -> Self {
        rank.map_or(Self::Absent, |rank| Self::Given(declared.shape.is_none().then_some(rank)))
    }

    fn describe(&self, declared: &Declaration) -> String {
        let name = &declared.name;
        match self {
            Self::Absent if declared.has_default => format!("the default of '{name}'"),
            Self::Absent => format!("no '{name}'"),
            Self::Given(None) => format!("'{name}' given"),
            Self::Given(Some(rank)) => format!("'{name}' of rank {rank}"),
        }
    }
}

/// Each input that `call` and `program` take in different forms, with those two.
fn differences<'p>(program: &'p Executable, call: &Call<'_>) -> Vec<(&'p Declaration, [Form; 2])> {
    let forms = |declared: &'p Declaration| {
        let given = call.iter().find(|(name, _)| *name == declared.name).map(|(_, shape)| shape.len());
        let taken =
            program.inputs.iter().find(|spec| spec.name == declared.name).map(|spec: &InputSpec| spec.axes.len());
        (declared, [given, taken].map(|rank| Form::new(declared, rank)))
    };
    // A required input that is missing is a mistake, which no variant mends.
    let differs = |(declared, [given, taken]): &(&Declaration, [Form; 2])| {
        given != taken && (declared.has_default || *given != Form::Absent)
    };
    program.variance.inputs.iter().map(forms).filter(differs).collect()
}

/// The refusal of a call for which a `.stow` file has no variant.
fn not_stored(stored: &[Variant], call: &Call<'_>) -> Error {
    let all = stored.iter().map(|variant| differences(variant.module.executable(), call));
    let fewest = all.min_by_key(Vec::len).unwrap_or_default();
    let [wanted, held] =
        [0, 1].map(|side| text::brief_list(fewest.iter().map(|(declared, forms)| forms[side].describe(declared))));
    error!(
        InvalidInput,
        "the file holds no variant of the model for {wanted}; the nearest is for {held}. Compile the ONNX model for these shapes"
    )
}
