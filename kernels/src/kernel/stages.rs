//! Cutting a [`Map`] into stages: passes over each row, of which later ones read the reductions of
//! earlier ones.

use smallvec::SmallVec;

use super::{Map, Op};

/// Some of a map's instructions, a bit for each.
pub type Selection = u128;

const _: () = assert!(Map::MAX_INSTRUCTIONS <= Selection::BITS as usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stages {
    /// For each instruction, how many passes end before it has its result.
    levels: SmallVec<[u8; 32]>,
    /// Those that differ within a row. The others run once for each row, between the passes.
    pub varying: Selection,
    /// What each pass runs at every point. A reduction takes in a term there. Stores wait for the
    /// last pass, so that an output may overwrite an input.
    pub passes: SmallVec<[Selection; 4]>,
}

/// The positions of the selected instructions, in order.
pub fn selected(mut selection: Selection) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let first = (selection != 0).then(|| selection.trailing_zeros() as usize)?;
        selection &= selection - 1;
        Some(first)
    })
}

impl Stages {
    pub fn of(map: &Map) -> Self {
        let mut stages = Stages {
            levels: SmallVec::with_capacity(map.code.len()),
            varying: 0,
            passes: SmallVec::new(),
        };
        // For each instruction, the varying ones that it is computed from within a pass.
        let mut needs = SmallVec::<[Selection; 32]>::with_capacity(map.code.len());
        let (mut acts, mut passes) = (0, 0);
        for (position, step) in map.code.iter().enumerate() {
            let args = step.args.iter().map(|arg| usize::from(*arg));
            let level = args.clone().map(|arg| stages.levels[arg]).max();
            let (level, own) = (level.unwrap_or(0), 1 << position);
            let inputs = args.fold(0, |all, arg| all | needs[arg]);
            let reduces = matches!(step.op, Op::Reduce(_));
            let moves = (step.access.as_ref())
                .is_some_and(|access| access.moves_along(map.domain.reduced.clone(), &map.domain));
            let varies = !reduces && (moves || inputs != 0);
            stages.levels.push(level + u8::from(reduces));
            needs.push(if varies { inputs | own } else { 0 });
            stages.varying |= if varies { own } else { 0 };
            if reduces || varies && step.op.acts() {
                passes = passes.max(usize::from(level) + 1);
                stages.passes.resize(passes, 0);
            }
            if reduces {
                stages.passes[usize::from(level)] |= inputs | own;
            } else if varies && step.op.acts() {
                acts |= inputs | own;
            }
        }
        if let Some(last) = stages.passes.last_mut() {
            *last |= acts;
        }
        stages.put_off_rows(map);
        stages
    }

    /// A row's instruction waits until it is needed, so that it takes no room during earlier passes.
    fn put_off_rows(&mut self, map: &Map) {
        let mut due = SmallVec::<[u8; 32]>::from_elem(self.passes.len() as u8, map.code.len());
        for (position, step) in map.code.iter().enumerate().rev() {
            let first_pass = (self.passes.iter()).position(|pass| pass >> position & 1 == 1);
            if first_pass.is_none() {
                self.levels[position] = due[position];
            }
            let time = first_pass.map_or(due[position], |pass| pass as u8);
            for arg in &step.args {
                due[usize::from(*arg)] = time.min(due[usize::from(*arg)]);
            }
        }
    }

    pub fn varies(&self, position: usize) -> bool {
        self.varying >> position & 1 == 1
    }

    /// What runs once for each row just before this pass, or after the last for `passes.len()`.
    /// A reduction gets its result there.
    pub fn before(&self, pass: usize) -> Selection {
        let is_due = |position: &usize| usize::from(self.levels[*position]) == pass;
        let rows = (0..self.levels.len()).filter(|position| !self.varies(*position));
        rows.filter(is_due).map(|position| 1 << position).sum()
    }
}
