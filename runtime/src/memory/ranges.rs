//! A set of byte offsets, kept as maximal runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

#[derive(Clone, Default, Debug)]
pub(crate) struct Ranges {
    end_by_start: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
}

/// The parts of `range` that are in none of `runs`, which are in order and apart.
pub(crate) fn gaps_between(
    runs: impl IntoIterator<Item = Range<usize>>,
    range: Range<usize>,
) -> Vec<Range<usize>> {
    let (mut gaps, mut from) = (Vec::new(), range.start);
    let before_end = runs.into_iter().take_while(|run| run.start < range.end);
    for run in before_end.chain(Some(range.end..range.end)) {
        if from < run.start {
            gaps.push(from..run.start);
        }
        from = from.max(run.end);
    }
    gaps
}

impl Ranges {
    pub fn of(range: Range<usize>) -> Self {
        let mut ranges = Ranges::default();
        ranges.insert(range);
        ranges
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + '_ {
        self.end_by_start.iter().map(|(start, end)| *start..*end)
    }

    /// Adds a range that is disjoint from the set.
    pub fn insert(&mut self, Range { mut start, mut end }: Range<usize>) {
        if start == end {
            return;
        }
        if let Some(before) = self.run_before(end) {
            assert!(before.end <= start, "a range was added twice");
            if before.end == start {
                start = before.start;
                self.unlink(before);
            }
        }
        if let Some(&after) = self.end_by_start.get(&end) {
            self.unlink(end..after);
            end = after;
        }
        self.link(start..end);
    }

    /// Removes a range that lies within the set.
    pub fn remove(&mut self, range: Range<usize>) {
        let run = self
            .run_before(range.start + 1)
            .filter(|run| run.end >= range.end);
        let run = run.expect("a range was taken twice");
        self.unlink(run.clone());
        self.link(run.start..range.start);
        self.link(range.end..run.end);
    }

    /// The start of the shortest run that holds `length`; the lowest of equals.
    pub fn best_fit(&self, length: usize) -> Option<usize> {
        self.by_length
            .range((length, 0)..)
            .next()
            .map(|(_, start)| *start)
    }

    /// The parts of `range` that are in the set, in order.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> + '_ {
        let first = self.run_before(range.start).map_or(0, |run| run.start);
        let runs = self.end_by_start.range(first..range.end.max(first));
        runs.map(move |(start, end)| *start.max(&range.start)..*end.min(&range.end))
            .filter(|part| !part.is_empty())
    }

    /// The parts of `range` that are not in the set, in order.
    pub fn gaps(&self, range: Range<usize>) -> Vec<Range<usize>> {
        gaps_between(self.within(range.clone()), range)
    }

    fn run_before(&self, offset: usize) -> Option<Range<usize>> {
        let run = self.end_by_start.range(..offset).next_back();
        run.map(|(start, end)| *start..*end)
    }

    fn link(&mut self, run: Range<usize>) {
        if !run.is_empty() {
            self.end_by_start.insert(run.start, run.end);
            self.by_length.insert((run.len(), run.start));
        }
    }

    fn unlink(&mut self, run: Range<usize>) {
        self.end_by_start.remove(&run.start);
        self.by_length.remove(&(run.len(), run.start));
    }
}
