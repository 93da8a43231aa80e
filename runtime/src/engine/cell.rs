//! A store's present content, and who last changed it.

use std::{
    sync::{Arc, Weak},
    thread::ThreadId,
};

use smallvec::SmallVec;

use super::{Birth, Core, Form, turns::Shared, writer::Writer};
use crate::{
    device::DryRun,
    error::Result,
    memory::{Awaited, Block, Label, Storage},
    shape::Shape,
};

pub(super) type SharedCell = Arc<Shared<Cell>>;

pub(super) struct Cell {
    /// `None` stands for zeros, which take no memory until they are first changed, or else for a
    /// `birth` that is yet to come.
    pub content: Option<Result<Storage>>,
    pub birth: Option<Birth>,
    awaited: Option<Awaited>,
    pub form: Form,
    /// The content as bf16.
    pub mirror: Option<Storage>,
    pub version: u64,
    /// The thread that made this version.
    pub author: Option<ThreadId>,
    /// The steps that have a change pending, at most one on each thread.
    pub writers: SmallVec<[Writer; 1]>,
    label: Arc<Label>,
}

/// All that a cell says of its value, at one moment.
#[derive(Clone)]
pub(crate) struct Held {
    pub form: Form,
    pub content: Option<Result<Storage>>,
    pub birth: Option<Birth>,
}

/// A store's name if it has one, and the line that made it.
pub(super) fn describe(label: &Label) -> String {
    let name = label.name.lock();
    let name = name
        .as_ref()
        .map_or("the unnamed one".to_owned(), |name| format!("`{name}`"));
    format!("{name} made at {}", label.site)
}

impl Cell {
    pub(super) fn held(&self) -> Held {
        Held {
            form: self.form,
            content: self.content.clone(),
            birth: self.birth.clone(),
        }
    }

    /// Has the CPU's figures count it, if it is yet to be made outside any plan.
    pub(super) fn count_birth(&mut self, shape: Shape) {
        self.awaited = (self.birth.is_some() && DryRun::current().is_none())
            .then(|| Awaited::new(self.form.stored(shape).bytes()));
    }

    pub fn describe(&self) -> String {
        describe(&self.label)
    }

    #[inline]
    pub fn storage(&self) -> Option<&Storage> {
        self.content.as_ref()?.as_ref().ok()
    }

    pub(super) fn unshared(&mut self) -> Option<&mut Block> {
        Arc::get_mut(self.content.as_mut()?.as_mut().ok()?)
    }

    fn relabel(&self, old: Option<&Storage>, new: Option<&Storage>) {
        if old.map(Arc::as_ptr) != new.map(Arc::as_ptr) {
            old.into_iter().for_each(|old| old.unlabel(&self.label));
            new.into_iter().for_each(|new| new.label(&self.label));
        }
    }

    pub fn writer(&self, thread: ThreadId) -> Option<Arc<Core>> {
        self.writers
            .iter()
            .find(|writer| writer.thread == thread)?
            .step
            .upgrade()
    }

    /// A step that has an update of it pending.
    pub fn updater(&self) -> Option<Arc<Core>> {
        self.writers
            .iter()
            .find(|writer| writer.is_update)?
            .step
            .upgrade()
    }

    #[inline]
    pub fn forget_writer(&mut self, step: &Weak<Core>) {
        let own = (self.writers.iter()).position(|writer| writer.step.ptr_eq(step));
        if let Some(position) = own {
            self.writers.swap_remove(position);
        }
    }

    pub fn replace(&mut self, content: Option<Result<Storage>>, mirror: Option<Storage>) {
        self.relabel(
            self.storage(),
            content.as_ref().and_then(|content| content.as_ref().ok()),
        );
        (self.content, self.birth, self.awaited) = (content, None, None);
        self.version += 1;
        self.set_mirror(mirror);
    }

    /// As [`Cell::replace`], which is little work if an update has been made in place.
    #[inline]
    pub fn publish(&mut self, content: &Storage, mirror: Option<&Storage>) {
        let is_in_place = self.storage().is_some_and(|own| Arc::ptr_eq(own, content))
            && self.mirror.as_ref().map(Arc::as_ptr) == mirror.map(Arc::as_ptr);
        match is_in_place {
            true => self.version += 1,
            false => self.replace(Some(Ok(content.clone())), mirror.cloned()),
        }
    }

    pub fn set_mirror(&mut self, mirror: Option<Storage>) {
        self.relabel(self.mirror.as_ref(), mirror.as_ref());
        self.mirror = mirror;
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.replace(None, None);
    }
}

pub(super) fn new_cell(
    label: &Arc<Label>,
    Held {
        form,
        content,
        birth,
    }: Held,
    mirror: Option<Storage>,
) -> SharedCell {
    let mut cell = Cell {
        content: None,
        birth: None,
        awaited: None,
        form,
        mirror: None,
        version: 0,
        author: None,
        writers: SmallVec::new(),
        label: label.clone(),
    };
    cell.replace(content, mirror);
    cell.birth = birth;
    Arc::new(Shared::new(cell))
}
