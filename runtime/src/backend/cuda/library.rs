//! Finding NVIDIA's shared libraries, and tables of their functions.

use std::{
    env::{self, consts::EXE_SUFFIX},
    ffi::OsString,
    fmt, fs, mem,
    path::{Path, PathBuf},
};

use libloading::Library;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    error::{Error, ErrorKind, Result},
    sorting::Sorting,
};

/// Declares a struct of C function pointers, and `resolve`, which names the first one missing.
macro_rules! function_table {
    ($(#[$meta:meta])* $vis:vis struct $table:ident {
        $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)*
    }) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        $vis struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn resolve(library: &libloading::Library) -> Result<Self, String> {
                Ok($table {$(
                    // SAFETY: the table declares the function as the library's header does, and
                    // a library stays loaded if its table is kept.
                    $name: unsafe {
                        std::mem::transmute::<unsafe extern "C" fn(), unsafe extern "C" fn($($argument),*) -> $result>(
                            $crate::backend::cuda::library::address(library, stringify!($name))?,
                        )
                    },
                )*})
            }
        }
    };
}
pub(super) use function_table;

pub(super) fn address(library: &Library, function: &str) -> Result<unsafe extern "C" fn(), String> {
    // SAFETY: it is given its true type before it is called.
    let found = unsafe { library.get(function) };
    found
        .map(|symbol| *symbol)
        .map_err(|_| format!("it is too old to have {function}"))
}

pub(super) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// One command gets both libraries that a GPU cannot do without.
pub(super) const REQUIRED_PACKAGES: &str = "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12";

/// The file that [`find`] last took for each wheel folder.
static TAKEN: Mutex<FxHashMap<String, PathBuf>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

pub(super) fn taken(wheel_folder: &str) -> Option<PathBuf> {
    TAKEN.lock().get(wheel_folder).cloned()
}

/// Major, minor and patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub [usize; 3]);

impl Version {
    /// From the number that cuBLASLt and cuDNN give.
    pub fn of(number: usize) -> Version {
        Version([number / 10_000, number / 100 % 100, number % 100])
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// A library to look for.
pub(super) struct Wanted<'a> {
    /// What people call it, with the oldest version that will do.
    pub title: &'a str,
    /// Its file names, best first.
    pub files: &'a [String],
    /// Its folder under `nvidia/` in a CUDA 12 wheel.
    pub wheel_folder: &'a str,
    /// The pip package that holds it.
    pub package: &'a str,
}

/// The file name of version `major` of a library.
pub(super) fn file_name(stem: &str, major: u32) -> String {
    match (cfg!(windows), stem) {
        (true, "nvrtc") => format!("nvrtc64_{major}0_0.dll"),
        (true, _) => format!("{stem}64_{major}.dll"),
        (false, _) => format!("lib{stem}.so.{major}"),
    }
}

/// Loads copies of a library until `accept` takes one. It is given the library and its path, which
/// is a bare name if the system's loader found it, and says why it refuses one. A refused one
/// is unloaded, or else the parts of the next would bind to it by its name.
pub(super) fn find<T>(
    wanted: &Wanted,
    mut accept: impl FnMut(&Library, &Path) -> Result<T, String>,
) -> Result<T> {
    let mut refused = String::new();
    for path in candidates(wanted, &|name| env::var_os(name)) {
        let outcome = match open(&path) {
            Ok(library) => accept(&library, &path).inspect(|_| mem::forget(library)),
            Err(_) if path.is_relative() => continue,
            Err(reason) => Err(reason),
        };
        match outcome {
            Ok(found) => {
                log::debug!("using {}", path.display());
                TAKEN.lock().insert(wanted.wheel_folder.into(), path);
                return Ok(found);
            }
            Err(reason) => refused += &format!("\n{} will not do: {reason}", path.display()),
        }
    }
    Err(unavailable(format!(
        "CUDA needs {} ({}), and none was found. Run `pip install {}`, \
         or set STEPSCOPE_CUDA_PATH to the absolute path of the folder that holds it.{refused}",
        wanted.title,
        wanted.files.join(" or "),
        wanted.package,
    )))
}

/// Loads a library for good: once in use, NVIDIA's do not survive unloading.
pub(super) fn load(path: &Path) -> Result<&'static Library, String> {
    Ok(Box::leak(Box::new(open(path)?)))
}

fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: the file is one of NVIDIA's, from a place that the user installed it in.
    unsafe { Library::new(path) }.map_err(|error| match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None => error.to_string(),
    })
}

/// Whether the system's loader could take `file` from under the current directory, as it does when
/// its path has an empty or relative entry.
pub(super) fn loader_would_stray(file: &str) -> bool {
    strays(file, &|name| env::var_os(name))
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

const LOADER_PATH: &str = if cfg!(windows) {
    "PATH"
} else {
    "LD_LIBRARY_PATH"
};

fn strays(file: &str, environment: Environment) -> bool {
    let path = environment(LOADER_PATH).filter(|path| !path.is_empty());
    let mut folders = path.iter().flat_map(env::split_paths);
    folders.any(|folder| folder.is_relative() && folder.join(file).exists())
        || cfg!(windows) && Path::new(file).exists()
}

/// The files that exist, in the order to try them, with bare names where the loader has its turn.
fn candidates(wanted: &Wanted, environment: Environment) -> Vec<PathBuf> {
    let listed = |name: &str| -> Vec<PathBuf> {
        let value = environment(name);
        let folders = value.iter().flat_map(env::split_paths);
        folders.filter(|folder| folder.is_absolute()).collect()
    };
    let under = |roots: Vec<PathBuf>| -> Vec<PathBuf> {
        let folders = roots.iter().flat_map(|root| library_folders(root, wanted));
        let files = folders.flat_map(|folder| wanted.files.iter().map(move |f| folder.join(f)));
        files.filter(|file| file.is_file()).collect()
    };

    let mut found = under(listed("STEPSCOPE_CUDA_PATH"));
    for file in wanted.files {
        if strays(file, environment) {
            let files = listed(LOADER_PATH).into_iter().map(|path| path.join(file));
            found.extend(files.filter(|file| file.is_file()));
        } else {
            found.push(file.into());
        }
    }
    let mut roots = [listed("CUDA_HOME"), listed("CUDA_PATH")].concat();
    if cfg!(unix) {
        roots.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    }
    roots.extend(listed("CONDA_PREFIX"));
    roots.extend(listed("VIRTUAL_ENV"));
    roots.extend(python_prefixes(&listed("PATH")));
    roots.extend(listed("HOME").iter().map(|home| home.join(".local")));
    for file in under(roots) {
        if !found.contains(&file) {
            found.push(file);
        }
    }
    found
}

/// Where a toolkit, a conda environment or a Python installation at `root` keeps libraries.
fn library_folders(root: &Path, wanted: &Wanted) -> Vec<PathBuf> {
    let mut folders = vec![root.to_owned()];
    folders.extend(["lib64", "lib", "bin", "bin/x64", "Library/bin"].map(|sub| root.join(sub)));
    let mut sites = vec![root.to_owned(), root.join("Lib/site-packages")];
    for python in entries(&root.join("lib"), "python3") {
        sites.extend(["site-packages", "dist-packages"].map(|site| python.join(site)));
    }
    for site in sites {
        for wheel in ["cu13", wanted.wheel_folder] {
            let wheel = site.join("nvidia").join(wheel);
            folders.extend(["lib", "bin", "bin/x86_64"].map(|sub| wheel.join(sub)));
        }
        // Where PyTorch's wheels for Windows keep them.
        folders.push(site.join("torch/lib"));
    }
    folders
}

/// The installations that the first `python3` on the path belongs to, links to or stands in for.
fn python_prefixes(path: &[PathBuf]) -> Vec<PathBuf> {
    const MAX_LINKS: usize = 8;
    let name = format!("python{}{EXE_SUFFIX}", if cfg!(windows) { "" } else { "3" });
    let mut programs = path.iter().map(|folder| folder.join(&name));
    let first = programs.find(|program| program.is_file());
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let mut prefixes = Vec::new();
    for program in std::iter::successors(first, follow).take(MAX_LINKS) {
        let Some(folder) = program.parent() else {
            continue;
        };
        if cfg!(windows) {
            prefixes.push(folder.to_owned());
        }
        if let Some(prefix) = folder.parent() {
            // Debian's pip installs for /usr under /usr/local.
            prefixes.extend([prefix.to_owned(), prefix.join("local")]);
            if folder.ends_with("shims") {
                // pyenv's, then asdf's and mise's.
                for versions in ["versions", "installs/python"] {
                    prefixes.extend(entries(&prefix.join(versions), "").into_iter().rev());
                }
            }
        }
    }
    prefixes
}

/// What `folder` holds whose name starts with `prefix`, in order.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.order();
    paths
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn wanted(files: &[String]) -> Wanted<'_> {
        Wanted {
            title: "Example 12",
            files,
            wheel_folder: "example",
            package: "nvidia-example",
        }
    }

    #[test]
    fn looks_in_each_kind_of_installation_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let files = [file_name("example", 12)];
        let create = |folder: &str, file: &str| {
            fs::create_dir_all(root.join(folder)).unwrap();
            fs::write(root.join(folder).join(file), "").unwrap();
            root.join(folder).join(file)
        };
        let expected = [
            create("chosen", &files[0]),
            PathBuf::from(&files[0]),
            create("toolkit/lib64", &files[0]),
            create("conda/lib", &files[0]),
            create(
                "venv/lib/python3.12/site-packages/nvidia/example/lib",
                &files[0],
            ),
            create(
                "python/lib/python3.9/site-packages/nvidia/cu13/lib",
                &files[0],
            ),
        ];
        create("python/bin", "python3");
        let found = candidates(&wanted(&files), &|name| {
            let folder = match name {
                "STEPSCOPE_CUDA_PATH" => "chosen",
                "CUDA_HOME" => "toolkit",
                "CONDA_PREFIX" => "conda",
                "VIRTUAL_ENV" => "venv",
                "PATH" => "python/bin",
                _ => return None,
            };
            Some(root.join(folder).into())
        });
        assert_eq!(found, expected);
    }

    #[test]
    fn looks_behind_the_shims_of_a_version_manager() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let files = [file_name("example", 12)];
        for (manager, folder) in [
            (
                "pyenv",
                "versions/3.12.4/lib/python3.12/site-packages/nvidia/example/lib",
            ),
            (
                "mise",
                "installs/python/3.13.1/lib/python3.13/site-packages/nvidia/cu13/lib",
            ),
            ("asdf", "installs/python/3.13.1/Lib/site-packages/torch/lib"),
        ] {
            let [shims, folder] = ["shims", folder].map(|sub| root.join(manager).join(sub));
            for (folder, file) in [(&shims, "python3"), (&folder, &files[0])] {
                fs::create_dir_all(folder).unwrap();
                fs::write(folder.join(file), "").unwrap();
            }
            let path = |name: &str| (name == "PATH").then(|| shims.clone().into());
            let found = candidates(&wanted(&files), &path);
            assert!(found.contains(&folder.join(&files[0])), "{manager}");
        }
    }

    #[test]
    fn never_offers_a_file_in_the_current_directory() {
        let here = fs::read_dir(".").unwrap().flatten();
        let files: Vec<_> = here
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        assert!(!files.is_empty());
        for value in [".", ":", "/nowhere:"] {
            let found = candidates(&wanted(&files), &|_| Some(value.into()));
            assert!(found.iter().all(|path| path.is_absolute()), "{found:?}");
        }
    }

    #[test]
    fn a_missing_library_says_how_to_get_it() {
        let files = [file_name("stepscope-absent", 12)];
        let error = find(&wanted(&files), |_, _| Ok(())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        for part in [
            &files[0],
            "pip install nvidia-example",
            "STEPSCOPE_CUDA_PATH",
        ] {
            assert!(error.to_string().contains(part), "{error}");
        }
    }
}
