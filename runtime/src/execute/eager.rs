//! The op-by-op executor: the reference that every faster path must match.
//!
//! Each value gets a block of its own, which is poisoned before it is written and after it dies.
//! Nothing is fused, recomputed, overwritten or replayed.

use std::sync::Arc;

use super::{nan::NanTrail, runner::Done};
use crate::{
    backend::{Binding, Queue},
    compile::{Argument, Fate, Launch, Program, Source, unfused},
    error::{Result, Site},
    graph::{Data, Primitive, Work},
    memory::{Pool, Storage},
};

struct Executor<'a> {
    queue: &'a mut Queue,
    pool: &'a Arc<Pool>,
    values: Vec<Option<Storage>>,
}

pub(super) fn run(
    queue: &mut Queue,
    pool: &Arc<Pool>,
    program: &Program,
    inputs: &[Data],
    detect_nan: bool,
) -> Result<Done> {
    let mut trail = detect_nan.then(|| NanTrail::new(program));
    let mut last_use = vec![0; program.slots.len()];
    for (position, work) in program.works.iter().enumerate() {
        work.inputs
            .iter()
            .chain(&work.outputs)
            .for_each(|operand| last_use[operand.value as usize] = position);
    }
    let mut executor = Executor {
        queue,
        pool,
        values: vec![None; program.slots.len()],
    };
    for (position, work) in program.works.iter().enumerate() {
        for slot in work.inputs.iter().map(|input| input.value as usize) {
            if executor.values[slot].is_none() {
                executor.values[slot] = Some(executor.admit(&inputs[slot], work.site)?);
            }
        }
        executor.execute(&unfused(work))?;
        if let Some(trail) = &mut trail {
            trail.check(position, executor.queue, &executor.values)?;
        }
        for slot in work
            .inputs
            .iter()
            .chain(&work.outputs)
            .map(|operand| operand.value as usize)
        {
            let dies = last_use[slot] == position && program.slots[slot].fate == Fate::Temporary;
            if let Some(block) = executor.values[slot]
                .take_if(|_| dies)
                .and_then(Arc::into_inner)
            {
                executor.queue.poison(block.span(), block.len())?;
            }
        }
    }
    trail.map_or(Ok(()), |trail| trail.verdict(inputs))?;
    let values = executor.values.into_iter().enumerate();
    let computed = values.filter(|(slot, _)| program.slots[*slot].source == Source::Computed);
    Ok(Done {
        results: computed
            .filter_map(|(slot, storage)| Some((slot, storage?)))
            .collect(),
        given: program.slots.len(),
        ..Done::default()
    })
}

impl Executor<'_> {
    fn fresh(&mut self, bytes: usize, site: Site) -> Result<Storage> {
        let block = self.pool.allocate(bytes, site)?;
        self.queue.poison(block.span(), bytes)?;
        Ok(Arc::new(block))
    }

    fn admit(&mut self, data: &Data, site: Site) -> Result<Storage> {
        match data {
            Data::Ready(storage) if storage.pool.place == self.pool.place => Ok(storage.clone()),
            Data::Ready(storage) => {
                let copy = self.fresh(storage.len(), site)?;
                self.queue.fill(copy.span(), storage).map(|()| copy)
            }
            Data::Literal(bytes) => {
                let copy = self.fresh(bytes.len(), site)?;
                self.queue.upload(copy.span(), bytes).map(|()| copy)
            }
            Data::Pending | Data::Dropped | Data::Failed(_) => {
                unreachable!("a program's inputs are at hand")
            }
        }
    }

    fn execute(&mut self, work: &Work) -> Result<()> {
        let Primitive::Kernel(kernel) = work.primitive.clone() else {
            unreachable!("it has been made a kernel")
        };
        let mut blocks = Vec::from_iter(
            work.inputs
                .iter()
                .filter_map(|input| self.values[input.value as usize].clone()),
        );
        for output in &work.outputs {
            blocks.push(self.fresh(output.meta.bytes(), work.site)?);
            self.values[output.value as usize] = blocks.last().cloned();
        }
        let operands = work.inputs.iter().chain(&work.outputs).enumerate();
        let mut inputs = Vec::from_iter(operands.map(|(buffer, operand)| Argument {
            buffer,
            offset: 0,
            meta: operand.meta,
        }));
        let outputs = inputs.split_off(work.inputs.len());
        for (input, output) in kernel.signature().in_place() {
            inputs[input].buffer = outputs[output].buffer;
            self.queue
                .fill(blocks[outputs[output].buffer].span(), &blocks[input])?;
        }
        let mut launch = Launch {
            kernel,
            inputs,
            outputs,
            workspace: None,
            site: work.site,
        };
        let workspace = self.queue.workspace(&launch);
        if workspace > 0 {
            launch.workspace = Some(blocks.len());
            blocks.push(self.fresh(workspace, work.site)?);
        }
        let spans = Vec::from_iter(blocks.iter().map(|block| block.span()));
        self.queue.run(&[launch], &spans, &mut Binding::default())
    }
}
