//! A folder of images, with a folder inside it for each label.

use std::{
    fs,
    path::{Path, PathBuf},
};

use image::{ImageFormat, ImageReader};
use stepscope::prelude::*;

use crate::{
    data::Dataset,
    files::{bad_data, unreadable, warn},
};

/// Links may lead in a circle.
const MAX_DEPTH: usize = 16;

/// An image's file, and the number of its label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelledImage {
    /// It is read when its batch is made.
    pub path: PathBuf,
    /// A position in [`ImageFolder::labels`].
    pub label: i64,
}

/// The images under `folder/LABEL/`, at any depth. Hidden files, and those that systems leave in folders,
/// are passed over; any other that is no image gets a warning.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageFolder {
    /// The inner folders' names, sorted.
    pub labels: Vec<String>,
    /// Sorted by label, so [shuffle](Dataset::shuffled) them before a split.
    pub images: Dataset<LabelledImage>,
}

fn listing(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|cause| unreadable(folder, cause))?;
    let is_litter = |name: &str| {
        name.starts_with('.') || ["__macosx", "thumbs.db", "desktop.ini"].contains(&name)
    };
    paths.retain(|path| !is_litter(&crate::files::file_name(path).to_lowercase()));
    paths.sort();
    Ok(paths)
}

fn gather(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(bad_data(
            folder,
            format_args!("it lies more than {MAX_DEPTH} folders deep"),
        ));
    }
    for path in listing(folder)? {
        match path.is_dir() {
            true => gather(&path, depth + 1, files)?,
            false => files.push(path),
        }
    }
    Ok(())
}

fn is_image(path: &Path) -> bool {
    let is_sniffed = || {
        ImageReader::open(path)
            .and_then(ImageReader::with_guessed_format)
            .is_ok_and(|reader| reader.format().is_some())
    };
    ImageFormat::from_path(path).is_ok() || path.is_file() && is_sniffed()
}

impl ImageFolder {
    /// Lists the files, and decodes none.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let (inner, mut skipped): (Vec<_>, Vec<_>) =
            listing(folder)?.into_iter().partition(|path| path.is_dir());
        skipped.retain(|path| is_image(path));
        let mut images = Vec::new();
        for (own, label) in inner.iter().zip(0..) {
            let mut files = Vec::new();
            gather(own, 1, &mut files)?;
            let (files, others): (Vec<_>, Vec<_>) =
                files.into_iter().partition(|path| is_image(path));
            if files.is_empty() {
                return Err(bad_data(
                    own,
                    "it has no JPEG, PNG, WebP, GIF, BMP or TIFF image, so its label cannot be learned",
                ));
            }
            skipped.extend(others);
            images.extend(files.into_iter().map(|path| LabelledImage { path, label }));
        }
        let labels = Vec::from_iter(inner.iter().map(|path| crate::files::file_name(path)));
        let is_split = |name: &String| {
            ["train", "test", "val", "valid", "validation"].contains(&&*name.to_lowercase())
        };
        if labels.len() < 2 || labels.iter().all(is_split) {
            return Err(bad_data(
                folder,
                format_args!(
                    "it should hold a folder for each of two labels or more, and has {labels:?}"
                ),
            ));
        }
        if let Some(first) = skipped.first() {
            warn(format_args!(
                "{} files are left out, as they are no images or have no label. The first is {first:?}",
                skipped.len()
            ));
        }
        Ok(ImageFolder {
            labels,
            images: Dataset::new(images.len(), move |number| Ok(images[number].clone())),
        })
    }
}
