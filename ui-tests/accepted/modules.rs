//! Every shape of type that can derive `Module`.
use std::marker::PhantomData;
use std::sync::mpsc::Receiver;
use stepscope::nn::DeepCopy;
use stepscope::prelude::*;

#[derive(Module)]
pub struct Unit;

#[derive(Module)]
pub struct Tuple(pub Param, #[module(skip)] pub Vec<std::time::Duration>);

#[derive(Module)]
pub enum Never {}

#[derive(Module)]
pub enum Choice<M> {
    Identity,
    Scaled(Param, f32),
    Wrapped { r#type: Box<M> },
}

#[derive(Module)]
pub struct Stack<M, Tag, const N: usize = 2>
where
    M: Send,
{
    pub layers: [M; N],
    pub head: Option<Choice<M>>,
    #[module(skip)]
    pub tag: PhantomData<Tag>,
}

#[derive(Module)]
pub struct Tree<M> {
    pub node: M,
    pub children: Vec<Tree<M>>,
}

#[derive(Module)]
pub struct Borrowing<'a> {
    pub shared: &'a Tuple,
}

/// It cannot be copied, but is a module all the same.
#[derive(Module)]
pub struct Listening {
    pub visitor: Param,
    #[module(skip)]
    pub copier: Receiver<f32>,
}

pub fn all_are_modules<'a>(borrowing: Borrowing<'a>, listening: Listening) -> impl Module + 'a {
    fn can_copy<T: Module + DeepCopy>() {}
    can_copy::<Unit>();
    can_copy::<Never>();
    can_copy::<Stack<Tuple, Receiver<f32>>>();
    can_copy::<Tree<Param>>();
    (borrowing, listening)
}
