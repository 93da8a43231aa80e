//! Giving each value a buffer, reusing those whose values have just died.

use std::sync::Arc;

use super::{
    fuse::unfused,
    program::{Fate, Maker, Program, Slot, Source},
    timing::Roofline,
};
use crate::{
    dtype::DType,
    error::Site,
    graph::{Primitive, ValueRef, Work},
    kernel::{Effect, Kernel, Reuse, Scalar},
    memory::{Footprint, MemoryKind, Resident},
    shape::Meta,
    sorting::Sorting,
};

const LITERAL_ALIGNMENT: usize = 16;

/// What compiling needs to know of the device.
pub(crate) struct Target<'a> {
    pub alignment: usize,
    /// Exports up to this size are computed in the arena and copied out, so that a replay can
    /// write to fixed addresses.
    pub staged_bytes: usize,
    pub roofline: Roofline,
    pub workspace: &'a dyn Fn(&Launch) -> usize,
}

impl Target<'_> {
    pub(super) fn rounded(&self, bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(self.alignment)
    }

    /// Whether an exported value is computed in a block of its own.
    pub(super) fn exports_directly(&self, slot: &Slot) -> bool {
        slot.bytes > self.staged_bytes || slot.is_state
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Home {
    Arena,
    /// The storage that this slot came with.
    Input(usize),
    /// A new block on the heap.
    Export,
    /// In far memory, for as long as the program runs.
    Far,
    /// A new block in far memory.
    FarExport {
        /// It stays inside the step.
        is_left: bool,
    },
}

pub(crate) struct Buffer {
    pub home: Home,
    /// Before rounding.
    pub bytes: usize,
    /// Its stay, as far as the arena is concerned.
    pub stay: Resident,
    /// State that must change only under a kernel which a fault can cancel.
    guarded: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Argument {
    pub buffer: usize,
    pub offset: usize,
    pub meta: Meta,
}

pub(crate) struct Launch {
    pub kernel: Kernel,
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub workspace: Option<usize>,
    pub site: Site,
}

/// A computed value that outlasts the program.
pub(crate) struct Outcome {
    pub slot: usize,
    pub buffer: usize,
    /// It must be copied from the arena to a block of its own.
    pub copied_out: bool,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub launches: Vec<Launch>,
    pub buffers: Vec<Buffer>,
    /// The buffer that holds all literals, if there are any.
    pub literal_buffer: Option<usize>,
    /// Each literal's slot, and its offset in that buffer.
    pub literals: Vec<(usize, usize)>,
    /// Each slot that is copied in before the start, and its buffer.
    pub copied_in: Vec<(usize, usize)>,
    pub outcomes: Vec<Outcome>,
    /// The slots inherited in the arena that nothing needs afterwards.
    pub spent: Vec<usize>,
    /// The slots that outlast the program, and are not kept.
    pub dropped: Vec<usize>,
    /// Work to queue again, for saved values that are not kept.
    pub redo: Vec<Work>,
    pub footprint: Arc<Footprint>,
}

struct Scheduler<'a> {
    program: &'a Program,
    makers: &'a [Option<Maker>],
    target: &'a Target<'a>,
    schedule: Schedule,
    /// Each slot's buffer and offset.
    locations: Vec<Option<(usize, usize)>>,
    /// The position of the last work to read each slot.
    last_use: Vec<usize>,
    /// How many inputs of the work in hand name each slot.
    mentions: Vec<u32>,
    nanoseconds: usize,
}

impl Schedule {
    pub(super) fn new(
        program: &Program,
        makers: &[Option<Maker>],
        redo: Vec<Work>,
        target: &Target,
    ) -> Self {
        let mut scheduler = Scheduler {
            program,
            makers,
            target,
            schedule: Schedule {
                redo,
                ..Schedule::default()
            },
            locations: vec![None; program.slots.len()],
            last_use: program.last_uses(),
            mentions: vec![0; program.slots.len()],
            nanoseconds: 0,
        };
        program
            .works
            .iter()
            .enumerate()
            .for_each(|(position, work)| scheduler.visit(position, work));
        scheduler.finish()
    }

    /// The buffers for which a run needs new blocks, in order.
    pub fn exports(&self) -> Vec<usize> {
        let is_direct = |buffer: &usize| {
            matches!(
                self.buffers[*buffer].home,
                Home::Export | Home::FarExport { .. }
            )
        };
        let copied = self.outcomes.iter().filter(|outcome| outcome.copied_out);
        let mut exports = Vec::from_iter((0..self.buffers.len()).filter(is_direct));
        exports.extend(copied.map(|outcome| outcome.buffer));
        exports.order();
        exports
    }

    /// The sizes of those on the heap.
    pub fn exported_sizes(&self) -> Vec<usize> {
        let buffers = self
            .exports()
            .into_iter()
            .map(|buffer| &self.buffers[buffer]);
        let near = buffers.filter(|buffer| !matches!(buffer.home, Home::FarExport { .. }));
        near.map(|buffer| buffer.bytes).collect()
    }
}

impl Scheduler<'_> {
    fn now(&self) -> usize {
        self.schedule.launches.len()
    }

    fn buffer(&mut self, home: Home, meta: Meta, op: &'static str, site: Site) -> usize {
        let stay = Resident {
            bytes: self.target.rounded(meta.bytes()),
            offset: 0,
            first: self.now(),
            last: self.now(),
            inherited: false,
            kind: MemoryKind::Activations,
            op,
            meta,
            site,
        };
        self.schedule.buffers.push(Buffer {
            home,
            bytes: meta.bytes(),
            stay,
            guarded: false,
        });
        self.schedule.buffers.len() - 1
    }

    fn scratch(&mut self, bytes: usize, op: &'static str, site: Site) -> usize {
        let buffer = self.buffer(Home::Arena, Meta::new(&[bytes], DType::U8), op, site);
        self.schedule.buffers[buffer].stay.kind = MemoryKind::Workspace;
        buffer
    }

    /// The location of a value that the program is given.
    fn admit(&mut self, operand: &ValueRef, site: Site) -> (usize, usize) {
        let (slot, source) = (operand.value as usize, self.program.slot(operand).source);
        let (buffer, mut offset);
        if source == Source::Literal {
            buffer = self
                .schedule
                .literal_buffer
                .unwrap_or_else(|| self.scratch(0, "numbers", site));
            offset = self.schedule.buffers[buffer].bytes;
            offset = offset.next_multiple_of(LITERAL_ALIGNMENT);
            let bytes = offset + operand.meta.bytes();
            self.schedule.buffers[buffer].stay.bytes = self.target.rounded(bytes);
            self.schedule.buffers[buffer].bytes = bytes;
            self.schedule.literal_buffer = Some(buffer);
            self.schedule.literals.push((slot, offset));
        } else {
            let home = if source == Source::Copied {
                Home::Arena
            } else {
                Home::Input(slot)
            };
            (buffer, offset) = (self.buffer(home, operand.meta, "input", site), 0);
            self.schedule
                .copied_in
                .extend((source == Source::Copied).then_some((slot, buffer)));
        }
        let admitted = &mut self.schedule.buffers[buffer];
        admitted.stay.first = 0;
        admitted.stay.inherited = source == Source::Arena && !self.program.slot(operand).is_far();
        admitted.guarded = matches!(source, Source::Heap { .. });
        (buffer, offset)
    }

    fn argument(&mut self, operand: &ValueRef, site: Site) -> Argument {
        let (buffer, offset) =
            self.locations[operand.value as usize].unwrap_or_else(|| self.admit(operand, site));
        self.locations[operand.value as usize] = Some((buffer, offset));
        self.schedule.buffers[buffer].stay.last = self.now();
        Argument {
            buffer,
            offset,
            meta: operand.meta,
        }
    }

    /// Whether the work at `position` is the last to need its `input`, which is ours to overwrite.
    fn may_destroy(
        &self,
        position: usize,
        input: usize,
        argument: &Argument,
        changes: bool,
    ) -> bool {
        let work = &self.program.works[position];
        let (operand, slot) = (&work.inputs[input], self.program.slot(&work.inputs[input]));
        !matches!(
            slot.source,
            Source::Literal | Source::Heap { donated: false }
        ) && slot.fate == Fate::Temporary
            && !(slot.is_far() && matches!(slot.source, Source::Computed | Source::Arena))
            && self.last_use[operand.value as usize] == position
            && (!self.schedule.buffers[argument.buffer].guarded || changes)
            && self.mentions[operand.value as usize] == 1
    }

    fn copy(&mut self, operand: &ValueRef, from: Argument, work: &Work) -> Argument {
        let buffer = self.buffer(Home::Arena, from.meta, work.name(), work.site);
        let to = Argument {
            buffer,
            offset: 0,
            ..from
        };
        let copy = unfused(&Work {
            primitive: Primitive::Scalar(Scalar::Cast),
            inputs: smallvec::smallvec![*operand],
            outputs: smallvec::smallvec![ValueRef {
                value: u32::MAX,
                ..*operand
            }],
            ..*work
        });
        self.launch(&copy, vec![from], vec![to]);
        to
    }

    fn visit(&mut self, position: usize, work: &Work) {
        let Primitive::Kernel(kernel) = &work.primitive else {
            assert!(
                work.primitive == Primitive::Hold,
                "fusion leaves only kernels"
            );
            let (buffer, _) =
                self.locations[work.inputs[0].value as usize].expect("a transfer has read it");
            return self.schedule.buffers[buffer].stay.last = self.now() - 1;
        };
        let mut inputs = Vec::from_iter(
            work.inputs
                .iter()
                .map(|input| self.argument(input, work.site)),
        );
        let mut buffers = vec![None; work.outputs.len()];
        let (signature, changes) = (kernel.signature(), work.effect() == Effect::Changes);
        let time = self.target.roofline.nanoseconds(work, signature.flops);
        self.nanoseconds = self.nanoseconds.saturating_add(time);
        (work.inputs.iter()).for_each(|input| self.mentions[input.value as usize] += 1);
        for (input, output) in signature.in_place() {
            if !self.may_destroy(position, input, &inputs[input], changes) {
                inputs[input] = self.copy(&work.inputs[input], inputs[input], work);
            }
            buffers[output] = Some(inputs[input].buffer);
        }
        for (output, result) in work.outputs.iter().enumerate() {
            if buffers[output].is_some() {
                continue;
            }
            let reusable = |(input, argument): &(usize, &Argument)| {
                signature.may_overwrite(*input, output)
                    && argument.meta.shape.numel() == result.meta.shape.numel()
                    && argument.meta.dtype.size() == result.meta.dtype.size()
                    && self.program.slot(result).fate != Fate::Exported
                    && !buffers.contains(&Some(argument.buffer))
                    && self.may_destroy(position, *input, argument, changes)
            };
            let reused = inputs
                .iter()
                .enumerate()
                .take(if output < Reuse::MAX_OUTPUTS {
                    inputs.len()
                } else {
                    0
                })
                .rfind(reusable)
                .map(|(_, argument)| argument.buffer);
            buffers[output] = Some(reused.unwrap_or_else(|| {
                let maker = self.makers.get(result.value as usize).copied().flatten();
                let (op, site) = maker.unwrap_or((work.name(), work.site));
                let is_far = *kernel == Kernel::Transfer && self.program.slot(result).is_far();
                self.buffer(
                    if is_far { Home::Far } else { Home::Arena },
                    result.meta,
                    op,
                    site,
                )
            }));
        }
        (work.inputs.iter()).for_each(|input| self.mentions[input.value as usize] = 0);
        let outputs = work.outputs.iter().zip(buffers).map(|(result, buffer)| {
            self.locations[result.value as usize] = buffer.zip(Some(0));
            self.argument(result, work.site)
        });
        let outputs = outputs.collect();
        self.launch(work, inputs, outputs);
    }

    fn launch(&mut self, work: &Work, inputs: Vec<Argument>, outputs: Vec<Argument>) {
        let Primitive::Kernel(kernel) = work.primitive.clone() else {
            unreachable!("fusion leaves only kernels")
        };
        let mut launch = Launch {
            kernel,
            inputs,
            outputs,
            workspace: None,
            site: work.site,
        };
        for input in &launch.inputs {
            self.schedule.buffers[input.buffer].stay.last = self.now();
        }
        let bytes = (self.target.workspace)(&launch);
        launch.workspace = (bytes > 0).then(|| self.scratch(bytes, work.name(), work.site));
        self.schedule.launches.push(launch);
    }

    fn finish(self) -> Schedule {
        let (end, mut schedule) = (self.now(), self.schedule);
        // A rank reads none of a value of which its share is empty. To use that memory again, the
        // device would have to wait for the transfer.
        let collectives = (self.program.works.iter()).filter(|work| work.exchange().is_some());
        for slot in collectives
            .flat_map(|work| &work.outputs)
            .map(|output| output.value as usize)
        {
            if let Some((buffer, _)) = self.locations[slot].filter(|_| self.last_use[slot] == 0) {
                schedule.buffers[buffer].stay.last = end;
            }
        }
        for (slot, (facts, location)) in self.program.slots.iter().zip(self.locations).enumerate() {
            if (facts.source, facts.fate) == (Source::Arena, Fate::Temporary) {
                schedule.spent.push(slot);
            }
            let Some((index, _)) = location.filter(|_| facts.fate != Fate::Temporary) else {
                continue;
            };
            let buffer = &mut schedule.buffers[index];
            buffer.stay.last = end;
            if facts.source == Source::Computed {
                let exported = facts.fate == Fate::Exported;
                let is_direct = exported && self.target.exports_directly(facts);
                buffer.home = match buffer.home {
                    Home::Far => Home::FarExport { is_left: !exported },
                    Home::Arena if is_direct && facts.is_far() => {
                        Home::FarExport { is_left: false }
                    }
                    Home::Arena if is_direct => Home::Export,
                    home => home,
                };
                schedule.outcomes.push(Outcome {
                    slot,
                    buffer: index,
                    copied_out: exported && buffer.in_arena(),
                });
            }
        }
        let stays = schedule.buffers.iter().filter(|buffer| buffer.in_arena());
        schedule.footprint = Arc::new(Footprint {
            nanoseconds: self.nanoseconds,
            usual_nanoseconds: self.nanoseconds,
            ..Footprint::new(stays.map(|buffer| buffer.stay.clone()).collect(), end)
        });
        schedule
    }
}

impl Buffer {
    pub fn in_arena(&self) -> bool {
        self.home == Home::Arena || self.stay.inherited
    }
}
