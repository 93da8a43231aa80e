//! What one kernel takes, in time and in memory.

use smallvec::SmallVec;

use crate::{
    compile::{Argument, Launch, Target},
    graph::{Primitive, ValueRef, Work},
    kernel::{Effect, Kernel, Op, Reuse},
};

pub(super) struct Cost {
    pub nanoseconds: usize,
    pub workspace: usize,
    /// By input: the bytes that it touches, if it may do so in far memory.
    pub reaches: SmallVec<[Option<usize>; 4]>,
    /// Inputs, each with an output that may take its memory.
    pub overwrites: SmallVec<[(usize, usize); 2]>,
}

impl Cost {
    pub fn of(work: &Work, target: &Target) -> Cost {
        let Primitive::Kernel(kernel) = &work.primitive else {
            unreachable!("fusion leaves only kernels")
        };
        let argument = |operand: &ValueRef| Argument {
            buffer: 0,
            offset: 0,
            meta: operand.meta,
        };
        let workspace = (target.workspace)(&Launch {
            kernel: kernel.clone(),
            inputs: work.inputs.iter().map(argument).collect(),
            outputs: work.outputs.iter().map(argument).collect(),
            workspace: None,
            site: work.site,
        });
        let signature = kernel.signature();
        let mut overwrites = SmallVec::from_iter(signature.in_place());
        for (output, result) in work.outputs.iter().enumerate().take(Reuse::MAX_OUTPUTS) {
            let is_alike = |input: &usize| {
                let own = work.inputs[*input].meta;
                signature.may_overwrite(*input, output)
                    && own.bytes() == result.meta.bytes()
                    && own.dtype.size() == result.meta.dtype.size()
            };
            overwrites.extend(
                (0..work.inputs.len())
                    .filter(is_alike)
                    .map(|input| (input, output)),
            );
        }
        // An update reads each element once, and a lookup reads few, so neither gains by a copy.
        let streams = *kernel == Kernel::SquareSum || work.effect() == Effect::Changes;
        let mut reaches = SmallVec::from_iter(
            work.inputs
                .iter()
                .map(|input| streams.then(|| input.meta.bytes())),
        );
        if let Kernel::Fused(fused) = kernel {
            let mut touched = vec![(0_usize, false); work.inputs.len()];
            for (map, step) in fused
                .maps
                .iter()
                .flat_map(|map| map.code.iter().map(move |step| (map, step)))
            {
                if let Op::Load(input) = step.op {
                    let (bytes, is_indexed) = &mut touched[input as usize];
                    *bytes = bytes.saturating_add(map.domain.numel() * step.dtype.size());
                    *is_indexed |= step.index().is_some();
                }
            }
            for ((reach, input), (bytes, is_indexed)) in
                reaches.iter_mut().zip(&work.inputs).zip(touched)
            {
                if is_indexed && bytes <= input.meta.bytes() / 2 {
                    *reach = Some(bytes);
                }
            }
        }
        Cost {
            nanoseconds: target.roofline.nanoseconds(work, signature.flops),
            workspace: if workspace > 0 {
                target.rounded(workspace)
            } else {
                0
            },
            reaches,
            overwrites,
        }
    }
}
