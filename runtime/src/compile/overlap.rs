//! Starting each reduction across ranks as soon as its gradients exist, so that it overlaps the
//! rest of the backward pass.

use super::program::Program;
use crate::{
    graph::{Phase, Primitive, Work},
    kernel::Kernel,
    sorting::Sorting,
};

/// Moves reductions up, each with the elementwise work that feeds it. Collectives keep their order.
pub(super) fn hoist(program: &mut Program) {
    let works = &program.works;
    let Some(first) = works.iter().position(|work| work.exchange().is_some()) else {
        return;
    };
    let is_backward = |work: &Work| work.phase == Phase::Backward;
    let end_of_backward = works[..first].iter().rposition(is_backward);
    let producers = program.producers();
    // Works are sorted by these: each goes before the work that was at its position, if not moved.
    let mut places = Vec::from_iter((0..works.len()).map(|position| (position, usize::MAX)));
    let mut earliest = 0;
    for (position, work) in works.iter().enumerate().skip(first) {
        match work.exchange() {
            Some(exchange) if exchange.overlaps() => {}
            Some(_) => break,
            None => continue,
        }
        let (mut moving, mut next) = (vec![position], 0);
        while let Some(reader) = moving.get(next).map(|reader| &works[*reader]) {
            let inputs = reader.inputs.iter();
            for source in inputs.filter_map(|input| producers[input.value as usize]) {
                let is_map = matches!(works[source].primitive, Primitive::Kernel(Kernel::Fused(_)));
                if places[source].1 != usize::MAX || moving.contains(&source) {
                    continue;
                } else if is_map && Some(source) > end_of_backward {
                    moving.push(source);
                } else {
                    earliest = earliest.max(source + 1);
                }
            }
            next += 1;
        }
        for moved in moving.into_iter().filter(|moved| *moved >= earliest) {
            places[moved] = (earliest, position);
        }
    }
    let mut placed = Vec::from_iter(places.into_iter().zip(std::mem::take(&mut program.works)));
    placed.order_by(|(place, _)| *place);
    program.works = placed.into_iter().map(|(_, work)| work).collect();
}
