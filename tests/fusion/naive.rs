//! Arrays of f64, computed one element at a time from the definitions.

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<usize>,
    pub elements: Vec<f64>,
}

/// `index` with another place along `dim`.
pub fn with(index: &[usize], dim: usize, place: usize) -> Vec<usize> {
    let mut changed = index.to_vec();
    changed[dim] = place;
    changed
}

impl Array {
    pub fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Array {
        let (mut index, count) = (vec![0; shape.len()], shape.iter().product());
        let mut elements = Vec::with_capacity(count);
        for _ in 0..count {
            elements.push(element(&index));
            for dim in (0..shape.len()).rev() {
                index[dim] = (index[dim] + 1) % shape[dim];
                if index[dim] > 0 {
                    break;
                }
            }
        }
        let shape = shape.to_vec();
        Array { shape, elements }
    }

    /// A dimension of size one is broadcast.
    fn position(&self, index: &[usize]) -> usize {
        let dims = self.shape.iter().zip(index);
        dims.fold(0, |position, (size, place)| {
            position * size + if *size == 1 { 0 } else { *place }
        })
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        self.elements[self.position(index)]
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Array {
        Array::from_fn(&self.shape, |index| function(self.at(index)))
    }

    /// Both have one rank.
    pub fn zip(&self, other: &Array, function: impl Fn(f64, f64) -> f64) -> Array {
        let shape = Vec::from_iter(self.shape.iter().zip(&other.shape).map(|(a, b)| *a.max(b)));
        Array::from_fn(&shape, |index| function(self.at(index), other.at(index)))
    }

    /// Each element of `part` is combined into the place that `target` gives for its index.
    pub fn combine(
        mut self,
        part: &Array,
        target: impl Fn(&[usize]) -> Vec<usize>,
        both: impl Fn(f64, f64) -> f64,
    ) -> Array {
        Array::from_fn(&part.shape, |index| {
            let position = self.position(&target(index));
            self.elements[position] = both(self.elements[position], part.at(index));
            0.0
        });
        self
    }

    /// Keeps the dimensions, at size one.
    pub fn reduce(&self, dims: &[usize], start: f64, both: impl Fn(f64, f64) -> f64) -> Array {
        let shape = dims
            .iter()
            .fold(self.shape.clone(), |shape, dim| with(&shape, *dim, 1));
        Array::from_fn(&shape, |_| start).combine(self, <[usize]>::to_vec, both)
    }
}
