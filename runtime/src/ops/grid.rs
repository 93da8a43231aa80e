//! Sampling an image at coordinates that another value gives.

use super::interpolate::Interpolation;
use crate::{
    autodiff::Expr,
    dtype::DType,
    error::mistake,
    kernel::{Binary, Unary},
    ops::Padding,
    shape::Shape,
};

/// Options for [`Ops::grid_sample`](super::Ops::grid_sample).
///
/// ```
/// use stepscope::prelude::*;
///
/// let image = Tensor::from_vec(vec![0.0_f32, 4.0], [1, 1, 1, 2]);
/// let grid = Tensor::from_vec(vec![0.5_f32, 0.0], [1, 1, 1, 2]);
/// assert_eq!(image.grid_sample(&grid, GridSample::new().align_corners()).item()?, 3.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct GridSample {
    mode: Option<Interpolation>,
    padding_mode: Padding,
    align_corners: bool,
}

/// A neighbour along one dimension: its position, its weight, and whether it lies in the image.
#[derive(Clone, Copy)]
struct Neighbour<'r> {
    at: Expr<'r>,
    weight: Expr<'r>,
    is_inside: Expr<'r>,
}

impl GridSample {
    /// Linear, with zeros beyond the edges, and -1 and 1 at the outer edges of the corner pixels.
    pub fn new() -> Self {
        GridSample::default()
    }

    /// `Nearest`, `Linear` or `Cubic`.
    pub fn mode(self, mode: Interpolation) -> Self {
        GridSample {
            mode: Some(mode),
            ..self
        }
    }

    /// `Replicate` is PyTorch's `border`, and `Reflect` its `reflection`.
    pub fn padding_mode(self, padding_mode: Padding) -> Self {
        GridSample {
            padding_mode,
            ..self
        }
    }

    /// Puts -1 and 1 at the centres of the corner pixels.
    pub fn align_corners(self) -> Self {
        GridSample {
            align_corners: true,
            ..self
        }
    }

    pub(super) fn sample<'r>(mut self, x: Expr<'r>, grid: Expr<'r>) -> Expr<'r> {
        let (image, points) = (x.shape(), grid.shape());
        let dims = image.len().saturating_sub(2);
        let fits = dims > 0 && points.len() == image.len() && points[0] == image[0];
        if !fits || points[dims + 1] != dims || image[2..].contains(&0) || !grid.dtype().is_float()
        {
            mistake!(
                "a grid {:?} does not fit an input of shape {image:?}: for [batch, channels, sizes..] with no \
                 empty size, it is floats [batch, places.., coordinates], with a coordinate for each size",
                grid.meta()
            );
        }
        use Interpolation::*;
        self.align_corners |= matches!(self.mode, Some(LinearAligned | CubicAligned));
        if self.padding_mode == Padding::Circular
            || matches!(self.mode, Some(LinearAntialiased | CubicAntialiased))
        {
            mistake!("sampling at a grid is neither antialiased nor circular");
        }
        let x = x.to_float();
        let (result, wide) = (
            x.kept_wide().dtype(),
            x.dtype().promote(grid.dtype()).accumulator(),
        );
        let (batch, channels, plane) = image.around(1);
        let per_item = points[1..=dims].iter().product();
        let grid = grid
            .cast(wide)
            .reshape(Shape::new(&[batch, per_item, dims]));
        let mut corners = vec![Neighbour {
            at: x.recorder.positions(Shape::new(&[batch, 1, 1])),
            weight: grid.number(1.0),
            is_inside: grid.number(0.0).equals(grid.number(0.0)),
        }];
        for dim in 0..dims {
            let (size, coordinate) = (image[2 + dim], grid.narrow(2, dims - 1 - dim, 1));
            let own = self.neighbours(coordinate, size as f64);
            let extended = corners.iter().flat_map(|corner| {
                own.iter().map(move |next| Neighbour {
                    at: corner.at * corner.at.integer(size as i64) + next.at,
                    weight: corner.weight * next.weight,
                    is_inside: corner.is_inside.binary(Binary::And, next.is_inside),
                })
            });
            corners = extended.collect();
        }
        let pixels = x
            .channels_last()
            .reshape(Shape::new(&[batch * plane, channels]));
        let term = |corner: &Neighbour<'r>| {
            let picked = pixels.index_select(0, corner.at.reshape(Shape::new(&[batch, per_item])));
            corner.is_inside.select(picked, picked.number(0.0)) * corner.weight
        };
        let sum = corners.iter().map(term).reduce(|a, b| a + b);
        let sum = sum.expect("a point has neighbours").cast(result);
        sum.reshape(points.with(dims + 1, channels))
            .channels_first()
    }

    fn neighbours(self, coordinate: Expr, size: f64) -> Vec<Neighbour> {
        use Interpolation::*;
        let at = match self.align_corners {
            true => (coordinate + 1.0) / 2.0 * (size - 1.0),
            false => ((coordinate + 1.0) * size - 1.0) / 2.0,
        };
        // All that is far outside is alike, and an infinity would give NaN weights.
        let at = match self.padding_mode {
            Padding::Zeros => {
                (at.binary(Binary::Max, at.number(-4.0))).binary(Binary::Min, at.number(size + 4.0))
            }
            _ => at,
        };
        let is_cubic = matches!(self.mode, Some(Cubic | CubicAligned));
        // A cubic's neighbours are moved into the image one by one.
        let at = if is_cubic { at } else { self.folded(at, size) };
        let rounding = if self.mode == Some(Nearest) {
            Unary::Round
        } else {
            Unary::Floor
        };
        let whole = at.untracked().unary(rounding);
        let past = at - whole;
        let weights = match self.mode {
            // The product with zero passes on a NaN, and gives the grid its gradient.
            Some(Nearest) => vec![(0.0, past * 0.0 + 1.0)],
            _ if is_cubic => vec![
                (-1.0, far(past + 1.0)),
                (0.0, near(past)),
                (1.0, near(1.0 - past)),
                (2.0, far(2.0 - past)),
            ],
            _ => vec![(0.0, 1.0 - past), (1.0, past)],
        };
        let neighbour = |(offset, weight)| {
            let at: Expr = whole + offset;
            let at = if is_cubic { self.folded(at, size) } else { at };
            let is_inside = at.number(-0.5).below(at);
            let is_inside = is_inside.binary(Binary::And, at.below(at.number(size - 0.5)));
            Neighbour {
                at: is_inside.select(at, at.number(0.0)).cast(DType::I64),
                weight,
                is_inside,
            }
        };
        weights.into_iter().map(neighbour).collect()
    }

    /// Moves a position into the image, as the padding has it.
    fn folded(self, mut at: Expr, size: f64) -> Expr {
        if self.padding_mode == Padding::Zeros {
            return at;
        }
        let (low, span) = if self.align_corners {
            (0.0, size - 1.0)
        } else {
            (-0.5, size)
        };
        if self.padding_mode == Padding::Reflect && span > 0.0 {
            let round_trip = (at - low).binary(Binary::Remainder, at.number(2.0 * span));
            at = low + span - (round_trip - span).unary(Unary::Abs);
        }
        // As in PyTorch, a position on an edge has no gradient.
        let (is_low, is_high) = (
            at.binary(Binary::Le, at.number(0.0)),
            at.number(size - 1.0).binary(Binary::Le, at),
        );
        at.unless(is_low, 0.0).unless(is_high, size - 1.0)
    }
}

/// The slope of Keys's cubic kernel at a distance of 1.
const SHARPNESS: f64 = -0.75;

fn near(distance: Expr) -> Expr {
    (distance * (SHARPNESS + 2.0) - (SHARPNESS + 3.0)) * distance * distance + 1.0
}

fn far(distance: Expr) -> Expr {
    (distance - 1.0) * (distance - 2.0) * (distance - 2.0) * SHARPNESS
}
