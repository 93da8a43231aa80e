//! State that outlasts steps and changes: parameters, buffers, moments and running sums.

use std::{
    sync::{
        Arc, LazyLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
};

use parking_lot::Mutex;

use super::{
    Form, Skips,
    career::Career,
    cell::{Cell, Held, SharedCell, describe, new_cell},
    edit::LastEdit,
    turns::{Shared, Turns},
};
use crate::{
    device::{self, DryRun},
    dtype::DType,
    error::{Result, Site},
    memory::{Block, Label, MemoryKind, Place, Storage},
    shape::{Meta, Shape},
    sorting::Sorting,
};

/// Every change to a cell's content is made under one of its claims.
pub(super) static TURNS: LazyLock<Turns> = LazyLock::new(Turns::default);

pub(crate) struct Store {
    pub id: u64,
    pub shape: Shape,
    pub label: Arc<Label>,
    /// A frozen parameter gets no history.
    pub frozen: AtomicBool,
    /// Optimizers leave alone the rows of a sparse table that have no gradient.
    pub sparse: AtomicBool,
    /// A running average, whose small moves bf16 would round away.
    pub stays_wide: AtomicBool,
    /// That of an optimizer which trains it and skips gradients that are not finite.
    pub skips: Mutex<Weak<Skips>>,
    /// Every change but a replicated update is noted here, for the other ranks.
    pub edit: LastEdit,
    pub career: Career,
    cell: SharedCell,
    /// Made inside `plan`, so it needs no copy there.
    made_in_dry_run: bool,
}

// Its cell is never locked while user code runs, so no panic there leaves it half changed.
impl std::panic::RefUnwindSafe for Store {}

impl Store {
    pub fn new(
        kind: MemoryKind,
        meta: Meta,
        content: Option<Result<Storage>>,
        site: Site,
    ) -> Arc<Self> {
        let form = Form::plain(meta.dtype);
        Store::holding(
            kind,
            meta.shape,
            Held {
                form,
                content,
                birth: None,
            },
            site,
        )
    }

    pub fn holding(kind: MemoryKind, shape: Shape, held: Held, site: Site) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let label = Arc::new(Label {
            kind,
            site,
            name: Mutex::new(None),
        });
        let cell = new_cell(&label, held, None);
        cell.peek().count_birth(shape);
        Arc::new(Store {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            shape,
            frozen: AtomicBool::new(false),
            sparse: AtomicBool::new(false),
            stays_wide: AtomicBool::new(false),
            skips: Mutex::default(),
            career: Career::default(),
            edit: LastEdit::default(),
            cell,
            label,
            made_in_dry_run: DryRun::current().is_some(),
        })
    }

    pub fn form(&self) -> Form {
        self.cell_or(&self.dry_copy()).peek().form
    }

    /// As ops see it.
    pub fn meta(&self) -> Meta {
        Meta {
            shape: self.shape,
            dtype: self.dtype(),
        }
    }

    pub fn dtype(&self) -> DType {
        self.form().dtype
    }

    /// Whether this thread is inside `plan`, which must leave this store as it is.
    pub fn is_only_planned(&self) -> bool {
        DryRun::current().is_some() && !self.made_in_dry_run
    }

    pub fn is_unborn(&self) -> bool {
        self.cell().peek().birth.is_some()
    }

    /// Whether it is still the zeros that take no memory.
    pub fn is_blank(&self) -> bool {
        let held = self.held();
        held.content.is_none() && held.birth.is_none()
    }

    /// Makes its content on the CPU, if it has yet to be made. No engine may be locked.
    pub fn bear(&self) -> Result<()> {
        let cell = self.cell();
        let Held {
            form,
            birth: Some(birth),
            ..
        } = cell.peek().held()
        else {
            return Ok(());
        };
        let storage = (birth.make)(
            Form {
                dtype: birth.dtype,
                ..form
            },
            Place::Cpu,
        )?;
        let _claim = TURNS.claim(vec![&*cell]);
        let mut cell = cell.peek();
        if cell.form == form
            && (cell.birth.as_ref()).is_some_and(|own| Arc::ptr_eq(&own.make, &birth.make))
        {
            cell.replace(Some(Ok(storage)), None);
        }
        Ok(())
    }

    /// The same, with its siblings. Their failures wait for their own use.
    pub(super) fn bear_all(&self) -> Result<()> {
        let birth = self.cell().peek().birth.clone();
        self.bear()?;
        let siblings = birth.iter().flat_map(|birth| birth.siblings.iter());
        siblings
            .filter_map(Weak::upgrade)
            .for_each(|sibling| drop(sibling.bear()));
        Ok(())
    }

    /// Of the names by which modules reach it, the longest says the most.
    pub fn offer_name(&self, name: &str) {
        let mut own = self.label.name.lock();
        if own.as_ref().map_or(0, String::len) < name.len() {
            *own = Some(name.to_owned());
        }
    }

    pub fn describe(&self) -> String {
        describe(&self.label)
    }

    /// The cell that this thread reads and writes: inside `plan`, a copy.
    pub(super) fn cell(&self) -> SharedCell {
        self.dry_copy().unwrap_or_else(|| self.cell.clone())
    }

    /// The cell, unless there is a `copy` to use in its place.
    pub(super) fn cell_or<'a>(&'a self, copy: &'a Option<SharedCell>) -> &'a SharedCell {
        copy.as_ref().unwrap_or(&self.cell)
    }

    #[inline]
    pub(super) fn dry_copy(&self) -> Option<SharedCell> {
        let dry_run = DryRun::current().filter(|_| !self.made_in_dry_run)?;
        Some(self.copy_in(&dry_run))
    }

    fn copy_in(&self, dry_run: &DryRun) -> SharedCell {
        let mut copies = dry_run.copies.lock();
        let dry_copy = copies.entry(self.id).or_insert_with(|| {
            let real = TURNS.read(&self.cell);
            let content = real.content.as_ref().map(|content| match content {
                Ok(storage) => Ok(dry_run.stand_in(storage)),
                Err(error) => Err(error.clone()),
            });
            let mirror = real.mirror.as_ref().map(|mirror| dry_run.stand_in(mirror));
            let copy = new_cell(
                &self.label,
                Held {
                    content,
                    ..real.held()
                },
                mirror,
            );
            copy.peek().version = real.version;
            copy
        });
        dry_copy.clone().downcast().expect("copies are cells")
    }

    /// The cell, once this thread has no change to it pending. No engine may be locked.
    fn settled(&self) -> SharedCell {
        let cell = self.cell();
        let writer = cell.peek().writer(thread::current().id());
        if let Some(writer) = writer {
            writer.run_pending();
        }
        cell
    }

    /// The cells, once the updates that other threads have pending now have ended too.
    fn up_to_date(stores: &[&Store]) -> Vec<SharedCell> {
        let cells = Vec::from_iter(stores.iter().map(|store| store.settled()));
        let mut updaters = Vec::from_iter(cells.iter().filter_map(|cell| cell.peek().updater()));
        updaters.order_by(Arc::as_ptr);
        updaters.dedup_by_key(|updater| Arc::as_ptr(updater));
        updaters.iter().for_each(|updater| updater.await_update());
        cells
    }

    /// The present content, which no later update changes. `None` stands for zeros.
    pub fn content(&self) -> Option<Result<Storage>> {
        Store::contents(&[self]).remove(0).content
    }

    /// The same with its form, and with nothing made.
    pub fn held(&self) -> Held {
        let cell = Store::up_to_date(&[self]).remove(0);
        TURNS.read(&cell).held()
    }

    /// The contents of several stores at one moment.
    pub fn contents(stores: &[&Store]) -> Vec<Held> {
        let births = Vec::from_iter(stores.iter().map(|store| store.bear()));
        let cells = Store::up_to_date(stores);
        let cells = Vec::from_iter(cells.iter().map(|cell| &**cell));
        let mut all = TURNS.read_all(&cells, |cell| cell.held());
        for (held, birth) in all.iter_mut().zip(births) {
            held.content = birth.err().map(Err).or(held.content.take());
        }
        all
    }

    /// As [`Store::content`], but gives the failure that has just cancelled a pending change, if any.
    pub fn checked_content(&self) -> Result<Option<Storage>> {
        let writer = self.cell().peek().writer(thread::current().id());
        writer.map_or(Ok(()), |writer| writer.flush())?;
        self.content().transpose()
    }

    /// How many changes have been committed.
    pub fn version(&self) -> u64 {
        self.cell().peek().version
    }

    pub fn place(&self) -> Place {
        let cell = self.cell();
        let place = cell.peek().storage().map(|storage| storage.pool.place);
        place.unwrap_or(Place::Cpu)
    }

    /// Lets `change` replace these stores' contents, as one change to any reader. It must not read
    /// a store, or run a step.
    pub fn change_all<T>(stores: &[&Store], change: impl FnOnce(Vec<Claimed>) -> T) -> T {
        let cells = Store::up_to_date(stores);
        let _claim = TURNS.claim(cells.iter().map(|cell| &**cell).collect());
        change(Vec::from_iter(
            stores
                .iter()
                .zip(&cells)
                .map(|(store, cell)| Claimed { store, cell }),
        ))
    }

    pub fn set(&self, storage: Storage) {
        Store::change_all(&[self], |claimed| claimed[0].set(storage));
    }

    /// Whether the content is on `place`, and nothing else holds it.
    pub fn can_overwrite(&self, place: Place) -> bool {
        let cell = self.settled();
        let mut cell = TURNS.read(&cell);
        cell.unshared()
            .is_some_and(|block| block.pool.place == place)
    }

    /// A copy of the content on `place`, unless it is there already.
    pub fn copy_on(&self, place: Place) -> Result<Option<Storage>> {
        let Held {
            form,
            content,
            birth,
        } = self.held();
        if let Some(birth) = birth {
            return (birth.make)(
                Form {
                    dtype: birth.dtype,
                    ..form
                },
                place,
            )
            .map(Some);
        }
        let elsewhere = content
            .transpose()?
            .filter(|storage| storage.pool.place != place);
        elsewhere
            .map(|storage| device::moved_state(&storage, place, self.label.site))
            .transpose()
    }
}

/// A store that nothing else can read or change.
pub(crate) struct Claimed<'a> {
    store: &'a Store,
    cell: &'a Shared<Cell>,
}

impl Claimed<'_> {
    pub fn set(&self, storage: Storage) {
        self.cell.peek().replace(Some(Ok(storage)), None);
        self.sign();
    }

    pub fn set_held(
        &self,
        Held {
            form,
            content,
            birth,
        }: Held,
    ) {
        let mut cell = self.cell.peek();
        cell.replace(content, None);
        (cell.form, cell.birth) = (form, birth);
        cell.count_birth(self.store.shape);
        drop(cell);
        self.sign();
    }

    /// Changes the content where it lies, unless something else holds it.
    pub fn overwrite<T>(&self, write: impl FnOnce(&mut Block) -> T) -> Option<T> {
        let mut cell = self.cell.peek();
        let outcome = write(cell.unshared()?);
        cell.version += 1;
        cell.set_mirror(None);
        drop(cell);
        self.sign();
        Some(outcome)
    }

    fn sign(&self) {
        self.cell.peek().author = Some(thread::current().id());
        self.store.edit.note(None);
    }
}
