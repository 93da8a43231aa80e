//! Compiled kernels on disk. Whatever goes wrong here costs a compilation and nothing else.

use std::{
    env, fs,
    hash::{DefaultHasher, Hasher},
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use super::library::entries;

const MAGIC: &[u8] = b"stepscope kernels 1\n";
const PREFIX: &str = "kernel-";
const MAX_FILES: usize = 8192;

/// One module. It is filed under each of its kernels, so any later set of kernels can find it.
#[derive(Debug, PartialEq)]
pub(super) struct Compiled {
    /// All that its kernels share: the compiler, its options and the source.
    pub common: String,
    /// Each kernel's own text, and its symbol.
    pub kernels: Vec<(String, String)>,
    pub cubin: Vec<u8>,
}

impl Compiled {
    pub fn symbol(&self, common: &str, kernel: &str) -> Option<&str> {
        let (_, symbol) = self.kernels.iter().find(|(text, _)| text == kernel)?;
        (self.common == common).then_some(symbol)
    }

    fn encode(&self) -> Vec<u8> {
        let texts = self.kernels.iter().flat_map(|(a, b)| [a, b]);
        let fields = [&self.cubin, self.common.as_bytes()].into_iter();
        let mut bytes = MAGIC.to_vec();
        for field in fields.chain(texts.map(String::as_bytes)) {
            bytes.extend((field.len() as u64).to_le_bytes());
            bytes.extend(field);
        }
        bytes.extend(hash(&[&bytes]).to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Compiled> {
        let (body, checksum) = bytes.split_last_chunk()?;
        let mut rest = body.strip_prefix(MAGIC)?;
        if hash(&[body]) != u64::from_le_bytes(*checksum) {
            return None;
        }
        let mut field = || {
            let (length, after) = rest.split_first_chunk()?;
            let (field, after) = after.split_at_checked(u64::from_le_bytes(*length) as usize)?;
            rest = after;
            Some(field.to_vec())
        };
        let cubin = field()?;
        let mut text = || String::from_utf8(field()?).ok();
        Some(Compiled {
            common: text()?,
            kernels: std::iter::from_fn(|| Some((text()?, text()?))).collect(),
            cubin,
        })
    }
}

fn hash(parts: &[&[u8]]) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.iter().for_each(|part| hasher.write(part));
    hasher.finish()
}

pub(super) struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// In `STEPSCOPE_CACHE_DIR`, or else in the user's cache folder.
    pub fn new() -> Self {
        let set = |name| {
            env::var_os(name)
                .filter(|v| !v.is_empty())
                .map(PathBuf::from)
        };
        let absolute = |name| set(name).filter(|path| path.is_absolute());
        let usual = || {
            let caches = absolute("XDG_CACHE_HOME").or_else(|| absolute("LOCALAPPDATA"));
            let caches = caches.or_else(|| Some(absolute("HOME")?.join(".cache")));
            Some(caches?.join("stepscope"))
        };
        let folder = set("STEPSCOPE_CACHE_DIR").or_else(usual);
        DiskCache {
            folder: folder.map(|folder| folder.join("kernels-v1")),
        }
    }

    pub fn load(&self, common: &str, kernel: &str) -> Option<Compiled> {
        let bytes = fs::read(file(self.folder.as_ref()?, common, kernel)).ok()?;
        Compiled::decode(&bytes).filter(|module| module.symbol(common, kernel).is_some())
    }

    pub fn store(&self, modules: &[Compiled]) {
        let Some(folder) = &self.folder else { return };
        if let Err(error) = modules.iter().try_for_each(|module| write(folder, module)) {
            log::warn!("kernels are not cached in {}: {error}", folder.display());
        }
        prune(folder, MAX_FILES);
    }
}

fn file(folder: &Path, common: &str, kernel: &str) -> PathBuf {
    let hash = hash(&[common.as_bytes(), kernel.as_bytes()]);
    folder.join(format!("{PREFIX}{hash:016x}"))
}

fn write(folder: &Path, module: &Compiled) -> io::Result<()> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    fs::create_dir_all(folder)?;
    let bytes = module.encode();
    let mut first: Option<PathBuf> = None;
    for (kernel, _) in &module.kernels {
        let (process, number) = (std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed));
        let draft = folder.join(format!("{PREFIX}draft-{process}-{number}"));
        let path = file(folder, &module.common, kernel);
        let written = match &first {
            Some(first) if fs::hard_link(first, &draft).is_ok() => Ok(()),
            _ => fs::write(&draft, &bytes),
        };
        let written = written.and_then(|()| fs::rename(&draft, &path));
        // It is still there after a failure, or if both names were already one file.
        let _ = fs::remove_file(&draft);
        written?;
        first.get_or_insert(path);
    }
    Ok(())
}

/// Past `limit` files, keeps the newer half of that many.
fn prune(folder: &Path, limit: usize) {
    let mut files = entries(folder, PREFIX);
    if files.len() > limit {
        files.sort_by_cached_key(|file| fs::metadata(file).and_then(|m| m.modified()).ok());
        for file in &files[..files.len() - limit / 2] {
            let _ = fs::remove_file(file);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module() -> Compiled {
        Compiled {
            common: "source".into(),
            kernels: ["a", "b", "c"].map(|k| (k.into(), format!("_Z{k}"))).into(),
            cubin: (0..=255).collect(),
        }
    }

    fn in_folder(name: &str, test: impl FnOnce(&DiskCache, &Path)) {
        let folder = env::temp_dir().join(format!("stepscope-{name}-{}", std::process::id()));
        let cache = DiskCache {
            folder: Some(folder.clone()),
        };
        test(&cache, &folder);
        let _ = fs::remove_dir_all(&folder).or_else(|_| fs::remove_file(&folder));
    }

    #[test]
    fn a_module_is_found_by_each_of_its_kernels_and_by_nothing_else() {
        in_folder("found", |cache, folder| {
            cache.store(&[module()]);
            for kernel in ["a", "b", "c"] {
                assert_eq!(cache.load("source", kernel), Some(module()));
            }
            assert_eq!(cache.load("source", "d"), None);
            fs::copy(file(folder, "source", "a"), file(folder, "edited", "a")).unwrap();
            assert_eq!(cache.load("edited", "a"), None);
            prune(folder, 2);
            assert_eq!(entries(folder, "").len(), 1);
        });
    }

    #[test]
    fn any_damage_is_a_miss() {
        let bytes = module().encode();
        for position in 0..bytes.len() {
            assert_eq!(Compiled::decode(&bytes[..position]), None);
            let mut flipped = bytes.clone();
            flipped[position] ^= 1;
            assert_eq!(Compiled::decode(&flipped), None);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_a_miss() {
        in_folder("blocked", |cache, folder| {
            fs::write(folder, "a file").unwrap();
            cache.store(&[module()]);
            assert_eq!(cache.load("source", "a"), None);
        });
    }
}
