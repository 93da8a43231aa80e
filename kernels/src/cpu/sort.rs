//! Sorting rows. The entry point asks what `Cpu::run` does.

use bytemuck::Pod;

use super::{
    span::Span,
    team::{GRAIN, Team, share},
};
use crate::{
    dtype::{DType, bf16},
    kernel::{Call, Sort},
};

const SIGN: u64 = 1 << 63;

/// A key, then the position that settles ties.
type Ranked = [u64; 2];

fn tasks(sort: &Sort, threads: usize) -> usize {
    (sort.rows * sort.width / GRAIN)
        .clamp(1, threads)
        .min(sort.rows)
}

pub(super) fn workspace(sort: &Sort, threads: usize) -> usize {
    tasks(sort, threads) * sort.width * size_of::<Ranked>()
}

fn float_key(x: f64) -> u64 {
    // Adding zero makes the two zeros one.
    match (x + 0.0).to_bits() {
        _ if x.is_nan() => u64::MAX,
        bits if bits & SIGN == 0 => bits | SIGN,
        bits => !bits,
    }
}

pub(super) unsafe fn run(team: &mut Team, sort: &Sort, call: &Call) {
    // SAFETY: passed on from the caller, with the type that the argument declares.
    unsafe {
        match call.inputs[0].dtype {
            DType::Bf16 => by_key(team, sort, call, |x: bf16| float_key(x.into())),
            DType::F32 => by_key(team, sort, call, |x: f32| float_key(x.into())),
            DType::F64 => by_key(team, sort, call, float_key),
            DType::I64 => by_key(team, sort, call, |x: i64| x as u64 ^ SIGN),
            other => unreachable!("sort of {other}"),
        }
    }
}

unsafe fn by_key<T: Pod + Send>(
    team: &mut Team,
    sort: &Sort,
    call: &Call,
    key: impl Fn(T) -> u64 + Sync,
) {
    let Sort {
        rows,
        width,
        kept,
        descending,
    } = *sort;
    if rows * kept == 0 {
        return;
    }
    let (tasks, reversal) = (
        tasks(sort, team.threads()),
        if descending { u64::MAX } else { 0 },
    );
    let (x, out) = (
        Span::<T>::of(&call.inputs[0], rows * width),
        Span::<u64>::of(&call.outputs[0], rows * kept),
    );
    let workspace = Span::<Ranked>::new(call.workspace, tasks * width);
    team.each(tasks, &|task, _| {
        // SAFETY: each task has its own part of the workspace.
        let ranked = unsafe { workspace.write(task * width, width) };
        for row in share(rows, tasks, task) {
            // SAFETY: nothing writes `x`, and each task has its own rows of `out`.
            let (x, out) = unsafe { (x.read(row * width, width), out.write(row * kept, kept)) };
            // Whenever the candidates fill their room, the worse are dropped and bar their like.
            let (room, mut count, mut bar) = (width.min(2 * kept + 256), 0, None);
            for (x, position) in x.iter().zip(0..) {
                let key = key(*x) ^ reversal;
                if bar.is_some_and(|bar| key >= bar) {
                    continue;
                }
                if count == room {
                    bar = Some(ranked[..count].select_nth_unstable(kept - 1).1[0]);
                    count = kept;
                }
                ranked[count] = [key, position];
                count += 1;
            }
            if kept < count {
                ranked[..count].select_nth_unstable(kept);
            }
            ranked[..kept].sort_unstable();
            out.iter_mut()
                .zip(&*ranked)
                .for_each(|(out, [_, position])| *out = *position);
        }
    });
}
