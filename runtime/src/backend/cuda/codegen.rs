//! Elementwise programs as CUDA C++, built from `kernels/map.cuh`.

use std::{fmt::Write, sync::Arc};

use crate::{
    dtype::DType,
    kernel::{Instruction, Map, Scalar},
};

/// All that decides an elementwise kernel's code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct MapCode {
    pub map: Arc<Map>,
    /// A bit for each input that has no dimensions, and so is one element whatever the sizes are.
    pub numbers: u32,
}

/// The name that [`MapCode::definition`] gives its kernel.
pub(super) const KERNEL: &str = "elementwise";

impl MapCode {
    pub fn is_number(&self, input: usize) -> bool {
        self.numbers >> input & 1 == 1
    }

    /// How many neighbouring elements a thread takes.
    pub fn pack(&self) -> usize {
        let inputs = (0..self.map.inputs.len()).filter(|input| !self.is_number(*input));
        let outputs = self.map.outputs.iter().copied();
        let mut streamed = inputs.map(|input| input as u16).chain(outputs);
        match streamed.any(|register| self.map.dtype(register).size() < 4) {
            true => 8,
            false => 4,
        }
    }

    /// The kernel takes the element count, a pointer for each number and a `MapArgument` for each
    /// other input, and a pointer for each output.
    pub fn definition(&self) -> String {
        let map = &*self.map;
        let (mut parameters, mut body) = (String::new(), String::new());
        let mut line = |text: String| _ = writeln!(body, "    {text}");
        for (i, dtype) in map.inputs.iter().enumerate() {
            let stored = c_type(*dtype);
            if self.is_number(i) {
                let _ = write!(parameters, ", const {stored}* in{i}");
                line(format!("auto r{i} = widen(*in{i});"));
            } else {
                let _ = write!(parameters, ", const __grid_constant__ MapArgument in{i}");
                line(format!(
                    "auto r{i} = read<{stored}, N>(in{i}, first, left);"
                ));
            }
        }
        for (i, instruction) in (map.inputs.len()..).zip(&map.code) {
            line(format!("Wide<{}> r{i}[N];", c_type(instruction.dtype)));
            line(self.statement(i, instruction));
        }
        for (i, register) in map.outputs.iter().enumerate() {
            let (stored, value) = (c_type(map.dtype(*register)), self.element(*register, "j"));
            let _ = write!(parameters, ", {stored}* out{i}");
            line(format!("Wide<{stored}> result{i}[N];"));
            line(format!("{EACH} result{i}[j] = {value};"));
            line(format!(
                "Pack<{stored}, N>::of(result{i}).store(out{i} + first, left, true);"
            ));
        }
        format!(
            "__global__ void {KERNEL}(u64 count{parameters}) {{\n    \
                 await_previous_kernel();\n    \
                 constexpr int N = {};\n    \
                 u64 first = thread_index() * N;\n    \
                 i64 left = count - first;\n    \
                 if (left <= 0) return;\n{body}}}\n",
            self.pack()
        )
    }

    fn statement(&self, register: usize, instruction: &Instruction) -> String {
        let [a, b, c] = instruction.args;
        let at = |register| self.element(register, "j");
        let value = match instruction.scalar {
            Scalar::Unary(op) => format!("op::{op:?}({})", at(a)),
            Scalar::Binary(op) => format!("op::{op:?}({}, {})", at(a), at(b)),
            Scalar::Select => format!("{} ? {} : {}", at(a), at(b), at(c)),
            Scalar::Cast => format!("cast<{}>({})", c_type(instruction.dtype), at(a)),
            Scalar::Index => "first + j".into(),
            Scalar::Uniform => {
                return format!("uniform(r{register}, first, {});", self.element(a, "0"));
            }
        };
        format!("{EACH} r{register}[j] = {value};")
    }

    fn element(&self, register: u16, index: &str) -> String {
        let input = usize::from(register);
        match input < self.map.inputs.len() && self.is_number(input) {
            true => format!("r{register}"),
            false => format!("r{register}[{index}]"),
        }
    }
}

const EACH: &str = "UNROLL for (int j = 0; j < N; j++)";

/// The type's name in `prelude.cuh`.
pub(super) fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "u8",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::Bf16 => "bf16",
        DType::F32 => "float",
        DType::F64 => "double",
    }
}
