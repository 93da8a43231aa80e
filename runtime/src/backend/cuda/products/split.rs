//! Cutting a long, thin product along its sum. Its result alone has too few tiles to fill a card.

use crate::{
    backend::cuda::{card::Card, cublaslt::Problem},
    kernel::{Factor, Matmul},
};

/// The side of the tile of results that a block is taken to compute.
const TILE: usize = 128;
/// A shorter sum is over before a second launch would pay.
const LONG: usize = 4096;
const SHORTEST_PIECE: usize = 128;
/// A piece's length is a multiple of this, so that it starts aligned and fills the library's stages.
const STAGE: usize = 32;

/// `count` pieces of `len` terms each, and fewer than `len` that are left over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Split {
    pub count: usize,
    pub len: usize,
}

impl Split {
    pub fn of(card: &Card, problem: &Problem) -> Option<Split> {
        let Matmul { batch, m, n, k, .. } = problem.product;
        let tiles = m.div_ceil(TILE) * n.div_ceil(TILE);
        // The library splits products with wider results by itself.
        let thin = m.min(n) <= TILE / 2 || tiles == 1;
        let thin = thin && !problem.product.takes_fp8();
        if batch != 1 || k < LONG || !thin || !(1..=card.multiprocessors / 2).contains(&tiles) {
            return None;
        }
        // Writing a piece's results and reading them back costs at most half of reading its factors.
        let results = m * n * problem.result.accumulator().size();
        let worthwhile = 4 * results / ((m + n) * problem.factors.size());
        let filling = k.div_ceil(2 * card.multiprocessors / tiles);
        let least = filling
            .max(worthwhile)
            .max(SHORTEST_PIECE)
            .next_multiple_of(STAGE);
        // Terms that are left over cost a launch.
        let even = (least..2 * least).step_by(STAGE).find(|len| k % len == 0);
        let len = even.unwrap_or(least);
        (k / len > 1).then_some(Split {
            count: k / len,
            len,
        })
    }

    /// The pieces as one batch, and the terms that are left, if any. Both give wide results.
    pub fn problems(self, whole: &Problem) -> (Problem, Option<Problem>) {
        let [a, b] = self.strides(&whole.product);
        let part = |batch, k, [a, b]: [usize; 2]| Problem {
            product: Matmul {
                batch,
                k,
                a: Factor {
                    batch_stride: a,
                    ..whole.product.a
                },
                b: Factor {
                    batch_stride: b,
                    ..whole.product.b
                },
                bias: false,
                addend: false,
                ..whole.product
            },
            result: whole.result.accumulator(),
            ..*whole
        };
        let left = whole.product.k - self.count * self.len;
        (
            part(self.count, self.len, [a, b]),
            (left > 0).then(|| part(1, left, [0; 2])),
        )
    }

    /// The elements from one piece to the next, in each factor.
    pub fn strides(self, whole: &Matmul) -> [usize; 2] {
        [whole.a.strides()[2], whole.b.strides()[1]].map(|term| self.len * term)
    }

    /// The bytes for the results of the pieces, and for those of what is left.
    pub fn bytes(self, whole: &Problem) -> [usize; 2] {
        let Matmul { m, n, .. } = whole.product;
        let each = m * n * whole.result.accumulator().size();
        [self.count * each, each].map(|bytes| bytes.next_multiple_of(256))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{backend::cuda::tests::card, dtype::DType};

    fn problem(sizes: [usize; 4], transposed: [bool; 2]) -> Problem {
        Problem {
            product: Matmul::dense(sizes, transposed),
            factors: DType::Bf16,
            result: DType::F32,
        }
    }

    #[test]
    fn the_pieces_name_each_term_once() {
        for [m, n, k] in [
            [64, 64, 20_000],
            [128, 27, 262_144],
            [16, 2048, 8192],
            [1, 3, 4099],
        ] {
            for transposed in [[false; 2], [true; 2], [true, false], [false, true]] {
                let whole = problem([1, m, n, k], transposed);
                let split = Split::of(&card(90), &whole).unwrap();
                let (pieces, rest) = split.problems(&whole);
                assert_eq!(
                    pieces.product.batch * pieces.product.k + rest.map_or(0, |rest| rest.product.k),
                    k
                );
                // The last part ends where the whole does, and every part starts aligned.
                for (side, stride) in split.strides(&whole.product).into_iter().enumerate() {
                    let reach = |problem: Problem| {
                        let (factor, sizes) = problem.product.factors()[side];
                        factor.reach(sizes)
                    };
                    let end = rest.map_or(reach(pieces), |rest| split.count * stride + reach(rest));
                    assert_eq!((end, stride * 2 % Factor::ALIGNMENT), (reach(whole), 0));
                }
            }
        }
    }

    #[test]
    fn products_that_fill_the_card_or_are_short_stay_whole() {
        for sizes in [
            [1, 768, 768, 16_384],
            [1, 64, 64, 1000],
            [1, 16, 65_536, 8192],
            [4, 64, 64, 8192],
            [1, 0, 64, 8192],
        ] {
            assert_eq!(Split::of(&card(90), &problem(sizes, [false; 2])), None);
        }
    }
}
