//! Joining elementwise work into chains that each become one kernel.

use std::sync::Arc;

use smallvec::SmallVec;

use super::program::{Program, Source};
use crate::{
    graph::{Primitive, ValueRef, Work},
    kernel::{Instruction, Kernel, Map, Scalar},
    shape::Shape,
};

/// A chain runs at its last member's place, which keeps its inputs alive until then. So it waits
/// for a new member across only this many other kernels, unless its inputs are mere numbers.
const MAX_WAIT: usize = 2;

#[derive(Default)]
struct Chain {
    /// Positions of the members, each after those that it reads.
    members: Vec<usize>,
    shape: Shape,
    /// At least the number of distinct inputs.
    inputs: usize,
    reads_memory: bool,
    /// How many other kernels preceded the last member.
    kernels_before: usize,
    /// Work outside the chain has read it, so it can run no later.
    closed: bool,
}

struct Fuser<'p> {
    program: &'p Program,
    chains: Vec<Chain>,
    chain_of: Vec<Option<usize>>,
    /// For each slot, its uses from outside its chain.
    outside_uses: Vec<usize>,
    kernels: usize,
}

pub(super) fn fuse(program: &mut Program) {
    let mut fuser = Fuser {
        program,
        chains: Vec::new(),
        chain_of: vec![None; program.slots.len()],
        outside_uses: program.uses(),
        kernels: 0,
    };
    (0..program.works.len()).for_each(|position| fuser.visit(position));
    let mut fused = vec![None; program.works.len()];
    for chain in fuser
        .chains
        .iter()
        .filter(|chain| !chain.members.is_empty())
    {
        let members = Vec::from_iter(chain.members.iter().map(|member| &program.works[*member]));
        let stored = |output: &ValueRef| fuser.outside_uses[output.value as usize] > 0;
        fused[chain.members[members.len() - 1]] = Some(join(&members, stored));
    }
    let works = std::mem::take(&mut program.works).into_iter().zip(fused);
    let kernel = |work: Work| matches!(work.primitive, Primitive::Kernel(_)).then_some(work);
    program.works = works
        .filter_map(|(work, fused)| fused.or_else(|| kernel(work)))
        .collect();
}

/// One piece of elementwise work as a kernel of its own.
pub(crate) fn single_map(work: &Work) -> Work {
    join(&[work], |_| true)
}

impl Fuser<'_> {
    fn visit(&mut self, position: usize) {
        let work = &self.program.works[position];
        let mut chain = Chain {
            shape: work.outputs[0].meta.shape,
            inputs: work.inputs.len(),
            kernels_before: self.kernels,
            ..Chain::default()
        };
        let elementwise = matches!(work.primitive, Primitive::Scalar(_));
        for input in &work.inputs {
            match self.chain_of[input.value as usize] {
                Some(earlier) if earlier == self.chains.len() => {}
                Some(earlier) if elementwise && self.can_join(earlier, &chain, work) => {
                    self.absorb(earlier, &mut chain, work)
                }
                earlier => {
                    earlier
                        .into_iter()
                        .for_each(|earlier| self.chains[earlier].closed = true);
                    chain.reads_memory |= self.program.slot(input).source != Source::Literal;
                }
            }
        }
        if elementwise {
            chain.members.push(position);
            self.chain_of[work.outputs[0].value as usize] = Some(self.chains.len());
            self.chains.push(chain);
        } else {
            self.kernels += 1;
        }
    }

    fn results<'a>(&'a self, chain: &'a Chain) -> impl Iterator<Item = &'a ValueRef> {
        chain
            .members
            .iter()
            .map(|member| &self.program.works[*member].outputs[0])
    }

    fn can_join(&self, earlier: usize, chain: &Chain, work: &Work) -> bool {
        let mut read = work
            .inputs
            .iter()
            .filter(|input| self.chain_of[input.value as usize] == Some(earlier));
        let (reads, earlier) = (read.clone().count(), &self.chains[earlier]);
        let waited = earlier.reads_memory && self.kernels - earlier.kernels_before > MAX_WAIT;
        if earlier.closed || waited || read.any(|input| input.meta.shape != earlier.shape) {
            return false;
        }
        let uses = |result: &ValueRef| self.outside_uses[result.value as usize];
        let stored = self
            .results(earlier)
            .chain(self.results(chain))
            .filter(|result| uses(result) > 0);
        let fits = earlier.members.len() + chain.members.len() < Map::MAX_INSTRUCTIONS
            && earlier.inputs + chain.inputs - reads <= Map::MAX_INPUTS
            && stored.count() < Map::MAX_OUTPUTS;
        // A smaller value can be computed afresh for each element if that is cheap, nothing else
        // reads it, and it does not depend on the element's position.
        let stretches = || {
            let mut primitives = earlier
                .members
                .iter()
                .map(|member| &self.program.works[*member].primitive);
            let cast = primitives
                .clone()
                .all(|primitive| *primitive == Primitive::Scalar(Scalar::Cast));
            (cast || earlier.shape.numel() == 1)
                && self.results(earlier).map(uses).sum::<usize>() == reads
                && !primitives.any(|primitive| {
                    matches!(
                        primitive,
                        Primitive::Scalar(Scalar::Index | Scalar::Uniform)
                    )
                })
        };
        fits && (earlier.shape == chain.shape || stretches())
    }

    fn absorb(&mut self, earlier: usize, chain: &mut Chain, work: &Work) {
        for input in &work.inputs {
            if self.chain_of[input.value as usize] == Some(earlier) {
                self.outside_uses[input.value as usize] -= 1;
                chain.inputs -= 1;
            }
        }
        let earlier = std::mem::take(&mut self.chains[earlier]);
        for member in &earlier.members {
            self.chain_of[self.program.works[*member].outputs[0].value as usize] =
                Some(self.chains.len());
        }
        chain.members.extend(earlier.members);
        chain.inputs += earlier.inputs;
        chain.reads_memory |= earlier.reads_memory;
    }
}

fn join(members: &[&Work], stored: impl Fn(&ValueRef) -> bool) -> Work {
    let member_of = |operand: &ValueRef| {
        members
            .iter()
            .position(|member| member.outputs[0].value == operand.value)
    };
    let mut inputs = SmallVec::<[ValueRef; 2]>::new();
    for input in members.iter().flat_map(|member| &member.inputs) {
        if member_of(input).is_none() && !inputs.contains(input) {
            inputs.push(*input);
        }
    }
    let register = |operand: &ValueRef| {
        let computed = member_of(operand).map(|member| inputs.len() + member);
        computed
            .or_else(|| inputs.iter().position(|input| input == operand))
            .expect("it is one or the other") as u16
    };
    let instruction = |member: &&Work| {
        let Primitive::Scalar(scalar) = member.primitive else {
            unreachable!("chains are elementwise")
        };
        let args = std::array::from_fn(|i| member.inputs.get(i).map_or(0, register));
        Instruction {
            scalar,
            dtype: member.outputs[0].meta.dtype,
            args,
        }
    };
    let outputs: SmallVec<[ValueRef; 1]> = members
        .iter()
        .map(|member| member.outputs[0])
        .filter(stored)
        .collect();
    let map = Map {
        inputs: inputs.iter().map(|input| input.meta.dtype).collect(),
        code: members.iter().map(instruction).collect(),
        outputs: outputs.iter().map(register).collect(),
    };
    let last = members[members.len() - 1];
    Work {
        primitive: Primitive::Kernel(Kernel::Map(Arc::new(map))),
        inputs,
        outputs,
        phase: last.phase,
        site: last.site,
    }
}
