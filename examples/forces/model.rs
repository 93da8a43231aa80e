//! A molecule's energy from the positions of its atoms. Moving, turning or renumbering them changes
//! nothing, and every piece is smooth, so that the forces are too.

use std::f32::consts::PI;

use stepscope::prelude::*;

/// Atoms further apart than this, in Å, meet only by way of others.
const CUTOFF: f32 = 5.0;
/// How many numbers describe a distance, a message between two atoms, and an atom.
const WAVES: usize = 10;
const CHANNELS: usize = 32;
const WIDTH: usize = 64;
const INTERACTIONS: usize = 2;

/// What each atom sees of each other one.
struct Pairs<'s> {
    /// `[frames, atoms, neighbours, WAVES]`: functions of the distance.
    waves: Var<'s>,
    /// `[frames, atoms, 1 + 3 + 9, neighbours]`: one, the direction and its outer product, all fading
    /// to zero at the cutoff.
    directions: Var<'s>,
}

impl<'s> Pairs<'s> {
    fn new(positions: &Var<'s>) -> Self {
        let (step, atoms) = (positions.step(), positions.size(1));
        let offsets = positions.unsqueeze(1) - positions.unsqueeze(2);
        // Each atom is put at the cutoff from itself, where it counts for nothing.
        let own = step.eye(atoms).unsqueeze(-1) * CUTOFF.powi(2);
        let squares = offsets.sqr().sum_dim(-1, true) + own;
        let distances = squares.sqrt();
        let fading = (1.0 - squares / CUTOFF.powi(2)).relu().sqr();

        let unit = offsets / &distances;
        let outer = unit.unsqueeze(-1) * unit.unsqueeze(-2) - step.eye(3) / 3.0;
        let directions = Var::cat(&[fading.ones_like(), unit, outer.flatten_from(-2)], -1);
        let frequencies = (step.arange(WAVES) + 1) * (PI / CUTOFF);
        Pairs {
            waves: (&distances * frequencies).sin() / distances * 2.0,
            directions: (directions * fading).transpose(-1, -2),
        }
    }
}

/// Tells each atom about its neighbours: what they are, how far away, and at what angles.
#[derive(Module)]
struct Interaction {
    sender: nn::Linear,
    radial: nn::Linear,
    receiver: nn::Linear,
    mix: nn::Linear,
    hidden: nn::Linear,
    out: nn::Linear,
}

impl Interaction {
    fn new() -> Self {
        Interaction {
            sender: nn::Linear::new(WIDTH, CHANNELS),
            radial: nn::Linear::new(WAVES, CHANNELS),
            receiver: nn::Linear::new(WIDTH, CHANNELS),
            mix: nn::Linear::new(CHANNELS, CHANNELS).without_bias(),
            hidden: nn::Linear::new(WIDTH + 3 * CHANNELS, WIDTH),
            out: nn::Linear::new(WIDTH, WIDTH),
        }
    }

    /// Keeps the shape `[frames, atoms, WIDTH]`.
    fn forward<'s>(&self, atoms: &Var<'s>, pairs: &Pairs<'s>) -> Var<'s> {
        let messages = self.radial.forward(&pairs.waves) * self.sender.forward(atoms).unsqueeze(1);
        let moments = pairs.directions.matmul(messages) * self.receiver.forward(atoms).unsqueeze(2);
        let moments = self.mix.forward(&moments) * 2.0;
        // The squared length of a sum of directions holds their angles, and no rotation changes it.
        let squared_length = |start, len| moments.narrow(2, start, len).sqr().sum_dim(2, false);
        let seen = [
            atoms.clone(),
            moments.select(2, 0),
            squared_length(1, 3),
            squared_length(4, 9),
        ];
        let hidden = self.hidden.forward(&Var::cat(&seen, -1)).silu();
        atoms + self.out.forward(&hidden)
    }
}

#[derive(Module)]
pub struct Potential {
    elements: nn::Embedding,
    interactions: Vec<Interaction>,
    hidden: nn::Linear,
    out: nn::Linear,
}

impl Potential {
    pub fn new(elements: usize) -> Self {
        Potential {
            elements: nn::Embedding::new(elements, WIDTH),
            interactions: (0..INTERACTIONS).map(|_| Interaction::new()).collect(),
            hidden: nn::Linear::new(WIDTH, WIDTH),
            out: nn::Linear::new(WIDTH, 1),
        }
    }

    /// From `[frames, atoms]` elements and `[frames, atoms, 3]` positions to `[frames]` energies.
    pub fn energies<'s>(&self, elements: &Var<'s>, positions: &Var<'s>) -> Var<'s> {
        let pairs = Pairs::new(positions);
        let mut atoms = self.elements.forward(elements);
        for interaction in &self.interactions {
            atoms = interaction.forward(&atoms, &pairs);
        }
        let shares = self.out.forward(&self.hidden.forward(&atoms).silu());
        shares.to_dtype(DType::F32).sum_dim([1, 2], false)
    }
}
