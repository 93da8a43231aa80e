//! The frames of one molecule, split for training and validation and cut into batches.

use std::{collections::BTreeMap, fmt};

use stepscope::prelude::*;

use crate::common::Outcome;

const HOLD_OUT_EVERY: usize = 10;

pub type Vector = [f64; 3];

#[derive(Clone, Debug, PartialEq)]
pub struct Atom {
    pub element: String,
    pub position: Vector,
    pub force: Vector,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub energy: f64,
    pub atoms: Vec<Atom>,
}

impl Frame {
    /// Such as `C2H6O`, whatever the order of the atoms.
    pub fn formula(&self) -> String {
        let mut counts = BTreeMap::new();
        for atom in &self.atoms {
            *counts.entry(&atom.element).or_insert(0) += 1;
        }
        let part = |(element, count): (&String, usize)| match count {
            1 => element.clone(),
            _ => format!("{element}{count}"),
        };
        counts.into_iter().map(part).collect()
    }

    /// Positions from the molecule's centre, where f32 loses least of them.
    fn centred_positions(&self) -> impl Iterator<Item = f64> {
        let sum = |axis: usize| {
            self.atoms
                .iter()
                .map(|atom| atom.position[axis])
                .sum::<f64>()
        };
        let centre = [0, 1, 2].map(|axis| sum(axis) / self.atoms.len() as f64);
        let centred = move |atom: &Atom| [0, 1, 2].map(|axis| atom.position[axis] - centre[axis]);
        self.atoms.iter().flat_map(centred)
    }

    fn forces(&self) -> impl Iterator<Item = f64> {
        self.atoms.iter().flat_map(|atom| atom.force)
    }
}

pub struct Batch {
    /// `[frames, atoms]`.
    pub elements: Tensor,
    /// `[frames, atoms, 3]`.
    pub positions: Tensor,
    /// `[frames, atoms, 3]`.
    pub forces: Tensor,
    /// `[frames]`, less the training frames' mean.
    pub energies: Tensor,
}

pub struct Dataset {
    training: Vec<Frame>,
    held_out: Vec<Frame>,
    /// Sorted. The model knows an element by its place here.
    elements: Vec<String>,
    /// Total energies are thousands of eV and differ by tenths, so this comes off before they are f32.
    mean_energy: f64,
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), x| (sum + x, count + 1.0));
    sum / count
}

impl Dataset {
    /// The frames all have one formula.
    pub fn new(frames: Vec<Frame>) -> Outcome<Self> {
        let count = frames.len();
        if count < 2 {
            return Err("training and validation need a frame each, and there is only one".into());
        }
        let (mut training, mut held_out) = (Vec::new(), Vec::new());
        for (number, frame) in (1..).zip(frames) {
            match number % HOLD_OUT_EVERY.min(count) {
                0 => held_out.push(frame),
                _ => training.push(frame),
            }
        }
        let mut elements =
            Vec::from_iter(training[0].atoms.iter().map(|atom| atom.element.clone()));
        elements.sort();
        elements.dedup();
        let data = Dataset {
            mean_energy: mean(training.iter().map(|frame| frame.energy)),
            training,
            held_out,
            elements,
        };
        if !data.force_scale().is_normal() {
            return Err("every force is zero, so there is nothing to learn from".into());
        }
        Ok(data)
    }

    pub fn element_count(&self) -> usize {
        self.elements.len()
    }

    pub fn training_frames(&self) -> usize {
        self.training.len()
    }

    /// The root mean square of the training forces' components.
    pub fn force_scale(&self) -> f32 {
        mean(self.training.iter().flat_map(Frame::forces).map(|x| x * x)).sqrt() as f32
    }

    /// The held-out error of predicting no force at all.
    pub fn zero_force_error(&self) -> f64 {
        mean(self.held_out.iter().flat_map(Frame::forces).map(f64::abs))
    }

    pub fn training_batch(&self, rows: &[usize]) -> Batch {
        self.batch(&Vec::from_iter(rows.iter().map(|row| &self.training[*row])))
    }

    pub fn held_out(&self, size: usize) -> impl Iterator<Item = Batch> {
        let chunks = self.held_out.chunks(size);
        chunks.map(|frames| self.batch(&Vec::from_iter(frames)))
    }

    fn batch(&self, frames: &[&Frame]) -> Batch {
        fn floats(values: impl Iterator<Item = f64>, shape: &[usize]) -> Tensor {
            Tensor::from_vec(values.map(|x| x as f32).collect(), shape)
        }
        let shape = [frames.len(), frames[0].atoms.len(), 3];
        let atoms = frames.iter().flat_map(|frame| &frame.atoms);
        let place = |atom: &Atom| self.elements.partition_point(|it| *it < atom.element) as i64;
        let energies = frames.iter().map(|frame| frame.energy - self.mean_energy);
        Batch {
            elements: Tensor::from_vec(atoms.map(place).collect(), &shape[..2]),
            positions: floats(frames.iter().flat_map(|it| it.centred_positions()), &shape),
            forces: floats(frames.iter().flat_map(|it| it.forces()), &shape),
            energies: floats(energies, &shape[..1]),
        }
    }
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}: {} frames to train on, {} held out",
            self.training[0].formula(),
            self.training.len(),
            self.held_out.len()
        )
    }
}
