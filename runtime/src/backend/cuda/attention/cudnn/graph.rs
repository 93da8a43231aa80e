//! cuDNN operation graphs, as plain data.

/// `cudnnDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub(super) enum DataType {
    F32 = 0,
    I32 = 4,
    Bf16 = 9,
    Bool = 11,
}

/// `cudnnPointwiseMode_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub(super) enum Pointwise {
    Add = 0,
    Mul = 1,
    Div = 6,
    Sub = 9,
    Exp = 13,
    Log = 15,
    Identity = 21,
    AtLeast = 303,
    Index = 501,
    Select = 601,
}

/// `cudnnReduceTensorOp_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub(super) enum Reduction {
    Sum = 0,
    Max = 3,
}

/// Where a tensor lives. Offsets are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Storage {
    /// Only inside the fused kernel.
    Virtual,
    Constant(f32),
    Input {
        index: usize,
        offset: usize,
    },
    Output {
        index: usize,
        offset: usize,
    },
    Workspace {
        offset: usize,
    },
}

/// Sizes or strides by batch, head, row and column.
pub(super) type Dims = [usize; 4];

#[derive(Clone, Copy, Debug)]
pub(super) struct Tensor {
    pub dims: Dims,
    pub strides: Dims,
    pub dtype: DataType,
    pub storage: Storage,
}

impl Tensor {
    /// A virtual, row-major f32 tensor.
    pub fn dense(dims: Dims) -> Self {
        let [_, heads, rows, columns] = dims;
        Tensor {
            dims,
            strides: [heads * rows * columns, rows * columns, columns, 1],
            dtype: DataType::F32,
            storage: Storage::Virtual,
        }
    }

    pub fn typed(self, dtype: DataType) -> Self {
        Tensor { dtype, ..self }
    }

    pub fn stored(self, storage: Storage) -> Self {
        Tensor { storage, ..self }
    }

    pub fn transposed(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

/// A position in [`OpGraph::tensors`].
pub(super) type TensorId = usize;

#[derive(Clone, Copy, Debug)]
pub(super) enum Operator {
    Pointwise(Pointwise),
    /// Each element's index along an axis.
    Index(i64),
    Reduce(Reduction),
    Matmul,
    Reshape,
}

#[derive(Debug)]
pub(super) struct Operation {
    pub operator: Operator,
    pub inputs: Vec<TensorId>,
    pub output: TensorId,
}

#[derive(Debug, Default)]
pub(super) struct OpGraph {
    pub tensors: Vec<Tensor>,
    pub operations: Vec<Operation>,
    /// The workspace that the graph's own tensors take. cuDNN's follows it.
    pub workspace: usize,
}

impl OpGraph {
    pub fn tensor(&mut self, tensor: Tensor) -> TensorId {
        self.tensors.push(tensor);
        self.tensors.len() - 1
    }

    pub fn constant(&mut self, value: f32) -> TensorId {
        self.tensor(Tensor::dense([1; 4]).stored(Storage::Constant(value)))
    }

    /// Finds room in the workspace for a row-major f32 tensor.
    pub fn scratch(&mut self, dims: Dims) -> Tensor {
        let offset = self.workspace;
        self.workspace += (dims.iter().product::<usize>() * size_of::<f32>()).next_multiple_of(256);
        Tensor::dense(dims).stored(Storage::Workspace { offset })
    }

    pub fn apply(&mut self, operator: Operator, inputs: &[TensorId], output: Tensor) -> TensorId {
        let output = self.tensor(output);
        self.operations.push(Operation {
            operator,
            inputs: inputs.to_vec(),
            output,
        });
        output
    }

    /// A pointwise operation whose result is virtual, f32 and as large as its first input.
    pub fn map(&mut self, mode: Pointwise, inputs: &[TensorId]) -> TensorId {
        let output = Tensor::dense(self.tensors[inputs[0]].dims);
        self.apply(Operator::Pointwise(mode), inputs, output)
    }

    /// The transpose of a tensor, as a bf16 operand for a product.
    pub fn transpose(&mut self, input: TensorId) -> TensorId {
        let output = self.tensors[input].transposed().stored(Storage::Virtual);
        self.apply(Operator::Reshape, &[input], output.typed(DataType::Bf16))
    }
}
