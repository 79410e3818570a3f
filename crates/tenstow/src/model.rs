//! Loading models.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tenstow_core::{DType, Destination, Metadata, Result, WithContext, ensure, sys};
use tenstow_ir::bytecode::{Axis, Declaration, Executable, InputSpec, OutputSpec};
use tenstow_onnx::OnnxFile;
use tenstow_vm::{PlannedInput, Variants, stow};

use crate::loading::{Compile, compile_whole, import, open};
use crate::{Device, Encoding, Input, Plan, Session};

/// A compiled model on a device. It is cheap to clone, and all its clones and sessions share one copy of the weights.
#[derive(Clone)]
pub struct Model {
    pub(crate) variants: Arc<Variants>,
    /// The ONNX file that the model came from.
    source: Option<Arc<Path>>,
}

impl Model {
    /// Compiles the ONNX file at `path` for inputs of any size that it allows, or opens the [saved](Model::save) model there.
    ///
    /// The weights are read when the first [session](Model::session) is made, so a [plan](Model::plan) never waits for
    /// them. The model's files must not change until then; under a memory limit, for as long as it lives, since weights that
    /// don't fit are read again in each run. The CPU maps the weights of a `.stow` file, so that file may be replaced or
    /// removed but never changed in place; see [`map_weights`](crate::DeviceBuilder::map_weights). The same goes for an
    /// ONNX model that may need further [variants](Model::compile_for).
    ///
    /// A file that is loaded on `device` already is not compiled again, and the two models share their weights. It is loaded
    /// anew if it or its external data has been replaced or rewritten, or if it draws random numbers from a seed.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::load_split(path, &[device])
    }

    /// Loads a model as [`Model::load`] does, split by layers over `devices` in their order, with about as many
    /// weights on each.
    pub fn load_split(path: impl AsRef<Path>, devices: &[&Device]) -> Result<Self> {
        ensure!(!devices.is_empty(), InvalidInput, "a model needs at least one device");
        let (path, files, devices) = (path.as_ref(), &devices[0].files, crate::device::with_host(devices));
        let variants = files.get_or_load(path, &devices, || open(path, &devices, compile_whole()))?;
        Ok(Self::of_file(path, variants))
    }

    /// Loads a model that shares nothing with any other. If it is an ONNX file, `compile` makes its program.
    pub(crate) fn load_with(path: &Path, device: &Device, compile: Compile) -> Result<Self> {
        let (variants, _) = open(path, &crate::device::with_host(&[device]), compile)?;
        Ok(Self::of_file(path, Arc::new(variants)))
    }

    fn of_file(path: &Path, variants: Arc<Variants>) -> Self {
        Self { variants, source: path.canonicalize().ok().filter(|path| !stow::is_stow(path)).map(Into::into) }
    }

    /// Loads a `.stow` file, or an ONNX model with no external data, that is in memory. The model keeps `bytes`.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>, device: &Device) -> Result<Self> {
        Self::from_owner(bytes.into(), device)
    }

    /// Loads a model as [`Model::from_bytes`] does, from bytes that are not copied: those of an `Arc<[u8]>`, of
    /// `include_bytes!`, or of another language's object. The model may keep `owner`, and any thread may drop it.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static, device: &Device) -> Result<Self> {
        let devices = crate::device::with_host(&[device]);
        let _span = tracing::info_span!("load").entered();
        let variants = match owner.as_ref().starts_with(&stow::MAGIC) {
            true => stow::from_bytes(owner, &devices).map(Variants::stored),
            false => import(OnnxFile::from_bytes(owner)?, &devices, compile_whole()),
        };
        Ok(Self { variants: Arc::new(variants?), source: None })
    }

    /// Writes the compiled program and its packed weights as a `.stow` file, which [loads](Model::load) in milliseconds and
    /// whose weights all processes share. It runs on any device, and in any later release.
    ///
    /// A file at `path` is replaced only once the new one is whole, and never if it is the ONNX file of this model. The same
    /// model and device give the same bytes.
    ///
    /// The file holds the [variants](Model::compile_for) that have been compiled so far, and refuses calls that need others.
    ///
    /// ```no_run
    /// # use tenstow::{Device, Model};
    /// let cpu = Device::cpu();
    /// Model::load("model.onnx", &cpu)?.save("model.stow")?;
    /// let session = Model::load("model.stow", &cpu)?.session()?;
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, mut outcome) = (path.as_ref(), Ok(()));
        let is_source = path.canonicalize().is_ok_and(|target| self.source.as_deref() == Some(&target));
        ensure!(
            !is_source,
            InvalidInput,
            "{} is the model itself, which a .stow file cannot give back",
            path.display()
        );
        let variants = self.variants.modules()?;
        let written = Destination::new(path)?.write(|file| {
            outcome = stow::write(&variants, file).context(|| path.display());
            outcome.clone().map_err(std::io::Error::other)?;
            // Otherwise a power cut could leave the new name on half of the contents.
            if sys::is_special(path) { Ok(()) } else { file.sync_all() }
        });
        outcome.and(written)
    }

    /// Compiles the variant of the model that inputs of these shapes need, unless that has been done. Runs and plans do so
    /// too; this is for a server that should not compile under load, and for choosing what [`Model::save`] writes.
    ///
    /// Most models have one variant. There are more where a call decides a rank, through a `Squeeze` with no axes or an
    /// input with no declared rank, or [overrides an initializer](Model::overridable_initializers). They share their weights.
    ///
    /// ```no_run
    /// # use tenstow::{Device, Model};
    /// let model = Model::load("ends_in_squeeze.onnx", &Device::cpu())?;
    /// model.compile_for(&[("x", &[1, 64])])?;
    /// model.save("for_any_batch.stow")?;
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for shapes that the model refuses, and for a variant that its `.stow` file does not hold.
    pub fn compile_for(&self, shapes: &[(&str, &[usize])]) -> Result<()> {
        self.variants.select(shapes.iter().copied()).map(drop)
    }

    /// The inputs that each run must be given.
    pub fn inputs(&self) -> Vec<TensorInfo> {
        let parts = |axis: &Axis| match axis {
            Axis::Fixed(size) => (Some(*size), String::new()),
            Axis::Dynamic { label, .. } => (None, label.clone()),
        };
        let info = |spec: &InputSpec| match self.description().variance.input(&spec.name) {
            Some(declared) => (!declared.has_default).then(|| TensorInfo::declared(declared)),
            None => {
                let (shape, labels): (_, Vec<_>) = spec.axes.iter().map(parts).unzip();
                Some(TensorInfo::new(&spec.name, spec.dtype, shape, &labels))
            }
        };
        let encoded = |info: TensorInfo| TensorInfo {
            encoding: self.description().strings.inputs.contains(&info.name).then_some(Encoding::Strings),
            ..info
        };
        self.description().inputs.iter().filter_map(info).map(encoded).collect()
    }

    /// The initializers that the file also lists as inputs. A run may be given any of them in place of its stored value.
    pub fn overridable_initializers(&self) -> Vec<TensorInfo> {
        let inputs = self.description().variance.inputs.iter();
        inputs.filter(|input| input.has_default).map(TensorInfo::declared).collect()
    }

    /// The outputs that the model returns, in order.
    pub fn outputs(&self) -> Vec<TensorInfo> {
        let info = |(position, OutputSpec { name, dtype, shape, labels, encoding }): (usize, &OutputSpec)| {
            let declared = self.description().variance.outputs.get(position);
            let info =
                declared.map_or_else(|| TensorInfo::new(name, *dtype, shape.clone(), labels), TensorInfo::declared);
            TensorInfo { encoding: encoding.clone(), ..info }
        };
        self.description().outputs.iter().enumerate().map(info).collect()
    }

    /// Every string that the model mentions, such as its classes and categories. An input or an output whose
    /// [encoding](TensorInfo::encoding) is [`Encoding::Strings`] holds positions in this list.
    pub fn strings(&self) -> &[String] {
        &self.description().strings.table
    }

    /// What the model's file says about it. A `.stow` file keeps this.
    pub fn metadata(&self) -> &Metadata {
        &self.description().metadata
    }

    /// The memory that a run on inputs of these shapes takes. It allocates no tensor and reads no weight. Inputs whose
    /// shape is fixed may be left out. It takes the device's limit into account; if the run does not fit that, it is the
    /// plan at the [least limit](crate::DevicePlan::minimum_limit_bytes).
    ///
    /// ```
    /// # use tenstow::{Device, Model};
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    /// let model = Model::load("examples/digits/model.onnx", &Device::cpu())?;
    /// let plan = model.plan(&[("image", &[32, 8, 8])])?;
    /// assert!(plan.exact && plan.devices[0].minimum_limit_bytes < 64 << 20);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn plan(&self, shapes: &[(&str, &[usize])]) -> Result<Plan> {
        self.plan_inputs(shapes.iter().map(|&(name, shape)| PlannedInput::shaped(name, shape)), None)
    }

    /// The [plan](Model::plan) for these very inputs. It is exact also where a size or a branch depends on their values
    /// directly, as on a flag or a sample rate. Only values that are on the host count, and any input may be a
    /// [placeholder](Input::placeholder).
    pub fn plan_for(&self, inputs: &[(&str, Input<'_>)]) -> Result<Plan> {
        self.plan_inputs(inputs.iter().map(|(name, input)| input.planned(name)), None)
    }

    /// The [plan](Model::plan_for) of a run in which each [size that depends on data](Plan::data_sizes) is at most what
    /// `bounds` says, or what the model itself allows. If every size has a bound, the plan is an
    /// [upper bound](Plan::upper_bound).
    ///
    /// ```no_run
    /// # use tenstow::{Device, Input, Model};
    /// let model = Model::load("speech.onnx", &Device::cpu())?;
    /// let plan = model.plan_assuming(&[("phonemes", Input::placeholder(&[1, 100]))], &[("frames", 2000)])?;
    /// assert!(plan.upper_bound);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for a name that is no such size, and for bounds at which the model refuses its own sizes.
    pub fn plan_assuming(&self, inputs: &[(&str, Input<'_>)], bounds: &[(&str, i64)]) -> Result<Plan> {
        self.plan_inputs(inputs.iter().map(|(name, input)| input.planned(name)), Some(bounds))
    }

    fn plan_inputs<'a>(
        &self,
        inputs: impl Iterator<Item = PlannedInput<'a>> + Clone,
        bounds: Option<&[(&str, i64)]>,
    ) -> Result<Plan> {
        let _span = tracing::debug_span!("plan").entered();
        let module = self.variants.select(inputs.clone().map(|input| (input.name, input.shape)))?.module;
        let (plans, sizes) = tenstow_vm::plan(&module, inputs, bounds)?;
        Ok(Plan::new(plans, sizes, module.devices()))
    }

    /// A session in which to run the model. Make one for each thread.
    pub fn session(&self) -> Result<Session> {
        Session::new(self)
    }

    /// A listing of each variant's program, for people to read. Its form may change.
    pub fn bytecode(&self) -> String {
        let variants = self.variants.modules().unwrap_or_default();
        variants.iter().map(|variant| variant.executable().to_string()).collect::<Vec<_>>().join("\n")
    }

    fn description(&self) -> &Executable {
        self.variants.description().executable()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}

/// An input or an output of a [`Model`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's name.
    pub name: String,
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// The size of each axis, or `None` where it can differ from run to run. An output whose rank depends on a
    /// branch, or on which axes have size 1, is listed with its highest.
    pub shape: Vec<Option<usize>>,
    /// What the file calls each axis whose size can differ, such as `batch`; otherwise empty. Equal names promise nothing.
    pub axis_names: Vec<String>,
    /// False if the file declares no rank, and the tensor may have any. `shape` is then empty.
    pub has_rank: bool,
    /// What the numbers stand for, if the model declares strings, maps or a sequence here.
    pub encoding: Option<Encoding>,
}

impl TensorInfo {
    fn declared(Declaration { name, dtype, shape, labels, .. }: &Declaration) -> Self {
        Self { has_rank: shape.is_some(), ..Self::new(name, *dtype, shape.clone().unwrap_or_default(), labels) }
    }

    fn new(name: &str, dtype: DType, shape: Vec<Option<usize>>, labels: &[String]) -> Self {
        let label = |axis: usize| labels.get(axis).filter(|_| shape[axis].is_none()).cloned().unwrap_or_default();
        Self {
            name: name.into(),
            dtype,
            axis_names: (0..shape.len()).map(label).collect(),
            shape,
            has_rank: true,
            encoding: None,
        }
    }
}
