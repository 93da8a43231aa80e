//! Pooling and resizing. Each is linear once its choices are made, so its gradient is its transpose.

use std::{ops::Range, sync::Arc};

use super::{
    pullback::Pullback,
    recorder::Expr,
    tape::{Detail, Rule, input, output},
};
use crate::{
    dtype::DType,
    error::mistake,
    kernel::{Blend, Kernel, Line, Repeat, Resample, Run, Sweep, Walk},
    shape::Meta,
};

/// Which sources each result takes along one dimension, both ways.
pub(crate) struct Stencil {
    /// From the inputs, and back to them.
    ways: [(Line, Vec<Run>); 2],
    /// By mark.
    weights: Vec<f64>,
}

/// One op, or its transpose.
#[derive(Clone)]
pub(super) struct Resampling {
    stencils: Arc<[Stencil]>,
    is_transposed: bool,
}

impl Stencil {
    /// For so many sources and results, of which each `period` is like the last once it is `reach`
    /// sources from both ends. A long line is built short, so that its tables do not outweigh its work.
    pub fn periodic(
        sizes: [usize; 2],
        period: [usize; 2],
        reach: usize,
        build: impl FnOnce([usize; 2]) -> Stencil,
    ) -> Stencil {
        const FEWEST_REPEATS: usize = 256;
        let periods = (sizes[0] / period[0]).min(sizes[1] / period[1]);
        let times = periods.saturating_sub((reach.div_ceil(period[0]) + 2).saturating_mul(4));
        if times < FEWEST_REPEATS {
            return build(sizes);
        }
        let mut stencil = build([0, 1].map(|side| sizes[side] - times * period[side]));
        for (from, (line, _)) in stencil.ways.iter_mut().enumerate() {
            line.repeat = Repeat {
                first: line.results / 2,
                period: period[1 - from],
                shift: period[from],
                times,
            };
            (line.sources, line.results) = (sizes[from], sizes[1 - from]);
        }
        stencil
    }

    /// [`Stencil::periodic`] in a sweep's stride.
    fn of_sweep(sweep: &Sweep, build: impl FnOnce(&Sweep) -> Stencil) -> Stencil {
        let sizes = [sweep.inputs, sweep.places];
        Stencil::periodic(
            sizes,
            [sweep.stride, 1],
            sweep.span(),
            |[inputs, places]| {
                build(&Sweep {
                    inputs,
                    places,
                    ..*sweep
                })
            },
        )
    }

    /// Each source's mark is its tap times `scale`.
    fn of_taps(sweep: &Sweep, scale: usize) -> Stencil {
        let mark = |walk: &Walk, _, tap, _| walk.taps.at(tap) * scale;
        let mark_step = |walk: &Walk, _| (walk.taps.step * scale) as isize;
        Stencil::of_sweep(sweep, |sweep| Stencil::sliding(sweep, mark, mark_step))
    }

    /// Each place is the mean of its taps, with or without those in the padding.
    pub fn of_means(sweep: &Sweep, counts_padding: bool) -> Stencil {
        let mark = |_: &Walk, is_back, _, [row, source]: [usize; 2]| match is_back {
            true => source,
            false => row,
        };
        let mark_step = |walk: &Walk, is_back| if is_back { walk.dilation } else { 0 };
        Stencil::of_sweep(sweep, |sweep| {
            let mut counted = *sweep;
            if counts_padding {
                (counted.inputs, counted.padding) = (sweep.inputs + 2 * sweep.padding, 0);
            }
            let counted = counted.forward();
            let weight = |place| 1.0 / counted.reach(place).0.len() as f64;
            Stencil {
                weights: (0..sweep.places).map(weight).collect(),
                ..Stencil::sliding(sweep, mark, mark_step)
            }
        })
    }

    /// `mark` is given the walk, whether it leads back, a tap, and its row and source.
    /// `mark_step` is from one tap to the next.
    fn sliding(
        sweep: &Sweep,
        mark: impl Fn(&Walk, bool, usize, [usize; 2]) -> usize,
        mark_step: impl Fn(&Walk, bool) -> isize,
    ) -> Stencil {
        let way = |walks: Vec<Walk>, is_back| {
            let Walk {
                sources,
                results,
                dilation,
                ..
            } = walks[0];
            let mut runs = vec![Run::default(); results];
            for walk in &walks {
                for row in 0..walk.rows.count {
                    let (taps, first) = walk.reach(row);
                    let Some(last) = taps.len().checked_sub(1) else {
                        continue;
                    };
                    // Runs go up, and a walk back goes down.
                    let (tap, first) = match is_back {
                        true => (taps.end - 1, first - last * dilation.unsigned_abs()),
                        false => (taps.start, first),
                    };
                    runs[walk.rows.at(row)] = Run {
                        first: first as u32,
                        count: taps.len() as u32,
                        mark: mark(walk, is_back, tap, [row, first]) as u32,
                    };
                }
            }
            let line = Line {
                sources,
                results,
                step: dilation.unsigned_abs(),
                mark_step: mark_step(&walks[0], is_back) * dilation.signum(),
                repeat: Repeat::default(),
            };
            (line, runs)
        };
        Stencil {
            ways: [
                way(vec![sweep.forward()], false),
                way(sweep.backward().collect(), true),
            ],
            weights: Vec::new(),
        }
    }

    /// `span` adds the weights of a result's sources to its list, and gives the first of them.
    /// Neither end of the spans may ever move back.
    pub fn of_spans(
        [sources, results]: [usize; 2],
        mut span: impl FnMut(usize, &mut Vec<f64>) -> usize,
    ) -> Stencil {
        let (mut weights, mut forward) = (Vec::new(), Vec::with_capacity(results));
        for result in 0..results {
            let mark = weights.len();
            let first = span(result, &mut weights) as u32;
            let (count, mark) = ((weights.len() - mark) as u32, mark as u32);
            forward.push(Run { first, count, mark });
        }
        let mut readers: Range<usize> = 0..0;
        let back = Vec::from_iter((0..sources as u32).map(|source| {
            let passed = |run: &&Run| run.first + run.count <= source;
            readers.start += forward[readers.start..].iter().take_while(passed).count();
            let begun = forward[readers.end..].iter();
            readers.end += begun.take_while(|run| run.first <= source).count();
            let mark = weights.len() as u32;
            for run in &forward[readers.clone()] {
                weights.push(weights[(run.mark + source - run.first) as usize]);
            }
            let (first, count) = (readers.start as u32, readers.len() as u32);
            Run { first, count, mark }
        }));
        let line = |sources, results| Line {
            sources,
            results,
            step: 1,
            mark_step: 1,
            repeat: Repeat::default(),
        };
        Stencil {
            ways: [
                (line(sources, results), forward),
                (line(results, sources), back),
            ],
            weights,
        }
    }
}

impl Resampling {
    /// No size is past this, so that runs and marks fit their 31 bits.
    const MAX_SIZE: usize = 1 << 26;

    fn new(stencils: impl Iterator<Item = Stencil>) -> Self {
        Resampling {
            stencils: stencils.collect(),
            is_transposed: false,
        }
    }

    fn launch<'r>(&self, x: Expr<'r>, blend: Blend, last: Last<'r>) -> Vec<Expr<'r>> {
        let (recorder, mut shape) = (x.recorder, x.shape());
        let one = Line {
            sources: 1,
            results: 1,
            step: 1,
            mark_step: 0,
            repeat: Repeat::default(),
        };
        let (missing, mut lines) = (3 - self.stencils.len(), [one; 3]);
        let whole = Run {
            count: 1,
            ..Run::default()
        };
        // Mark zero has the weight of the dimensions that are missing.
        let (mut runs, mut weights) = (vec![whole; missing], vec![1.0]);
        for (dim, stencil) in self.stencils.iter().enumerate() {
            let (line, own) = &stencil.ways[usize::from(self.is_transposed)];
            let marks = if blend == Blend::Weighted {
                weights.len()
            } else {
                0
            };
            runs.extend(own.iter().map(|run| Run {
                mark: run.mark + marks as u32,
                ..*run
            }));
            weights.extend(&stencil.weights);
            (lines[missing + dim], shape) = (*line, shape.with(2 + dim, line.results));
        }
        let runs = recorder.literal(
            bytemuck::cast_slice(&runs),
            Meta::new(&[runs.len(), 3], DType::I32),
        );
        let (mut inputs, mut outputs) = (vec![x, runs], vec![Meta { shape, ..x.meta() }]);
        match last {
            Last::Weights(result) => {
                let meta = Meta::new(&[weights.len()], x.dtype().accumulator());
                let single = Vec::from_iter(weights.iter().map(|weight| *weight as f32));
                let bytes = match meta.dtype {
                    DType::F64 => bytemuck::cast_slice(&weights),
                    _ => bytemuck::cast_slice(&single),
                };
                inputs.push(recorder.literal(bytes, meta));
                outputs[0].dtype = result;
            }
            Last::NewChoices(dtype) => outputs.push(Meta { shape, dtype }),
            Last::Choices(choices) => inputs.push(choices),
        }
        let spec = Resample {
            blend,
            outer: shape[0] * shape[1],
            inner: 1,
            lines,
        };
        (recorder.launch(Kernel::Resample(spec.into()), &inputs, &outputs)).into_vec()
    }

    fn weigh<'r>(self, x: Expr<'r>, result: DType) -> Expr<'r> {
        let y = self.launch(x, Blend::Weighted, Last::Weights(result));
        let apply =
            |p: &mut Pullback| p.give(0, |p| transposed(p).weigh(p.gradient, p.meta(0).dtype));
        (x.recorder).derive(
            &y,
            &[x],
            Rule { needs: &[0], apply },
            Detail::Resampling(self),
        )
    }

    /// Moves each element between a place and the input that was chosen for it.
    fn follow<'r>(self, x: Expr<'r>, choices: Expr<'r>) -> Expr<'r> {
        let blend = if self.is_transposed {
            Blend::Choosers
        } else {
            Blend::Chosen
        };
        let y = self.launch(x, blend, Last::Choices(choices));
        let rule = Rule {
            needs: const { &[input(1)] },
            apply: |p| p.give(0, |p| transposed(p).follow(p.gradient, p.input(1))),
        };
        (x.recorder).derive(&y, &[x, choices], rule, Detail::Resampling(self))
    }
}

/// The operand that depends on the blend.
enum Last<'r> {
    /// With the result's type.
    Weights(DType),
    NewChoices(DType),
    Choices(Expr<'r>),
}

fn transposed(p: &Pullback) -> Resampling {
    let Detail::Resampling(forward) = p.detail else {
        unreachable!()
    };
    Resampling {
        is_transposed: !forward.is_transposed,
        ..forward.clone()
    }
}

impl Expr<'_> {
    /// Of a float `[batch, channels, sizes..]`, with a stencil for each size.
    pub fn resample(
        self,
        sizes: &[usize],
        stencil: impl Fn(usize) -> Stencil,
        result: DType,
    ) -> Self {
        self.require_modest(sizes.iter().copied());
        Resampling::new((0..sizes.len()).map(stencil)).weigh(self, result)
    }

    /// Of such a value, the largest element of each window.
    pub fn largest_in(self, sweeps: &[Sweep]) -> Self {
        let taps = |sweeps: &[Sweep]| {
            (sweeps.iter()).fold(1_usize, |all, sweep| all.saturating_mul(sweep.taps))
        };
        self.require_modest(
            sweeps
                .iter()
                .map(|sweep| sweep.places)
                .chain([taps(sweeps)]),
        );
        let stencil = |dim: usize| Stencil::of_taps(&sweeps[dim], taps(&sweeps[dim + 1..]));
        let pooling = Resampling::new((0..sweeps.len()).map(stencil));
        let choices = if taps(sweeps) <= 256 {
            DType::U8
        } else {
            DType::I32
        };
        let results = pooling.launch(self, Blend::Largest, Last::NewChoices(choices));
        let rule = Rule {
            needs: const { &[output(1)] },
            apply: |p| p.give(0, |p| transposed(p).follow(p.gradient, p.output(1))),
        };
        (self.recorder).derive(&results, &[self], rule, Detail::Resampling(pooling))
    }

    fn require_modest(self, results: impl Iterator<Item = usize>) {
        let (shape, most) = (self.shape(), Resampling::MAX_SIZE);
        if let Some(size) = (shape[2..].iter().copied().chain(results)).find(|size| *size > most) {
            mistake!("a size of {size} for shape {shape:?} is past the limit of {most}");
        }
    }
}
