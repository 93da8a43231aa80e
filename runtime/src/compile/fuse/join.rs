//! Making one nest of two that visit the same points.

use smallvec::SmallVec;

use super::nest::{Nest, Output};
use crate::{
    graph::ValueId,
    kernel::{Access, Instruction, Map, Op, Register, Sizes, Stages},
    shape::MAX_RANK,
    sorting::Sorting,
};

/// Each pass reads its inputs again, and each reduction needs registers of its own.
const MAX_PASSES: usize = 4;
const MAX_REDUCTIONS: usize = 8;

/// `later` may read what `earlier` stores. `is_wanted` says whether anything else reads a value.
pub(super) fn join(
    earlier: &Nest,
    later: &Nest,
    is_wanted: &dyn Fn(ValueId) -> bool,
) -> Option<Nest> {
    let [own, other] = [earlier, later].map(|nest| &nest.map.domain);
    let fits_rows = |rows: &Nest, whole: &Nest| {
        let (rows, whole) = (&rows.map.domain, &whole.map.domain);
        !rows.reduces() && rows.numel() * whole.axis().len == whole.numel()
    };
    let can_align =
        own.numel() == other.numel() || fits_rows(earlier, later) || fits_rows(later, earlier);
    if own.numel() == 0 || other.numel() == 0 || !can_align || earlier.when != later.when {
        return None;
    }
    let mut maps = [earlier.map.clone(), later.map.clone()];
    align(&mut maps, link(earlier, later)?)?;
    let nest = concatenate([earlier, later], maps, is_wanted)?;
    is_sound(&nest).then_some(nest)
}

/// The positions of an instruction in each that touch one value, and so tell how their points
/// correspond. Of several, the pair that reaches most elements.
fn link(earlier: &Nest, later: &Nest) -> Option<[usize; 2]> {
    let reach = |nest: &Nest, access: &Access| -> usize {
        let dims = nest.map.domain.sizes.iter().zip(access.strides);
        dims.filter(|(_, stride)| *stride != 0)
            .map(|(size, _)| size)
            .product()
    };
    let rewritten = later.stores().filter_map(|(position, value, access)| {
        let output = later.outputs.iter().find(|output| output.value == value)?;
        Some((position, output.base?, access))
    });
    let mut best = None;
    for (second, value, to) in later.loads().chain(rewritten) {
        let touches = earlier.stores().chain(earlier.loads());
        for (first, _, from) in touches.filter(|(_, own, _)| *own == value) {
            let (elements, is_stored) = (reach(later, to), earlier.map.code[first].is_store());
            let is_plain = from.index_stride == 0 && to.index_stride == 0;
            // Sharing no more than a broadcast value saves nothing.
            let pays = is_stored || elements == later.map.domain.numel();
            if is_plain && pays && elements == reach(earlier, from) {
                best = best.max(Some((elements, is_stored, [first, second])));
            }
        }
    }
    best.map(|(.., positions)| positions)
}

/// Gives both one domain, in which the linked accesses have the same strides.
fn align(maps: &mut [Map; 2], link: [usize; 2]) -> Option<()> {
    // A reduction's order stays as it is.
    let leader = usize::from(!maps[0].domain.reduces() && maps[1].domain.reduces());
    let follower = 1 - leader;
    let repeats = maps[leader].domain.numel() / maps[follower].domain.numel();
    if repeats > 1 {
        repeat(&mut maps[follower], repeats)?;
    }
    let strides = |maps: &[Map; 2], side: usize| {
        let access = maps[side].code[link[side]].access.as_ref();
        access.expect("a link has accesses").strides
    };
    let orders = loop {
        let orders = [0, 1].map(|side| {
            let (mut order, strides) = (
                Sizes::from_iter(0..maps[side].domain.rank()),
                strides(maps, side),
            );
            order.order_by(|dim| std::cmp::Reverse(strides[*dim].abs()));
            order
        });
        let pairs = orders[0].iter().rev().zip(orders[1].iter().rev());
        let sizes = |[a, b]: [usize; 2]| [maps[0].domain.sizes[a], maps[1].domain.sizes[b]];
        let mut pairs = pairs.map(|(a, b)| ([*a, *b], sizes([*a, *b])));
        let Some((dims, sizes)) = pairs.find(|(_, [a, b])| a != b) else {
            break orders;
        };
        let larger = usize::from(sizes[1] > sizes[0]);
        maps[larger]
            .split(dims[larger], sizes[1 - larger])
            .then_some(())?;
    };
    let mut order = orders[leader].clone();
    for (place, dim) in orders[leader].iter().zip(&orders[follower]) {
        order[*place] = *dim;
    }
    let reduced = maps[leader].domain.reduced.clone();
    let domain = &mut maps[follower].domain;
    if domain.reduces() && !(order.is_sorted() && domain.reduced == reduced) {
        return None;
    }
    domain.reduced = reduced;
    maps[follower].permute(&order);
    (strides(maps, 0) == strides(maps, 1)).then_some(())
}

/// Has a map visit each of its points so many times.
fn repeat(map: &mut Map, times: usize) -> Option<()> {
    if map.domain.numel() == 1 {
        map.domain.sizes.clear();
    }
    (map.domain.rank() < MAX_RANK).then(|| map.domain.sizes.push(times))?;
    let accesses = map.code.iter_mut().filter_map(|step| step.access.as_mut());
    let ranges = accesses.filter_map(|access| access.valid.as_mut());
    ranges.for_each(|valid| valid.push(0..times));
    Some(())
}

fn concatenate(
    [earlier, later]: [&Nest; 2],
    [first, second]: [Map; 2],
    is_wanted: &dyn Fn(ValueId) -> bool,
) -> Option<Nest> {
    let mut code = first.code;
    let mut stores = code.split_off(code.partition_point(|step| !step.is_store()));
    let made = |value: ValueId| earlier.outputs.iter().find(|output| output.value == value);
    let mut outputs = earlier.outputs.clone();
    // Pastes that continue a chain take over its stores.
    let mut continued = SmallVec::<[(&Output, &Output); 2]>::new();
    for output in &later.outputs {
        let Some(start) = output.base.and_then(made) else {
            outputs.push(*output);
            continue;
        };
        if !(start.is_pasted && output.is_apart) || is_wanted(start.value) {
            return None;
        }
        let own = outputs.iter_mut().find(|own| own.value == start.value)?;
        own.value = output.value;
        continued.push((start, output));
    }
    let mut registers = SmallVec::<[Register; 32]>::new();
    for mut step in second.code {
        step.args
            .iter_mut()
            .for_each(|arg| *arg = registers[usize::from(*arg)]);
        if let Op::Load(value) = step.op
            && made(value).is_some()
        {
            let is_source = |store: &&Instruction| {
                store.op == Op::Store(value)
                    && store.access == step.access
                    && store.index().is_none()
            };
            if let Some(store) = stores.iter().find(is_source) {
                registers.push(store.args[0]);
                continue;
            }
            let (start, output) = continued.iter().find(|(start, _)| start.value == value)?;
            later.may_share(value, output.value).then_some(())?;
            step.op = Op::Load(start.base?);
        }
        if step.is_store() {
            stores.push(step);
            continue;
        }
        let known = code.iter().position(|known| *known == step);
        registers.push(known.unwrap_or(code.len()) as Register);
        code.extend(known.is_none().then_some(step));
    }
    for (start, output) in continued {
        let stores = stores
            .iter_mut()
            .filter(|store| store.op == Op::Store(start.value));
        stores.for_each(|store| store.op = Op::Store(output.value));
    }
    outputs.retain(|output| made(output.value).is_none() || is_wanted(output.value));
    stores.retain(|store| {
        outputs
            .iter()
            .any(|output| store.op == Op::Store(output.value))
    });
    code.extend(stores);
    let mut map = Map {
        domain: first.domain,
        code: without_unread(code),
    };
    map.coalesce();
    let is_heavier = earlier.map.domain.numel() > later.map.domain.numel();
    Some(Nest {
        map,
        outputs,
        awaited: [&earlier.awaited[..], &later.awaited].concat(),
        site: if is_heavier { earlier.site } else { later.site },
        ..*later
    })
}

fn without_unread(code: Vec<Instruction>) -> Vec<Instruction> {
    let mut is_read = Vec::from_iter(code.iter().map(|step| step.op.acts()));
    for (position, step) in code.iter().enumerate().rev() {
        if is_read[position] {
            step.args
                .iter()
                .for_each(|arg| is_read[usize::from(*arg)] = true);
        }
    }
    let (mut kept, mut registers) = (Vec::new(), SmallVec::<[Register; 32]>::new());
    for (mut step, is_read) in code.into_iter().zip(is_read) {
        registers.push(kept.len() as Register);
        step.args
            .iter_mut()
            .for_each(|arg| *arg = registers[usize::from(*arg)]);
        kept.extend(is_read.then_some(step));
    }
    kept
}

/// Whether it obeys the rules of a [`Map`], and is no slower than its halves.
fn is_sound(nest: &Nest) -> bool {
    let Map { domain, code } = &nest.map;
    let keeps_its_base =
        |output: &Output| (output.base).is_none_or(|base| nest.may_share(base, output.value));
    if code.len() > Map::MAX_INSTRUCTIONS || !nest.outputs.iter().all(keeps_its_base) {
        return false;
    }
    if !domain.reduces() {
        return true;
    }
    let stages = Stages::of(&nest.map);
    let is_once = |(position, _, access): (usize, ValueId, &Access)| {
        let is_still = |dim| !stages.varies(position) && domain.reduced.contains(&dim);
        access.index_stride == 0
            && (0..domain.rank()).all(|dim| (access.strides[dim] == 0) == is_still(dim))
    };
    let reductions = code.iter().filter(|step| matches!(step.op, Op::Reduce(_)));
    let is_crosswise = |(position, step): (usize, &Instruction)| {
        stages.varies(position)
            && step
                .access
                .as_ref()
                .is_some_and(|at| at.crosswise(domain).is_some())
    };
    stages.passes.len() <= MAX_PASSES
        && reductions.count() <= MAX_REDUCTIONS
        && nest.stores().all(is_once)
        && !code.iter().enumerate().any(is_crosswise)
}
