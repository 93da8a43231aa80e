//! The graph and its history together, and the handle through which ops are recorded.

use std::{
    cell::{Cell, RefCell},
    iter,
};

use smallvec::SmallVec;

use super::tape::{self, Detail, Leaf, Link, Origin, Rule, Tape, TapeId};
use crate::{
    dtype::{DType, Literal},
    error::Site,
    graph::{Claim, Data, Graph, Phase, Primitive, ValueId, ValueRef, Work, fill, mapped},
    kernel::Kernel,
    shape::{Meta, Shape},
};

/// A value and its history, if it has any.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    pub value: ValueId,
    pub tape: Option<TapeId>,
    pub meta: Meta,
    /// A plain number, which takes the type of the value beside it.
    pub weak: bool,
}

impl Node {
    /// With no history.
    #[inline]
    pub fn plain(value: ValueId, meta: Meta) -> Self {
        Node {
            value,
            tape: None,
            meta,
            weak: false,
        }
    }

    #[inline]
    pub fn operand(&self) -> ValueRef {
        ValueRef {
            value: self.value,
            meta: self.meta,
        }
    }
}

type Operands = (SmallVec<[ValueRef; 2]>, SmallVec<[ValueRef; 1]>);
type Values = SmallVec<[ValueId; 4]>;

pub(crate) struct Recorder {
    pub graph: RefCell<Graph>,
    pub(super) tape: RefCell<Tape>,
    /// One reference to everything made since [`Recorder::release_temporaries`], so that an
    /// [`Expr`] can be `Copy`.
    temporaries: RefCell<Vec<(ValueId, Option<TapeId>)>>,
    pub site: Cell<Site>,
    pub phase: Cell<Phase>,
    /// Products and attention take f32 operands as bf16.
    pub bf16_products: Cell<bool>,
    /// Whether an op has gone by that.
    pub used_precision: Cell<bool>,
    /// Products of f32 values may use TF32.
    pub tf32_products: Cell<bool>,
    /// Large products of bf16 values use fp8.
    pub fp8_products: Cell<bool>,
    /// The widest type among the parameters that the step has used so far.
    pub(super) widest_weight: Cell<DType>,
    /// The batch and the channels of the last convolution's result.
    pub last_image: Cell<Option<[usize; 2]>>,
}

/// A node that stays valid until the recorder's temporaries are released.
#[derive(Clone, Copy)]
pub(crate) struct Expr<'r> {
    pub recorder: &'r Recorder,
    pub node: Node,
}

impl Recorder {
    pub fn new(site: Site) -> Self {
        Recorder {
            graph: RefCell::default(),
            tape: RefCell::default(),
            temporaries: RefCell::default(),
            site: Cell::new(site),
            phase: Cell::new(Phase::Forward { checkpoint: 0 }),
            bf16_products: Cell::new(false),
            used_precision: Cell::new(false),
            tf32_products: Cell::new(false),
            fp8_products: Cell::new(false),
            widest_weight: Cell::new(DType::Bool),
            last_image: Cell::new(None),
        }
    }

    pub(super) fn takes_bf16(&self) -> bool {
        self.used_precision.set(true);
        self.bf16_products.get()
    }

    pub(super) fn takes_tf32(&self, factors: DType) -> bool {
        factors == DType::F32 && self.tf32_products.get()
    }

    pub fn note_weight(&self, dtype: DType) {
        self.widest_weight
            .set(self.widest_weight.get().promote(dtype));
    }

    /// Makes room for so many ops.
    pub fn reserve(&mut self, ops: usize) {
        self.graph.get_mut().reserve(ops);
        self.tape.get_mut().entries.reserve(ops);
        self.temporaries.get_mut().reserve(4 * ops);
    }

    #[inline]
    pub fn expr(&self, node: Node) -> Expr<'_> {
        Expr {
            recorder: self,
            node,
        }
    }

    #[inline]
    pub fn retain(&self, node: &Node) {
        self.hold(node.value, node.tape);
    }

    #[inline]
    pub fn release(&self, node: &Node) {
        self.let_go(node.value, node.tape);
    }

    /// As [`Recorder::retain`], for those who keep only a node's ids.
    #[inline(always)]
    pub fn hold(&self, value: ValueId, tape: Option<TapeId>) {
        self.graph.borrow_mut().retain(value, Claim::Hold);
        if let Some(id) = tape {
            self.tape.borrow_mut().retain(id);
        }
    }

    #[inline(always)]
    pub fn let_go(&self, value: ValueId, tape: Option<TapeId>) {
        let graph = &mut self.graph.borrow_mut();
        graph.release(value, Claim::Hold);
        if let Some(id) = tape {
            self.tape.borrow_mut().release(graph, id);
        }
    }

    /// Holds a node until the temporaries are released.
    #[inline]
    pub fn borrow(&self, node: Node) -> Expr<'_> {
        self.hold_for_now(node.value, node.tape);
        self.expr(node)
    }

    /// A value that queued work names, with no history.
    pub fn operand(&self, ValueRef { value, meta }: ValueRef) -> Expr<'_> {
        self.borrow(Node::plain(value, meta))
    }

    #[inline]
    pub fn hold_for_now(&self, value: ValueId, tape: Option<TapeId>) {
        self.hold(value, tape);
        self.temporaries.borrow_mut().push((value, tape));
    }

    /// The start of a parameter's history, with one reference.
    pub fn param_leaf(&self, id: u64, meta: &Meta) -> TapeId {
        let (graph, origin) = (&mut self.graph.borrow_mut(), Origin::Leaf(Leaf::Param(id)));
        (self.tape.borrow_mut()).add(graph, origin, iter::empty(), 0, meta.dtype, self.site.get())
    }

    pub fn release_temporaries(&self) {
        let (graph, tape) = (&mut self.graph.borrow_mut(), &mut self.tape.borrow_mut());
        let temporaries = &mut *self.temporaries.borrow_mut();
        for &(value, entry) in &*temporaries {
            graph.release(value, Claim::Hold);
            if let Some(id) = entry {
                tape.release(graph, id);
            }
        }
        temporaries.clear();
    }

    /// A moment, for [`Recorder::predates`].
    pub fn history_so_far(&self) -> u64 {
        self.tape.borrow().recorded
    }

    /// Whether the node has history from no later than that moment.
    pub fn predates(&self, node: &Node, moment: u64) -> bool {
        node.tape
            .is_some_and(|id| self.tape.borrow().entries[id].order <= moment)
    }

    pub fn history_len(&self) -> usize {
        self.tape.borrow().entries.len()
    }

    /// Forgets all history without releasing its claims, for the end of the step.
    pub fn forget_history(&self) {
        self.tape.take();
    }

    /// A value with no history.
    #[inline]
    pub fn value(&self, data: Data, meta: Meta) -> Expr<'_> {
        let value = self.graph.borrow_mut().add(data);
        self.temporaries.borrow_mut().push((value, None));
        self.expr(Node::plain(value, meta))
    }

    pub fn literal(&self, bytes: &[u8], meta: Meta) -> Expr<'_> {
        assert!(meta.dtype != DType::Bool, "a bool literal stands for zeros");
        self.value(Data::Literal(SmallVec::from_slice(bytes)), meta)
    }

    /// A number that is about to meet a value of type `beside`.
    pub fn number(&self, number: Literal, beside: DType) -> Expr<'_> {
        let scalar = |bytes: &[u8], dtype| self.literal(bytes, Meta::new(&[], dtype));
        let mut expr = match (number, beside) {
            (_, DType::F64) => scalar(&number.float().to_ne_bytes(), DType::F64),
            (Literal::Int(n), _) if !beside.is_float() => scalar(&n.to_ne_bytes(), DType::I64),
            // `f32::MIN` would round to an infinity when the result is stored.
            (_, DType::Bf16) if (number.float() as f32).is_finite() => {
                let near = number.stored_as(DType::Bf16).float() as f32;
                scalar(&near.to_ne_bytes(), DType::F32)
            }
            _ => scalar(&(number.float() as f32).to_ne_bytes(), DType::F32),
        };
        expr.node.weak = true;
        expr
    }

    /// Queues a kernel that has no gradient.
    pub fn launch(
        &self,
        kernel: Kernel,
        inputs: &[Expr],
        outputs: &[Meta],
    ) -> SmallVec<[Expr<'_>; 2]> {
        self.queue(Primitive::Kernel(kernel), inputs, outputs)
    }

    /// Queues work that has no gradient.
    pub fn queue(
        &self,
        primitive: Primitive,
        inputs: &[Expr],
        outputs: &[Meta],
    ) -> SmallVec<[Expr<'_>; 2]> {
        let values = self.queue_exprs(primitive, inputs, outputs);
        let result = |(value, meta): (&ValueId, &Meta)| self.expr(Node::plain(*value, *meta));
        let mut results = SmallVec::new();
        fill(&mut results, values.iter().zip(outputs).map(result));
        results
    }

    /// As [`Recorder::launch`], for so many operands that the lists are best not copied. Of the
    /// outputs only the metas count.
    pub fn launch_lists(
        &self,
        kernel: Kernel,
        inputs: Vec<ValueRef>,
        outputs: Vec<ValueRef>,
    ) -> Values {
        self.push(kernel.into(), outputs.len(), || {
            (inputs.into(), outputs.into())
        })
    }

    fn queue_exprs(&self, primitive: Primitive, inputs: &[Expr], outputs: &[Meta]) -> Values {
        self.push(primitive, outputs.len(), || {
            let operand = |input: &Expr| input.node.operand();
            let inputs = match inputs {
                [a] => SmallVec::from_buf_and_len([operand(a); 2], 1),
                [a, b] => SmallVec::from_buf([operand(a), operand(b)]),
                _ => SmallVec::from_vec(inputs.iter().map(operand).collect()),
            };
            (inputs, mapped(outputs, |&meta| ValueRef { value: 0, meta }))
        })
    }

    #[inline(always)]
    fn push(
        &self,
        primitive: Primitive,
        outputs: usize,
        operands: impl FnOnce() -> Operands,
    ) -> Values {
        let mut values = Values::with_capacity(outputs);
        let temporaries = &mut *self.temporaries.borrow_mut();
        let work = || {
            let (inputs, outputs) = operands();
            Work {
                primitive,
                inputs,
                outputs,
                phase: self.phase.get(),
                site: self.site.get(),
            }
        };
        self.graph.borrow_mut().push(work, |value| {
            temporaries.push((value, None));
            values.push(value);
        });
        values
    }

    /// Queues an op, and gives its first output with history.
    pub(super) fn record(
        &self,
        primitive: Primitive,
        inputs: &[Expr],
        outputs: &[Meta],
        rule: Rule,
    ) -> Expr<'_> {
        let detail = (inputs.iter().any(Expr::is_tracked)).then(|| primitive.clone());
        let values = self.queue_exprs(primitive, inputs, outputs);
        let output = |i: usize| Node::plain(values[i], outputs[i]);
        let tape = detail.and_then(|detail| {
            self.history(
                outputs.len(),
                output,
                inputs,
                rule,
                Detail::Primitive(detail),
            )
        });
        self.expr(Node { tape, ..output(0) })
    }

    /// Gives the first of `outputs` the history of an op on `inputs`, if any of them has one.
    pub(super) fn derive(
        &self,
        outputs: &[Expr],
        inputs: &[Expr],
        rule: Rule,
        detail: Detail,
    ) -> Expr<'_> {
        let output = |i: usize| outputs[i].node;
        let tape = self.history(outputs.len(), output, inputs, rule, detail);
        self.expr(Node { tape, ..output(0) })
    }

    #[inline(always)]
    fn history(
        &self,
        outputs: usize,
        output: impl Fn(usize) -> Node,
        inputs: &[Expr],
        rule: Rule,
        detail: Detail,
    ) -> Option<TapeId> {
        let tracked = inputs
            .iter()
            .enumerate()
            .filter(|(_, input)| input.is_tracked());
        let needs = tracked
            .map(|(i, _)| rule.needs[i.min(rule.needs.len() - 1)])
            .reduce(|a, b| a | b)
            .filter(|_| output(0).meta.dtype.is_float())?;
        let link = |node: &Node, tape, needed: bool| Link {
            meta: node.meta,
            tape,
            saved: needed.then_some(node.value),
            weak: node.weak,
        };
        let saved_outputs = if needs >= tape::output(0) { outputs } else { 0 };
        let links = (0..inputs.len() + saved_outputs).map(|i| match inputs.get(i) {
            Some(Expr { node, .. }) => {
                let needed = i < tape::MAX_SAVED_INPUTS && needs & tape::input(i) != 0;
                link(node, node.tape, needed)
            }
            None => {
                let i = i - inputs.len();
                link(&output(i), None, needs & tape::output(i) != 0)
            }
        });
        Some(self.enter(&output(0), Origin::Op(rule, detail), links, inputs.len()))
    }

    /// A new entry in history for `node`, which is held with it until the temporaries are released.
    #[inline(always)]
    pub(super) fn enter(
        &self,
        node: &Node,
        origin: Origin,
        links: impl ExactSizeIterator<Item = Link> + Clone,
        inputs: usize,
    ) -> TapeId {
        let (graph, site) = (&mut self.graph.borrow_mut(), self.site.get());
        let id = (self.tape.borrow_mut()).add(graph, origin, links, inputs, node.meta.dtype, site);
        graph.retain(node.value, Claim::Hold);
        self.temporaries.borrow_mut().push((node.value, Some(id)));
        id
    }
}

impl<'r> Expr<'r> {
    pub fn meta(&self) -> Meta {
        self.node.meta
    }

    pub fn shape(&self) -> Shape {
        self.node.meta.shape
    }

    pub fn dtype(&self) -> DType {
        self.node.meta.dtype
    }

    pub fn numel(&self) -> usize {
        self.node.meta.shape.numel()
    }

    pub fn is_tracked(&self) -> bool {
        self.node.tape.is_some()
    }

    /// The same value with no history.
    pub fn untracked(mut self) -> Self {
        self.node.tape = None;
        self
    }

    /// The same value, as the start of a history.
    pub fn leaf(mut self, leaf: Leaf) -> Self {
        let origin = Origin::Leaf(leaf);
        self.node.tape = Some(self.recorder.enter(&self.node, origin, iter::empty(), 0));
        self
    }

    /// A number of a type that suits this value.
    pub fn number(self, number: f64) -> Self {
        self.recorder.number(Literal::Float(number), self.dtype())
    }

    pub fn integer(self, number: i64) -> Self {
        self.recorder.number(Literal::Int(number), self.dtype())
    }

    #[inline]
    pub(super) fn record(
        self,
        primitive: impl Into<Primitive>,
        inputs: &[Expr],
        outputs: &[Meta],
        rule: Rule,
    ) -> Self {
        self.recorder
            .record(primitive.into(), inputs, outputs, rule)
    }
}
