//! Elementwise programs, interpreted one instruction at a time over tiles that stay in cache.

mod ops;

use std::ops::Range;

use smallvec::SmallVec;

use self::ops::Operands;
use super::{
    float::{narrow_into, widen_into, with_bits},
    simd::vectorized,
    span::Span,
    strided::Layout,
    team::{SCRATCH_BYTES, Team},
};
use crate::{
    backend::Call,
    dtype::{DType, bf16},
    kernel::{Map, Scalar},
};

/// Elements in a tile.
const TILE: usize = 512;
/// Room for a tile of any type, and a little more so that slots fall in different cache sets.
const SLOT_BYTES: usize = TILE * 8 + 192;
const MAX_REGISTERS: usize = Map::MAX_INPUTS + Map::MAX_INSTRUCTIONS;
/// One slot more than there can be registers, for inputs that are both broadcast and widened.
const SPARE_SLOT: usize = MAX_REGISTERS;
const _: () = assert!(MAX_REGISTERS <= 64 && (SPARE_SLOT + 1) * SLOT_BYTES <= SCRATCH_BYTES);

/// Where a register's tile is.
#[derive(Clone, Copy)]
enum Home {
    Slot(u8),
    Input(u8),
    Output(u8),
}

/// What is decided once for a call. Sets of registers are bit masks.
struct Interpreter<'a> {
    program: &'a Map,
    call: &'a Call,
    len: usize,
    homes: [Home; MAX_REGISTERS],
    /// The same in every tile, so computed for a task's first tile only.
    constant: u64,
    /// Inputs with fewer elements than the outputs.
    stretched: u64,
    /// A layout for each of those that is not constant, in order.
    layouts: SmallVec<[Layout; 2]>,
}

/// # Safety
/// As for `Backend::launch`.
pub(super) unsafe fn run(team: &mut Team, program: &Map, call: &Call) {
    let len = call.outputs.first().map_or(0, |out| out.shape.numel());
    if len == 0 {
        return;
    }
    let plan = Interpreter::new(program, call, len);
    let work: usize = program.code.iter().map(|step| ops::cost(step.scalar)).sum();
    team.split(
        len.div_ceil(TILE),
        TILE * (1 + work / 2),
        &|tiles, worker| {
            // SAFETY: passed on from the caller; each task has its own tiles and scratch memory.
            unsafe { plan.run(tiles, worker.scratch::<u8>().as_mut_ptr() as u64) }
        },
    );
}

impl<'a> Interpreter<'a> {
    fn new(program: &'a Map, call: &'a Call, len: usize) -> Self {
        let inputs = program.inputs.len();
        let mut plan = Interpreter {
            program,
            call,
            len,
            homes: [Home::Slot(0); MAX_REGISTERS],
            constant: 0,
            stretched: 0,
            layouts: SmallVec::new(),
        };
        let stored = program
            .outputs
            .iter()
            .fold(0_u64, |set, register| set | 1 << register);
        let mut last_use = [0; MAX_REGISTERS];
        for (position, step) in program.code.iter().enumerate() {
            for &arg in &step.args[..step.scalar.arity()] {
                last_use[arg as usize] = position as u8;
            }
        }
        // A constant's slot is never shared, since it is filled only once. Constants take slots from
        // the top and the others from the bottom, and there are enough that they never meet.
        let (mut free, mut next_constant) = (u64::MAX, MAX_REGISTERS as u8);
        let mut take = |free: &mut u64, constant: bool| {
            next_constant -= u8::from(constant);
            let slot = if constant {
                next_constant
            } else {
                free.trailing_zeros() as u8
            };
            *free &= !(1 << slot);
            Home::Slot(slot)
        };

        for (register, input) in call.inputs.iter().enumerate() {
            let count = input.shape.numel();
            let constant = count == 1 && len > 1;
            plan.constant |= u64::from(constant) << register;
            plan.stretched |= u64::from(count < len) << register;
            if count < len && !constant {
                plan.layouts
                    .push(Layout::broadcast(&input.shape, &call.outputs[0].shape));
            }
            // An input that is stored is copied first, because an earlier output may overwrite it.
            let direct = count == len && input.dtype != DType::Bf16 && stored >> register & 1 == 0;
            plan.homes[register] = match direct {
                true => Home::Input(register as u8),
                false => take(&mut free, constant),
            };
        }
        for (position, step) in program.code.iter().enumerate() {
            let (register, args) = (inputs + position, &step.args[..step.scalar.arity()]);
            let constant = !matches!(step.scalar, Scalar::Index | Scalar::Uniform)
                && args.iter().all(|arg| plan.constant >> arg & 1 == 1);
            plan.constant |= u64::from(constant) << register;
            let output = program.outputs.iter().position(|&r| r as usize == register);
            let direct = output.filter(|&output| {
                let address = call.outputs[output].address;
                let overwrites = call.inputs.iter().any(|input| input.address == address);
                !constant && step.dtype != DType::Bf16 && !overwrites
            });
            plan.homes[register] = match direct {
                Some(output) => Home::Output(output as u8),
                None => take(&mut free, constant),
            };
            for &arg in args {
                let kept = (plan.constant | stored) >> arg & 1 == 1;
                if let Home::Slot(slot) = plan.homes[arg as usize]
                    && last_use[arg as usize] as usize == position
                    && !kept
                {
                    free |= 1 << slot;
                }
            }
        }
        plan
    }

    /// # Safety
    /// As for `Backend::launch`, and nothing else touches these tiles or the scratch memory.
    unsafe fn run(&self, tiles: Range<usize>, scratch: u64) {
        let Interpreter { program, call, .. } = self;
        let slot = |slot: usize| scratch + (slot * SLOT_BYTES) as u64;
        let mut ready = 0;
        for start in tiles.map(|tile| tile * TILE) {
            let len = TILE.min(self.len - start);
            let tile_of =
                |arg: &crate::backend::Arg| arg.address + (start * arg.dtype.size()) as u64;
            let address = |register: usize| match self.homes[register] {
                Home::Slot(index) => slot(index.into()),
                Home::Input(index) => tile_of(&call.inputs[index as usize]),
                Home::Output(index) => tile_of(&call.outputs[index as usize]),
            };
            let has = |set: u64, register: usize| set >> register & 1 == 1;

            let mut layouts = self.layouts.iter();
            for (register, input) in call.inputs.iter().enumerate() {
                if has(ready, register) || matches!(self.homes[register], Home::Input(_)) {
                    continue;
                }
                let (to, widens) = (address(register), input.dtype == DType::Bf16);
                // SAFETY: the input broadcasts to the outputs' shape, and slots hold any tile.
                unsafe {
                    let mut from = tile_of(input);
                    if has(self.stretched, register) {
                        from = if widens { slot(SPARE_SLOT) } else { to };
                        let layout = (!has(self.constant, register))
                            .then(|| layouts.next())
                            .flatten();
                        with_bits!(
                            input.dtype,
                            stretch(layout, start..start + len, input.address, from)
                        );
                    }
                    if widens {
                        let from = Span::<bf16>::new(from, len).all();
                        let to = Span::new(to, len).write(0, len);
                        vectorized!(widen_into(to, from));
                    } else if from != to {
                        copy(to, from, len * input.dtype.size());
                    }
                }
            }

            for (step, register) in program.code.iter().zip(call.inputs.len()..) {
                if has(ready, register) {
                    continue;
                }
                let mut operands = Operands {
                    out: address(register),
                    args: [0; 3],
                    start,
                    len,
                };
                for (operand, &arg) in operands
                    .args
                    .iter_mut()
                    .zip(&step.args[..step.scalar.arity()])
                {
                    *operand = address(arg.into());
                }
                let source = match step.scalar.arity() {
                    0 => step.dtype,
                    _ => program.dtype(step.args[0]),
                };
                // SAFETY: registers hold their declared types, and a result never shares a home
                // with one of its operands.
                unsafe { ops::execute(step, source, operands) };
            }

            for (output, &register) in call.outputs.iter().zip(&program.outputs) {
                let (to, from) = (tile_of(output), address(register.into()));
                // SAFETY: this task has read all that it needs of this tile of the inputs.
                unsafe {
                    if output.dtype == DType::Bf16 {
                        let to = Span::<bf16>::new(to, len).write(0, len);
                        let from = Span::new(from, len).all();
                        vectorized!(narrow_into(to, from));
                    } else if from != to {
                        copy(to, from, len * output.dtype.size());
                    }
                }
            }
            ready = self.constant;
        }
    }
}

/// # Safety
/// Both ranges are live memory, and they do not overlap.
unsafe fn copy(to: u64, from: u64, bytes: usize) {
    // SAFETY: passed on from the caller.
    unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) }
}

/// Writes these positions of a broadcast input to `to`. With no layout, the input is one element.
///
/// # Safety
/// As for [`Layout::gather`].
unsafe fn stretch<T: Copy>(layout: Option<&Layout>, positions: Range<usize>, from: u64, to: u64) {
    let (from, len) = (from as *const T, positions.len());
    // SAFETY: passed on from the caller.
    unsafe {
        match layout {
            Some(layout) => layout.gather(positions, from, to as *mut T),
            None => Span::new(to, len).write(0, len).fill(*from),
        }
    }
}
