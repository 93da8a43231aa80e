//! Building the nest that stores one work's result, with the work that feeds it inlined.

use smallvec::{SmallVec, smallvec};

use super::{
    choose::Choices,
    nest::{Nest, Output},
    pastes::{self, Link},
    views::{Overlap, ViewId, Views},
};
use crate::{
    dtype::DType,
    error::tag_of,
    graph::{Primitive, ValueId, ValueRef, Work},
    kernel::{
        Access, Axis, Binary, Domain, Instruction, Lookup, Map, Op, Reduction, Register, Scalar,
        Sizes, When, Window,
    },
    sorting::Sorting,
};

/// The most instructions that inlining one work adds: its operands, and a paste's sum and choice.
const MAX_INSTRUCTIONS_PER_WORK: usize = 5;

pub(super) struct Inliner<'a, 'p> {
    /// Without them nothing is inlined.
    choices: Option<&'a mut Choices<'p>>,
    may_check: bool,
    views: Views,
    /// The accesses are filled in last, when the domain has all its dimensions.
    code: Vec<(Instruction, Option<ViewId>)>,
    known: Vec<(ValueId, ViewId, Register)>,
    /// Instructions that the works being inlined may yet add.
    promised: usize,
    /// The most instructions, those included.
    room: usize,
}

/// What a nest stores, and where.
struct Stored {
    register: Register,
    view: ViewId,
    in_place: bool,
}

fn dims_of(window: &Window) -> impl DoubleEndedIterator<Item = (usize, isize)> {
    window.shape.iter().copied().zip(window.strides)
}

impl<'a, 'p> Inliner<'a, 'p> {
    /// `place` has the work's position in the program that the choices are for.
    pub fn nest(work: &Work, place: Option<(&'a mut Choices<'p>, usize)>) -> Nest {
        let (primitive, when) = match &work.primitive {
            Primitive::Restore(primitive) => (&**primitive, When::IfCancelled),
            Primitive::Assign => (&work.primitive, When::UnlessCancelled),
            primitive => (primitive, When::Always),
        };
        let alone = Link {
            adds: matches!(primitive, Primitive::Paste { add: true, .. }),
            ..Link::default()
        };
        let (link, rewrites_all, may_check) =
            place
                .as_ref()
                .map_or((alone, false, true), |(choices, at)| {
                    (
                        choices.links[*at],
                        choices.rewrites_all[*at],
                        *at < choices.last_check,
                    )
                });
        let mut inliner = Inliner {
            choices: place.map(|(choices, _)| choices),
            may_check,
            views: Views::new(Domain::flat(0)),
            code: Vec::new(),
            known: Vec::new(),
            promised: MAX_INSTRUCTIONS_PER_WORK,
            room: Map::MAX_INSTRUCTIONS,
        };
        let (inputs, result) = (&work.inputs[..], &work.outputs[0]);
        let (mut is_pasted, mut operands) = (false, inputs.len());
        let stored = match primitive {
            Primitive::Reduce(reduction, dims) => inliner.reduce(*reduction, *dims, work),
            Primitive::Paste { window, .. } => {
                operands = 2;
                let whole = rewrites_all.then(|| inliner.whole(work, link)).flatten();
                is_pasted = whole.is_none();
                whole.unwrap_or_else(|| inliner.paste(window, link, inputs))
            }
            Primitive::Put(lookup) => {
                operands = 3;
                inliner.put(lookup, work)
            }
            Primitive::Assign => {
                operands = 2;
                inliner
                    .over(result.meta.shape.numel(), true, |own, view| {
                        Some(own.value(&inputs[1], view))
                    })
                    .expect("it can be loaded")
            }
            _ => (inliner.whole(work, link)).expect("a flat domain splits to fit one work"),
        };
        let output = Output {
            value: result.value,
            base: inputs
                .first()
                .filter(|_| stored.in_place)
                .map(|base| base.value),
            is_pasted,
            is_apart: is_pasted && link.is_apart,
        };
        Nest {
            map: inliner.finish(result, stored),
            outputs: smallvec![output],
            awaited: inputs[operands..].iter().map(|input| input.value).collect(),
            when,
            phase: work.phase,
            site: work.site,
        }
    }

    /// For a map that is one load of `operand`, one over the same points whose last register has
    /// that value. `position` is that of the work that it serves.
    pub fn instead_of_load(
        load: &Map,
        operand: &ValueRef,
        choices: &mut Choices,
        position: usize,
    ) -> Map {
        let build = |room| {
            let mut inliner = Inliner {
                may_check: position < choices.last_check,
                choices: Some(&mut *choices),
                views: Views::new(load.domain.clone()),
                code: Vec::new(),
                known: Vec::new(),
                promised: MAX_INSTRUCTIONS_PER_WORK,
                room,
            };
            let access = load.accesses().next().expect("it loads").clone();
            let view = inliner.views.add(access, None);
            let result = inliner.value(operand, view);
            inliner.code.truncate(usize::from(result) + 1);
            inliner.into_map()
        };
        // A deep chain promises several times what it takes, so it is first tried with room to spare.
        let mut maps = [Register::MAX.into(), Map::MAX_INSTRUCTIONS]
            .into_iter()
            .map(build);
        (maps.find(|map| map.code.len() <= Map::MAX_INSTRUCTIONS)).expect("promises are kept")
    }

    fn into_map(self) -> Map {
        let placed = |(step, view): (Instruction, Option<ViewId>)| match view {
            Some(view) => step.through(self.views.get(view).access.clone()),
            None => step,
        };
        Map {
            code: self.code.into_iter().map(placed).collect(),
            domain: self.views.domain,
        }
    }

    fn finish(mut self, result: &ValueRef, stored: Stored) -> Map {
        let store = Op::Store(result.value);
        self.emit_at(store, result.meta.dtype, &[stored.register], stored.view);
        let mut map = self.into_map();
        if !map.domain.reduces() {
            // In the order of the output's memory.
            let strides = map.accesses().last().expect("it has a store").strides;
            let mut order = Sizes::from_iter(0..map.domain.rank());
            if !strides[..order.len()].contains(&0) {
                order.order_by(|dim| std::cmp::Reverse(strides[*dim].abs()));
                map.permute(&order);
            }
        }
        map.coalesce();
        map
    }

    /// Starts on a flat domain, and stores what `compute` makes of the view that numbers its points.
    fn over(
        &mut self,
        len: usize,
        in_place: bool,
        compute: impl FnOnce(&mut Self, ViewId) -> Option<Register>,
    ) -> Option<Stored> {
        self.views = Views::new(Domain::flat(len));
        let view = self.views.add(Access::flat(), None);
        let register = match len {
            0 => self.zero(DType::F32),
            _ => compute(self, view)?,
        };
        Some(Stored {
            register,
            view,
            in_place,
        })
    }

    fn whole(&mut self, work: &Work, link: Link) -> Option<Stored> {
        let len = work.outputs[0].meta.shape.numel();
        self.over(len, false, |own, view| own.inline(work, link, view))
    }

    fn paste(&mut self, window: &Window, link: Link, inputs: &[ValueRef]) -> Stored {
        let (base, mut to) = (&inputs[0], None);
        let stored = self.over(window.shape.numel(), !link.is_fresh, |own, view| {
            let to = *to.insert(own.views.through(view, window.offset, dims_of(window))?);
            let part = own.value(&inputs[1], view);
            Some(match link.adds {
                true => {
                    let old = own.load(base, to);
                    own.scalar(Scalar::Binary(Binary::Add), base.meta.dtype, &[old, part])
                }
                false => part,
            })
        });
        let stored = stored.expect("a flat domain splits to fit one window");
        Stored {
            view: to.unwrap_or(stored.view),
            ..stored
        }
    }

    fn put(&mut self, lookup: &Lookup, work: &Work) -> Stored {
        let (part, mut to) = (&work.inputs[1], None);
        let len = part.meta.shape.numel() * lookup.axis.len.min(1);
        let stored = self.over(len, true, |own, view| {
            to = Some(own.look_up(lookup, &work.inputs[2], work, view)?);
            Some(own.value(part, view))
        });
        let stored = stored.expect("a flat domain splits to fit one lookup");
        Stored {
            view: to.unwrap_or(stored.view),
            ..stored
        }
    }

    fn reduce(&mut self, reduction: Reduction, dims: u8, work: &Work) -> Stored {
        let (x, result) = (&work.inputs[0], work.outputs[0].meta);
        let shape = x.meta.shape;
        let is_reduced = |dim: &usize| dims >> dim & 1 == 1 && shape[*dim] != 1;
        let Some(last) = (0..shape.len())
            .rfind(is_reduced)
            .filter(|_| shape.numel() > 0)
        else {
            let stored = self.over(result.shape.numel(), false, |own, view| {
                if shape.numel() == 0 {
                    return Some(own.zero(result.dtype));
                }
                let only = own.value(x, view);
                Some(own.scalar(Scalar::Cast, result.dtype, &[only]))
            });
            return stored.expect("it can be loaded");
        };
        let (mut from, mut to, mut rows) = (Access::default(), Access::default(), 1);
        from.strides = shape.strides();
        for dim in (0..shape.len()).rev().filter(|dim| !is_reduced(dim)) {
            to.strides[dim] = rows;
            rows *= shape[dim] as isize;
        }
        let mut order = Sizes::from_iter((0..last).filter(|dim| !is_reduced(dim)));
        let first = order.len();
        order.extend((0..=last).filter(is_reduced).chain(last + 1..shape.len()));
        let mut domain = Domain {
            sizes: shape[..].into(),
            reduced: first..last + 1,
        };
        domain.permute(&order, [&mut from, &mut to].into_iter());
        domain.coalesce(&mut [&mut from, &mut to]);
        self.views = Views::new(domain);
        let (from, view) = (self.views.add(from, None), self.views.add(to, None));
        let term = self.value(x, from);
        let step = Instruction::new(Op::Reduce(reduction), result.dtype, &[term]);
        Stored {
            register: self.emit(step, None),
            view,
            in_place: false,
        }
    }

    fn emit(&mut self, step: Instruction, view: Option<ViewId>) -> Register {
        let entry = (step, view);
        let known = self.code.iter().position(|known| *known == entry);
        known.unwrap_or_else(|| {
            self.code.push(entry);
            self.code.len() - 1
        }) as Register
    }

    fn emit_at(&mut self, op: Op, dtype: DType, args: &[Register], view: ViewId) -> Register {
        let mut step = Instruction::new(op, dtype, args);
        step.args
            .extend(self.views.get(view).index.map(|(index, _)| index));
        self.emit(step, Some(view))
    }

    fn scalar(&mut self, scalar: Scalar, dtype: DType, args: &[Register]) -> Register {
        if scalar == Scalar::Cast && self.code[usize::from(args[0])].0.dtype == dtype {
            return args[0];
        }
        self.emit(Instruction::new(Op::Scalar(scalar), dtype, args), None)
    }

    fn zero(&mut self, dtype: DType) -> Register {
        self.scalar(Scalar::Zero, dtype, &[])
    }

    fn load(&mut self, operand: &ValueRef, view: ViewId) -> Register {
        self.emit_at(Op::Load(operand.value), operand.meta.dtype, &[], view)
    }

    fn value(&mut self, operand: &ValueRef, mut view: ViewId) -> Register {
        if operand.meta.shape.numel() == 1 {
            view = Views::ORIGIN;
        }
        let mut known = self.known.iter();
        if let Some((.., register)) =
            known.find(|known| (known.0, known.1) == (operand.value, view))
        {
            return *register;
        }
        let register = (self.computed(operand, view)).unwrap_or_else(|| self.load(operand, view));
        self.known.push((operand.value, view, register));
        register
    }

    fn computed(&mut self, operand: &ValueRef, view: ViewId) -> Option<Register> {
        let (choices, slot) = (self.choices.as_ref()?, operand.value as usize);
        let position = choices.producers[slot].filter(|_| choices.inlined[slot])?;
        let (work, link) = (&choices.program.works[position], choices.links[position]);
        self.promised += MAX_INSTRUCTIONS_PER_WORK;
        let fits = self.code.len() + self.promised <= self.room;
        let is_allowed = self.may_check || !matches!(work.primitive, Primitive::Gather(_));
        let register = (fits && is_allowed)
            .then(|| self.inline(work, link, view))
            .flatten();
        self.promised -= MAX_INSTRUCTIONS_PER_WORK;
        // Since it must be stored, the readers that come earlier load it too.
        self.choices.as_mut()?.inlined[slot] &= register.is_some();
        register
    }

    /// Emits nothing if it fails.
    fn inline(&mut self, work: &Work, link: Link, view: ViewId) -> Option<Register> {
        let (inputs, result) = (&work.inputs, work.outputs[0].meta);
        Some(match &work.primitive {
            Primitive::Scalar(scalar) => {
                let stretch =
                    |input: &ValueRef| self.views.broadcast(view, &input.meta.shape, &result.shape);
                let views = inputs
                    .iter()
                    .map(stretch)
                    .collect::<Option<SmallVec<[_; 3]>>>()?;
                let operands = inputs.iter().zip(views);
                let args = SmallVec::<[_; 3]>::from_iter(
                    operands.map(|(input, view)| self.value(input, view)),
                );
                self.scalar(*scalar, result.dtype, &args)
            }
            Primitive::Positions => self.emit_at(Op::Position, DType::I64, &[], view),
            Primitive::Uniform if self.views.get(view).index.is_some() => return None,
            Primitive::Uniform => {
                let key = self.value(&inputs[0], Views::ORIGIN);
                self.emit_at(Op::Uniform, DType::F32, &[key], view)
            }
            Primitive::Slice(window) => {
                let source = self.views.through(view, window.offset, dims_of(window))?;
                // A reduction's order is fixed, so it could not read this a cache line at a time.
                let (access, domain) = (&self.views.get(source).access, &self.views.domain);
                if domain.reduces() && access.crosswise(domain).is_some() {
                    return None;
                }
                self.value(&inputs[0], source)
            }
            Primitive::Gather(lookup) => {
                let source = self.look_up(lookup, &inputs[1], work, view)?;
                match lookup.axis.len {
                    0 => self.zero(result.dtype),
                    _ => self.value(&inputs[0], source),
                }
            }
            Primitive::Paste { window, .. } => self.pasted(work, window, link, view)?,
            _ => unreachable!("{} is stored", work.name()),
        })
    }

    /// From a view of what is picked to one of what it is picked from. The view must meet every
    /// index, so that a bad one is always found.
    fn look_up(
        &mut self,
        lookup: &Lookup,
        indices: &ValueRef,
        work: &Work,
        view: ViewId,
    ) -> Option<ViewId> {
        let Axis { outer, len, inner } = lookup.axis;
        let dims = |strides: [usize; 3]| {
            let sizes = [outer, lookup.picks, inner].into_iter();
            sizes.zip(strides.map(|stride| stride as isize))
        };
        let picks = match lookup.per_element {
            true => view,
            false => self.views.through(view, 0, dims([0, 1, 0]))?,
        };
        let source = self.views.through(view, 0, dims([len * inner, 0, 1]))?;
        if !self.views.covers(picks, lookup.index_count()) || self.views.get(source).index.is_some()
        {
            return None;
        }
        let index = self.value(indices, picks);
        let check = Op::Checked {
            bound: len,
            tag: tag_of(work.site),
        };
        let index = self.emit(Instruction::new(check, DType::I64, &[index]), None);
        let access = Access {
            index_stride: inner as isize,
            ..self.views.get(source).access.clone()
        };
        Some(self.views.add(access, Some((index, len))))
    }

    fn pasted(
        &mut self,
        work: &Work,
        window: &Window,
        link: Link,
        view: ViewId,
    ) -> Option<Register> {
        let (base, part, dtype) = (&work.inputs[0], &work.inputs[1], work.outputs[0].meta.dtype);
        let overlap = match window.shape.numel() {
            0 => Overlap::None,
            _ => (self.views).overlap(view, &pastes::frame(window, base.meta.shape.numel())?)?,
        };
        let old = |own: &mut Self| match link.is_fresh {
            true => own.zero(dtype),
            false => own.value(base, view),
        };
        let (Overlap::Some(inside) | Overlap::All(inside)) = overlap else {
            return Some(old(self));
        };
        let mut new = self.value(part, inside);
        if link.adds {
            let old = old(self);
            new = self.scalar(Scalar::Binary(Binary::Add), dtype, &[old, new]);
        }
        if link.is_fresh || matches!(overlap, Overlap::All(_)) {
            return Some(new);
        }
        let frame = Access {
            valid: self.views.get(inside).access.valid.clone(),
            ..Access::default()
        };
        let frame = self.views.add(frame, None);
        let args = [
            self.emit_at(Op::Inside, DType::Bool, &[], frame),
            new,
            old(self),
        ];
        Some(self.scalar(Scalar::Select, dtype, &args))
    }
}
