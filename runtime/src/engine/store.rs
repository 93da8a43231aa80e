//! State that outlasts steps and changes: parameters, buffers, moments and running sums.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use parking_lot::Mutex;

use super::{Core, edit::LastEdit};
use crate::{
    device::{self, DryRun},
    error::{Result, Site},
    memory::{Block, Label, MemoryKind, Place, Storage},
    shape::Meta,
};

pub(crate) struct Store {
    pub id: u64,
    pub meta: Meta,
    pub label: Arc<Label>,
    /// A frozen parameter gets no history.
    pub frozen: AtomicBool,
    /// Every change but a replicated update is noted here, for the other ranks.
    pub edit: LastEdit,
    cell: SharedCell,
    /// Made inside `plan`, so it needs no copy there.
    made_in_dry_run: bool,
}

// Its cell is never locked while user code runs, so no panic there leaves it half changed.
impl std::panic::RefUnwindSafe for Store {}

pub(super) type SharedCell = Arc<Mutex<Cell>>;

pub(super) struct Cell {
    /// `None` stands for zeros, which take no memory until they are first changed.
    pub content: Option<Result<Storage>>,
    /// The content as bf16.
    pub mirror: Option<Storage>,
    pub version: u64,
    /// The step that has a change pending, or is making it in place. Nothing else may take the
    /// content before that step's work has run.
    pub writer: Weak<Core>,
    label: Arc<Label>,
}

impl Cell {
    pub fn storage(&self) -> Option<&Storage> {
        self.content.as_ref()?.as_ref().ok()
    }

    fn unshared(&mut self) -> Option<&mut Block> {
        Arc::get_mut(self.content.as_mut()?.as_mut().ok()?)
    }

    fn relabel(&self, old: Option<&Storage>, new: Option<&Storage>) {
        if old.map(Arc::as_ptr) != new.map(Arc::as_ptr) {
            old.into_iter().for_each(|old| old.unlabel(&self.label));
            new.into_iter().for_each(|new| new.label(&self.label));
        }
    }

    pub fn replace(&mut self, content: Option<Result<Storage>>, mirror: Option<Storage>) {
        self.relabel(
            self.storage(),
            content.as_ref().and_then(|content| content.as_ref().ok()),
        );
        self.content = content;
        self.version += 1;
        self.set_mirror(mirror);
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

fn new_cell(
    label: &Arc<Label>,
    content: Option<Result<Storage>>,
    mirror: Option<Storage>,
) -> SharedCell {
    let mut cell = Cell {
        content: None,
        mirror: None,
        version: 0,
        writer: Weak::new(),
        label: label.clone(),
    };
    cell.replace(content, mirror);
    Arc::new(Mutex::new(cell))
}

impl Store {
    pub fn new(
        kind: MemoryKind,
        meta: Meta,
        content: Option<Result<Storage>>,
        site: Site,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let label = Arc::new(Label {
            kind,
            site,
            name: Mutex::new(None),
        });
        Arc::new(Store {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            meta,
            frozen: AtomicBool::new(false),
            edit: LastEdit::default(),
            cell: new_cell(&label, content, None),
            label,
            made_in_dry_run: DryRun::current().is_some(),
        })
    }

    /// Of the names by which modules reach it, the longest says the most.
    pub fn offer_name(&self, name: &str) {
        let mut own = self.label.name.lock();
        if own.as_ref().map_or(0, String::len) < name.len() {
            *own = Some(name.to_owned());
        }
    }

    /// Its name if it has one, and the line that made it.
    pub fn describe(&self) -> String {
        let name = self
            .label
            .name
            .lock()
            .as_ref()
            .map_or("the one".to_owned(), |name| format!("`{name}`"));
        format!("{name} made at {}", self.label.site)
    }

    /// The cell that this thread reads and writes: inside `plan`, a copy.
    pub(super) fn cell(&self) -> SharedCell {
        let Some(dry_run) = DryRun::current().filter(|_| !self.made_in_dry_run) else {
            return self.cell.clone();
        };
        let mut copies = dry_run.copies.lock();
        let dry_copy = copies.entry(self.id).or_insert_with(|| {
            let real = self.cell.lock();
            let content = real.content.as_ref().map(|content| match content {
                Ok(storage) => Ok(dry_run.stand_in(storage)),
                Err(error) => Err(error.clone()),
            });
            let mirror = real.mirror.as_ref().map(|mirror| dry_run.stand_in(mirror));
            let copy = new_cell(&self.label, content, mirror);
            copy.lock().version = real.version;
            copy
        });
        dry_copy.clone().downcast().expect("copies are cells")
    }

    /// Acts on the cell once no change to it is pending. No engine may be locked.
    fn settled<T>(&self, action: impl FnOnce(&mut Cell) -> T) -> T {
        let cell = self.cell();
        loop {
            let mut guard = cell.lock();
            let Some(writer) = guard.writer.upgrade() else {
                return action(&mut guard);
            };
            drop(guard);
            writer.run_pending();
        }
    }

    /// The present content, which no later update changes. `None` stands for zeros.
    pub fn content(&self) -> Option<Result<Storage>> {
        self.settled(|cell| cell.content.clone())
    }

    /// As [`Store::content`], but gives the failure that has just cancelled a pending change, if any.
    pub fn checked_content(&self) -> Result<Option<Storage>> {
        let writer = self.cell().lock().writer.upgrade();
        writer.map_or(Ok(()), |writer| writer.flush())?;
        self.content().transpose()
    }

    /// How many changes have been made, and whether another is pending. This runs nothing.
    pub fn progress(&self) -> (u64, bool) {
        let cell = self.cell();
        let cell = cell.lock();
        (cell.version, cell.writer.strong_count() > 0)
    }

    pub fn place(&self) -> Place {
        self.cell()
            .lock()
            .storage()
            .map_or(Place::Cpu, |storage| storage.pool.place)
    }

    pub fn set(&self, content: Option<Storage>) {
        self.settled(|cell| cell.replace(content.map(Ok), None));
        self.edit.note(None);
    }

    /// Whether the content is on `place`, and nothing else holds it.
    pub fn can_overwrite(&self, place: Place) -> bool {
        self.settled(|cell| {
            cell.unshared()
                .is_some_and(|block| block.pool.place == place)
        })
    }

    /// Changes the content where it lies, unless something else holds it.
    pub fn overwrite<T>(&self, write: impl FnOnce(&mut Block) -> T) -> Option<T> {
        self.settled(|cell| {
            let outcome = write(cell.unshared()?);
            self.edit.note(None);
            cell.version += 1;
            cell.set_mirror(None);
            Some(outcome)
        })
    }

    /// A copy of the content on `place`, unless it is there already.
    pub fn copy_on(&self, place: Place) -> Result<Option<Storage>> {
        let elsewhere = self
            .content()
            .transpose()?
            .filter(|storage| storage.pool.place != place);
        elsewhere
            .map(|storage| device::moved(&storage, place, self.label.site))
            .transpose()
    }
}
