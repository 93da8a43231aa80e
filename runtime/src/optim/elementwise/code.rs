//! Writing a map's instructions.

use crate::{
    dtype::DType,
    kernel::{Access, Domain, Instruction, Map, Op, Register, Scalar},
};

#[derive(Clone, Default)]
pub(super) struct Code(Vec<Instruction>);

/// Leads every point to one element.
pub(super) fn only(offset: usize) -> Access {
    Access {
        offset: offset as isize,
        ..Access::default()
    }
}

/// Leads the points of a flat domain to the elements from `offset` on.
pub(super) fn from(offset: usize) -> Access {
    Access {
        offset: offset as isize,
        ..Access::flat()
    }
}

impl Code {
    pub fn emit(&mut self, step: Instruction) -> Register {
        let known = self.0.iter().position(|known| *known == step);
        known.unwrap_or_else(|| {
            assert!(self.0.len() < Map::MAX_INSTRUCTIONS, "the rule is too long");
            self.0.push(step);
            self.0.len() - 1
        }) as Register
    }

    pub fn dtype(&self, register: Register) -> DType {
        self.0[usize::from(register)].dtype
    }

    pub fn scalar(&mut self, scalar: Scalar, dtype: DType, args: &[Register]) -> Register {
        self.emit(Instruction::new(Op::Scalar(scalar), dtype, args))
    }

    pub fn cast(&mut self, register: Register, dtype: DType) -> Register {
        match self.dtype(register) == dtype {
            true => register,
            false => self.scalar(Scalar::Cast, dtype, &[register]),
        }
    }

    pub fn load(&mut self, input: usize, dtype: DType, at: Access) -> Register {
        self.emit(Instruction::new(Op::Load(input as u32), dtype, &[]).through(at))
    }

    /// `args` are what is stored, and the access's index if it has one.
    pub fn store(&mut self, output: usize, args: &[Register], at: Access) {
        let step = Instruction::new(Op::Store(output as u32), self.dtype(args[0]), args);
        self.emit(step.through(at));
    }

    pub fn over(self, domain: Domain) -> Map {
        Map {
            domain,
            code: self.0,
        }
    }
}
