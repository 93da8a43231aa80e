//! A folder of shards is one save, whole, whatever happens to it.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use serde_json::Value;
use stepscope::prelude::*;

use crate::{
    common::{alone, values},
    support::*,
};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TENSORS: usize = 6;

/// Saves tensors that are all `value`, as `shards` shards, or with none as a single file.
fn save(folder: &Path, value: usize, shards: usize) -> Result<()> {
    let tensors = (0..TENSORS).map(|n| (format!("w{n}"), Tensor::full([4], value)));
    match shards {
        0 => State::from_iter(tensors).save(folder.join(SINGLE)),
        _ => State::from_iter(tensors).save_sharded(folder, 16 * TENSORS / shards),
    }
}

/// The value that all the tensors must share.
fn load(path: &Path) -> Result<usize> {
    let all = Vec::from_iter(State::load(path)?.iter().flat_map(|(_, one)| values(one)));
    assert_eq!(all, [all[0]; 4 * TENSORS]);
    Ok(all[0] as usize)
}

fn files_of(shards: usize) -> Vec<String> {
    let names = (1..=shards).map(|n| format!("model-{n:05}-of-{shards:05}.safetensors"));
    names
        .chain([if shards > 0 { INDEX } else { SINGLE }.into()])
        .collect()
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    for name in listing(from) {
        fs::copy(from.join(&name), to.join(&name))?;
    }
    Ok(())
}

#[test]
fn a_save_removes_what_it_replaces_and_nothing_else() -> Result<()> {
    let _alone = alone();
    let others = [
        "adapter.safetensors",
        "config.json",
        "model-00007-of-00009.safetensors",
        ".notes.partial",
    ];
    let drafts = [
        ".model.safetensors.partial",
        ".model.safetensors.index.json.partial",
        ".model-00002-of-00004.new1.safetensors.partial",
        ".model.lock",
    ];
    for first in [0, 2, 3] {
        let folder = folder();
        copy_files(&fixture("v1-shards"), folder.path())?;
        for name in others {
            fs::copy(fixture("v1.safetensors"), folder.path().join(name))?;
        }
        for (value, shards) in [first, 6, 6, 2, 0, 0, 1, 3].into_iter().enumerate() {
            for name in drafts {
                fs::write(folder.path().join(name), "half")?;
            }
            save(folder.path(), value, shards)?;
            let mut expected = [files_of(shards), others.map(String::from).into()].concat();
            expected.sort();
            assert_eq!(
                (listing(folder.path()), load(folder.path())?),
                (expected, value)
            );
        }
    }
    Ok(())
}

#[test]
fn the_next_save_removes_the_foreign_shards_that_a_killed_one_replaced() -> Result<()> {
    let (_alone, new) = (alone(), folder());
    save(new.path(), 1, 3)?;
    for shards in [0, 6] {
        // As a kill leaves the folder just after the index has switched.
        let folder = folder();
        copy_files(&fixture("v1-shards"), folder.path())?;
        fs::rename(
            folder.path().join(INDEX),
            folder.path().join(".model.replaced.json"),
        )?;
        copy_files(new.path(), folder.path())?;
        assert_eq!(load(folder.path())?, 1);
        save(folder.path(), 2, shards)?;
        assert_eq!(listing(folder.path()), files_of(shards));
    }
    Ok(())
}

#[test]
fn shards_that_are_still_in_use_stay() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    let (folder, kept) = (
        folder.path(),
        folder.path().join("best.safetensors.index.json"),
    );
    save(folder, 1, 2)?;
    fs::copy(folder.join(INDEX), &kept)?;
    for (value, shards) in [(2, 2), (3, 2), (4, 3), (5, 0)] {
        save(folder, value, shards)?;
        assert_eq!((load(folder)?, load(&kept)?), (value, 1));
        assert_eq!(listing(folder).len(), 3 + shards + 1);
    }
    // Under another name, a file replaces nothing.
    save(folder, 6, 3)?;
    State::load(&kept)?.save(folder.join("other.safetensors"))?;
    assert_eq!(load(folder)?, 6);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_save_over_links_leaves_their_folder_whole() -> Result<()> {
    let (_alone, base) = (alone(), folder());
    save(base.path(), 1, 2)?;
    for shards in [0, 2] {
        let tuned = folder();
        for name in files_of(2) {
            std::os::unix::fs::symlink(base.path().join(&name), tuned.path().join(&name))?;
        }
        save(tuned.path(), 2, shards)?;
        assert_eq!((load(base.path())?, load(tuned.path())?), (1, 2));
        assert_eq!(listing(tuned.path()), files_of(shards));
    }
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_old_set_and_no_more() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    save(folder.path(), 1, 3)?;
    // The format refuses the second shard, once the first is written.
    let state = State::from_iter(["A", "__metadata__"].map(|name| (name, Tensor::ones([4]))));
    assert_says(
        state.save_sharded(folder.path(), 16),
        ErrorKind::Usage,
        &["`__metadata__`"],
    );
    assert_eq!(
        (listing(folder.path()), load(folder.path())?),
        (files_of(3), 1)
    );
    Ok(())
}

#[test]
fn a_half_replaced_copy_is_refused() -> Result<()> {
    let (_alone, old, new) = (alone(), folder(), folder());
    let state = State::load(fixture("v1-shards"))?;
    state.save_sharded(old.path(), 24)?;
    State::from_iter(state.iter().map(|(name, one)| (name, one + 1.0)))
        .save_sharded(new.path(), 24)?;
    for old in [old.path(), &fixture("v1-shards")] {
        // Each choice of files but none and all.
        for chosen in 1..7 {
            let copy = folder();
            for (n, name) in files_of(2).iter().enumerate() {
                let source = if chosen >> n & 1 == 1 {
                    new.path()
                } else {
                    old
                };
                fs::copy(source.join(name), copy.path().join(name))?;
            }
            let said = ["not from the same save", "`Weights::open_edited`"];
            assert_says(State::load(copy.path()), ErrorKind::BadData, &said);
            assert_eq!(Weights::open_edited(copy.path())?.state()?.len(), 2);
        }
    }
    Ok(())
}

#[test]
fn a_copy_that_lacks_a_part_is_refused() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    let (folder, index) = (folder.path(), folder.path().join(INDEX));
    for shards in [2, 6] {
        save(folder, 1, shards)?;
        let mut json: Value = serde_json::from_slice(&fs::read(&index)?).unwrap();
        json["weight_map"].as_object_mut().unwrap().remove("w5");
        fs::write(&index, json.to_string())?;
        assert_says(load(folder), ErrorKind::BadData, &["does not list all"]);
    }
    for name in &files_of(6)[1..] {
        fs::remove_file(folder.join(name))?;
    }
    assert_says(load(folder), ErrorKind::BadData, &["one shard of several"]);
    Ok(())
}

#[test]
fn no_changed_byte_gives_other_weights() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    save(folder.path(), 7, 2)?;
    for name in files_of(2) {
        let path = folder.path().join(&name);
        let file = fs::read(&path)?;
        for position in 0..file.len() {
            let mut damaged = file.clone();
            damaged[position] ^= 1;
            fs::write(&path, damaged)?;
            // Nothing depends on the index's `total_size`.
            if let Ok(value) = load(folder.path()) {
                assert_eq!((&*name, value), (INDEX, 7), "byte {position}");
            }
        }
        fs::write(&path, file)?;
    }
    Ok(())
}

const LAYOUTS: [usize; 7] = [6, 6, 3, 0, 2, 2, 1];

#[test]
fn a_kill_leaves_the_old_set_or_the_new() -> Result<()> {
    let _alone = alone();
    if let Some(folder) = env::var_os(CHILD_PATH) {
        let (folder, first) = (Path::new(&folder), load(folder.as_ref())? + 1);
        for value in first..first + 10_000 {
            println!("saving {value}");
            save(folder, value, LAYOUTS[value % LAYOUTS.len()])?;
        }
        return Ok(());
    }
    let folder = folder();
    save(folder.path(), 0, 3)?;
    for kill in 0..40 {
        let mut child = Command::new(env::current_exe()?)
            .args(only("shards::a_kill_leaves_the_old_set_or_the_new"))
            .env(CHILD_PATH, folder.path())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut begun = lines.filter_map(|line| line.ok()?.split_once("saving ")?.1.parse().ok());
        let first: usize = begun.nth(kill % 2).unwrap();
        thread::sleep(Duration::from_micros(300 * kill as u64));
        child.kill().and(child.wait())?;
        let last = begun.last().unwrap_or(first);
        assert!([last - 1, last].contains(&load(folder.path())?));
    }
    save(folder.path(), 0, 3)?;
    assert_eq!(listing(folder.path()), files_of(3));
    Ok(())
}

#[test]
fn readers_and_other_saves_see_whole_sets() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    let folder = folder.path();
    save(folder, 0, 6)?;
    thread::scope(|scope| {
        let savers = [1, 2].map(|value| {
            scope.spawn(move || {
                (0..3)
                    .flat_map(|_| LAYOUTS)
                    .for_each(|shards| save(folder, value, shards).unwrap())
            })
        });
        while !savers.iter().all(|saver| saver.is_finished()) {
            assert!(load(folder).unwrap() <= 2);
        }
    });
    assert_eq!(listing(folder), files_of(1));
    Ok(())
}
