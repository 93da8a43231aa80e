//! Making dropped values again: what that takes, and keeping what they are made from until then.

use smallvec::SmallVec;

use super::{
    Scene,
    scene::{Need, Use, add_use},
    walk::Walk,
};
use crate::sorting::Sorting;

/// An estimate looks at so many values.
const MAX_ESTIMATED: usize = 40;

/// What making one value again would take.
#[derive(Default)]
pub(super) struct Remake {
    /// Of the work that would not be repeated anyway.
    pub nanoseconds: usize,
    /// The values that it starts from, and the bytes of those that would be kept for its sake.
    pub sources: Vec<usize>,
    pub kept_bytes: usize,
}

/// Dropped values that are made from each other, and so come back together.
#[derive(Clone, Copy)]
struct Stretch {
    parent: usize,
    nanoseconds: usize,
    bytes: usize,
}

pub(super) struct Stretches {
    all: Vec<Stretch>,
    /// By slot: the one that it is in, with its own share of that, and those that start from it.
    own: Vec<Option<Stretch>>,
    dependents: Vec<SmallVec<[usize; 2]>>,
    /// By slot and by position: the last search that met it.
    met: Vec<usize>,
    counted: Vec<usize>,
    search: usize,
}

impl Stretches {
    pub fn new(scene: &Scene) -> Self {
        Stretches {
            all: Vec::new(),
            own: vec![None; scene.facts.len()],
            dependents: vec![SmallVec::new(); scene.facts.len()],
            met: vec![0; scene.facts.len()],
            counted: vec![0; scene.steps.len()],
            search: 0,
        }
    }

    fn root(&mut self, mut stretch: usize) -> usize {
        while self.all[stretch].parent != stretch {
            self.all[stretch].parent = self.all[self.all[stretch].parent].parent;
            stretch = self.all[stretch].parent;
        }
        stretch
    }

    /// Those that dropping a value would join. Far smaller values, such as tables, join nothing.
    fn beside(&mut self, scene: &Scene, slot: usize, remake: &Remake) -> SmallVec<[usize; 4]> {
        let sources = remake
            .sources
            .iter()
            .filter(|source| is_comparable(scene, **source, slot));
        let mut all = SmallVec::<[usize; 4]>::from_iter(
            sources.filter_map(|source| Some(self.own[*source]?.parent)),
        );
        all.extend(self.dependents[slot].iter().rev().take(8).copied());
        all.iter_mut()
            .for_each(|stretch| *stretch = self.root(*stretch));
        all.order();
        all.dedup();
        all
    }

    /// The time and the bytes of the stretches beside a value.
    pub fn around(&mut self, scene: &Scene, slot: usize, remake: &Remake) -> (usize, usize) {
        let beside = self
            .beside(scene, slot, remake)
            .into_iter()
            .map(|stretch| self.all[stretch]);
        beside.fold((0, 0), |(time, bytes), own| {
            (time + own.nanoseconds, bytes + own.bytes)
        })
    }

    pub fn join(&mut self, scene: &Scene, slot: usize, remake: &Remake) {
        let mut new = Stretch {
            parent: self.all.len(),
            nanoseconds: remake.nanoseconds,
            bytes: scene.facts[slot].bytes,
        };
        self.own[slot] = Some(new);
        for stretch in self.beside(scene, slot, remake) {
            let old = &mut self.all[stretch];
            (new.nanoseconds, new.bytes, old.parent) = (
                new.nanoseconds + old.nanoseconds,
                new.bytes + old.bytes,
                new.parent,
            );
        }
        self.all.push(new);
        for source in remake
            .sources
            .iter()
            .filter(|source| is_comparable(scene, **source, slot))
        {
            self.dependents[*source].push(new.parent);
        }
    }

    /// It exists again.
    pub fn leave(&mut self, slot: usize) {
        if let Some(own) = self.own[slot].take() {
            let root = self.root(own.parent);
            self.all[root].nanoseconds -= own.nanoseconds;
            self.all[root].bytes -= own.bytes;
        }
    }
}

fn is_comparable(scene: &Scene, source: usize, slot: usize) -> bool {
    scene.facts[source].home.is_none() && scene.facts[source].bytes >= scene.facts[slot].bytes / 8
}

impl Walk<'_> {
    /// For the use at `at`. An estimate stops at values that will be made again anyway, and names
    /// them among the sources. `None` if it cannot be made.
    pub fn trace(&mut self, slot: usize, at: usize, is_estimate: bool) -> Option<Remake> {
        let (scene, marks) = (self.scene, &mut self.stretches);
        marks.search += 1;
        let (mut remake, mut waiting, mut passed) = (Remake::default(), vec![slot], 0);
        while let Some(next) = waiting.pop() {
            let maker = scene.facts[next].maker?;
            if std::mem::replace(&mut marks.counted[maker], marks.search) == marks.search {
                continue;
            }
            remake.nanoseconds += scene.steps[maker].nanoseconds;
            (passed, self.effort) = (passed + 1, self.effort + 1);
            if is_estimate && passed > MAX_ESTIMATED {
                remake.nanoseconds *= 8;
                break;
            }
            for input in scene.program.works[maker]
                .inputs
                .iter()
                .map(|input| input.value as usize)
            {
                if std::mem::replace(&mut marks.met[input], marks.search) == marks.search {
                    continue;
                }
                let (value, fact) = (&self.values[input], &scene.facts[input]);
                let lasts =
                    value.uses.first().is_some_and(|last| last.at >= at) || fact.home.is_some();
                let is_made_by_then = |own: &Use| own.at <= at && own.need >= Need::Anywhere;
                let is_source = match value.exists() {
                    true => {
                        lasts
                            || fact.maker.is_none()
                            || !fact.can_remake
                            || fact.bytes <= scene.facts[slot].bytes / 2
                    }
                    false if is_estimate => !value.uses.is_empty(),
                    false => value.next().is_some_and(|next| is_made_by_then(&next)),
                };
                if is_source {
                    remake.kept_bytes += if lasts { 0 } else { fact.bytes };
                    remake.sources.push(input);
                } else {
                    waiting.push(input);
                }
            }
        }
        Some(remake)
    }

    /// Keeps what a value is made from until the use at `at`.
    pub fn promise(&mut self, slot: usize, at: usize) -> Option<()> {
        for source in self.trace(slot, at, false)?.sources {
            if !self.is_at_home(source) {
                add_use(&mut self.values[source].uses, at, Need::Source);
                self.due[at].push(source);
                self.review(source);
            }
        }
        Some(())
    }

    /// Sees to it that a value which does not exist can be made for its next use.
    pub fn provide_for(&mut self, slot: usize) -> Option<()> {
        let value = &self.values[slot];
        match value
            .next()
            .filter(|next| !value.exists() && next.need != Need::Later)
        {
            Some(next) => self.promise(slot, next.at),
            None => Some(()),
        }
    }

    /// Repeats the kernels that these values need, in their first order.
    pub fn remake(&mut self, mut waiting: Vec<usize>) -> Option<()> {
        let (scene, mut positions) = (self.scene, Vec::new());
        self.stretches.search += 1;
        while let Some(slot) = waiting.pop() {
            let (maker, marks) = (scene.facts[slot].maker?, &mut self.stretches);
            if std::mem::replace(&mut marks.counted[maker], marks.search) != marks.search {
                positions.push(maker);
                for input in scene.program.works[maker]
                    .inputs
                    .iter()
                    .map(|input| input.value as usize)
                {
                    self.values[input].awaited += 1;
                    waiting.extend((!self.values[input].exists()).then_some(input));
                }
            }
        }
        positions.order();
        positions
            .into_iter()
            .try_for_each(|position| self.launch(position, true))
    }
}
