//! The part of cuDNN's backend API that we need. The numbers are from `cudnn_graph.h`.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
    sync::OnceLock,
};

use crate::backend::cuda::library::{self, Version, Wanted, function_table};

/// Why cuDNN cannot take a call. It is only logged, as our own kernels can take any.
pub(in crate::backend::cuda) type Refusal = String;

type Pointer = *mut c_void;

/// `cudnnBackendDescriptorType_t`.
#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub(super) enum Kind {
    Pointwise = 0,
    Convolution = 1,
    Engine = 2,
    EngineConfig = 3,
    Heuristic = 4,
    ExecutionPlan = 5,
    ConvolutionOperation = 10,
    WeightGradientOperation = 11,
    InputGradientOperation = 12,
    PointwiseOperation = 13,
    OperationGraph = 15,
    VariantPack = 16,
    Tensor = 17,
    Matmul = 18,
    MatmulOperation = 19,
    Reduction = 21,
    ReductionOperation = 22,
    ReshapeOperation = 31,
}

/// `cudnnBackendAttributeName_t`.
#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub(super) enum Attribute {
    PointwiseMode = 0,
    PointwisePrecision = 1,
    PointwiseAxis = 9,
    ConvolutionPrecision = 100,
    ConvolutionMode = 101,
    ConvolutionDilations = 102,
    ConvolutionStrides = 103,
    ConvolutionPaddingsAfter = 104,
    ConvolutionPaddingsBefore = 105,
    ConvolutionDimensions = 106,
    HeuristicMode = 200,
    HeuristicGraph = 201,
    HeuristicResults = 202,
    ConfigEngine = 300,
    PlanHandle = 400,
    PlanEngineConfig = 401,
    PlanWorkspaceSize = 402,
    ForwardAlpha = 700,
    ForwardBeta = 701,
    ForwardSettings = 702,
    ForwardW = 703,
    ForwardX = 704,
    ForwardY = 705,
    InputGradientAlpha = 706,
    InputGradientBeta = 707,
    InputGradientSettings = 708,
    InputGradientW = 709,
    InputGradientX = 710,
    InputGradientY = 711,
    WeightGradientAlpha = 712,
    WeightGradientBeta = 713,
    WeightGradientSettings = 714,
    WeightGradientW = 715,
    WeightGradientX = 716,
    WeightGradientY = 717,
    PointwiseSettings = 750,
    PointwiseX = 751,
    PointwiseB = 752,
    PointwiseY = 753,
    PointwiseT = 758,
    GraphHandle = 800,
    GraphOperations = 801,
    TensorAlignment = 900,
    TensorDataType = 901,
    TensorDimensions = 902,
    TensorStrides = 903,
    TensorId = 906,
    TensorIsVirtual = 907,
    TensorIsByValue = 908,
    PackIds = 1000,
    PackPointers = 1001,
    PackWorkspace = 1003,
    EngineNumericalNotes = 1303,
    MatmulPrecision = 1500,
    MatmulA = 1520,
    MatmulB = 1521,
    MatmulC = 1522,
    MatmulSettings = 1523,
    ReductionOperator = 1600,
    ReductionPrecision = 1601,
    ReductionX = 1610,
    ReductionY = 1611,
    ReductionSettings = 1612,
    ReshapeX = 2200,
    ReshapeY = 2201,
}

/// `cudnnBackendAttributeType_t`.
#[derive(Clone, Copy)]
#[repr(i32)]
enum Type {
    Handle = 0,
    Data = 1,
    Boolean = 2,
    Int64 = 3,
    Float = 4,
    Double = 5,
    Address = 6,
    ConvolutionMode = 7,
    HeuristicMode = 8,
    NumericalNote = 11,
    PointwiseMode = 14,
    Descriptor = 15,
    ReductionOperator = 18,
}

const HEURISTIC_MODE_A: i32 = 3;
const CROSS_CORRELATION: i32 = 1;

/// `cudnnBackendNumericalNote_t`.
#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cuda) enum Note {
    TensorCores = 0,
    NarrowsInputs = 1,
    NarrowsSums = 2,
}

/// An attribute's value.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Handle(&'a Handle),
    DataType(i32),
    Boolean(bool),
    Integers(&'a [i64]),
    Addresses(&'a [u64]),
    Float(f32),
    Double(f64),
    CrossCorrelation,
    QuickHeuristic,
    PointwiseMode(i32),
    ReductionOperator(i32),
    Descriptor(&'a Descriptor),
    Descriptors(&'a [Descriptor]),
}

function_table! {
    struct Functions {
        fn cudnnGetVersion() -> usize;
        fn cudnnGetCudartVersion() -> usize;
        fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
        fn cudnnCreate(*mut Pointer) -> i32;
        fn cudnnDestroy(Pointer) -> i32;
        fn cudnnSetStream(Pointer, Pointer) -> i32;
        fn cudnnBackendCreateDescriptor(Kind, *mut Pointer) -> i32;
        fn cudnnBackendDestroyDescriptor(Pointer) -> i32;
        fn cudnnBackendSetAttribute(Pointer, Attribute, Type, i64, *const c_void) -> i32;
        fn cudnnBackendGetAttribute(Pointer, Attribute, Type, i64, *mut i64, Pointer) -> i32;
        fn cudnnBackendFinalize(Pointer) -> i32;
        fn cudnnBackendExecute(Pointer, Pointer, Pointer) -> i32;
    }
}

pub(super) struct Api {
    /// As `10000 * major + 100 * minor + patch`.
    pub version: usize,
    functions: Functions,
}

impl Api {
    /// Loads cuDNN once. `newest` is the major version of CUDA that the driver and the card take.
    pub fn get(newest: u32, arch: u32) -> Result<&'static Api, Refusal> {
        static API: OnceLock<Result<Api, Refusal>> = OnceLock::new();
        API.get_or_init(|| Api::find(newest, arch))
            .as_ref()
            .map_err(Refusal::clone)
    }

    fn find(newest: u32, arch: u32) -> Result<Api, Refusal> {
        // Earlier ones mask with another value, or have known faults in attention.
        const OLDEST: usize = 91002;
        const FIRST_WITHOUT_VOLTA: usize = 91100;
        let (title, package, served) = match arch {
            75.. => (
                "cuDNN 9.10.2 or later",
                "nvidia-cudnn-cu12",
                OLDEST..usize::MAX,
            ),
            _ => (
                "cuDNN 9.10.2, the last for this GPU",
                "nvidia-cudnn-cu12==9.10.2.21",
                OLDEST..FIRST_WITHOUT_VOLTA,
            ),
        };
        let wanted = Wanted {
            title,
            // `libcudnn` only forwards to this one, and aborts if it is missing.
            files: &[library::file_name("cudnn_graph", 9)],
            wheel_folder: "cudnn",
            package,
        };
        let found = library::find(&wanted, |library, _| {
            let functions = Functions::resolve(library)?;
            // SAFETY: both only report a number.
            let (version, cuda) = unsafe {
                (
                    (functions.cudnnGetVersion)(),
                    (functions.cudnnGetCudartVersion)(),
                )
            };
            if !served.contains(&version) {
                return Err(format!("its version is {}", Version::of(version)));
            }
            if cuda / 1000 > newest as usize {
                return Err(format!(
                    "this driver and GPU need one built for CUDA {newest}"
                ));
            }
            load_dependencies(cuda as u32 / 1000)?;
            Ok(Api { version, functions })
        });
        found.map_err(|error| error.to_string())
    }

    fn check(&self, status: i32, subject: impl std::fmt::Debug) -> Result<(), Refusal> {
        if status == 0 {
            return Ok(());
        }
        let mut message = [0u8; 512];
        // SAFETY: cuDNN writes at most the given number of bytes.
        unsafe {
            (self.functions.cudnnGetLastErrorString)(message.as_mut_ptr().cast(), message.len() - 1)
        };
        let message = CStr::from_bytes_until_nul(&message).unwrap_or_default();
        Err(format!(
            "{subject:?} gave status {status}: {}",
            message.to_string_lossy()
        ))
    }
}

/// cuDNN opens these by name when it first plans, and can abort the process if it fails to. Once
/// they are loaded, it cannot fail.
fn load_dependencies(cuda: u32) -> Result<(), Refusal> {
    for (stem, wheel_folder) in [("cublasLt", "cublas"), ("nvrtc", "cuda_nvrtc")] {
        let files = [library::file_name(stem, cuda)];
        let wanted = Wanted {
            title: stem,
            files: &files,
            wheel_folder,
            package: "",
        };
        library::find(&wanted, |_, _| Ok(())).map_err(|_| format!("it needs {}", files[0]))?;
    }
    Ok(())
}

/// cuDNN's state for the context that was current at its creation.
pub(super) struct Handle {
    pub api: &'static Api,
    raw: Pointer,
}

// SAFETY: any thread may use a handle, one at a time, and it is not `Sync`.
unsafe impl Send for Handle {}

impl Handle {
    /// # Safety
    /// `stream` belongs to the current context, and both outlive the handle.
    pub unsafe fn new(api: &'static Api, stream: Pointer) -> Result<Self, Refusal> {
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for writing.
        let status = unsafe { (api.functions.cudnnCreate)(&mut raw) };
        api.check(status, "cudnnCreate")?;
        let handle = Handle { api, raw };
        // SAFETY: the handle is live, and the caller vouches for the stream.
        let status = unsafe { (api.functions.cudnnSetStream)(raw, stream) };
        api.check(status, "cudnnSetStream")?;
        Ok(handle)
    }

    /// # Safety
    /// The pack's addresses hold the plan's tensors and workspace.
    pub unsafe fn execute(&self, plan: &Descriptor, pack: &Descriptor) -> Result<(), Refusal> {
        // SAFETY: all three are live, and the caller vouches for the memory.
        let status =
            unsafe { (self.api.functions.cudnnBackendExecute)(self.raw, plan.raw, pack.raw) };
        self.api.check(status, "cudnnBackendExecute")
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.api.functions.cudnnDestroy)(self.raw) };
    }
}

/// One of cuDNN's objects. Keep those that it was made from for as long as it lives.
pub(super) struct Descriptor {
    api: &'static Api,
    raw: Pointer,
}

// SAFETY: descriptors are not tied to a thread, and this type is not `Sync`.
unsafe impl Send for Descriptor {}

impl Descriptor {
    /// Creates, fills and finalizes a descriptor.
    pub fn new(
        api: &'static Api,
        kind: Kind,
        attributes: &[(Attribute, Value)],
    ) -> Result<Self, Refusal> {
        let descriptor = Self::blank(api, kind)?;
        for &(name, value) in attributes {
            descriptor.set(name, value)?;
        }
        descriptor.finalize(kind)?;
        Ok(descriptor)
    }

    fn blank(api: &'static Api, kind: Kind) -> Result<Self, Refusal> {
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for writing.
        let status = unsafe { (api.functions.cudnnBackendCreateDescriptor)(kind, &mut raw) };
        api.check(status, kind)?;
        Ok(Descriptor { api, raw })
    }

    fn finalize(&self, kind: Kind) -> Result<(), Refusal> {
        // SAFETY: the descriptor is live.
        let status = unsafe { (self.api.functions.cudnnBackendFinalize)(self.raw) };
        self.api.check(status, kind)
    }

    fn set(&self, name: Attribute, value: Value) -> Result<(), Refusal> {
        match value {
            Value::Handle(handle) => self.set_array(name, Type::Handle, &[handle.raw]),
            Value::DataType(code) => self.set_array(name, Type::Data, &[code]),
            Value::Boolean(flag) => self.set_array(name, Type::Boolean, &[flag]),
            Value::Integers(values) => self.set_array(name, Type::Int64, values),
            Value::Addresses(addresses) => self.set_array(name, Type::Address, addresses),
            Value::Float(number) => self.set_array(name, Type::Float, &[number]),
            Value::Double(number) => self.set_array(name, Type::Double, &[number]),
            Value::CrossCorrelation => {
                self.set_array(name, Type::ConvolutionMode, &[CROSS_CORRELATION])
            }
            Value::QuickHeuristic => self.set_array(name, Type::HeuristicMode, &[HEURISTIC_MODE_A]),
            Value::PointwiseMode(code) => self.set_array(name, Type::PointwiseMode, &[code]),
            Value::ReductionOperator(code) => {
                self.set_array(name, Type::ReductionOperator, &[code])
            }
            Value::Descriptor(one) => self.set_array(name, Type::Descriptor, &[one.raw]),
            Value::Descriptors(many) => self.set_array(name, Type::Descriptor, &pointers(many)),
        }
    }

    fn set_array<T>(&self, name: Attribute, tag: Type, values: &[T]) -> Result<(), Refusal> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: `set` pairs each tag with its element type, and cuDNN copies the array.
        let status = unsafe {
            (self.api.functions.cudnnBackendSetAttribute)(self.raw, name, tag, count, values)
        };
        self.api.check(status, name)
    }

    /// Fills the start of `values`, whose elements match `tag`, and gives how many there were.
    fn get<T>(&self, name: Attribute, tag: Type, values: &mut [T]) -> Result<usize, Refusal> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: cuDNN writes at most `room` elements of the type that `tag` names.
        let status = unsafe {
            (self.api.functions.cudnnBackendGetAttribute)(
                self.raw,
                name,
                tag,
                room,
                &mut count,
                values.as_mut_ptr().cast(),
            )
        };
        self.api.check(status, name)?;
        Ok(count.clamp(0, room) as usize)
    }

    /// The scratch bytes that an execution plan needs.
    pub fn workspace_size(&self) -> Result<usize, Refusal> {
        let mut bytes = [0i64];
        self.get(Attribute::PlanWorkspaceSize, Type::Int64, &mut bytes)?;
        Ok(bytes[0] as usize)
    }

    /// Whether an engine configuration's engine has any of these notes.
    pub fn has_any(&self, unwanted: &[Note]) -> Result<bool, Refusal> {
        let (engine, mut notes) = (Self::blank(self.api, Kind::Engine)?, [0i32; 32]);
        self.get(Attribute::ConfigEngine, Type::Descriptor, &mut [engine.raw])?;
        let count = engine.get(
            Attribute::EngineNumericalNotes,
            Type::NumericalNote,
            &mut notes,
        )?;
        Ok((unwanted.iter()).any(|note| notes[..count].contains(&(*note as i32))))
    }

    /// A heuristic's first engine configurations, best first.
    pub fn engine_configs(&self, most: usize) -> Result<Vec<Descriptor>, Refusal> {
        let mut configs = (0..most)
            .map(|_| Self::blank(self.api, Kind::EngineConfig))
            .collect::<Result<Vec<_>, _>>()?;
        let count = self.get(
            Attribute::HeuristicResults,
            Type::Descriptor,
            &mut pointers(&configs),
        )?;
        configs.truncate(count);
        Ok(configs)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and is not used again.
        unsafe { (self.api.functions.cudnnBackendDestroyDescriptor)(self.raw) };
    }
}

fn pointers(descriptors: &[Descriptor]) -> Vec<Pointer> {
    descriptors
        .iter()
        .map(|descriptor| descriptor.raw)
        .collect()
}
