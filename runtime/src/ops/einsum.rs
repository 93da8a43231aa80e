//! Einstein summation, as matrix products of the operands from left to right.

use crate::{
    autodiff::Expr,
    error::mistake,
    kernel::Window,
    shape::{MAX_RANK, Shape},
    sorting::Sorting,
};

/// They sort as an implicit result has them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the dimensions that `...` stands for, aligned at the last.
    Dots(usize),
    Letter(char),
}

/// A value with a distinct label for each dimension.
struct Term<'r> {
    value: Expr<'r>,
    labels: Vec<Label>,
}

/// `dots` says how many dimensions `...` stands for, given the number of letters.
fn parse(text: &str, dots: impl FnOnce(usize) -> usize) -> Vec<Label> {
    let letters = |text: &str| {
        Vec::from_iter(
            text.chars()
                .map(|letter| match letter.is_ascii_alphabetic() {
                    true => Label::Letter(letter),
                    false => {
                        mistake!("{letter:?} in {text:?} is neither a letter nor part of one `...`")
                    }
                }),
        )
    };
    let Some((before, after)) = text.split_once("...") else {
        return letters(text);
    };
    let (before, after) = (letters(before), letters(after));
    let dots = (MAX_RANK - dots(before.len() + after.len())..MAX_RANK).map(Label::Dots);
    before.into_iter().chain(dots).chain(after).collect()
}

pub(super) fn einsum<'r>(equation: &str, operands: &[Expr<'r>]) -> Expr<'r> {
    let compact = String::from_iter(equation.split_whitespace());
    let (inputs, output) = compact
        .split_once("->")
        .map_or((&*compact, None), |(inputs, output)| (inputs, Some(output)));
    let shapes = Vec::from_iter(operands.iter().map(Expr::shape));
    let unfit = |why: &str| -> ! { mistake!("{equation:?} does not fit shapes {shapes:?}: {why}") };
    let texts = Vec::from_iter(inputs.split(','));
    if texts.len() != operands.len() {
        unfit("each operand needs one list of letters");
    }
    let (mut lists, mut sized) = (Vec::new(), Vec::new());
    for (text, shape) in texts.iter().zip(&shapes) {
        let labels = parse(text, |letters| shape.len().saturating_sub(letters));
        if labels.len() != shape.len() {
            unfit("each dimension needs one letter");
        }
        sized.extend(labels.iter().copied().zip(shape.iter().copied()));
        lists.push(labels);
    }
    let sizes_of = |label| {
        sized
            .iter()
            .filter(move |(other, _)| *other == label)
            .map(|(_, size)| *size)
    };
    let size = |label| sizes_of(label).find(|size| *size != 1).unwrap_or(1);
    if sized
        .iter()
        .any(|&(label, own)| own != 1 && own != size(label))
    {
        unfit("the sizes of a letter must match or be 1");
    }

    let mut all = lists.concat();
    all.order();
    all.dedup();
    let is_dots = |label: &Label| matches!(label, Label::Dots(_));
    let result = match output {
        Some(text) => parse(text, |_| all.iter().filter(|label| is_dots(label)).count()),
        None => those(&all, |label| {
            is_dots(label) || sizes_of(*label).count() == 1
        }),
    };
    if those(&all, |label| result.contains(label)).len() != result.len() {
        unfit("each letter of the result must come from an operand, and only once");
    }

    let mut terms = operands
        .iter()
        .zip(&lists)
        .map(|(x, labels)| Term::new(*x, labels, size));
    let mut product = terms.next().expect("there is an operand");
    for (position, term) in terms.enumerate() {
        let needed = [result.clone(), lists[position + 2..].concat()].concat();
        product = product.times(term, &needed);
    }
    product
        .summed(|label| result.contains(label))
        .arranged(&result)
}

fn those(labels: &[Label], keep: impl Fn(&Label) -> bool) -> Vec<Label> {
    labels.iter().copied().filter(keep).collect()
}

impl<'r> Term<'r> {
    /// Takes the diagonal of repeated labels, and drops the dimensions that broadcast.
    fn new(x: Expr<'r>, given: &[Label], size: impl Fn(Label) -> usize) -> Self {
        let (shape, mut labels, mut strides) = (x.shape(), Vec::new(), [0; MAX_RANK]);
        for (dim, (&label, stride)) in given.iter().zip(shape.strides()).enumerate() {
            if shape[dim]
                != shape[given
                    .iter()
                    .position(|first| *first == label)
                    .unwrap_or(dim)]
            {
                mistake!("shape {shape:?} has no diagonal, since the sizes of one letter differ");
            }
            if shape[dim] == size(label) {
                let position = labels.iter().position(|known| *known == label);
                strides[position.unwrap_or(labels.len())] += stride;
                labels.extend(position.is_none().then_some(label));
            }
        }
        let shape: Shape = labels.iter().map(|label| size(*label)).collect();
        let value = match shape.numel() == x.numel() {
            true => x.reshape(shape),
            false => x.slice(Window::with_strides(shape, 0, strides)),
        };
        Term { value, labels }
    }

    fn dim(&self, label: &Label) -> usize {
        self.labels
            .iter()
            .position(|own| own == label)
            .expect("the term has the label")
    }

    fn sizes(&self, labels: &[Label]) -> Shape {
        labels
            .iter()
            .map(|label| self.value.shape()[self.dim(label)])
            .collect()
    }

    fn arranged(&self, order: &[Label]) -> Expr<'r> {
        self.value
            .permute(&Vec::from_iter(order.iter().map(|label| self.dim(label))))
    }

    fn summed(self, keep: impl Fn(&Label) -> bool) -> Self {
        let dims = Vec::from_iter((0..self.labels.len()).filter(|dim| !keep(&self.labels[*dim])));
        if dims.is_empty() {
            return self;
        }
        let labels = those(&self.labels, keep);
        Term {
            value: self.value.sum(&dims).reshape(self.sizes(&labels)),
            labels,
        }
    }

    /// As a batch of matrices, with these labels in each of the three dimensions.
    fn matrices(&self, parts: [&[Label]; 3]) -> Expr<'r> {
        self.arranged(&parts.concat())
            .reshape(Shape::new(&parts.map(|part| self.sizes(part).numel())))
    }

    /// The product, summed over the labels that are not `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let shared = those(&self.labels, |label| other.labels.contains(label));
        let [left, right] = [self, other]
            .map(|term| term.summed(|label| needed.contains(label) || shared.contains(label)));
        let (batch, inner) = (
            those(&shared, |label| needed.contains(label)),
            those(&shared, |label| !needed.contains(label)),
        );
        let [rows, columns] =
            [&left, &right].map(|term| those(&term.labels, |label| !shared.contains(label)));
        let (a, b) = (
            left.matrices([&batch, &rows, &inner]),
            right.matrices([&batch, &inner, &columns]),
        );
        let product = if inner.is_empty() {
            a * b
        } else if a.dtype().is_float() && b.dtype().is_float() {
            a.matmul(b)
        } else {
            (a.reshape(a.shape().splice(3, 0, &[1])) * b.reshape(b.shape().splice(1, 0, &[1])))
                .sum(&[2])
        };
        let outer = [batch, rows].concat();
        let shape = right.sizes(&columns).splice(0, 0, &left.sizes(&outer));
        Term {
            value: product.reshape(shape),
            labels: [outer, columns].concat(),
        }
    }
}
