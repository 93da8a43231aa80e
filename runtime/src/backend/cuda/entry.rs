//! Naming a GPU function, and turning sets of them into machine code.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use smallvec::SmallVec;

use super::{
    cache::Compiled,
    codegen::{self, BiasCode, MapCode, c_type},
    nvrtc::Compiler,
};
use crate::{dtype::DType, error::Result, sorting::Sorting};

const PRELUDE: &str = include_str!("prelude.cuh");

/// CUDA C++ that is compiled after `prelude.cuh`. Its kernels should be templates, so that only
/// the ones asked for are compiled, and each must start with `await_previous_kernel()`.
pub(super) struct SourceFile {
    /// No two sources have the same.
    pub name: &'static str,
    pub text: &'static str,
}

/// A template's argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Choice {
    Type(DType),
    Number(usize),
    Flag(bool),
}

/// One instance of a kernel template, or one generated kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    source: &'static SourceFile,
    name: &'static str,
    choices: SmallVec<[Choice; 4]>,
    generated: Option<Generated>,
    /// Whether it starts with `await_previous_kernel()`, and so may be launched early.
    pub awaits: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Generated {
    Kernel(Arc<MapCode>),
    /// The definition of the template's last argument.
    Bias(Arc<str>),
}

/// `entry!(SOURCE, name<dtype, 64, true>)`, where each argument is a `DType`, `usize` or `bool`.
macro_rules! entry {
    ($source:expr, $name:ident<$($choice:tt),*>) => {
        $crate::backend::cuda::entry::Entry::new(&$source, stringify!($name), &[$($choice.into()),*])
    };
}
pub(super) use entry;

impl Entry {
    pub fn new(source: &'static SourceFile, name: &'static str, choices: &[Choice]) -> Self {
        Entry {
            source,
            name,
            choices: choices.into(),
            generated: None,
            awaits: true,
        }
    }

    /// A user's kernel.
    pub fn foreign(source: &'static SourceFile, name: &'static str) -> Self {
        Entry {
            awaits: false,
            ..Entry::new(source, name, &[])
        }
    }

    /// `source` holds what the program's code is made of, and no other kind of entry uses it.
    pub fn generated(source: &'static SourceFile, program: Arc<MapCode>) -> Self {
        Entry {
            generated: Some(Generated::Kernel(program)),
            ..Entry::new(source, codegen::KERNEL, &[])
        }
    }

    pub fn with_bias(self, bias: Option<&BiasCode>) -> Self {
        Entry {
            generated: bias.map(|bias| Generated::Bias(bias.definition.clone())),
            ..self
        }
    }

    fn options(&self, compiler: &Compiler) -> Vec<String> {
        let mut options = compiler.options().to_vec();
        // A program's results must not depend on which of its operations share a kernel.
        options.extend(self.generated.iter().map(|_| "--fmad=false".into()));
        options
    }

    /// All that decides the code of every kernel of this entry's source.
    pub fn common_text(&self, compiler: &Compiler) -> String {
        let SourceFile { name, text, .. } = self.source;
        let options = self.options(compiler);
        let version = compiler.version;
        format!("// NVRTC {version:?} {options:?}\n{PRELUDE}\n#line 1 \"{name}\"\n{text}\n")
    }

    /// What tells this entry from the others of its source.
    pub fn own_text(&self) -> String {
        match &self.generated {
            Some(Generated::Kernel(program)) => program.definition(),
            Some(Generated::Bias(definition)) => {
                format!("{definition}// {}\n", self.instance(None))
            }
            None => self.instance(None),
        }
    }

    fn instance(&self, last: Option<String>) -> String {
        let choices: Vec<_> = self
            .choices
            .iter()
            .map(Choice::to_string)
            .chain(last)
            .collect();
        match choices.is_empty() {
            true => self.name.into(),
            false => format!("{}<{}>", self.name, choices.join(", ")),
        }
    }
}

/// Compiles the entries on all cores, in as few modules as keeps them busy.
pub(super) fn compile(compiler: &Compiler, entries: &[&Entry]) -> Result<Vec<Compiled>> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut entries = entries.to_vec();
    let kind = |entry: &&Entry| (entry.source.name, entry.generated.is_some());
    entries.order_by(kind);
    let share = (entries.len() / cores).max(1);
    let by_source = entries.chunk_by(|a, b| kind(a) == kind(b));
    let batches: Vec<_> = by_source.flat_map(|same| same.chunks(share)).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        let batches = std::iter::from_fn(|| batches.get(next.fetch_add(1, Ordering::Relaxed)));
        let modules = batches.map(|batch| compile_module(compiler, batch));
        modules.collect::<Vec<_>>()
    };
    // Not rayon: a caller that waited on its pool could be handed work that needs this device.
    thread::scope(|scope| {
        let spawn = |_| {
            let builder = thread::Builder::new().stack_size(COMPILER_STACK);
            builder.spawn_scoped(scope, work).ok()
        };
        let workers: Vec<_> = (0..cores.min(batches.len())).filter_map(spawn).collect();
        let mut modules = Vec::new();
        for worker in workers {
            modules.extend(worker.join().expect("compiling does not panic"));
        }
        // Something is left only if no thread could be started.
        modules.into_iter().chain(work()).collect()
    })
}

const COMPILER_STACK: usize = 16 << 20;

fn compile_module(compiler: &Compiler, entries: &[&Entry]) -> Result<Compiled> {
    let common = entries[0].common_text(compiler);
    let texts: Vec<_> = entries.iter().map(|entry| entry.own_text()).collect();
    let (mut whole, mut names) = (common.clone(), texts.clone());
    for (i, entry) in entries.iter().enumerate() {
        let Some(generated) = &entry.generated else {
            continue;
        };
        whole += &format!("namespace program{i} {{\n{}}}\n", texts[i]);
        names[i] = match generated {
            Generated::Kernel(_) => format!("program{i}::{}", entry.name),
            Generated::Bias(_) => entry.instance(Some(format!("program{i}::{}", codegen::BIAS))),
        };
    }
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let binary = compiler.compile(&whole, &entries[0].options(compiler), &names)?;
    Ok(Compiled {
        common,
        kernels: texts.into_iter().zip(binary.symbols).collect(),
        cubin: binary.cubin,
    })
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Choice::Type(dtype) => f.write_str(c_type(*dtype)),
            Choice::Number(number) => number.fmt(f),
            Choice::Flag(flag) => flag.fmt(f),
        }
    }
}

impl From<DType> for Choice {
    fn from(dtype: DType) -> Self {
        Choice::Type(dtype)
    }
}

impl From<usize> for Choice {
    fn from(number: usize) -> Self {
        Choice::Number(number)
    }
}

impl From<bool> for Choice {
    fn from(flag: bool) -> Self {
        Choice::Flag(flag)
    }
}

impl PartialEq for SourceFile {
    fn eq(&self, other: &SourceFile) -> bool {
        self.name == other.name
    }
}

impl Eq for SourceFile {}

impl Hash for SourceFile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for SourceFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}

#[cfg(test)]
impl Entry {
    pub fn template(&self) -> (&'static str, &'static str) {
        (self.source.name, self.name)
    }

    /// Whether the kernel's first statement waits for the kernel ahead.
    pub fn awaits_previous_kernel(&self) -> bool {
        let text = self.own_text() + self.source.text;
        let declared = text.split_once(&format!(" {}(", self.name));
        let body = declared.and_then(|(_, rest)| rest.split_once('{'));
        body.is_some_and(|(_, body)| body.trim_start().starts_with("await_previous_kernel();"))
    }
}
