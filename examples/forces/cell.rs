//! A molecule in a periodic box, whose atoms may have been wrapped to opposite faces.

use crate::dataset::{Atom, Vector};

/// A molecule this close to its own copy, in Å, is part of a solid or a liquid.
const CLEARANCE: f64 = 3.0;

pub fn minus(a: Vector, b: Vector) -> Vector {
    [0, 1, 2].map(|axis| a[axis] - b[axis])
}

pub fn length(a: Vector) -> f64 {
    dot(a, a).sqrt()
}

fn dot(a: Vector, b: Vector) -> f64 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn cross(a: Vector, b: Vector) -> Vector {
    [(1, 2), (2, 0), (0, 1)].map(|(i, j)| a[i] * b[j] - a[j] * b[i])
}

pub struct Cell {
    edges: [Vector; 3],
    periodic: [bool; 3],
    volume: f64,
}

impl Cell {
    /// `None` if nothing repeats. Programs write a lattice of zeros for that, too.
    pub fn new(edges: [Vector; 3], periodic: [bool; 3]) -> Option<Cell> {
        let volume = dot(edges[0], cross(edges[1], edges[2]));
        (volume != 0.0 && periodic.contains(&true)).then_some(Cell {
            edges,
            periodic,
            volume,
        })
    }

    /// This many of each edge that repeats.
    fn shift(&self, counts: Vector) -> Vector {
        let counts = [0, 1, 2].map(|edge| counts[edge] * f64::from(self.periodic[edge]));
        [0, 1, 2].map(|axis| dot(counts, self.edges.map(|edge| edge[axis])))
    }

    /// The shift that takes `offset` closest to zero.
    fn nearest_shift(&self, offset: Vector) -> Vector {
        let normals = [(1, 2), (2, 0), (0, 1)].map(|(i, j)| cross(self.edges[i], self.edges[j]));
        self.shift(normals.map(|normal| (dot(offset, normal) / self.volume).round()))
    }

    /// Makes the molecule whole: atom by atom, the one nearest to those placed moves next to them.
    pub fn unwrap(&self, atoms: &mut [Atom]) {
        let mut waiting = Vec::from_iter((1..atoms.len()).map(|atom| (atom, f64::INFINITY)));
        let mut placed = 0;
        while !waiting.is_empty() {
            for (atom, gap) in &mut waiting {
                let offset = minus(atoms[*atom].position, atoms[placed].position);
                let shift = self.nearest_shift(offset);
                if length(minus(offset, shift)) < *gap {
                    *gap = length(minus(offset, shift));
                    atoms[*atom].position = minus(atoms[*atom].position, shift);
                }
            }
            waiting.sort_by(|a, b| b.1.total_cmp(&a.1));
            placed = waiting.pop().map_or(0, |(atom, _)| atom);
        }
    }

    /// Whether a whole molecule keeps clear of its copies in the boxes around.
    pub fn isolates(&self, atoms: &[Atom]) -> bool {
        let counts =
            (0..27).map(|code| [code / 9, code / 3 % 3, code % 3].map(|n| f64::from(n - 1)));
        let mut shifts = counts
            .map(|counts| self.shift(counts))
            .filter(|it| *it != [0.0; 3]);
        shifts.all(|shift| {
            let gap = |a: &Atom, b: &Atom| length(minus(minus(a.position, b.position), shift));
            atoms
                .iter()
                .all(|a| atoms.iter().all(|b| gap(a, b) >= CLEARANCE))
        })
    }
}
