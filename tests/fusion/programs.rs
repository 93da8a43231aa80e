//! Seeded random programs, and what they mean to stepscope and to the naive evaluator.

use stepscope::prelude::*;

use crate::naive::{Array, with};

/// SplitMix64.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ z >> 31) % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }

    /// In `[-1, 1)`, on a grid of so many steps.
    pub fn array(&mut self, shape: &[usize], steps: usize) -> Array {
        Array::from_fn(shape, |_| {
            self.below(steps) as f64 * 2.0 / steps as f64 - 1.0
        })
    }

    fn indices(&mut self, shape: &[usize], bound: usize) -> Array {
        Array::from_fn(shape, |_| self.below(bound) as f64)
    }
}

/// Each takes earlier values by their numbers.
#[derive(Clone, Debug)]
pub enum Op {
    Input(Array),
    Tanh(usize),
    Scale(usize, f64),
    Add(usize, usize),
    Mul(usize, usize),
    Dropout(usize),
    Tril(usize),
    /// A dimension, a start, a length and a step.
    Slice(usize, [usize; 4]),
    Transpose(usize, [usize; 2]),
    Flip(usize, usize),
    Reshape(usize, Vec<usize>),
    Expand(usize, Vec<usize>),
    Cat([usize; 2], usize),
    /// A dimension, and the margins before and after.
    Pad(usize, [usize; 3]),
    IndexSelect(usize, usize, Array),
    Gather(usize, usize, Array),
    Mean(usize, Vec<usize>),
    Max(usize, Vec<usize>),
    Softmax(usize, usize),
    /// A base and a part, a dimension and a start.
    SliceScatter([usize; 2], [usize; 2]),
    IndexAdd([usize; 2], usize, Array),
}

pub const DROPOUT: f64 = 0.5;

pub fn tensor(array: &Array, dtype: DType) -> Tensor {
    Tensor::from_slice(&array.elements, &array.shape).to_dtype(dtype)
}

impl Op {
    /// `mask` gives dropout's next factors, for a shape.
    pub fn naive(&self, values: &[Array], mask: &mut dyn FnMut(&[usize]) -> Array) -> Array {
        let add = |a, b| a + b;
        match self {
            Op::Input(array) => array.clone(),
            Op::Tanh(x) => values[*x].map(f64::tanh),
            Op::Scale(x, factor) => values[*x].map(|x| x * factor),
            Op::Add(a, b) => values[*a].zip(&values[*b], add),
            Op::Mul(a, b) => values[*a].zip(&values[*b], |a, b| a * b),
            Op::Dropout(x) => values[*x].zip(&mask(&values[*x].shape), |a, b| a * b),
            Op::Tril(x) => Array::from_fn(&values[*x].shape, |index| match index {
                [.., row, column] if column > row => 0.0,
                _ => values[*x].at(index),
            }),
            &Op::Slice(x, [dim, start, len, step]) => {
                let source =
                    |index: &[usize]| values[x].at(&with(index, dim, start + step * index[dim]));
                Array::from_fn(&with(&values[x].shape, dim, len), source)
            }
            &Op::Transpose(x, [a, b]) => {
                let swapped = |index: &[usize]| with(&with(index, a, index[b]), b, index[a]);
                Array::from_fn(&swapped(&values[x].shape), |index| {
                    values[x].at(&swapped(index))
                })
            }
            &Op::Flip(x, dim) => Array::from_fn(&values[x].shape, |index| {
                values[x].at(&with(index, dim, values[x].shape[dim] - 1 - index[dim]))
            }),
            Op::Reshape(x, shape) => Array {
                shape: shape.clone(),
                elements: values[*x].elements.clone(),
            },
            Op::Expand(x, shape) => Array::from_fn(shape, |index| values[*x].at(index)),
            &Op::Cat(parts, dim) => {
                let [a, b] = parts.map(|part| &values[part]);
                Array::from_fn(&with(&a.shape, dim, a.shape[dim] + b.shape[dim]), |index| {
                    match index[dim].checked_sub(a.shape[dim]) {
                        Some(place) => b.at(&with(index, dim, place)),
                        None => a.at(index),
                    }
                })
            }
            &Op::Pad(x, [dim, before, after]) => {
                let shape = with(&values[x].shape, dim, before + values[x].shape[dim] + after);
                let inside = |index: &[usize]| with(index, dim, before + index[dim]);
                Array::from_fn(&shape, |_| 0.25).combine(&values[x], inside, |_, new| new)
            }
            Op::IndexSelect(x, dim, picks) => {
                let source =
                    |index: &[usize]| with(index, *dim, picks.elements[index[*dim]] as usize);
                Array::from_fn(&with(&values[*x].shape, *dim, picks.shape[0]), |index| {
                    values[*x].at(&source(index))
                })
            }
            Op::Gather(x, dim, picks) => Array::from_fn(&picks.shape, |index| {
                values[*x].at(&with(index, *dim, picks.at(index) as usize))
            }),
            Op::Mean(x, dims) => {
                let count: usize = dims.iter().map(|dim| values[*x].shape[*dim]).product();
                values[*x]
                    .reduce(dims, 0.0, add)
                    .map(|sum| sum / count as f64)
            }
            Op::Max(x, dims) => values[*x].reduce(dims, f64::NEG_INFINITY, f64::max),
            &Op::Softmax(x, dim) => {
                let terms = values[x].map(f64::exp);
                terms.zip(&terms.reduce(&[dim], 0.0, add), |term, sum| term / sum)
            }
            &Op::SliceScatter([base, part], [dim, start]) => {
                let target = |index: &[usize]| with(index, dim, start + index[dim]);
                values[base]
                    .clone()
                    .combine(&values[part], target, |_, new| new)
            }
            Op::IndexAdd([base, part], dim, picks) => {
                let target =
                    |index: &[usize]| with(index, *dim, picks.elements[index[*dim]] as usize);
                values[*base].clone().combine(&values[*part], target, add)
            }
        }
    }

    /// Any op but an input.
    pub fn record<'s>(&self, values: &[Var<'s>]) -> Var<'s> {
        let indices = |array| tensor(array, DType::I64);
        let dtype = values[0].dtype();
        match self {
            Op::Input(_) => unreachable!("the caller brings inputs in"),
            Op::Tanh(x) => values[*x].tanh(),
            Op::Scale(x, factor) => &values[*x] * *factor,
            Op::Add(a, b) => &values[*a] + &values[*b],
            Op::Mul(a, b) => &values[*a] * &values[*b],
            Op::Dropout(x) => values[*x].dropout(DROPOUT),
            Op::Tril(x) => values[*x].tril(0),
            &Op::Slice(x, [dim, start, len, step]) => {
                values[x].slice_by(dim, start..start + (len - 1) * step + 1, step)
            }
            &Op::Transpose(x, [a, b]) => values[x].transpose(a, b),
            &Op::Flip(x, dim) => values[x].flip(dim),
            Op::Reshape(x, shape) => values[*x].reshape(shape),
            Op::Expand(x, shape) => values[*x].expand(shape),
            &Op::Cat(parts, dim) => Var::cat(&parts.map(|part| &values[part]), dim),
            &Op::Pad(x, [dim, before, after]) => {
                let mut amounts = vec![0; 2 * (values[x].shape().len() - 1 - dim)];
                amounts.extend([before, after]);
                values[x].pad(amounts, 0.25)
            }
            Op::IndexSelect(x, dim, picks) => values[*x].index_select(*dim, indices(picks)),
            Op::Gather(x, dim, picks) => values[*x].gather(*dim, indices(picks)),
            Op::Mean(x, dims) => values[*x].mean_dim(dims, true).to_dtype(dtype),
            Op::Max(x, dims) => values[*x].amax(dims, true),
            &Op::Softmax(x, dim) => values[x].softmax(dim),
            &Op::SliceScatter([base, part], [dim, start]) => {
                values[base].slice_scatter(&values[part], dim, start)
            }
            Op::IndexAdd([base, part], dim, picks) => {
                values[*base].index_add(*dim, indices(picks), &values[*part])
            }
        }
    }
}

/// The first op is an input.
pub struct Program {
    pub ops: Vec<Op>,
    pub shapes: Vec<Vec<usize>>,
    dice: Dice,
    /// Of the inputs' grid.
    steps: usize,
    most_elements: usize,
}

impl Program {
    pub fn new(seed: u64, dtype: DType) -> Program {
        let mut dice = Dice(seed);
        // Some are long enough to be shared among threads and blocks.
        let shape = match seed % 8 {
            7 => dice
                .pick(&[
                    &[3, 24_001][..],
                    &[4100, 24],
                    &[6, 40, 336],
                    &[160, 448],
                    &[70_001],
                ])
                .to_vec(),
            kind => {
                let sizes: &[usize] = if kind < 4 {
                    &[1, 2, 3, 4, 5, 6, 7, 13]
                } else {
                    &[2, 4, 8, 16, 24]
                };
                Vec::from_iter((0..1 + dice.below(3)).map(|_| dice.pick(sizes)))
            }
        };
        let mut program = Program {
            ops: Vec::new(),
            shapes: Vec::new(),
            dice,
            steps: if dtype == DType::Bf16 { 128 } else { 1 << 20 },
            most_elements: (2 * shape.iter().product::<usize>()).max(4000),
        };
        program.input(&shape);
        let length = 3 + program.dice.below(if seed % 8 == 7 { 8 } else { 24 });
        while program.ops.len() < length {
            program.extend();
        }
        program
    }

    fn push(&mut self, op: Op, shape: Vec<usize>) -> usize {
        self.ops.push(op);
        self.shapes.push(shape);
        self.ops.len() - 1
    }

    fn input(&mut self, shape: &[usize]) -> usize {
        let array = self.dice.array(shape, self.steps);
        self.push(Op::Input(array), shape.to_vec())
    }

    /// An earlier value with a shape that `fits`, or else a new input.
    fn partner(&mut self, shape: &[usize], fits: impl Fn(&[usize]) -> bool) -> usize {
        let fitting = (0..self.ops.len())
            .filter(|value| self.shapes[*value].len() == shape.len() && fits(&self.shapes[*value]));
        match Vec::from_iter(fitting) {
            fitting if !fitting.is_empty() && self.dice.below(4) > 0 => self.dice.pick(&fitting),
            _ => self.input(shape),
        }
    }

    fn extend(&mut self) {
        let back = if self.dice.below(3) > 0 {
            0
        } else {
            self.dice.below(self.ops.len())
        };
        let x = self.ops.len() - 1 - back;
        let (shape, dice) = (self.shapes[x].clone(), &mut self.dice);
        let (dim, other, numel) = (
            dice.below(shape.len()),
            dice.below(shape.len()),
            shape.iter().product::<usize>(),
        );
        let (size, has_room) = (shape[dim], 2 * numel <= self.most_elements);
        let half = size.div_ceil(2);
        let (start, len) = match dice.below(2) {
            0 => (dice.pick(&[0, size - half]), half),
            _ => {
                let start = dice.below(size);
                (start, 1 + dice.below(size - start))
            }
        };
        let (op, shape) = match dice.below(24) {
            0 | 1 => (Op::Tanh(x), shape),
            2 => (Op::Scale(x, -0.75), shape),
            kind @ 3..=7 => {
                let own = if dice.below(2) == 0 {
                    with(&shape, dim, 1)
                } else {
                    shape.clone()
                };
                let stretches = |to: &[usize], from: &[usize]| {
                    to.iter()
                        .zip(from)
                        .all(|(to, from)| to == from || *from == 1)
                };
                let y = self.partner(&own, |own| stretches(&shape, own) || stretches(own, &shape));
                let joint =
                    Vec::from_iter(shape.iter().zip(&self.shapes[y]).map(|(a, b)| *a.max(b)));
                (
                    if kind < 6 {
                        Op::Add(x, y)
                    } else {
                        Op::Mul(y, x)
                    },
                    joint,
                )
            }
            8 => (Op::Dropout(x), shape),
            9 if shape.len() > 1 => (Op::Tril(x), shape),
            10 | 11 => {
                let step = dice.pick(&[1, 1, 2, 3]);
                (
                    Op::Slice(x, [dim, start, len.div_ceil(step), step]),
                    with(&shape, dim, len.div_ceil(step)),
                )
            }
            12 => (
                Op::Transpose(x, [dim, other]),
                with(&with(&shape, dim, shape[other]), other, size),
            ),
            13 => (Op::Flip(x, dim), shape),
            14 => {
                let factors =
                    Vec::from_iter((1..=24).filter(|factor| size.is_multiple_of(*factor)));
                let (factor, mut new) = (dice.pick(&factors), shape.clone());
                match dice.below(3) {
                    0 if shape.len() < 5 => drop(new.splice(dim..=dim, [size / factor, factor])),
                    1 if dim > 0 => drop(new.splice(dim - 1..=dim, [size * shape[dim - 1]])),
                    _ => new.reverse(),
                }
                (Op::Reshape(x, new.clone()), new)
            }
            15 if has_room && size == 1 => {
                (Op::Expand(x, with(&shape, dim, 2)), with(&shape, dim, 2))
            }
            15 | 16 if has_room => {
                let y = self.partner(&shape, |own| {
                    with(own, dim, size) == shape && own[dim] <= 2 * size
                });
                (
                    Op::Cat([x, y], dim),
                    with(&shape, dim, size + self.shapes[y][dim]),
                )
            }
            17 if has_room && numel / size <= 500 => {
                let [before, after] = [(); 2].map(|()| dice.pick(&[0, 1, 2, 8]));
                (
                    Op::Pad(x, [dim, before, after]),
                    with(&shape, dim, before + size + after),
                )
            }
            18 => (
                Op::IndexSelect(x, dim, dice.indices(&[len], size)),
                with(&shape, dim, len),
            ),
            19 => {
                let shape = with(&shape, dim, dice.pick(&[1, len]));
                (Op::Gather(x, dim, dice.indices(&shape, size)), shape)
            }
            20 | 21 => {
                let dims = if dim == other {
                    vec![dim]
                } else {
                    dice.pick(&[&[dim][..], &[dim, other]]).to_vec()
                };
                let reduced = dims.iter().fold(shape, |shape, dim| with(&shape, *dim, 1));
                (
                    if dice.below(3) > 0 {
                        Op::Mean(x, dims)
                    } else {
                        Op::Max(x, dims)
                    },
                    reduced,
                )
            }
            22 => (Op::Softmax(x, dim), shape),
            _ => {
                let (own, picks) = (with(&shape, dim, len), dice.indices(&[len], size));
                let (scatters, part) =
                    (dice.below(2) == 0, self.partner(&own, |shape| shape == own));
                (
                    if scatters {
                        Op::IndexAdd([x, part], dim, picks)
                    } else {
                        Op::SliceScatter([x, part], [dim, start])
                    },
                    shape,
                )
            }
        };
        self.push(op, shape);
    }
}
