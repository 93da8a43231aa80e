//! Each kernel against naive f64 loops or closed forms.

mod attention;
mod convolution;
mod indexing;
mod map;
mod matmul;
mod rows;
mod square_sum;
mod threads;

use super::Cpu;
use crate::{
    backend::{
        Arg, Backend, Call, Report,
        testing::{bad_index, kernel_for, take_report},
    },
    dtype::{DType, bf16},
    graph::Primitive,
    kernel::Kernel,
    shape::{Meta, Shape},
};

const FLOATS: [DType; 3] = [DType::F64, DType::F32, DType::Bf16];
/// Every float of these bytes is NaN.
const POISON: u8 = 0xff;
const GUARD_BYTES: usize = 64;

/// Host memory that starts poisoned, with guard bytes after it.
#[derive(Clone)]
struct Value {
    memory: Vec<u128>,
    dtype: DType,
    shape: Shape,
}

impl Value {
    fn poisoned(dtype: DType, shape: &[usize]) -> Self {
        let shape = Shape::new(shape);
        let words = (shape.numel() * dtype.size() + GUARD_BYTES).div_ceil(16);
        Value {
            memory: vec![u128::from_ne_bytes([POISON; 16]); words],
            dtype,
            shape,
        }
    }

    fn new(dtype: DType, shape: &[usize], numbers: &[f64]) -> Self {
        let mut value = Value::poisoned(dtype, shape);
        assert_eq!(numbers.len(), value.shape.numel());
        for (i, &x) in numbers.iter().enumerate() {
            match dtype {
                DType::Bool | DType::U8 => value.elements()[i] = x as u8,
                DType::I32 => value.elements()[i] = x as i32,
                DType::I64 => value.elements()[i] = x as i64,
                DType::Bf16 => value.elements()[i] = bf16::from_f32(x as f32),
                DType::F32 => value.elements()[i] = x as f32,
                DType::F64 => value.elements()[i] = x,
                other => unreachable!("{other}"),
            }
        }
        value
    }

    fn list(dtype: DType, numbers: &[f64]) -> Self {
        Value::new(dtype, &[numbers.len()], numbers)
    }

    fn elements<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.memory)[..self.shape.numel()]
    }

    fn numbers(&self) -> Vec<f64> {
        fn all<T: bytemuck::Pod>(value: &Value, convert: fn(T) -> f64) -> Vec<f64> {
            let elements = &bytemuck::cast_slice(&value.memory)[..value.shape.numel()];
            elements.iter().copied().map(convert).collect()
        }
        match self.dtype {
            DType::Bool | DType::U8 => all::<u8>(self, f64::from),
            DType::I32 => all::<i32>(self, f64::from),
            DType::I64 => all::<i64>(self, |x| x as f64),
            DType::Bf16 => all::<bf16>(self, f64::from),
            DType::F32 => all::<f32>(self, f64::from),
            DType::F64 => all::<f64>(self, f64::from),
            other => unreachable!("{other}"),
        }
    }

    fn arg(&mut self) -> Arg {
        Arg {
            address: self.memory.as_mut_ptr() as u64,
            dtype: self.dtype,
            shape: self.shape,
        }
    }

    fn assert_guard_intact(&self) {
        let bytes: &[u8] = bytemuck::cast_slice(&self.memory);
        let guard = &bytes[self.shape.numel() * self.dtype.size()..];
        assert!(
            guard.iter().all(|&byte| byte == POISON),
            "a kernel wrote past its argument"
        );
    }
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ z >> 31) % bound as u64) as usize
    }

    /// Floats in `[-2, 2)`, or small integers.
    fn value(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let mut number = || match dtype {
            DType::Bool => self.below(2) as f64,
            DType::U8 => self.below(256) as f64,
            DType::I32 | DType::I64 => self.below(200) as f64 - 100.0,
            _ => self.below(1 << 30) as f64 / f64::from(1 << 28) - 2.0,
        };
        let numbers: Vec<f64> = (0..shape.iter().product()).map(|_| number()).collect();
        Value::new(dtype, shape, &numbers)
    }

    fn indices(&mut self, count: usize, bound: usize) -> Value {
        let numbers: Vec<f64> = (0..count).map(|_| self.below(bound) as f64).collect();
        Value::list(DType::I64, &numbers)
    }
}

/// Where an output goes.
#[derive(Clone, Copy)]
enum Out<'a> {
    New(DType, &'a [usize]),
    Over(usize),
}

fn launch(cpu: &mut Cpu, kernel: &Kernel, inputs: &[&Value], outputs: &[Out]) -> Vec<Value> {
    let mut values: Vec<Value> = inputs.iter().copied().cloned().collect();
    let mut place = |out: &Out| match *out {
        Out::Over(input) => input,
        Out::New(dtype, shape) => {
            values.push(Value::poisoned(dtype, shape));
            values.len() - 1
        }
    };
    let places: Vec<usize> = outputs.iter().map(&mut place).collect();
    let args: Vec<Arg> = values.iter_mut().map(Value::arg).collect();
    let mut call = Call {
        kernel: kernel.clone(),
        inputs: args[..inputs.len()].to_vec(),
        outputs: places.iter().map(|&place| args[place]).collect(),
        workspace: 0,
        tag: 7,
    };
    let mut workspace = Value::poisoned(DType::U8, &[cpu.workspace(&call)]);
    call.workspace = workspace.arg().address;
    cpu.poison_scratch(POISON);
    // SAFETY: each test gives arguments of its kernel's geometry.
    unsafe { cpu.launch(&[call], None) }.unwrap();
    values
        .iter()
        .chain([&workspace])
        .for_each(Value::assert_guard_intact);
    for (i, input) in inputs.iter().enumerate() {
        assert!(
            places.contains(&i) || input.memory == values[i].memory,
            "input {i} changed"
        );
    }
    places.iter().map(|&place| values[place].clone()).collect()
}

/// Runs a kernel on one thread and on three, which must agree to the bit.
fn run_faulting(
    kernel: &Kernel,
    inputs: &[&Value],
    outputs: &[Out],
) -> (Vec<Value>, Option<Report>) {
    thread_local!(static CPUS: std::cell::RefCell<[Cpu; 2]> = [1, 3].map(Cpu::with_threads).into());
    let [alone, shared] = CPUS.with_borrow_mut(|cpus| {
        cpus.each_mut()
            .map(|cpu| (launch(cpu, kernel, inputs, outputs), take_report(cpu)))
    });
    let same = alone
        .0
        .iter()
        .zip(&shared.0)
        .all(|(a, b)| a.memory == b.memory);
    assert!(
        same && alone.1 == shared.1,
        "{kernel:?} depends on the number of threads"
    );
    shared
}

/// Runs the kernel that does one primitive's work.
fn perform(primitive: Primitive, inputs: &[&Value], out: Out) -> (Value, Option<Report>) {
    let metas = Vec::from_iter(
        inputs
            .iter()
            .map(|value| Meta::new(&value.shape, value.dtype)),
    );
    let result = match out {
        Out::New(dtype, shape) => Meta::new(shape, dtype),
        Out::Over(input) => metas[input],
    };
    let (kernel, taken) = kernel_for(primitive, &metas, result);
    let inputs = Vec::from_iter(taken.into_iter().map(|input| inputs[input]));
    let (mut results, fault) = run_faulting(&kernel, &inputs, &[out]);
    (results.remove(0), fault)
}

fn run(kernel: &Kernel, inputs: &[&Value], outputs: &[Out]) -> Vec<Value> {
    let (values, fault) = run_faulting(kernel, inputs, outputs);
    assert_eq!(fault, None);
    values
}

fn close(got: f64, expected: f64, tolerance: f64) -> bool {
    match expected.is_finite() {
        true => (got - expected).abs() <= tolerance,
        false => got == expected || got.is_nan() && expected.is_nan(),
    }
}

/// Allows the error of the value's type, relative to each number's size plus `scale`.
#[track_caller]
fn assert_close(got: &Value, expected: &[f64], scale: f64, context: impl std::fmt::Debug) {
    let relative = match got.dtype {
        DType::Bf16 => 5e-3,
        DType::F32 => 2e-6,
        DType::F64 => 1e-14,
        _ => 0.0,
    };
    assert_eq!(got.shape.numel(), expected.len());
    for (i, (&x, &expected)) in got.numbers().iter().zip(expected).enumerate() {
        let is_close = close(x, expected, relative * (expected.abs() + scale));
        assert!(
            is_close,
            "{} element {i} is {x}, not {expected}, in {context:?}",
            got.dtype
        );
    }
}

#[test]
fn the_comparison_rejects_nan_on_either_side() {
    assert!(!close(f64::NAN, 1.0, 1e9) && !close(1.0, f64::NAN, 1e9));
    assert!(!close(1.0, f64::INFINITY, f64::INFINITY) && close(f64::NAN, f64::NAN, 0.0));
}
