//! Arguments' contents on the host, and seeded ways to fill them.

use crate::{
    backend::Arg,
    dtype::{DType, bf16},
    shape::Shape,
};

#[derive(Clone, PartialEq)]
pub struct Value {
    pub dtype: DType,
    pub shape: Shape,
    pub bytes: Vec<u8>,
}

impl Value {
    /// Repeats `numbers` until the shape is full.
    pub fn new(dtype: DType, shape: &[usize], numbers: &[f64]) -> Value {
        let (shape, mut bytes) = (Shape::new(shape), Vec::new());
        for &x in numbers.iter().cycle().take(shape.numel()) {
            match dtype {
                DType::Bool => bytes.push((x != 0.0).into()),
                DType::U8 => bytes.push(x as i64 as u8),
                DType::I32 => bytes.extend((x as i32).to_ne_bytes()),
                DType::I64 => bytes.extend((x as i64).to_ne_bytes()),
                DType::Bf16 => bytes.extend(bf16::from_f32(x as f32).to_ne_bytes()),
                DType::F32 => bytes.extend((x as f32).to_ne_bytes()),
                DType::F64 => bytes.extend(x.to_ne_bytes()),
                other => unreachable!("{other}"),
            }
        }
        Value {
            dtype,
            shape,
            bytes,
        }
    }

    pub fn numbers(&self) -> Vec<f64> {
        use bytemuck::pod_read_unaligned as read;
        let number = |bytes: &[u8]| match self.dtype {
            DType::Bool | DType::U8 => bytes[0].into(),
            DType::I32 => read::<i32>(bytes).into(),
            DType::I64 => read::<i64>(bytes) as f64,
            DType::Bf16 => read::<bf16>(bytes).to_f64(),
            DType::F32 => read::<f32>(bytes).into(),
            DType::F64 => read(bytes),
            other => unreachable!("{other}"),
        };
        self.bytes.chunks(self.dtype.size()).map(number).collect()
    }

    /// The same with every `step`th element, from `first` on, set to `number`.
    pub fn with(&self, first: usize, step: usize, number: f64) -> Value {
        let mut numbers = self.numbers();
        let chosen = numbers.iter_mut().skip(first).step_by(step);
        chosen.for_each(|x| *x = number);
        Value::new(self.dtype, &self.shape, &numbers)
    }

    pub fn arg(&self) -> Arg {
        arg(self.dtype, &self.shape)
    }
}

/// An argument with no address yet.
pub fn arg(dtype: DType, shape: &[usize]) -> Arg {
    Arg {
        address: 0,
        dtype,
        shape: Shape::new(shape),
    }
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 32) as usize % bound
    }

    /// Floats in `[-2, 2)`, or small integers.
    pub fn value(&mut self, dtype: DType, shape: &[usize]) -> Value {
        self.filled(dtype, shape, |random| match dtype {
            DType::Bool => random.below(2) as f64,
            DType::U8 | DType::I32 | DType::I64 => random.below(200) as f64 - 100.0,
            _ => random.below(1_000_000_000) as f64 / 2.5e8 - 2.0,
        })
    }

    /// Floats in `[0.5, 1.5)`.
    pub fn positive(&mut self, dtype: DType, shape: &[usize]) -> Value {
        self.filled(dtype, shape, |random| random.below(1000) as f64 / 1e3 + 0.5)
    }

    pub fn indices(&mut self, count: usize, bound: usize) -> Value {
        self.filled(DType::I64, &[count], |random| random.below(bound) as f64)
    }

    fn filled(
        &mut self,
        dtype: DType,
        shape: &[usize],
        draw: impl Fn(&mut Random) -> f64,
    ) -> Value {
        let numbers: Vec<_> = (0..shape.iter().product()).map(|_| draw(self)).collect();
        Value::new(dtype, shape, &numbers)
    }
}
