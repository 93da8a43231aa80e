//! A map on its way to being a kernel.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    error::Site,
    graph::{Phase, Primitive, ValueId, ValueRef, Work},
    kernel::{Access, Effect, Fused, Instruction, Kernel, Map, Op, Reuse, When},
};

/// A map whose loads and stores name a program's slots.
#[derive(Clone)]
pub(super) struct Nest {
    pub map: Map,
    pub outputs: SmallVec<[Output; 2]>,
    /// Values that it must follow, and does not read.
    pub awaited: Vec<ValueId>,
    pub when: When,
    pub phase: Phase,
    pub site: Site,
}

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub value: ValueId,
    /// The value whose memory it takes over, and whose elements it keeps where it stores none.
    pub base: Option<ValueId>,
    /// It is stored by pastes, in windows.
    pub is_pasted: bool,
    /// These share no element with those of the pastes that made `base`.
    pub is_apart: bool,
}

pub(super) enum Unit<'p> {
    Kernel(&'p Work),
    Nest(Nest),
}

impl Unit<'_> {
    /// With repeats.
    pub fn inputs(&self) -> SmallVec<[ValueId; 16]> {
        match self {
            Unit::Kernel(work) => work.inputs.iter().map(|input| input.value).collect(),
            Unit::Nest(nest) => nest.inputs().collect(),
        }
    }

    pub fn outputs(&self) -> SmallVec<[ValueId; 8]> {
        match self {
            Unit::Kernel(work) => work.outputs.iter().map(|output| output.value).collect(),
            Unit::Nest(nest) => nest.outputs.iter().map(|output| output.value).collect(),
        }
    }

    /// The inputs that it writes in place.
    pub fn bases(&self) -> SmallVec<[ValueId; 8]> {
        match self {
            Unit::Kernel(work) => {
                let inputs = work.in_place().into_iter();
                inputs.map(|(input, _)| work.inputs[input].value).collect()
            }
            Unit::Nest(nest) => nest.bases().collect(),
        }
    }

    pub fn phase(&self) -> Phase {
        match self {
            Unit::Kernel(work) => work.phase,
            Unit::Nest(nest) => nest.phase,
        }
    }

    pub fn is_barrier(&self) -> bool {
        match self {
            Unit::Kernel(work) => work.is_barrier(),
            Unit::Nest(nest) => nest.when != When::Always,
        }
    }

    pub fn changes(&self) -> bool {
        match self {
            Unit::Kernel(work) => work.effect() == Effect::Changes,
            Unit::Nest(nest) => nest.when != When::Always,
        }
    }
}

fn access(step: &Instruction) -> &Access {
    step.access.as_ref().expect("loads and stores have one")
}

impl Nest {
    /// The position in the code, the value and the access of each load.
    pub fn loads(&self) -> impl Iterator<Item = (usize, ValueId, &Access)> + Clone {
        let steps = self.map.code.iter().enumerate();
        steps.filter_map(|(position, step)| match step.op {
            Op::Load(value) => Some((position, value, access(step))),
            _ => None,
        })
    }

    pub fn stores(&self) -> impl Iterator<Item = (usize, ValueId, &Access)> + Clone {
        let steps = self.map.code.iter().enumerate();
        steps.filter_map(|(position, step)| match step.op {
            Op::Store(value) => Some((position, value, access(step))),
            _ => None,
        })
    }

    pub fn bases(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().filter_map(|output| output.base)
    }

    /// With repeats.
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        let loaded = self.loads().map(|(_, value, _)| value);
        loaded
            .chain(self.bases())
            .chain(self.awaited.iter().copied())
    }

    /// Whether `output` may lie where `input` does: each element that is loaded is stored by the
    /// same point, and read by no other.
    pub fn may_share(&self, input: ValueId, output: ValueId) -> bool {
        let domain = &self.map.domain;
        let is_own = |at: &Access| {
            at.index_stride == 0 && (!domain.reduces() || at.strides[domain.reduced.start] != 0)
        };
        let stores = self.stores().filter(|(_, value, _)| *value == output);
        let mut loads = self.loads().filter(|(_, value, _)| *value == input);
        loads.all(|(.., from)| is_own(from) && stores.clone().any(|(.., to)| to == from))
    }

    /// Gives `input` the outputs that may be given its address, as a bit for each.
    fn sharers(&self, input: ValueId) -> u32 {
        let is_whole = |output: &Output| output.base.is_none() && !output.is_pasted;
        let outputs = self.outputs.iter().take(Reuse::MAX_OUTPUTS).enumerate();
        outputs
            .filter(|(_, output)| is_whole(output) && self.may_share(input, output.value))
            .map(|(position, _)| 1 << position)
            .sum()
    }

    /// One kernel for nests that are independent, and run on the same terms.
    pub fn work(nests: Vec<Nest>, operand: &dyn Fn(ValueId) -> ValueRef) -> Work {
        let (is_alone, first) = (nests.len() == 1, &nests[0]);
        let (when, phase, site) = (first.when, first.phase, first.site);
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        let (mut maps, mut only_read) = (Vec::with_capacity(nests.len()), FxHashMap::default());
        for mut nest in nests {
            // The operand of each value that this nest reads or writes in its own way.
            let mut own = SmallVec::<[(ValueId, usize); 8]>::new();
            for output in &nest.outputs {
                own.push((output.value, outputs.len()));
                if let Some(base) = output.base {
                    own.extend(
                        (nest.may_share(base, output.value)).then_some((base, inputs.len())),
                    );
                    inputs.push((base, Reuse::InPlace(outputs.len())));
                }
                outputs.push(output.value);
            }
            let mut read = |value: ValueId, reuse: &dyn Fn() -> Reuse| {
                *only_read.entry(value).or_insert_with(|| {
                    inputs.push((value, reuse()));
                    inputs.len() - 1
                })
            };
            let own = |value| own.iter().find(|(own, _)| *own == value).map(|(_, at)| *at);
            let mut place = |value| {
                let sharers = || if is_alone { nest.sharers(value) } else { 0 };
                own(value).unwrap_or_else(|| read(value, &|| Reuse::ByOutputs(sharers()))) as u32
            };
            let placed =
                SmallVec::<[Op; 32]>::from_iter(nest.map.code.iter().map(|step| match step.op {
                    Op::Load(value) => Op::Load(place(value)),
                    Op::Store(value) => Op::Store(place(value)),
                    op => op,
                }));
            for value in &nest.awaited {
                read(*value, &|| Reuse::None);
            }
            for (step, op) in nest.map.code.iter_mut().zip(placed) {
                step.op = op;
            }
            maps.push(nest.map);
        }
        let fused = Fused {
            maps,
            inputs: inputs.iter().map(|(_, reuse)| *reuse).collect(),
            outputs: outputs.len(),
            when,
            prepared: Default::default(),
        };
        Work {
            primitive: Primitive::Kernel(Kernel::Fused(Arc::new(fused))),
            inputs: inputs.iter().map(|(value, _)| operand(*value)).collect(),
            outputs: outputs.into_iter().map(operand).collect(),
            phase,
            site,
        }
    }
}
