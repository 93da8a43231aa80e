//! A program as text: its inputs, and then a line for each work.

use std::fmt;

use super::{Fate, Program, Source};
use crate::{
    graph::{Phase, Primitive, ValueRef, Work},
    kernel::{Kernel, Map},
    memory::Bytes,
};

impl Program {
    fn print_work(&self, work: &Work, f: &mut fmt::Formatter) -> fmt::Result {
        let output = |output: &ValueRef| match self.slot(output).fate {
            Fate::Temporary => format!("%{}: {:?}", output.value, output.meta),
            fate => format!("%{}: {:?} {fate:?}", output.value, output.meta),
        };
        let outputs = Vec::from_iter(work.outputs.iter().map(output));
        let inputs = Vec::from_iter(work.inputs.iter().map(|input| format!("%{}", input.value)));
        write!(f, "{} = ", outputs.join(", "))?;
        match &work.primitive {
            Primitive::Scalar(scalar) => write!(f, "{scalar:?}")?,
            Primitive::Kernel(Kernel::Fused(fused)) => {
                let (count, Map { domain, code }) = (fused.maps.len(), &fused.maps[0]);
                write!(
                    f,
                    "{} of {count} x {} over {:?}",
                    work.name(),
                    code.len(),
                    domain.sizes
                )?
            }
            primitive => f.write_str(primitive.name())?,
        }
        let operands = work.inputs.iter().chain(&work.outputs);
        let moved = operands.map(|operand| operand.meta.bytes()).sum();
        write!(f, "({})  // {}", inputs.join(", "), Bytes(moved))?;
        if let Primitive::Kernel(kernel) = &work.primitive
            && let flops @ 1.. = kernel.signature().flops
        {
            write!(f, ", {flops} flops")?;
        }
        let phase = match work.phase {
            Phase::Forward { .. } => "",
            Phase::Backward => "backward of ",
            Phase::Redo => "again ",
            Phase::Past => "earlier ",
        };
        writeln!(f, ", {phase}{}", work.site)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let slots = self.slots.iter().enumerate();
        for (number, slot) in slots.filter(|(_, slot)| slot.source != Source::Computed) {
            writeln!(f, "%{number}: {} = {:?}", Bytes(slot.bytes), slot.source)?;
        }
        self.works
            .iter()
            .try_for_each(|work| self.print_work(work, f))
    }
}
