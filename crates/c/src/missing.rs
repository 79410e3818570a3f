//! The entries that Tenstow does not implement: custom operators, sparse tensors, graphs, other providers, profiling and the like.
//!
//! Each fails with its own name. One that returns no status does nothing, and returns null or zero.

/// A table of entries that only fail, whatever their arguments.
pub type Refusals<const LEN: usize> = [unsafe extern "system" fn() -> ort_sys::OrtStatusPtr; LEN];

/// An `OrtApi` of the given entries and the missing ones. The compiler sees to it that each is in exactly one list.
/// A name in quotes is the header's, where `ort-sys` has another.
macro_rules! with_missing_entries {
    (@[$($name:ident => $function:expr,)*] $($missing:ident $(= $in_header:literal)?)*) => {
        ort_sys::OrtApi {
            $($name: {
                $crate::abi::named!(stringify!($name));
                $crate::abi::serve::<Name, _, _, _>($function)
            },)*
            $($missing: {
                $crate::abi::named!([$($in_header,)? stringify!($missing)][0]);
                $crate::abi::missing::<Name, _>()
            },)*
        }
    };
    ($($served:tt)*) => {
        $crate::missing::with_missing_entries! {
            @[$($served)*]
            SetOptimizedModelFilePath EnableProfiling CreateCustomOpDomain CustomOpDomain_Add AddCustomOpDomain
            RegisterCustomOpsLibrary AddFreeDimensionOverride CreateValue CreateOpaqueValue GetOpaqueValue
            KernelInfoGetAttribute_float KernelInfoGetAttribute_int64 KernelInfoGetAttribute_string
            KernelContext_GetInputCount KernelContext_GetOutputCount KernelContext_GetInput KernelContext_GetOutput
            ReleaseCustomOpDomain SessionEndProfiling CreateAndRegisterAllocator
            AddInitializer SessionOptionsAppendExecutionProvider_ROCM SessionOptionsAppendExecutionProvider_OpenVINO
            CreateArenaCfg ReleaseArenaCfg SessionOptionsAppendExecutionProvider_TensorRT SetCurrentGpuDeviceId
            GetCurrentGpuDeviceId KernelInfoGetAttributeArray_float KernelInfoGetAttributeArray_int64 CreateArenaCfgV2
            SessionOptionsAppendExecutionProvider_TensorRT_V2 CreateTensorRTProviderOptions
            UpdateTensorRTProviderOptions GetTensorRTProviderOptionsAsString ReleaseTensorRTProviderOptions
            EnableOrtCustomOps RegisterAllocator UnregisterAllocator CreateSparseTensorAsOrtValue FillSparseTensorCoo
            FillSparseTensorCsr FillSparseTensorBlockSparse CreateSparseTensorWithValuesAsOrtValue UseCooIndices
            UseCsrIndices UseBlockSparseIndices GetSparseTensorFormat GetSparseTensorValuesTypeAndShape
            GetSparseTensorValues GetSparseTensorIndicesTypeShape GetSparseTensorIndices
            KernelContext_GetGPUComputeStream GetExecutionProviderApi SessionOptionsSetCustomCreateThreadFn
            SessionOptionsSetCustomThreadCreationOptions SessionOptionsSetCustomJoinThreadFn
            SetGlobalCustomCreateThreadFn SetGlobalCustomThreadCreationOptions SetGlobalCustomJoinThreadFn
            SessionOptionsAppendExecutionProvider_MIGraphX AddExternalInitializers CreateOpAttr ReleaseOpAttr CreateOp
            InvokeOp ReleaseOp CopyKernelInfo ReleaseKernelInfo GetTrainingApi
            SessionOptionsAppendExecutionProvider_CANN CreateCANNProviderOptions UpdateCANNProviderOptions
            GetCANNProviderOptionsAsString ReleaseCANNProviderOptions SetGlobalIntraOpThreadAffinity
            RegisterCustomOpsLibrary_V2 RegisterCustomOpsUsingFunction KernelInfo_GetInputCount
            KernelInfo_GetOutputCount KernelInfo_GetInputName KernelInfo_GetOutputName KernelInfo_GetInputTypeInfo
            KernelInfo_GetOutputTypeInfo KernelInfoGetAttribute_tensor SessionOptionsAppendExecutionProvider_Dnnl
            CreateDnnlProviderOptions UpdateDnnlProviderOptions GetDnnlProviderOptionsAsString
            ReleaseDnnlProviderOptions KernelInfo_GetNodeName KernelInfo_GetLogger KernelContext_GetLogger
            Logger_LogMessage Logger_GetLoggingSeverityLevel KernelInfoGetConstantInput_tensor
            CastTypeInfoToOptionalTypeInfo GetOptionalContainedTypeInfo KernelContext_GetAllocator
            CreateROCMProviderOptions UpdateROCMProviderOptions GetROCMProviderOptionsAsString
            ReleaseROCMProviderOptions CreateAndRegisterAllocatorV2 UpdateTensorRTProviderOptionsWithValue
            GetTensorRTProviderOptionsByName UpdateCUDAProviderOptionsWithValue GetCUDAProviderOptionsByName
            KernelContext_GetResource ShapeInferContext_GetInputCount ShapeInferContext_GetInputTypeShape
            ShapeInferContext_GetAttribute ShapeInferContext_SetOutputTypeShape ReadOpAttr KernelContext_ParallelFor
            SessionOptionsAppendExecutionProvider_OpenVINO_V2 SessionOptionsAppendExecutionProvider_VitisAI
            KernelContext_GetScratchBuffer KernelInfoGetAllocator CreateLoraAdapter
            AddExternalInitializersFromMemory = "AddExternalInitializersFromFilesInMemory"
            CreateLoraAdapterFromArray ReleaseLoraAdapter RunOptionsAddActiveLoraAdapter SetEpDynamicOptions
            ReleaseValueInfo ReleaseNode ReleaseGraph ReleaseModel GetValueInfoName GetValueInfoTypeInfo
            GetModelEditorApi SessionOptionsSetLoadCancellationFlag RegisterExecutionProviderLibrary
            UnregisterExecutionProviderLibrary GetEpDevices SessionOptionsAppendExecutionProvider_V2
            SessionOptionsSetEpSelectionPolicy SessionOptionsSetEpSelectionPolicyDelegate HardwareDevice_Type
            HardwareDevice_VendorId HardwareDevice_Vendor HardwareDevice_DeviceId HardwareDevice_Metadata
            EpDevice_EpName EpDevice_EpVendor EpDevice_EpMetadata EpDevice_EpOptions EpDevice_Device GetEpApi
            ValueInfo_GetValueProducer ValueInfo_GetValueNumConsumers ValueInfo_GetValueConsumers
            ValueInfo_GetInitializerValue ValueInfo_GetExternalInitializerInfo ValueInfo_IsRequiredGraphInput
            ValueInfo_IsOptionalGraphInput ValueInfo_IsGraphOutput ValueInfo_IsConstantInitializer
            ValueInfo_IsFromOuterScope Graph_GetName Graph_GetModelPath Graph_GetOnnxIRVersion Graph_GetNumOperatorSets
            Graph_GetOperatorSets Graph_GetNumInputs Graph_GetInputs Graph_GetNumOutputs Graph_GetOutputs
            Graph_GetNumInitializers Graph_GetInitializers Graph_GetNumNodes Graph_GetNodes Graph_GetParentNode
            Graph_GetGraphView Node_GetId Node_GetName Node_GetOperatorType Node_GetDomain Node_GetSinceVersion
            Node_GetNumInputs Node_GetInputs Node_GetNumOutputs Node_GetOutputs Node_GetNumImplicitInputs
            Node_GetImplicitInputs Node_GetNumAttributes Node_GetAttributes Node_GetAttributeByName
            OpAttr_GetTensorAttributeAsOrtValue OpAttr_GetType OpAttr_GetName Node_GetNumSubgraphs Node_GetSubgraphs
            Node_GetGraph Node_GetEpName ReleaseExternalInitializerInfo ExternalInitializerInfo_GetFilePath
            ExternalInitializerInfo_GetFileOffset ExternalInitializerInfo_GetByteSize EpDevice_MemoryInfo
            CreateSharedAllocator GetSharedAllocator ReleaseSharedAllocator SessionGetEpDeviceForInputs
            CreateSyncStreamForEpDevice SyncStream_GetHandle ReleaseSyncStream CopyTensors Graph_GetModelMetadata
            GetModelCompatibilityForEpDevices CreateExternalInitializerInfo KernelInfo_GetConfigEntries
            KernelInfo_GetOperatorDomain KernelInfo_GetOperatorType KernelInfo_GetOperatorSinceVersion GetInteropApi
            SessionGetEpDeviceForOutputs GetNumHardwareDevices GetHardwareDevices
            GetHardwareDeviceEpIncompatibilityDetails DeviceEpIncompatibilityDetails_GetReasonsBitmask
            DeviceEpIncompatibilityDetails_GetNotes DeviceEpIncompatibilityDetails_GetErrorCode
            ReleaseDeviceEpIncompatibilityDetails GetCompatibilityInfoFromModel GetCompatibilityInfoFromModelBytes
            Session_GetEpGraphAssignmentInfo EpAssignedSubgraph_GetEpName
            EpAssignedSubgraph_GetNodes EpAssignedNode_GetName EpAssignedNode_GetDomain EpAssignedNode_GetOperatorType
            RunOptionsSetSyncStream RunOptionsEnableProfiling KernelInfoGetAttributeArray_string
            SetPerSessionThreadPoolCallbacks SessionReleaseCapturedGraph GetExperimentalFunction
            KernelContext_GetSyncStream SessionOptionsSetWeightlessSourceModelBuffer KernelContext_GetPreallocatedOutput
            SessionOptionsSetEpContextDataReadFunc GetModelPackageApi
        }
    };
}
pub(crate) use with_missing_entries;
