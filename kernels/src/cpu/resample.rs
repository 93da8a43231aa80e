//! Pooling and resizing. The entry point asks what `Cpu::run` does.

use std::ops::Range;

use super::{
    float::{Float, Stored, narrow_into},
    simd::vectorized,
    span::Span,
    team::Team,
};
use crate::{
    dtype::{DType, bf16},
    kernel::{Blend, Call, Resample, Role, Run},
};

/// The channels of a pixel are taken this many at a time.
const STRETCH: usize = 512;

trait Choice: bytemuck::Pod + Send + Sync + PartialEq {
    fn of(mark: u32) -> Self;
}

impl Choice for u8 {
    #[inline(always)]
    fn of(mark: u32) -> u8 {
        mark as u8
    }
}

impl Choice for u32 {
    #[inline(always)]
    fn of(mark: u32) -> u32 {
        mark
    }
}

pub(super) unsafe fn run(team: &mut Team, spec: &Resample, call: &Call) {
    use DType::*;
    let choices = call.input(Role::Choices).or(call.output(Role::Choices));
    let has_wide_choices = choices.is_some_and(|choices| choices.dtype == I32);
    // SAFETY: passed on from the caller, with the types that the arguments declare.
    unsafe {
        match (
            call.inputs[0].dtype,
            call.outputs[0].dtype,
            has_wide_choices,
        ) {
            (Bf16, Bf16, false) => typed::<bf16, bf16, u8>(team, spec, call),
            (Bf16, Bf16, true) => typed::<bf16, bf16, u32>(team, spec, call),
            (Bf16, F32, false) => typed::<bf16, f32, u8>(team, spec, call),
            (F32, Bf16, false) => typed::<f32, bf16, u8>(team, spec, call),
            (F32, F32, false) => typed::<f32, f32, u8>(team, spec, call),
            (F32, F32, true) => typed::<f32, f32, u32>(team, spec, call),
            (F64, F64, false) => typed::<f64, f64, u8>(team, spec, call),
            (F64, F64, true) => typed::<f64, f64, u32>(team, spec, call),
            types => unreachable!("no resampling has {types:?}"),
        }
    }
}

struct Operands<'a, S: Stored, O, C> {
    spec: &'a Resample,
    x: &'a [S],
    runs: [&'a [Run]; 3],
    weights: &'a [S::Wide],
    choices: Span<C>,
    out: Span<O>,
}

unsafe fn typed<S: Stored, O: Stored<Wide = S::Wide>, C: Choice>(
    team: &mut Team,
    spec: &Resample,
    call: &Call,
) {
    let ([from, to], [_, _, width]) = (spec.lens(), spec.lines.map(|line| line.results));
    if to == 0 {
        return;
    }
    let choices = call.input(Role::Choices).or(call.output(Role::Choices));
    // SAFETY: nothing writes the inputs.
    let operands = unsafe {
        let mut runs = Span::<Run>::of(&call[Role::Indices], spec.runs()).all();
        Operands::<S, O, C> {
            spec,
            x: Span::of(&call.inputs[0], from).all(),
            runs: spec
                .lines
                .map(|line| runs.split_off(..line.runs()).expect("each line has runs")),
            weights: call
                .input(Role::Scale)
                .map_or(&[], |weights| Span::whole(weights).all()),
            choices: choices.map_or(Span::new(0, 0), Span::whole),
            out: Span::of(&call.outputs[0], to),
        }
    };
    let rows = to / width / spec.inner;
    team.split(rows, 4 * (from + to) / rows, &|rows, _| {
        let operands = &operands;
        // SAFETY: each task has its own rows of the outputs.
        vectorized!(unsafe {
            match spec.inner {
                1 => operands.rows::<1>(rows, 1),
                inner => operands.rows::<STRETCH>(rows, inner),
            }
        })
    });
}

impl<S: Stored, O: Stored<Wide = S::Wide>, C: Choice> Operands<'_, S, O, C> {
    /// # Safety
    /// Nothing else touches these rows of the outputs.
    #[inline(always)]
    unsafe fn rows<const MOST: usize>(&self, rows: Range<usize>, inner: usize) {
        let [slabs, lines, columns] = self.spec.lines.map(|line| line.results);
        let run = |dim: usize, result| self.spec.lines[dim].run(self.runs[dim], result);
        let mut sums = [S::Wide::ZERO; MOST];
        for row in rows {
            let (slab, line) = (row / lines, run(1, row % lines));
            let (item, slab) = (slab / slabs, run(0, slab % slabs));
            for column in 0..columns {
                for channel in (0..inner).step_by(MOST) {
                    let to = (row * columns + column) * inner + channel;
                    let (runs, sums) = (
                        [slab, line, run(2, column)],
                        &mut sums[..MOST.min(inner - channel)],
                    );
                    // SAFETY: passed on from the caller.
                    unsafe {
                        self.blend(item, runs, [inner, channel, to], sums);
                        narrow_into(self.out.write(to, sums.len()), sums);
                    }
                }
            }
        }
    }

    /// Visits each source pixel of a box, with its marks.
    #[inline(always)]
    fn sources(&self, item: usize, runs: [Run; 3], mut visit: impl FnMut(usize, [u32; 3])) {
        let lines = &self.spec.lines;
        let along = |dim: usize, outer: usize, i: u32| {
            let (line, run) = (&lines[dim], runs[dim]);
            let mark = run.mark.wrapping_add(i.wrapping_mul(line.mark_step as u32));
            (
                outer * line.sources + run.first as usize + i as usize * line.step,
                mark,
            )
        };
        for i in 0..runs[0].count {
            let (slab, first) = along(0, item, i);
            for j in 0..runs[1].count {
                let (line, second) = along(1, slab, j);
                for k in 0..runs[2].count {
                    let (pixel, third) = along(2, line, k);
                    visit(pixel, [first, second, third]);
                }
            }
        }
    }

    /// The results from position `to` on, which start at that `channel` of `inner`.
    ///
    /// # Safety
    /// Nothing else touches their choices.
    #[inline(always)]
    unsafe fn blend(
        &self,
        item: usize,
        runs: [Run; 3],
        [inner, channel, to]: [usize; 3],
        sums: &mut [S::Wide],
    ) {
        let (len, blend) = (sums.len(), self.spec.blend);
        let start = |pixel: usize| pixel * inner + channel;
        let name = |marks: [u32; 3]| C::of(marks[0] + marks[1] + marks[2]);
        sums.fill(Float::ZERO);
        match blend {
            Blend::Weighted => self.sources(
                item,
                runs,
                #[inline(always)]
                |pixel, [a, b, c]| {
                    let weights = self.weights;
                    let weight = weights[a as usize] * weights[b as usize] * weights[c as usize];
                    for (sum, x) in sums.iter_mut().zip(&self.x[start(pixel)..][..len]) {
                        *sum += x.widen() * weight;
                    }
                },
            ),
            Blend::Largest => {
                // SAFETY: passed on from the caller.
                let choices = unsafe { self.choices.write(to, len) };
                sums.fill(-S::Wide::INFINITY);
                choices.fill(name(runs.map(|run| run.mark)));
                self.sources(
                    item,
                    runs,
                    #[inline(always)]
                    |pixel, marks| {
                        let (own, xs) = (name(marks), &self.x[start(pixel)..][..len]);
                        for ((best, choice), x) in sums.iter_mut().zip(&mut *choices).zip(xs) {
                            let (x, is_nan) = (x.widen(), |x: S::Wide| x.partial_cmp(&x).is_none());
                            let wins = (x > *best) | is_nan(x) & !is_nan(*best);
                            *best = if wins { x } else { *best };
                            *choice = if wins { own } else { *choice };
                        }
                    },
                )
            }
            Blend::Chosen | Blend::Choosers => self.sources(
                item,
                runs,
                #[inline(always)]
                |pixel, marks| {
                    let at = if blend == Blend::Chosen {
                        to
                    } else {
                        start(pixel)
                    };
                    // SAFETY: they are an input.
                    let choices = unsafe { self.choices.read(at, len) };
                    let (own, xs) = (name(marks), &self.x[start(pixel)..][..len]);
                    for ((sum, choice), x) in sums.iter_mut().zip(choices).zip(xs) {
                        *sum += if *choice == own {
                            x.widen()
                        } else {
                            Float::ZERO
                        };
                    }
                },
            ),
        }
    }
}
