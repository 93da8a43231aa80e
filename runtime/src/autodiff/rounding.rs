//! Rounding f32 to bf16 up or down at random, so that on average no change is lost, however small.

use super::Expr;
use crate::{
    dtype::DType::{self, Bf16, Bool, F32},
    graph::Primitive,
    kernel::{Binary, Scalar, Unary},
    shape::Meta,
};

/// This share of a bf16 number lies between 0.64 and 1.28 of the gap to either neighbour.
pub(crate) const TO_NEIGHBOUR: f64 = 0.005;

/// `op` computes an f32 or a bf16 or a bool. `draw` is uniform below one, and `share` is [`TO_NEIGHBOUR`].
pub(crate) fn round_at_random<T: Copy>(
    [x, draw, share]: [T; 3],
    mut op: impl FnMut(Scalar, DType, &[T]) -> T,
) -> T {
    let [add, sub, mul] = [Binary::Add, Binary::Sub, Binary::Mul].map(Scalar::Binary);
    let [abs, sign] = [Unary::Abs, Unary::Sign].map(Scalar::Unary);
    let nearest = op(Scalar::Cast, Bf16, &[x]);
    let near = op(Scalar::Cast, F32, &[nearest]);
    let miss = op(sub, F32, &[x, near]);
    let (size, side) = (op(abs, F32, &[near]), op(sign, F32, &[miss]));
    let stride = op(mul, F32, &[size, share]);
    let stride = op(mul, F32, &[stride, side]);
    let beyond = op(add, F32, &[near, stride]);
    let neighbour = op(Scalar::Cast, Bf16, &[beyond]);
    let far = op(Scalar::Cast, F32, &[neighbour]);
    let gap = op(sub, F32, &[far, near]);
    let chance = op(Scalar::Binary(Binary::Div), F32, &[miss, gap]);
    let is_far = op(Scalar::Binary(Binary::Lt), Bool, &[draw, chance]);
    op(Scalar::Select, Bf16, &[is_far, neighbour, nearest])
}

impl<'r> Expr<'r> {
    /// Of an f32, with a one-element i64 key. It has no gradient.
    pub fn rounded_at_random(self, key: Expr<'r>) -> Expr<'r> {
        let queue = |primitive, dtype, inputs: &[Expr<'r>]| {
            self.recorder.queue(
                primitive,
                inputs,
                &[Meta {
                    dtype,
                    ..self.meta()
                }],
            )[0]
        };
        let operands = [
            self,
            queue(Primitive::Uniform, F32, &[key]),
            self.number(TO_NEIGHBOUR),
        ];
        round_at_random(operands, |scalar, dtype, inputs| {
            queue(Primitive::Scalar(scalar), dtype, inputs)
        })
    }
}
