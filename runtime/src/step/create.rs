//! Values made inside a step, on its device.

use std::ops::Range;

use smallvec::smallvec;

use super::{Step, Var};
use crate::{dtype::Number, tensor::Fill};

impl Step {
    #[track_caller]
    fn filled(&self, name: &str, fill: Fill, shape: &[usize]) -> Var<'_> {
        self.record(name, &[], &mut |recording, _| {
            smallvec![fill.record(recording, shape)]
        })
        .remove(0)
    }

    /// An f32 with no dimensions.
    #[track_caller]
    pub fn scalar(&self, value: impl Number) -> Var<'_> {
        self.filled("scalar", Fill::constant(value), &[])
    }

    /// f32 zeros.
    #[track_caller]
    pub fn zeros(&self, shape: impl AsRef<[usize]>) -> Var<'_> {
        self.filled("zeros", Fill::constant(0), shape.as_ref())
    }

    /// f32 ones.
    #[track_caller]
    pub fn ones(&self, shape: impl AsRef<[usize]>) -> Var<'_> {
        self.filled("ones", Fill::constant(1), shape.as_ref())
    }

    /// f32 copies of `value`.
    #[track_caller]
    pub fn full(&self, shape: impl AsRef<[usize]>, value: impl Number) -> Var<'_> {
        self.filled("full", Fill::constant(value), shape.as_ref())
    }

    /// f32 values, uniform in `[0, 1)`.
    #[track_caller]
    pub fn rand(&self, shape: impl AsRef<[usize]>) -> Var<'_> {
        self.filled("rand", Fill::Uniform, shape.as_ref())
    }

    /// Standard normal f32 values.
    #[track_caller]
    pub fn randn(&self, shape: impl AsRef<[usize]>) -> Var<'_> {
        self.filled("randn", Fill::Normal, shape.as_ref())
    }

    /// i64 values, uniform in `range`.
    #[track_caller]
    pub fn randint(&self, range: Range<i64>, shape: impl AsRef<[usize]>) -> Var<'_> {
        self.filled("randint", Fill::Integers(range), shape.as_ref())
    }

    /// The i64 values `0..count`.
    #[track_caller]
    pub fn arange(&self, count: usize) -> Var<'_> {
        self.filled("arange", Fill::Positions, &[count])
    }

    /// The f32 identity matrix.
    #[track_caller]
    pub fn eye(&self, size: usize) -> Var<'_> {
        self.filled("eye", Fill::Identity, &[size, size])
    }
}
