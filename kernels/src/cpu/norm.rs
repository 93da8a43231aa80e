//! Layer norm and RMS norm. The entry points ask what `Cpu::run` does.

use super::{
    float::{Float, Stored, narrow_into, sum, sum_pairs, widen_into},
    simd::vectorized,
    span::Span,
    team::{GRAIN, Team, share},
};
use crate::{
    dtype::{DType, bf16},
    kernel::{Access, Call, Domain, Instruction, Map, Norm, Op, Reduction, Role},
};

/// Elements that pass through scratch memory at a time.
const CHUNK: usize = 1024;

pub(super) unsafe fn forward<S: Stored>(team: &mut Team, norm: &Norm, call: &Call) {
    // SAFETY: passed on from the caller, with the types that the arguments declare.
    unsafe {
        match call.inputs[0].dtype == call.outputs[0].dtype {
            true => normalise::<S, S>(team, norm, call),
            false => normalise::<f32, bf16>(team, norm, call),
        }
        round(team, call);
    }
}

/// Copies the first output to the rounded one, if there is one.
unsafe fn round(team: &mut Team, call: &Call) {
    let Some(rounded) = call.output(Role::Rounded) else {
        return;
    };
    let (from, to) = (
        Span::<f32>::whole(&call.outputs[0]),
        Span::<bf16>::whole(rounded),
    );
    team.split(to.len(), 1, &|part, _| {
        // SAFETY: each task has its own part.
        let (to, from) = unsafe {
            (
                to.write(part.start, part.len()),
                from.read(part.start, part.len()),
            )
        };
        vectorized!(narrow_into(to, from))
    });
}

unsafe fn normalise<S: Stored, Y: Stored<Wide = S::Wide>>(
    team: &mut Team,
    norm: &Norm,
    call: &Call,
) {
    let Norm {
        rows,
        width,
        centred,
        ..
    } = *norm;
    let (eps, count) = (S::Wide::of(norm.eps.get()), S::Wide::of(width as f64));
    // SAFETY: the inputs have these sizes, and nothing writes them.
    let (x, weight, bias) = unsafe {
        let vector = |role| Some(Span::<S::Wide>::of(call.input(role)?, width).all());
        (
            Span::<S>::of(&call.inputs[0], rows * width).all(),
            vector(Role::Scale),
            vector(Role::Bias),
        )
    };
    let y = Span::<Y>::of(&call.outputs[0], rows * width);
    let statistics = Span::<[S::Wide; 2]>::of(&call.outputs[1], rows);
    team.split(rows, 2 * width + 16, &|rows, _| {
        // SAFETY: each task has its own rows.
        let (y, statistics) = unsafe {
            (
                y.write(rows.start * width, rows.len() * width),
                statistics.write(rows.start, rows.len()),
            )
        };
        let x = &x[rows.start * width..];
        vectorized!(
            for (group, statistics) in statistics.chunks_mut(8).enumerate() {
                // Each stage takes several rows, so that their long dependency chains overlap.
                let at = |row: usize| (8 * group + row) * width..(8 * group + row + 1) * width;
                for (row, [mean, _]) in statistics.iter_mut().enumerate() {
                    *mean = if centred {
                        sum(&x[at(row)], S::widen) / count
                    } else {
                        Float::ZERO
                    };
                }
                for (row, [mean, scale]) in statistics.iter_mut().enumerate() {
                    let mean = *mean;
                    let squares = sum(&x[at(row)], |x| (x.widen() - mean) * (x.widen() - mean));
                    *scale = S::Wide::ONE / (squares / count + eps).sqrt();
                }
                for (row, &[mean, scale]) in statistics.iter().enumerate() {
                    let pairs = y[at(row)].iter_mut().zip(&x[at(row)]);
                    let unit = |x: &S| (x.widen() - mean) * scale;
                    match (weight, bias) {
                        (Some(weight), Some(bias)) => {
                            for (((y, x), &weight), &bias) in pairs.zip(weight).zip(bias) {
                                *y = Y::narrow(unit(x) * weight + bias);
                            }
                        }
                        (Some(weight), None) => {
                            for ((y, x), &weight) in pairs.zip(weight) {
                                *y = Y::narrow(unit(x) * weight);
                            }
                        }
                        (None, Some(bias)) => {
                            for ((y, x), &bias) in pairs.zip(bias) {
                                *y = Y::narrow(unit(x) + bias);
                            }
                        }
                        (None, None) => {
                            for (y, x) in pairs {
                                *y = Y::narrow(unit(x));
                            }
                        }
                    }
                }
            }
        )
    });
}

/// How many groups of rows sum their parameter gradients apart.
fn pieces(norm: &Norm) -> usize {
    (2 * norm.rows * norm.width / GRAIN)
        .min(norm.rows / 16)
        .clamp(1, 64)
}

fn parameters(norm: &Norm) -> usize {
    usize::from(norm.weight) + usize::from(norm.bias)
}

/// The first piece sums straight into the outputs.
pub(super) fn backward_workspace(norm: &Norm, dtype: DType) -> usize {
    (pieces(norm) - 1) * parameters(norm) * norm.width * dtype.accumulator().size()
}

pub(super) unsafe fn backward<S: Stored>(team: &mut Team, norm: &Norm, call: &Call) {
    let (
        Norm {
            rows,
            width,
            centred,
            ..
        },
        pieces,
    ) = (*norm, pieces(norm));
    let matrix = |arg| Span::<S>::of(arg, rows * width);
    // SAFETY: these inputs have these sizes, and nothing writes them.
    let (x, statistics, weight) = unsafe {
        (
            matrix(&call.inputs[0]).all(),
            Span::<[S::Wide; 2]>::of(&call[Role::Statistics], rows).all(),
            call.input(Role::Scale)
                .map(|weight| Span::<S::Wide>::of(weight, width).all()),
        )
    };
    let (dy, dx) = (matrix(&call[Role::Upstream]), matrix(&call.outputs[0]));
    let addend = call.input(Role::Addend).map(matrix);
    let partial = Span::<S::Wide>::new(call.workspace, (pieces - 1) * parameters(norm) * width);
    // SAFETY: no sum is borrowed twice at once: by its own task, and then after the tasks end.
    let sums = |piece: usize, parameter: usize| unsafe {
        match piece {
            0 => Span::of(&call.outputs[1 + parameter], width).write(0, width),
            _ => partial.write(((piece - 1) * parameters(norm) + parameter) * width, width),
        }
    };
    let per_element = S::Wide::of(1.0 / width as f64);

    team.each(pieces, &|piece, worker| {
        (0..parameters(norm)).for_each(|parameter| sums(piece, parameter).fill(Float::ZERO));
        let mut dweight = norm.weight.then(|| sums(piece, 0));
        let mut dbias = norm.bias.then(|| sums(piece, usize::from(norm.weight)));
        let (units, slopes) = worker.scratch::<S::Wide>().split_at_mut(CHUNK + 16);
        vectorized!(for row in share(rows, pieces, piece) {
            let [mean, scale] = statistics[row];
            let (mut slope_sum, mut product_sum) = (S::Wide::ZERO, S::Wide::ZERO);
            let chunks = (0..width)
                .step_by(CHUNK)
                .map(|first| (first, CHUNK.min(width - first)));
            for (first, len) in chunks.clone() {
                let start = row * width + first;
                // SAFETY: each task has its own rows, and is done with `dy` before it writes there.
                let dy = unsafe { dy.read(start, len) };
                load(
                    &x[start..],
                    dy,
                    weight.map(|w| &w[first..]),
                    [mean, scale],
                    units,
                    slopes,
                );
                slope_sum += sum(&slopes[..len], |slope| slope);
                product_sum += sum_pairs(&slopes[..len], units, |slope, unit| slope * unit);
                if let Some(dweight) = &mut dweight {
                    for ((sum, dy), &unit) in dweight[first..].iter_mut().zip(dy).zip(&*units) {
                        *sum += dy.widen() * unit;
                    }
                }
                if let Some(dbias) = &mut dbias {
                    for (sum, dy) in dbias[first..].iter_mut().zip(dy) {
                        *sum += dy.widen();
                    }
                }
            }
            let shift = if centred {
                slope_sum * per_element
            } else {
                Float::ZERO
            };
            let tilt = product_sum * per_element;
            for (first, len) in chunks {
                let start = row * width + first;
                if width > CHUNK {
                    // SAFETY: as above.
                    let dy = unsafe { dy.read(start, len) };
                    load(
                        &x[start..],
                        dy,
                        weight.map(|w| &w[first..]),
                        [mean, scale],
                        units,
                        slopes,
                    );
                }
                for (slope, &unit) in slopes[..len].iter_mut().zip(&*units) {
                    *slope = (*slope - shift - unit * tilt) * scale;
                }
                if let Some(addend) = addend {
                    // SAFETY: as for `dy`.
                    for (slope, addend) in slopes.iter_mut().zip(unsafe { addend.read(start, len) })
                    {
                        *slope += addend.widen();
                    }
                }
                // SAFETY: each task has its own rows.
                narrow_into(unsafe { dx.write(start, len) }, slopes);
            }
        })
    });
    for parameter in 0..parameters(norm) {
        for piece in 1..pieces {
            for (total, part) in sums(0, parameter).iter_mut().zip(sums(piece, parameter)) {
                *total += *part;
            }
        }
    }
    // SAFETY: passed on from the caller.
    unsafe { round(team, call) };
}

/// Sets `units` to the normalised `x`, and `slopes` to the gradient by them, as far as `dy` goes.
#[inline(always)]
fn load<S: Stored>(
    x: &[S],
    dy: &[S],
    weight: Option<&[S::Wide]>,
    [mean, scale]: [S::Wide; 2],
    units: &mut [S::Wide],
    slopes: &mut [S::Wide],
) {
    for (unit, x) in units.iter_mut().zip(&x[..dy.len()]) {
        *unit = (x.widen() - mean) * scale;
    }
    match weight {
        Some(weight) => {
            for ((slope, dy), &weight) in slopes.iter_mut().zip(dy).zip(weight) {
                *slope = dy.widen() * weight;
            }
        }
        None => widen_into(slopes, dy),
    }
}

/// What sums the columns of a gradient that has been written, if the call asks for that.
pub(super) fn column_sums(norm: &Norm, call: &Call) -> Option<(Map, Call)> {
    let sums = *call.output(Role::ColumnSums)?;
    let terms = *call.output(Role::Rounded).unwrap_or(&call.outputs[0]);
    let [from, to] = [norm.width, 0].map(|row_stride| {
        let mut access = Access::default();
        access.strides[..2].copy_from_slice(&[row_stride as isize, 1]);
        access
    });
    let mut map = Map {
        domain: Domain {
            sizes: [norm.rows, norm.width][..].into(),
            reduced: 0..1,
        },
        code: vec![
            Instruction::new(Op::Load(0), terms.dtype, &[]).through(from),
            Instruction::new(Op::Reduce(Reduction::Sum), sums.dtype, &[0]),
            Instruction::new(Op::Store(0), sums.dtype, &[1]).through(to),
        ],
    };
    map.coalesce();
    let call = Call {
        inputs: vec![terms],
        outputs: vec![sums],
        ..call.clone()
    };
    Some((map, call))
}
