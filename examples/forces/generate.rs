//! Made-up frames, for a run with no file.

use stepscope::prelude::*;

use crate::{
    cell::{length, minus},
    dataset::{Atom, Frame, Vector},
};

const FRAMES: usize = 500;
/// How far each coordinate is shaken, in Å.
const SHAKE: f64 = 0.05;

const AT_REST: [(&str, Vector); 6] = [
    ("C", [-0.05, 0.66, 0.0]),
    ("O", [-0.05, -0.76, 0.0]),
    ("H", [-1.09, 0.98, 0.0]),
    ("H", [0.44, 1.08, 0.89]),
    ("H", [0.44, 1.08, -0.89]),
    ("H", [0.86, -1.07, 0.0]),
];

/// Methanol shaken at random, with a Morse spring between each two atoms.
pub fn methanol() -> Result<Vec<Frame>> {
    let noise = Tensor::randn([FRAMES, AT_REST.len(), 3]).to_vec::<f64>()?;
    Ok(noise
        .as_chunks()
        .0
        .chunks(AT_REST.len())
        .map(frame)
        .collect())
}

fn frame(noise: &[Vector]) -> Frame {
    let shaken = |((element, rest), noise): (&(&str, Vector), &Vector)| Atom {
        element: element.to_string(),
        position: [0, 1, 2].map(|axis| rest[axis] + SHAKE * noise[axis]),
        force: [0.0; 3],
    };
    let (mut atoms, mut energy) = (Vec::from_iter(AT_REST.iter().zip(noise).map(shaken)), 0.0);
    for i in 0..atoms.len() {
        for j in 0..i {
            let offset = minus(atoms[i].position, atoms[j].position);
            let (rest, distance) = (length(minus(AT_REST[i].1, AT_REST[j].1)), length(offset));
            // Bonds are deep and stiff; the other pairs only keep the shape.
            let (depth, stiffness) = if rest < 1.5 { (4.0, 1.9) } else { (1.0, 1.0) };
            let decay = (stiffness * (rest - distance)).exp();
            energy += depth * (1.0 - decay).powi(2);
            let slope = 2.0 * depth * stiffness * (1.0 - decay) * decay;
            for (axis, along) in offset.into_iter().enumerate() {
                atoms[i].force[axis] -= slope * along / distance;
                atoms[j].force[axis] += slope * along / distance;
            }
        }
    }
    Frame { energy, atoms }
}
