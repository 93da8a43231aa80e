//! Taking a sum of products as one, whose factors are theirs side by side.
//!
//! Each product of a sum writes the result and the next reads it back. Where their own sums are
//! short, as an adapter's or those of a few key heads are, copying the factors moves far less.

use super::edits::{Edits, NEAR, product, set_product};
use crate::{
    compile::Program,
    graph::{Primitive, ValueRef, Work},
    kernel::{Matmul, Window},
    shape::Meta,
    sorting::Sorting,
};

/// A smaller result stays in the cache between the products.
const MIN_BYTES: usize = 8 << 20;

/// The factors of a sum's first products wait for its last across at most so many works.
const MAX_DISTANCE: usize = 128;

/// The joined sum is padded to a multiple of this, so that each line starts on a cache line.
const UNIT: usize = 64;

/// If it could be joined with others.
fn plain(work: &Work) -> Option<Matmul> {
    let spec = product(work)?;
    let whole = Matmul::dense([1, spec.m, spec.n, spec.k], [false, spec.b.transposed]);
    let is_whole = |side: usize| {
        let (factor, sizes) = whole.factors()[side];
        factor == spec.factors()[side].0
            && factor.reach(sizes) == work.inputs[side].meta.shape.numel()
    };
    let suits = spec.batch == 1 && !spec.bias && !spec.takes_fp8() && spec.k > 0;
    (suits && is_whole(0) && is_whole(1) && work.outputs[0].meta.bytes() >= MIN_BYTES)
        .then_some(spec)
}

pub(super) fn join_products(program: &mut Program) {
    let (producers, uses) = (program.producers(), program.uses());
    let (mut edits, mut is_taken) = (Edits::default(), vec![false; program.works.len()]);
    for last in (0..program.works.len()).rev() {
        let works = &program.works;
        let Some(spec) = plain(&works[last]).filter(|spec| spec.addend && !is_taken[last]) else {
            continue;
        };
        let kind = |work: &Work, spec: Matmul| {
            let types = [work.inputs[0], work.outputs[0]].map(|operand| operand.meta.dtype);
            (spec.m, spec.b.transposed, spec.rounding, types, work.phase)
        };
        let earlier = |at: &usize| {
            let addend = works[*at].inputs.get(2)?.value as usize;
            let at =
                producers[addend].filter(|at| uses[addend] == 1 && last - at <= MAX_DISTANCE)?;
            (kind(&works[at], plain(&works[at])?) == kind(&works[last], spec)).then_some(at)
        };
        // The last comes first.
        let chain = Vec::from_iter(std::iter::successors(Some(last), earlier));
        chain.iter().for_each(|at| is_taken[*at] = true);
        let copied = |at: usize| {
            let [a, b] = [0, 1].map(|side| works[at].inputs[side]);
            // A map can store its result twice, which spares reading it.
            let maker = producers[a.value as usize].map(|at| &works[at].primitive);
            let is_mapped = maker.is_some_and(|maker| !matches!(maker, Primitive::Kernel(_)));
            (2 - usize::from(is_mapped)) * a.meta.bytes() + 2 * b.meta.bytes()
        };
        let result = works[last].outputs[0].meta.bytes();
        let members = Vec::from_iter(chain.iter().copied().filter(|at| copied(*at) < 2 * result));
        let cost: usize = members.iter().map(|at| copied(*at)).sum();
        if 2 * result * members.len().saturating_sub(1) >= cost + result / 2 {
            bypass(program, &chain, &members[1..], &mut edits);
            join(program, &producers, &members, &mut edits);
        }
    }
    edits.apply(program);
}

/// Takes these products out of their chain.
fn bypass(program: &mut Program, chain: &[usize], gone: &[usize], edits: &mut Edits) {
    for pair in chain
        .windows(2)
        .rev()
        .filter(|pair| gone.contains(&pair[1]))
    {
        let addend = program.works[pair[1]].inputs.get(2).copied();
        let next = &mut program.works[pair[0]];
        let spec = product(next).expect("a chain has products");
        next.inputs.truncate(2);
        next.inputs.extend(addend);
        set_product(
            next,
            Matmul {
                addend: addend.is_some(),
                ..spec
            },
        );
        edits.remove(pair[1]);
    }
}

/// Has the first of `members`, which runs last, do the work of all.
fn join(program: &mut Program, producers: &[Option<usize>], members: &[usize], edits: &mut Edits) {
    let (position, earliest) = (members[0], members[members.len() - 1].saturating_sub(NEAR));
    let spec = product(&program.works[position]).expect("a chain has products");
    // A left factor is copied as soon as it is made.
    let part = |at: &usize| {
        let [a, b] = [0, 1].map(|side| program.works[*at].inputs[side]);
        (
            producers[a.value as usize]
                .map_or(0, |at| at + 1)
                .max(earliest),
            [a, b],
        )
    };
    let mut parts = Vec::from_iter(members.iter().map(part));
    parts.order_by(|(ready, _)| *ready);
    let depth = |a: &ValueRef| a.meta.shape.numel() / spec.m;
    let (dtype, terms) = (
        parts[0].1[0].meta.dtype,
        parts.iter().map(|(_, [a, _])| depth(a)).sum::<usize>(),
    );
    let (k, (last, _)) = (terms.next_multiple_of(UNIT), parts[parts.len() - 1]);
    if k > terms {
        let zeros =
            |lines: usize| edits.zeros(program, last, Meta::new(&[lines * (k - terms)], dtype));
        parts.push((last, [spec.m, spec.n].map(zeros)));
    }
    let joined = Matmul::dense([1, spec.m, spec.n, k], [false, spec.b.transposed]);
    for (side, lines) in [spec.m, spec.n].into_iter().enumerate() {
        let when = |ready| if side == 0 { ready } else { position };
        let mut whole = edits.zeros(program, when(parts[0].0), Meta::new(&[lines * k], dtype));
        let mut start = 0;
        for (ready, factors) in &parts {
            let len = depth(&factors[0]);
            let window = match side == 0 || spec.b.transposed {
                true => Window::new(start, [(lines, k as isize), (len, 1)]),
                false => Window::new(start * lines, [(len * lines, 1)]),
            };
            whole = edits.paste(program, when(*ready), [whole, factors[side]], window);
            start += len;
        }
        program.works[position].inputs[side] = whole;
    }
    let Matmul { a, b, .. } = joined;
    set_product(&mut program.works[position], Matmul { a, b, k, ..spec });
}
