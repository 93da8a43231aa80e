//! Digits drawn with a shaky pen.

use stepscope::prelude::*;

use crate::images::{CLASSES, Images};

const SIDE: usize = 8;
const INK: f32 = 16.0;

type Point = [f32; 2];

/// Each digit as one stroke through a grid that is 3 wide and 5 high, numbered row by row.
const STROKES: [&[u8]; CLASSES] = [
    &[1, 5, 11, 13, 9, 3, 1],
    &[3, 1, 13],
    &[3, 1, 5, 12, 14],
    &[0, 2, 7, 11, 13, 12],
    &[1, 9, 11, 8, 14],
    &[2, 0, 6, 8, 11, 13, 12],
    &[2, 3, 12, 14, 8, 6],
    &[0, 2, 13],
    &[1, 3, 11, 13, 9, 5, 1],
    &[8, 6, 0, 2, 11, 13],
];

/// A width, a slant and a shift, and then a tremor for each point of the longest stroke.
const DRAWS: usize = 3 + 2 * 7;

fn distance_to_segment(point: Point, from: Point, to: Point) -> f32 {
    let [[x, y], [dx, dy]] = [point, to].map(|end| [end[0] - from[0], end[1] - from[1]]);
    let along = ((x * dx + y * dy) / (dx * dx + dy * dy)).clamp(0.0, 1.0);
    (x - along * dx).hypot(y - along * dy)
}

fn draw(digit: usize, noise: &[f32]) -> impl Iterator<Item = f32> + use<> {
    let (width, slant, shift) = (1.9 + 0.25 * noise[0], 0.25 * noise[1], 0.4 * noise[2]);
    let place = |(node, tremor): (&u8, &[f32])| {
        let (column, row) = (f32::from(node % 3) - 1.0, f32::from(node / 3) - 2.0);
        let [x, y] = [column * width + row * slant + shift, row * 1.6];
        [3.5 + x + 0.35 * tremor[0], 3.5 + y + 0.35 * tremor[1]]
    };
    let stroke = Vec::from_iter(STROKES[digit].iter().zip(noise[3..].chunks(2)).map(place));
    (0..SIDE * SIDE).map(move |pixel| {
        let centre = [(pixel % SIDE) as f32, (pixel / SIDE) as f32];
        let distances = stroke
            .windows(2)
            .map(|ends| distance_to_segment(centre, ends[0], ends[1]));
        ((1.2 - distances.fold(f32::MAX, f32::min)).clamp(0.0, 1.0) * INK).round()
    })
}

pub fn digits(count: usize) -> Result<Images> {
    let noise = Tensor::randn([count, DRAWS]).to_vec::<f32>()?;
    let mut images = Images {
        side: SIDE,
        ..Images::default()
    };
    for (digit, noise) in (0..CLASSES).cycle().zip(noise.chunks(DRAWS)) {
        images.pixels.extend(draw(digit, noise));
        images.digits.push(digit as u8);
    }
    Ok(images)
}
