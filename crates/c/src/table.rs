//! Which function serves each entry of the API.

use std::ffi::CStr;

use ort_sys::{GraphOptimizationLevel, OrtApi, OrtCompileApi, OrtLoggingLevel};
use tenstow::Metadata;

use crate::abi::{Out, Unused, accept, accept_value, missing, named, release};
use crate::missing::{Refusals, with_missing_entries};
use crate::pairs::Pairs;
use crate::sessions::binding::{self, Binding};
use crate::sessions::session::{INITIALIZERS, INPUTS, OUTPUTS, Session};
use crate::sessions::{metadata, run};
use crate::settings::environment::{Environment, SharedWeights, Threading};
use crate::settings::options::Options;
use crate::settings::providers::{self, ProviderOptions};
use crate::settings::run_options::RunOptions;
use crate::status::{self, Result, Status};
use crate::values::allocator::Allocator;
use crate::values::memory_info::MemoryInfo;
use crate::values::types::{MapType, SequenceType, TensorType, Type};
use crate::values::value::Value;

#[repr(C)]
pub struct Table {
    api: OrtApi,
    /// Room for what is newer than the version of `ort-sys`.
    newer: Refusals<8>,
}

pub static TABLE: Table = Table {
    api: API,
    newer: {
        named!("an entry that ONNX Runtime added after 1.31");
        [missing::<Name, _>(); _]
    },
};

/// C#'s binding reads this table as it starts, so it must be there.
static COMPILE_API: Refusals<32> = {
    named!("OrtCompileApi");
    [missing::<Name, _>(); _]
};

const BUILD: &CStr = match CStr::from_bytes_with_nul(concat!("Tenstow ", env!("CARGO_PKG_VERSION"), "\0").as_bytes()) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

fn create<T: Default>() -> Result<T> {
    Ok(T::default())
}

const API: OrtApi = with_missing_entries! {
    CreateStatus => status::create,
    GetErrorCode => status::code,
    GetErrorMessage => status::message,
    ReleaseStatus => release::<Status>,
    GetBuildInfoString => || BUILD,
    GetCompileApi => || COMPILE_API.as_ptr().cast::<OrtCompileApi>(),

    CreateKeyValuePairs => Pairs::create,
    AddKeyValuePair => Pairs::add,
    RemoveKeyValuePair => Pairs::remove,
    GetKeyValue => Pairs::get,
    GetKeyValuePairs => Pairs::list,
    ReleaseKeyValuePairs => release::<Pairs>,

    CreateEnv => Environment::new,
    CreateEnvWithCustomLogger => Environment::with_logger,
    CreateEnvWithGlobalThreadPools => Environment::with_threads,
    CreateEnvWithCustomLoggerAndGlobalThreadPools => Environment::with_both,
    CreateEnvWithOptions => Environment::with_options,
    EnableTelemetryEvents => accept::<Environment>,
    DisableTelemetryEvents => accept::<Environment>,
    SetLanguageProjection => accept_value::<Environment, Unused>,
    UpdateEnvWithCustomLogLevel => accept_value::<Environment, OrtLoggingLevel>,
    ReleaseEnv => release::<Environment>,
    CreateThreadingOptions => create::<Threading>,
    SetGlobalIntraOpNumThreads => Threading::set_threads,
    SetGlobalInterOpNumThreads => accept_value::<Threading, Unused>,
    SetGlobalSpinControl => accept_value::<Threading, Unused>,
    SetGlobalDenormalAsZero => accept::<Threading>,
    ReleaseThreadingOptions => release::<Threading>,
    CreatePrepackedWeightsContainer => || Ok(SharedWeights),
    ReleasePrepackedWeightsContainer => release::<SharedWeights>,

    CreateSessionOptions => create::<Options>,
    CloneSessionOptions => |options: &Options| Ok(options.clone()),
    AddSessionConfigEntry => Options::add_entry,
    HasSessionConfigEntry => Options::has_entry,
    GetSessionConfigEntry => Options::get_entry,
    GetSessionOptionsConfigEntries => Options::entries,
    SetIntraOpNumThreads => Options::set_threads,
    DisablePerSessionThreads => Options::share_threads,
    AddFreeDimensionOverrideByName => Options::fix_axis,
    SetSessionExecutionMode => Options::set_mode,
    GetSessionExecutionMode => Options::mode,
    EnableMemPattern => Options::set_memory_pattern::<true>,
    DisableMemPattern => Options::set_memory_pattern::<false>,
    GetMemPatternEnabled => Options::has_memory_pattern,
    EnableCpuMemArena => accept::<Options>,
    DisableCpuMemArena => accept::<Options>,
    DisableProfiling => accept::<Options>,
    SetInterOpNumThreads => accept_value::<Options, Unused>,
    SetSessionGraphOptimizationLevel => accept_value::<Options, GraphOptimizationLevel>,
    SetSessionLogId => accept_value::<Options, Unused>,
    SetSessionLogSeverityLevel => accept_value::<Options, Unused>,
    SetSessionLogVerbosityLevel => accept_value::<Options, Unused>,
    SetDeterministicCompute => accept_value::<Options, Unused>,
    SetUserLoggingFunction => |options: &Options, _: Unused, _: Unused| accept(options),
    ReleaseSessionOptions => release::<Options>,

    GetAvailableProviders => providers::available,
    ReleaseAvailableProviders => providers::release_available,
    SessionOptionsAppendExecutionProvider => providers::append_named,
    SessionOptionsAppendExecutionProvider_CUDA => providers::append_cuda_struct,
    SessionOptionsAppendExecutionProvider_CUDA_V2 => providers::append_cuda,
    CreateCUDAProviderOptions => create::<ProviderOptions>,
    UpdateCUDAProviderOptions => ProviderOptions::update,
    GetCUDAProviderOptionsAsString => ProviderOptions::as_text,
    ReleaseCUDAProviderOptions => release::<ProviderOptions>,

    CreateRunOptions => create::<RunOptions>,
    RunOptionsSetTerminate => RunOptions::set_terminate::<true>,
    RunOptionsUnsetTerminate => RunOptions::set_terminate::<false>,
    RunOptionsSetRunTag => RunOptions::set_tag,
    RunOptionsGetRunTag => RunOptions::tag,
    RunOptionsSetRunLogVerbosityLevel => RunOptions::set_verbosity,
    RunOptionsGetRunLogVerbosityLevel => RunOptions::verbosity,
    RunOptionsSetRunLogSeverityLevel => RunOptions::set_severity,
    RunOptionsGetRunLogSeverityLevel => RunOptions::severity,
    AddRunConfigEntry => RunOptions::add_entry,
    GetRunConfigEntry => RunOptions::entry,
    RunOptionsDisableProfiling => accept::<RunOptions>,
    ReleaseRunOptions => release::<RunOptions>,

    CreateSession => Session::from_path,
    CreateSessionFromArray => Session::from_bytes,
    CreateSessionWithPrepackedWeightsContainer => Session::from_path_sharing,
    CreateSessionFromArrayWithPrepackedWeightsContainer => Session::from_bytes_sharing,
    SessionGetInputCount => Session::count::<INPUTS>,
    SessionGetInputName => Session::name::<INPUTS>,
    SessionGetInputTypeInfo => Session::declared_type::<INPUTS>,
    SessionGetMemoryInfoForInputs => Session::memory_infos::<INPUTS>,
    SessionGetOverridableInitializerCount => Session::count::<INITIALIZERS>,
    SessionGetOverridableInitializerName => Session::name::<INITIALIZERS>,
    SessionGetOverridableInitializerTypeInfo => Session::declared_type::<INITIALIZERS>,
    SessionGetOutputCount => Session::count::<OUTPUTS>,
    SessionGetOutputName => Session::name::<OUTPUTS>,
    SessionGetOutputTypeInfo => Session::declared_type::<OUTPUTS>,
    SessionGetMemoryInfoForOutputs => Session::memory_infos::<OUTPUTS>,
    // C#'s binding asks every session for it.
    SessionGetProfilingStartTimeNs => |_: &Session| Ok(0u64),
    Run => run::run,
    RunAsync => run::run_async,
    ReleaseSession => release::<Session>,

    SessionGetModelMetadata => metadata::of,
    ModelMetadataGetProducerName => |model: &Metadata, to: Allocator| to.text(&model.producer_name),
    ModelMetadataGetGraphName => |model: &Metadata, to: Allocator| to.text(&model.graph_name),
    ModelMetadataGetDomain => |model: &Metadata, to: Allocator| to.text(&model.domain),
    ModelMetadataGetDescription => |model: &Metadata, to: Allocator| to.text(&model.description),
    ModelMetadataGetGraphDescription => |model: &Metadata, to: Allocator| to.text(&model.graph_description),
    ModelMetadataGetVersion => |model: &Metadata| Ok(model.version),
    ModelMetadataLookupCustomMetadataMap => metadata::property,
    ModelMetadataGetCustomMetadataMapKeys => metadata::keys,
    ReleaseModelMetadata => release::<Metadata>,

    CreateIoBinding => Binding::new,
    BindInput => Binding::bind_input,
    BindOutput => Binding::bind_output,
    BindOutputToDevice => Binding::bind_output_to_device,
    ClearBoundInputs => Binding::clear_inputs,
    ClearBoundOutputs => Binding::clear_outputs,
    GetBoundOutputNames => Binding::output_names,
    GetBoundOutputValues => Binding::output_values,
    RunWithBinding => binding::run,
    // A run has finished when it returns.
    SynchronizeBoundInputs => accept::<Binding>,
    SynchronizeBoundOutputs => accept::<Binding>,
    ReleaseIoBinding => release::<Binding>,

    CreateMemoryInfo => MemoryInfo::new,
    CreateMemoryInfo_V2 => MemoryInfo::of_device,
    CreateCpuMemoryInfo => MemoryInfo::on_host,
    CompareMemoryInfo => MemoryInfo::compare,
    MemoryInfoGetName => |info: &MemoryInfo| Ok(info.name.as_ptr()),
    MemoryInfoGetId => |info: &MemoryInfo| Ok(info.id),
    MemoryInfoGetMemType => |info: &MemoryInfo| Ok(info.usage),
    MemoryInfoGetType => |info: &MemoryInfo| Ok(info.allocator),
    MemoryInfoGetDeviceType => |info: &MemoryInfo, out: Out<_>| out.set(info.device),
    MemoryInfoGetDeviceMemType => |info: &MemoryInfo| info.kind,
    MemoryInfoGetVendorId => |info: &MemoryInfo| info.vendor,
    ReleaseMemoryInfo => release::<MemoryInfo>,

    GetAllocatorWithDefaultOptions => || Ok(Allocator::heap()),
    CreateAllocator => Session::allocator,
    AllocatorAlloc => Allocator::allocate,
    AllocatorFree => Allocator::free,
    AllocatorGetInfo => Allocator::memory_info,
    AllocatorGetStats => Allocator::statistics,
    ReleaseAllocator => Allocator::release,

    CreateTensorTypeAndShapeInfo => TensorType::create,
    SetTensorElementType => TensorType::set_element,
    SetDimensions => TensorType::set_sizes,
    SetSymbolicDimensions => TensorType::set_axis_names,
    GetTensorElementType => |tensor: &TensorType| Ok(tensor.element),
    GetDimensionsCount => |tensor: &TensorType| Ok(tensor.sizes.len()),
    GetDimensions => TensorType::get_sizes,
    GetSymbolicDimensions => TensorType::get_axis_names,
    GetTensorShapeElementCount => TensorType::count,
    TensorTypeAndShape_HasShape => |tensor: &TensorType| tensor.has_rank,
    ReleaseTensorTypeAndShapeInfo => release::<TensorType>,
    GetOnnxTypeFromTypeInfo => Type::kind,
    GetDenotationFromTypeInfo => Type::denotation,
    CastTypeInfoToTensorInfo => Type::as_tensor,
    CastTypeInfoToMapTypeInfo => Type::as_map,
    CastTypeInfoToSequenceTypeInfo => Type::as_sequence,
    ReleaseTypeInfo => release::<Type>,
    GetMapKeyType => |map: &MapType| Ok(map.key),
    GetMapValueType => |map: &MapType| Ok(Type::clone(&map.value)),
    ReleaseMapTypeInfo => release::<MapType>,
    GetSequenceElementType => |sequence: &SequenceType| Ok(Type::clone(&sequence.item)),
    ReleaseSequenceTypeInfo => release::<SequenceType>,

    CreateTensorAsOrtValue => Value::allocate,
    CreateTensorWithDataAsOrtValue => Value::borrow,
    CreateTensorWithDataAndDeleterAsOrtValue => Value::adopt,
    IsTensor => Value::is_tensor,
    IsSparseTensor => |_: &Value| Ok(false),
    HasValue => |_: &Value| Ok(true),
    GetValueType => Value::kind,
    GetTypeInfo => Value::value_type,
    GetTensorTypeAndShape => Value::tensor_type,
    GetTensorElementTypeAndShapeDataReference => Value::borrow_type,
    GetTensorMemoryInfo => Value::memory_info,
    GetTensorSizeInBytes => Value::byte_len,
    GetTensorData => Value::data,
    GetTensorMutableData => Value::data,
    TensorAt => Value::at,
    GetValueCount => Value::item_count,
    GetValue => Value::item,
    FillStringTensor => Value::set_strings,
    FillStringTensorElement => Value::set_string,
    GetResizedStringTensorElementBuffer => Value::resize_string,
    GetStringTensorDataLength => Value::strings_len,
    GetStringTensorElementLength => Value::string_len,
    GetStringTensorContent => Value::get_strings,
    GetStringTensorElement => Value::get_string,
    ReleaseValue => release::<Value>,
};
