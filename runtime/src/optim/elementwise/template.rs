//! A rule traced once, and cut in two: what is worked out for each parameter, and for each element.
//!
//! The numbers that pass from the first to the second are the *coefficients*.

use std::{panic::Location, sync::Arc};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::code::{Code, from, only};
use crate::{
    autodiff::Recorder,
    dtype::DType::{self, F32, F64},
    graph::{Data, Goal, Primitive, ValueId},
    kernel::{Access, Domain, Fused, Kernel, Register, Reuse, Scalar, When},
    optim::{
        rule::{Terms, clip},
        updater::Updater,
    },
    shape::Meta,
};

/// The inputs of [`Template::coefficients`].
const COUNTS: usize = 0;
const NUMBERS: usize = 1;
const SQUARE_SUM: usize = 2;
const CONSTANTS: usize = 3;

/// An operand of what is done for each element.
#[derive(Clone, Copy)]
enum Operand {
    Coefficient(usize),
    /// Of the gradient, the weight, the moments and then the steps.
    Element(usize),
}

/// Elements are f64 here, which stands for the parameter's type.
#[derive(Default)]
pub(super) struct Template {
    params: usize,
    /// The numbers that the formula itself names.
    pub constants: Vec<f64>,
    /// For each parameter, and its registers that outlast it.
    code: Code,
    count: Register,
    coefficients: Vec<Register>,
    /// For each element.
    steps: Vec<(Scalar, DType, SmallVec<[Operand; 3]>)>,
    results: Vec<Operand>,
}

struct Tracer<'r> {
    recorder: &'r Recorder,
    template: Template,
    loads: FxHashMap<ValueId, (usize, DType, Access)>,
    registers: FxHashMap<ValueId, Register>,
    elements: FxHashMap<ValueId, usize>,
}

impl Tracer<'_> {
    fn register(&mut self, value: ValueId) -> Register {
        if let Some(register) = self.registers.get(&value) {
            return *register;
        }
        let constants = &mut self.template.constants;
        let (input, dtype, at) = match &self.recorder.graph.borrow().values[value].data {
            Data::Literal(bytes) => {
                let constant: f64 = bytemuck::pod_read_unaligned(bytes);
                let known = constants.iter().position(|known| *known == constant);
                constants.extend(known.is_none().then_some(constant));
                (CONSTANTS, F64, only(known.unwrap_or(constants.len() - 1)))
            }
            _ => self.loads[&value].clone(),
        };
        self.template.code.load(input, dtype, at)
    }

    fn operand(&mut self, value: ValueId) -> Operand {
        if let Some(element) = self.elements.get(&value) {
            return Operand::Element(*element);
        }
        let register = self.register(value);
        let all = &mut self.template.coefficients;
        let known = all.iter().position(|known| *known == register);
        all.extend(known.is_none().then_some(register));
        Operand::Coefficient(known.unwrap_or(all.len() - 1))
    }
}

impl Template {
    pub fn trace(updater: &Updater, moments: usize) -> Self {
        let (recorder, at) = (&Recorder::new(Location::caller()), updater.offsets());
        let (hyper, mut loads) = (&updater.hyper, FxHashMap::default());
        let mut number = |input, dtype, access| {
            let number = recorder.value(Data::Pending, Meta::new(&[], dtype));
            loads.insert(number.node.value, (input, dtype, access));
            number
        };
        let (count, square_sum) = (
            number(COUNTS, F32, from(0)),
            number(SQUARE_SUM, F64, only(0)),
        );
        let [rate, decay, advance] =
            [at.rates, at.decays, at.advances].map(|start| number(NUMBERS, F64, from(start)));
        let max_norm = number(NUMBERS, F64, only(at.max_norm));
        let own = (0..hyper.own.len()).map(|own| number(NUMBERS, F64, only(at.own + own)));
        let element = |_| recorder.value(Data::Pending, Meta::new(&[2], F64));
        let elements = Vec::from_iter((0..2 + moments).map(element));
        let results = (hyper.rule.update)(&Terms {
            hyper,
            own: &Vec::from_iter(own),
            rate,
            decay,
            count: count.cast(F64) + 1.0,
            clip: clip(square_sum, max_norm),
            gradient: elements[0],
            weight: elements[1],
            moments: &elements[2..],
        });
        let count = (count + advance).cast(F32).node.value;
        let results = Vec::from_iter(results.iter().map(|result| result.node.value));
        let goal = [&results[..], &[count]].concat();
        let works = recorder.graph.borrow_mut().select(Goal::Values(&goal));
        let mut tracer = Tracer {
            recorder,
            template: Template::default(),
            loads,
            registers: FxHashMap::default(),
            elements: elements.iter().map(|x| x.node.value).zip(0..).collect(),
        };
        for work in works {
            let Primitive::Scalar(scalar) = work.primitive else {
                unreachable!("an elementwise rule has used {}", work.name())
            };
            let (inputs, result) = (work.inputs.iter().map(|x| x.value), work.outputs[0]);
            if result.meta.shape.is_empty() {
                let args = Vec::from_iter(inputs.map(|input| tracer.register(input)));
                let register = (tracer.template.code).scalar(scalar, result.meta.dtype, &args);
                tracer.registers.insert(result.value, register);
            } else {
                let args = inputs.map(|input| tracer.operand(input)).collect();
                tracer
                    .template
                    .steps
                    .push((scalar, result.meta.dtype, args));
                tracer.elements.insert(result.value, tracer.elements.len());
            }
        }
        Template {
            params: updater.trained.len(),
            count: tracer.register(count),
            results: results.iter().map(|new| tracer.operand(*new)).collect(),
            ..tracer.template
        }
    }

    /// The weight and its moments.
    pub fn results(&self) -> usize {
        self.results.len()
    }

    /// `counts, numbers, square_sum, constants` gives the new counts, in place, and all the
    /// parameters' coefficients, whose type and shape come with it.
    pub fn coefficients(&self, dtype: DType) -> (Kernel, Meta) {
        let (mut code, width) = (self.code.clone(), self.coefficients.len());
        let stored = Vec::from_iter(self.coefficients.iter().map(|own| code.cast(*own, dtype)));
        code.store(0, &[self.count], from(0));
        for (column, register) in stored.into_iter().enumerate() {
            // A parameter's lie together, so that its blocks fetch one cache line.
            let mut at = only(column);
            at.strides[0] = width as isize;
            code.store(1, &[register], at);
        }
        let fused = Fused {
            maps: vec![code.over(Domain::flat(self.params))],
            inputs: vec![Reuse::InPlace(0), Reuse::None, Reuse::None, Reuse::None],
            outputs: 2,
            when: When::UnlessCancelled,
            prepared: Default::default(),
        };
        let meta = Meta::new(&[self.params, width], dtype);
        (Kernel::Fused(Arc::new(fused)), meta)
    }

    /// Writes the update of the parameter in `position`, and gives its results. `elements` hold its
    /// gradient, weight and moments, and input 0 has coefficients of type `stored`.
    pub fn apply(
        &self,
        code: &mut Code,
        position: usize,
        stored: DType,
        mut elements: Vec<Register>,
    ) -> Vec<Register> {
        let own = code.dtype(elements[1]);
        let narrowed = |dtype| if dtype == F64 { own } else { dtype };
        let register = |code: &mut Code, elements: &[Register], operand: &Operand| match *operand {
            Operand::Element(element) => elements[element],
            Operand::Coefficient(column) => {
                let at = only(position * self.coefficients.len() + column);
                let loaded = code.load(0, stored, at);
                code.cast(loaded, narrowed(self.code.dtype(self.coefficients[column])))
            }
        };
        for (scalar, dtype, args) in &self.steps {
            let args = Vec::from_iter(args.iter().map(|arg| register(code, &elements, arg)));
            elements.push(code.scalar(*scalar, narrowed(*dtype), &args));
        }
        (self.results.iter())
            .map(|result| register(code, &elements, result))
            .collect()
    }
}
