//! Turns a graph into something that cuDNN can run.

use super::{
    api::{Api, Attribute as A, Descriptor, Handle, Kind, Refusal, Value},
    graph::{DataType, OpGraph, Operation, Operator, Pointwise, Storage, Tensor},
};
use crate::{
    backend::Call,
    kernel::{Side, Sweep},
};

const ENGINES_TRIED: usize = 64;

pub(super) struct Execution {
    plan: Descriptor,
    _config: Descriptor,
    graph: OpGraph,
    /// What the plan was made from, which it may point into.
    _parts: Vec<Descriptor>,
}

impl Execution {
    /// Plans `graph` with the best engine that needs at most `workspace` bytes in all.
    pub fn new(handle: &Handle, graph: OpGraph, workspace: usize) -> Result<Self, Refusal> {
        let api = handle.api;
        let tensors = (graph.tensors.iter().enumerate())
            .map(|(id, tensor)| describe_tensor(api, id, tensor))
            .collect::<Result<Vec<_>, _>>()?;
        let (mut settings, mut operations) = (Vec::new(), Vec::new());
        for operation in &graph.operations {
            let setting = describe_settings(api, operation, &graph)?;
            operations.push(describe_operation(
                api,
                operation,
                setting.as_ref(),
                &tensors,
                &graph,
            )?);
            settings.extend(setting);
        }
        let whole = Descriptor::new(
            api,
            Kind::OperationGraph,
            &[
                (A::GraphOperations, Value::Descriptors(&operations)),
                (A::GraphHandle, Value::Handle(handle)),
            ],
        )?;
        let heuristic = Descriptor::new(
            api,
            Kind::Heuristic,
            &[
                (A::HeuristicGraph, Value::Descriptor(&whole)),
                (A::HeuristicMode, Value::QuickHeuristic),
            ],
        )?;

        let room = workspace.saturating_sub(graph.workspace);
        let mut refusal = Refusal::from("no engine supports the graph");
        let unwanted = graph.unwanted;
        let configs = heuristic.engine_configs(ENGINES_TRIED)?;
        let mut parts = vec![heuristic, whole];
        parts.extend(operations.into_iter().chain(settings).chain(tensors));
        for config in configs {
            if !unwanted.is_empty() && config.has_any(unwanted)? {
                continue;
            }
            match finalize_engine(handle, &config, room) {
                Ok(plan) => {
                    return Ok(Execution {
                        plan,
                        _config: config,
                        graph,
                        _parts: parts,
                    });
                }
                Err(reason) => refusal = reason,
            }
        }
        Err(refusal)
    }

    /// # Safety
    /// `call` has the kernel that was planned, and meets the terms of `Backend::launch`.
    pub unsafe fn run(&self, handle: &Handle, call: &Call) -> Result<(), Refusal> {
        let (mut ids, mut addresses) = (Vec::new(), Vec::new());
        for (id, tensor) in self.graph.tensors.iter().enumerate() {
            addresses.push(match &tensor.storage {
                Storage::Virtual => continue,
                Storage::Constant(value) => std::ptr::from_ref(value).expose_provenance() as u64,
                &Storage::Input { index, offset } => call.inputs[index].address + offset as u64,
                &Storage::Output { index, offset } => call.outputs[index].address + offset as u64,
                &Storage::Workspace { offset } => call.workspace + offset as u64,
            });
            ids.push(unique_id(id));
        }
        let workspace = call.workspace + self.graph.workspace as u64;
        let pack = Descriptor::new(
            handle.api,
            Kind::VariantPack,
            &[
                (A::PackPointers, Value::Addresses(&addresses)),
                (A::PackIds, Value::Integers(&ids)),
                (A::PackWorkspace, Value::Addresses(&[workspace])),
            ],
        )?;
        // SAFETY: the graph's tensors are the call's views, and `new` checked the workspace's size.
        unsafe { handle.execute(&self.plan, &pack) }
    }
}

fn finalize_engine(
    handle: &Handle,
    config: &Descriptor,
    room: usize,
) -> Result<Descriptor, Refusal> {
    let plan = Descriptor::new(
        handle.api,
        Kind::ExecutionPlan,
        &[
            (A::PlanEngineConfig, Value::Descriptor(config)),
            (A::PlanHandle, Value::Handle(handle)),
        ],
    )?;
    let needed = plan.workspace_size()?;
    log::debug!("a cuDNN engine needs {needed} of {room} workspace bytes");
    if needed > room {
        return Err(format!(
            "it needs {needed} workspace bytes, and {room} are set aside"
        ));
    }
    Ok(plan)
}

fn unique_id(id: usize) -> i64 {
    id as i64 + 1
}

fn integers(numbers: impl Iterator<Item = usize>) -> Vec<i64> {
    numbers.map(|number| number as i64).collect()
}

fn describe_tensor(api: &'static Api, id: usize, tensor: &Tensor) -> Result<Descriptor, Refusal> {
    let by_value = matches!(tensor.storage, Storage::Constant(_));
    let alignment = if by_value {
        align_of::<f32>() as i64
    } else {
        16
    };
    Descriptor::new(
        api,
        Kind::Tensor,
        &[
            (A::TensorDataType, Value::DataType(tensor.dtype as i32)),
            (
                A::TensorDimensions,
                Value::Integers(&integers(tensor.dims.iter().copied())),
            ),
            (
                A::TensorStrides,
                Value::Integers(&integers(tensor.strides.iter().copied())),
            ),
            (A::TensorId, Value::Integers(&[unique_id(id)])),
            (A::TensorAlignment, Value::Integers(&[alignment])),
            (
                A::TensorIsVirtual,
                Value::Boolean(tensor.storage == Storage::Virtual),
            ),
            (A::TensorIsByValue, Value::Boolean(by_value)),
        ],
    )
}

fn describe_settings(
    api: &'static Api,
    operation: &Operation,
    graph: &OpGraph,
) -> Result<Option<Descriptor>, Refusal> {
    let result = &graph.tensors[operation.output];
    let wide = if result.dtype == DataType::F64 {
        DataType::F64
    } else {
        DataType::F32
    };
    let float = Value::DataType(wide as i32);
    let settings = match operation.operator {
        Operator::Convolution(spec) => {
            let sweeps = &spec.sweeps[5 - result.dims.len()..];
            let each = |size: fn(&Sweep) -> usize| integers(sweeps.iter().map(size));
            let paddings = each(|sweep| sweep.padding);
            Descriptor::new(
                api,
                Kind::Convolution,
                &[
                    (A::ConvolutionPrecision, float),
                    (A::ConvolutionMode, Value::CrossCorrelation),
                    (
                        A::ConvolutionDimensions,
                        Value::Integers(&[sweeps.len() as i64]),
                    ),
                    (A::ConvolutionPaddingsBefore, Value::Integers(&paddings)),
                    (A::ConvolutionPaddingsAfter, Value::Integers(&paddings)),
                    (
                        A::ConvolutionDilations,
                        Value::Integers(&each(|sweep| sweep.dilation)),
                    ),
                    (
                        A::ConvolutionStrides,
                        Value::Integers(&each(|sweep| sweep.stride)),
                    ),
                ],
            )
        }
        Operator::Pointwise(mode) => {
            let precision = match mode {
                Pointwise::AtLeast => Value::DataType(DataType::Bool as i32),
                _ => float,
            };
            Descriptor::new(
                api,
                Kind::Pointwise,
                &[
                    (A::PointwiseMode, Value::PointwiseMode(mode as i32)),
                    (A::PointwisePrecision, precision),
                ],
            )
        }
        Operator::Index(axis) => Descriptor::new(
            api,
            Kind::Pointwise,
            &[
                (
                    A::PointwiseMode,
                    Value::PointwiseMode(Pointwise::Index as i32),
                ),
                (A::PointwisePrecision, float),
                (A::PointwiseAxis, Value::Integers(&[axis])),
            ],
        ),
        Operator::Reduce(reduction) => Descriptor::new(
            api,
            Kind::Reduction,
            &[
                (A::ReductionPrecision, float),
                (
                    A::ReductionOperator,
                    Value::ReductionOperator(reduction as i32),
                ),
            ],
        ),
        Operator::Matmul => Descriptor::new(api, Kind::Matmul, &[(A::MatmulPrecision, float)]),
        Operator::Reshape => return Ok(None),
    };
    settings.map(Some)
}

fn describe_operation(
    api: &'static Api,
    operation: &Operation,
    settings: Option<&Descriptor>,
    tensors: &[Descriptor],
    graph: &OpGraph,
) -> Result<Descriptor, Refusal> {
    // The ports for the settings, if any, then the output, then the inputs. Any more are for the
    // factors of the result, and of what the output held.
    let (kind, ports): (_, &[A]) = match operation.operator {
        Operator::Pointwise(_) | Operator::Index(_) => (
            Kind::PointwiseOperation,
            &[
                A::PointwiseSettings,
                A::PointwiseY,
                A::PointwiseX,
                A::PointwiseB,
                A::PointwiseT,
            ],
        ),
        Operator::Reduce(_) => (
            Kind::ReductionOperation,
            &[A::ReductionSettings, A::ReductionY, A::ReductionX],
        ),
        Operator::Matmul => (
            Kind::MatmulOperation,
            &[A::MatmulSettings, A::MatmulC, A::MatmulA, A::MatmulB],
        ),
        Operator::Reshape => (Kind::ReshapeOperation, &[A::ReshapeY, A::ReshapeX]),
        Operator::Convolution(spec) => match spec.gives {
            Side::Y => (
                Kind::ConvolutionOperation,
                &[
                    A::ForwardSettings,
                    A::ForwardY,
                    A::ForwardX,
                    A::ForwardW,
                    A::ForwardAlpha,
                    A::ForwardBeta,
                ],
            ),
            Side::X => (
                Kind::InputGradientOperation,
                &[
                    A::InputGradientSettings,
                    A::InputGradientX,
                    A::InputGradientW,
                    A::InputGradientY,
                    A::InputGradientAlpha,
                    A::InputGradientBeta,
                ],
            ),
            Side::W => (
                Kind::WeightGradientOperation,
                &[
                    A::WeightGradientSettings,
                    A::WeightGradientW,
                    A::WeightGradientX,
                    A::WeightGradientY,
                    A::WeightGradientAlpha,
                    A::WeightGradientBeta,
                ],
            ),
        },
    };
    let factors = match (operation.operator, graph.tensors[operation.output].dtype) {
        (Operator::Convolution(_), DataType::F64) => &[1.0, 0.0].map(Value::Double)[..],
        (Operator::Convolution(_), _) => &[1.0, 0.0].map(Value::Float),
        _ => &[],
    };
    let values = (settings.into_iter())
        .chain([&tensors[operation.output]])
        .chain(operation.inputs.iter().map(|&id| &tensors[id]))
        .map(Value::Descriptor)
        .chain(factors.iter().copied());
    let attributes: Vec<_> = ports.iter().copied().zip(values).collect();
    Descriptor::new(api, kind, &attributes)
}
