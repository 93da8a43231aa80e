//! What each kernel takes, gives, overwrites and costs.

use smallvec::SmallVec;

use super::{
    Attention, Blend, Check, CrossEntropy, Exchange, Kernel, Lookup, Map, Norm, Side, Sort, Spans,
    When,
};

/// What an operand is to its kernel. An output that is written in place has its input's role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The main input, or the main output.
    Main,
    /// One of a list of operands that are alike.
    Nth(usize),
    /// What is written into the main operand.
    Part,
    Indices,
    Left,
    Right,
    Scale,
    Bias,
    Addend,
    Statistics,
    ColumnSums,
    /// The gradient of the forward kernel's result.
    Upstream,
    /// The forward kernel's result.
    Forward,
    /// The main output as bf16.
    Rounded,
    Choices,
    Padding,
    Documents,
    Spans,
    Starts,
    /// An operand of attention's bias.
    OfBias(usize),
    RandomKey,
    /// This rank's share of the value in that place of the list.
    Share(usize),
}

/// What may become of an input's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reuse {
    None,
    /// The outputs whose bits are set may be given its address, if they have as many elements of the
    /// same size.
    ByOutputs(u32),
    /// This output is always given its address.
    InPlace(usize),
}

impl Reuse {
    /// Later outputs have no bit.
    pub const MAX_OUTPUTS: usize = u32::BITS as usize;

    /// Whether this output may have the input's address.
    pub fn allows(self, output: usize) -> bool {
        match self {
            Reuse::None => false,
            Reuse::ByOutputs(outputs) => output < Reuse::MAX_OUTPUTS && outputs >> output & 1 == 1,
            Reuse::InPlace(own) => own == output,
        }
    }
}

const BY_FIRST: Reuse = Reuse::ByOutputs(1);

#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub role: Role,
    pub reuse: Reuse,
    /// How many elements it has, if the kernel's geometry says.
    pub len: Option<usize>,
}

/// What a kernel does besides computing its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// It may cancel the changes that follow it.
    Checks,
    /// It settles with the other ranks whether changes are cancelled.
    Decides,
    /// It changes a parameter or other lasting state.
    Changes,
}

impl Effect {
    /// Whether it must follow every check that it can.
    pub fn comes_last(self) -> bool {
        matches!(self, Effect::Decides | Effect::Changes)
    }
}

/// A kernel's operands, in order. Its scratch memory is the back end's to say.
#[derive(Default)]
pub struct Signature {
    pub inputs: SmallVec<[Port; 6]>,
    pub outputs: SmallVec<[Port; 3]>,
    /// Any number of further inputs may follow, which are only read.
    pub is_variadic: bool,
    /// Multiplications and additions. Zero if reading and writing the operands is all the cost.
    pub flops: usize,
}

/// Takes in a kernel's description. Kernels look up roles as they run, so that builds no list.
trait Listener: Sized {
    fn hear_input(&mut self, port: Port);

    /// Gives its position.
    fn hear_output(&mut self, port: Port) -> usize;

    /// At most so many inputs will follow.
    fn expect(&mut self, _inputs: usize) -> &mut Self {
        self
    }

    fn costs(&mut self, _flops: usize) -> &mut Self {
        self
    }

    fn variadic(&mut self) -> &mut Self {
        self
    }

    fn input(&mut self, role: Role, reuse: Reuse, len: impl Into<Option<usize>>) -> &mut Self {
        let len = len.into();
        self.hear_input(Port { role, reuse, len });
        self
    }

    fn reads(&mut self, role: Role, len: impl Into<Option<usize>>) -> &mut Self {
        self.input(role, Reuse::None, len)
    }

    fn gives(&mut self, role: Role, len: impl Into<Option<usize>>) -> &mut Self {
        let (reuse, len) = (Reuse::None, len.into());
        self.hear_output(Port { role, reuse, len });
        self
    }

    fn rewrites(&mut self, role: Role, len: impl Into<Option<usize>>) -> &mut Self {
        let (reuse, len) = (Reuse::None, len.into());
        let output = self.hear_output(Port { role, reuse, len });
        self.input(role, Reuse::InPlace(output), len)
    }

    fn when(&mut self, present: bool, add: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        if present { add(self) } else { self }
    }

    fn each(&mut self, count: usize, add: impl Fn(&mut Self, usize) -> &mut Self) -> &mut Self {
        (0..count).fold(self, add)
    }

    fn hides(&mut self, spans: &Spans) -> &mut Self {
        let len = spans.batch * spans.keys;
        self.when(spans.padded, |s| s.reads(Role::Padding, len))
            .when(spans.documents, |s| s.reads(Role::Documents, len))
    }

    fn attends(&mut self, spec: &Attention, queries: usize, products: usize) -> &mut Self {
        self.each(spec.sources, |s, i| s.reads(Role::Nth(i), None));
        if let Some(spans) = spec.spans() {
            self.hides(&spans).reads(Role::Spans, 3 * spans.count());
        }
        let keys = spec
            .window
            .map_or(spec.keys, |window| window.min(spec.keys));
        let scores = (spec.batch * spec.heads * queries).saturating_mul(keys);
        self.when(spec.starts, |s| s.reads(Role::Starts, spec.batch))
            .when(spec.drops(), |s| s.reads(Role::RandomKey, 1))
            .each(spec.bias_operands().len(), |s, i| {
                s.reads(Role::OfBias(i), None)
            })
            .costs(scores.saturating_mul(2 * products * spec.head_size))
    }

    fn attended(&mut self, spec: &Attention) -> &mut Self {
        let len = spec.batch * spec.heads * spec.queries * spec.head_size;
        self.reads(Role::Forward, len)
            .reads(Role::Statistics, spec.statistics())
            .reads(Role::Upstream, len)
    }
}

impl Listener for Signature {
    fn hear_input(&mut self, port: Port) {
        self.inputs.push(port);
    }

    fn hear_output(&mut self, port: Port) -> usize {
        self.outputs.push(port);
        self.outputs.len() - 1
    }

    fn expect(&mut self, inputs: usize) -> &mut Self {
        self.inputs.reserve(inputs);
        self.outputs.reserve(inputs);
        self
    }

    fn costs(&mut self, flops: usize) -> &mut Self {
        self.flops = flops;
        self
    }

    fn variadic(&mut self) -> &mut Self {
        self.is_variadic = true;
        self
    }
}

/// Finds one role. Each pair is for the inputs and the outputs.
struct Search {
    role: Role,
    counts: [usize; 2],
    found: [Option<usize>; 2],
}

impl Search {
    #[inline]
    fn hear(&mut self, side: usize, port: Port) -> usize {
        if port.role == self.role {
            self.found[side] = Some(self.counts[side]);
        }
        self.counts[side] += 1;
        self.counts[side] - 1
    }
}

impl Listener for Search {
    fn hear_input(&mut self, port: Port) {
        self.hear(0, port);
    }

    fn hear_output(&mut self, port: Port) -> usize {
        self.hear(1, port)
    }
}

impl Signature {
    /// The `(input, output)` pairs that are given one address, because the kernel works in place.
    pub fn in_place(&self) -> impl Iterator<Item = (usize, usize)> {
        let ports = self.inputs.iter().enumerate();
        ports.filter_map(|(input, port)| match port.reuse {
            Reuse::InPlace(output) => Some((input, output)),
            _ => None,
        })
    }

    /// Whether `output` may be given the address of `input`, if they have the same element count
    /// and element size.
    pub fn may_overwrite(&self, input: usize, output: usize) -> bool {
        match self.inputs.get(input).map(|port| port.reuse) {
            Some(reuse @ Reuse::ByOutputs(_)) => reuse.allows(output),
            Some(Reuse::None | Reuse::InPlace(_)) | None => false,
        }
    }
}

impl Lookup {
    pub fn index_count(&self) -> usize {
        match self.per_element {
            true => self.picked_len(),
            false => self.picks,
        }
    }

    fn picked_len(&self) -> usize {
        self.axis.outer * self.picks * self.axis.inner
    }
}

impl Kernel {
    /// The position of the input with this role, if there is one.
    pub fn input(&self, role: Role) -> Option<usize> {
        self.search(role)[0]
    }

    pub fn output(&self, role: Role) -> Option<usize> {
        self.search(role)[1]
    }

    fn search(&self, role: Role) -> [Option<usize>; 2] {
        let mut search = Search {
            role,
            counts: [0; 2],
            found: [None; 2],
        };
        self.describe(&mut search);
        search.found
    }

    pub fn signature(&self) -> Signature {
        let mut signature = Signature::default();
        self.describe(&mut signature);
        signature
    }

    fn describe(&self, s: &mut impl Listener) {
        use Role::*;
        let rows_of = |spec: &Attention| spec.batch * spec.heads * spec.queries;
        match self {
            Kernel::Fused(fused) => s
                .expect(fused.inputs.len())
                .each(fused.inputs.len(), |s, i| {
                    s.input(Nth(i), fused.inputs[i], None)
                })
                .each(fused.outputs, |s, i| s.gives(Nth(i), None)),
            Kernel::ScatterAdd(at) | Kernel::ScatterReduce(_, at) => s
                .rewrites(Main, at.axis.numel())
                .reads(Indices, at.index_count())
                .reads(Part, at.picked_len()),
            &Kernel::Sort(Sort {
                rows, width, kept, ..
            }) => s.reads(Main, rows * width).gives(Main, rows * kept),
            Kernel::RunningSum { rows, width } => {
                s.reads(Main, rows * width).gives(Main, rows * width)
            }
            Kernel::Matmul(spec) => {
                let len = spec.batch * spec.m * spec.n;
                s.reads(Left, None)
                    .reads(Right, None)
                    .when(spec.bias, |s| s.reads(Bias, spec.n))
                    .when(spec.addend, |s| s.input(Addend, BY_FIRST, len))
                    .gives(Main, len)
                    .costs(spec.flops())
            }
            Kernel::Grouped(spec) => {
                let [left, right] = spec.gives.others().map(|side| spec.len(side));
                s.reads(Left, left)
                    .reads(Right, right)
                    .reads(Indices, spec.groups)
                    .gives(Main, spec.len(spec.gives))
                    .costs(spec.flops())
            }
            Kernel::Quantize(spec) => s.reads(Main, None).reads(Scale, 1).each(2, |s, form| {
                s.when(spec.forms[form], |s| s.gives(Nth(form), spec.bytes()[form]))
            }),
            Kernel::Convolution(spec) => {
                let [left, right] = spec.operands().map(|side| spec.len(side));
                s.reads(Left, left)
                    .reads(Right, right)
                    .gives(Main, spec.len(spec.gives))
                    .costs(spec.flops())
            }
            Kernel::Resample(spec) => {
                let [from, to] = spec.lens();
                s.reads(Main, from)
                    .reads(Indices, 3 * spec.runs())
                    .gives(Main, to);
                match spec.blend {
                    Blend::Weighted => s.reads(Scale, None),
                    Blend::Largest => s.gives(Choices, to),
                    Blend::Chosen => s.reads(Choices, to),
                    Blend::Choosers => s.reads(Choices, from),
                }
            }
            &Kernel::Norm(Norm {
                rows,
                width,
                weight,
                bias,
                rounded,
                ..
            }) => s
                .reads(Main, rows * width)
                .when(weight, |s| s.reads(Scale, width))
                .when(bias, |s| s.reads(Bias, width))
                .gives(Main, rows * width)
                .gives(Statistics, 2 * rows)
                .when(rounded, |s| s.gives(Rounded, rows * width)),
            Kernel::NormGrad {
                norm,
                addend,
                summed,
            } => {
                let len = norm.rows * norm.width;
                s.reads(Main, len)
                    .reads(Statistics, 2 * norm.rows)
                    .input(Upstream, BY_FIRST, len)
                    .when(norm.weight, |s| s.reads(Scale, norm.width))
                    .when(*addend, |s| s.input(Addend, BY_FIRST, len))
                    .gives(Main, len)
                    .when(norm.weight, |s| s.gives(Scale, norm.width))
                    .when(norm.bias, |s| s.gives(Bias, norm.width))
                    .when(norm.rounded, |s| s.gives(Rounded, len))
                    .when(*summed, |s| s.gives(ColumnSums, norm.width))
            }
            &Kernel::CrossEntropy(CrossEntropy { rows, classes, .. }) => s
                .reads(Main, rows * classes)
                .reads(Indices, rows)
                .gives(Main, rows)
                .gives(Statistics, rows),
            &Kernel::CrossEntropyGrad(CrossEntropy { rows, classes, .. }) => s
                .input(Main, BY_FIRST, rows * classes)
                .reads(Indices, rows)
                .reads(Statistics, rows)
                .reads(Upstream, rows)
                .gives(Main, rows * classes),
            &Kernel::CrossEntropyWithGrad(CrossEntropy { rows, classes, .. }) => s
                .input(Main, BY_FIRST, rows * classes)
                .reads(Indices, rows)
                .reads(Upstream, rows)
                .gives(Main, rows * classes)
                .gives(Forward, rows)
                .gives(Statistics, rows),
            Kernel::Attention(spec) => s
                .attends(spec, spec.queries, 2)
                .gives(Main, rows_of(spec) * spec.head_size)
                .gives(Statistics, spec.statistics()),
            Kernel::AttentionGrad(spec) => s
                .attends(spec, spec.queries, 5)
                .attended(spec)
                .each(spec.sources, |s, i| s.gives(Nth(i), None)),
            Kernel::AttentionBiasGrad(spec, rows) => s
                .attends(spec, rows.len(), 2)
                .attended(spec)
                .gives(Main, spec.batch * spec.heads * rows.len() * spec.keys),
            Kernel::AttentionSpans(spans) => s.hides(spans).gives(Main, 3 * spans.count()),
            Kernel::AttentionKeep(spec) => {
                s.reads(RandomKey, 1).gives(Main, rows_of(spec) * spec.keys)
            }
            Kernel::Measure { pieces } => s.reads(Main, None).gives(Main, 4 * pieces),
            Kernel::SquareSum => s.variadic().gives(Main, 1),
            Kernel::Check(_) | Kernel::Cancellation => s.rewrites(Main, None),
            Kernel::Collective(collective) => s
                .each(collective.values, |s, i| s.rewrites(Nth(i), None))
                .when(collective.exchange == Exchange::Gather, |s| {
                    s.each(collective.values, |s, i| s.reads(Share(i), None))
                }),
            Kernel::Transfer => s.reads(Main, None).gives(Main, None),
            Kernel::Unpack(packed) => s.reads(Main, packed.bytes()).gives(Main, packed.len),
            Kernel::Foreign(_) => s.variadic().gives(Main, None),
        };
    }

    pub fn effect(&self) -> Effect {
        use Kernel::*;
        match self {
            ScatterAdd(_)
            | ScatterReduce(..)
            | CrossEntropy(_)
            | CrossEntropyGrad(_)
            | CrossEntropyWithGrad(_) => Effect::Checks,
            Check(self::Check::Fail | self::Check::Skip | self::Check::Unmet(_)) => Effect::Checks,
            Check(self::Check::Ranks) | Cancellation => Effect::Decides,
            Fused(fused) if fused.when != When::Always => Effect::Changes,
            Fused(fused) if fused.maps.iter().any(Map::checks) => Effect::Checks,
            Attention(spec) | AttentionGrad(spec) | AttentionBiasGrad(spec, _)
                if spec.bias.as_ref().is_some_and(|bias| bias.map.checks()) =>
            {
                Effect::Checks
            }
            Collective(collective) => match collective.exchange {
                Exchange::Sum | Exchange::Mean | Exchange::MeanOfShare => Effect::None,
                Exchange::Decide => Effect::Decides,
                Exchange::Broadcast | Exchange::Gather => Effect::Changes,
            },
            Fused(_)
            | Sort(_)
            | RunningSum { .. }
            | Matmul(_)
            | Grouped(_)
            | Quantize(_)
            | Convolution(_)
            | Resample(_)
            | Norm(_)
            | NormGrad { .. }
            | Attention(_)
            | AttentionGrad(_)
            | AttentionBiasGrad(..)
            | AttentionSpans(_)
            | AttentionKeep(_)
            | SquareSum
            | Measure { .. }
            | Transfer
            | Unpack(_)
            | Foreign(_) => Effect::None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Kernel::Fused(fused) if fused.when == When::UnlessCancelled => "assign",
            Kernel::Fused(fused) if fused.when == When::IfCancelled => "restore",
            Kernel::Fused(fused) if fused.maps[0].domain.reduces() => "reduce",
            Kernel::Fused(_) => "elementwise",
            Kernel::ScatterAdd(_) => "scatter_add",
            Kernel::ScatterReduce(..) => "scatter_reduce",
            Kernel::Sort(_) => "sort",
            Kernel::RunningSum { .. } => "running_sum",
            Kernel::Matmul(_) => "matmul",
            Kernel::Grouped(_) => "grouped_matmul",
            Kernel::Quantize(_) => "quantize",
            Kernel::Convolution(spec) => match spec.gives {
                Side::X => "convolution_input_grad",
                Side::W => "convolution_weight_grad",
                Side::Y => "convolution",
            },
            Kernel::Resample(_) => "resample",
            Kernel::Norm(_) => "norm",
            Kernel::NormGrad { .. } => "norm_grad",
            Kernel::CrossEntropy(_) => "cross_entropy",
            Kernel::CrossEntropyGrad(_) => "cross_entropy_grad",
            Kernel::CrossEntropyWithGrad(_) => "cross_entropy_with_grad",
            Kernel::Attention(_) => "attention",
            Kernel::AttentionGrad(_) => "attention_grad",
            Kernel::AttentionBiasGrad(..) => "attention_bias_grad",
            Kernel::AttentionSpans(_) => "attention_spans",
            Kernel::AttentionKeep(_) => "attention_keep",
            Kernel::SquareSum => "square_sum",
            Kernel::Measure { .. } => "measure",
            Kernel::Check(_) => "check",
            Kernel::Cancellation => "cancellation",
            Kernel::Collective(_) => "collective",
            Kernel::Transfer => "transfer",
            Kernel::Unpack(_) => "unpack",
            Kernel::Foreign(kernel) => kernel.name,
        }
    }
}
