//! Who holds a device's memory.

use std::{cmp::Reverse, fmt, ops::Deref, panic::Location};

use rustc_hash::FxHashMap;

use super::{Bytes, MemoryKind, Pool};

/// One named parameter or piece of state, or all the live values that one line has made.
///
/// ```
/// use stepscope::prelude::*;
///
/// let kept = [(); 3].map(|()| Tensor::zeros([256]));
/// let holder = &Device::cpu().holders()[0];
/// assert_eq!((holder.count, holder.bytes), (3, 3072));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Their total size.
    pub bytes: usize,
    /// How many blocks of memory they are.
    pub count: usize,
    /// What they are for.
    pub kind: MemoryKind,
    /// The name in its module, if it has one.
    pub name: Option<String>,
    /// The line that made them: for a tensor from a step, its `detach`.
    pub location: &'static Location<'static>,
    /// The line that computed them, if that is another one.
    pub origin: Option<&'static Location<'static>>,
}

/// A list of [`Holder`]s, largest first. It prints as a table, cut to the rows that a precision
/// such as `{:.10}` asks for.
///
/// ```
/// use stepscope::prelude::*;
///
/// let kept = Tensor::zeros([1024]);
/// let holders = Device::cpu().holders();
/// assert_eq!(holders[0].bytes, 4096);
/// println!("{holders}");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Holders(Vec<Holder>);

impl Holders {
    pub(crate) fn of(pool: &Pool) -> Self {
        let mut groups = FxHashMap::default();
        for (_, holding) in pool.allocator().all_blocks() {
            let (bytes, count) = groups
                .entry((
                    holding.kind,
                    holding.name(),
                    holding.location(),
                    holding.origin(),
                ))
                .or_insert((0, 0));
            *bytes += holding.bytes;
            *count += 1;
        }
        let holder = |((kind, name, location, origin), (bytes, count))| Holder {
            bytes,
            count,
            kind,
            name,
            location,
            origin,
        };
        let mut holders = Vec::from_iter(groups.into_iter().map(holder));
        holders.sort_by_cached_key(|holder| {
            (
                Reverse(holder.bytes),
                holder.location,
                holder.origin,
                holder.name.clone(),
            )
        });
        Holders(holders)
    }
}

impl Deref for Holders {
    type Target = [Holder];

    fn deref(&self) -> &[Holder] {
        &self.0
    }
}

impl IntoIterator for Holders {
    type Item = Holder;
    type IntoIter = std::vec::IntoIter<Holder>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Holders {
    type Item = &'a Holder;
    type IntoIter = std::slice::Iter<'a, Holder>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:>11}  {:11}  ", Bytes(self.bytes), self.kind)?;
        match (&self.name, self.origin) {
            (Some(name), _) => write!(f, "{}, made at {}", name.escape_debug(), self.location),
            (_, Some(origin)) => write!(
                f,
                "{} kept at {}, made at {origin}",
                self.count, self.location
            ),
            _ => write!(f, "{} made at {}", self.count, self.location),
        }
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("nothing is allocated");
        }
        let (shown, rest) = self.split_at(f.precision().unwrap_or(usize::MAX).min(self.len()));
        let mut lines = Vec::from_iter(shown.iter().map(Holder::to_string));
        if !rest.is_empty() {
            let bytes = Bytes(rest.iter().map(|holder| holder.bytes).sum());
            lines.push(format!("{bytes:>11}  in {} more", rest.len()));
        }
        f.write_str(&lines.join("\n"))
    }
}
