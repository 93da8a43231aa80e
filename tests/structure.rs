//! The runtime's modules import only those that `docs/architecture.md` lists before them.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn documented_order() -> Vec<String> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let rows = page
        .lines()
        .skip_while(|line| !line.starts_with("| Module |"));
    let cells = rows
        .take_while(|line| line.starts_with('|'))
        .filter_map(|row| row.split('|').nth(1));
    cells
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .map(String::from)
        .collect()
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => Vec::from_iter(
            (path.extension().is_some_and(|end| end == "rs")).then(|| path.to_owned()),
        ),
    }
}

/// The first name of each path that follows `root`, outside comments.
fn names_after(root: &str, source: &str) -> BTreeSet<String> {
    let code = String::from_iter(source.lines().map(|line| line.split("//").next().unwrap()));
    let name = |path: &str| {
        String::from_iter(
            path.trim_start()
                .chars()
                .take_while(|c| c.is_alphanumeric() || *c == '_'),
        )
    };
    let mut names = BTreeSet::new();
    // A visibility such as `pub(in crate::optim)` imports nothing.
    for rest in code.replace("(in crate::", "(").split(root).skip(1) {
        names.insert(name(rest));
        let mut depth = 0;
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..1, _) => break,
                (1, '{' | ',') => drop(names.insert(name(&rest[at + 1..]))),
                _ => {}
            }
        }
    }
    names.remove("");
    names
}

#[test]
fn imports_are_found_in_any_form() {
    let source =
        "use crate::{a::{x, y}, b,\n c::z};\n// crate::no\nfn f() { crate::d::g({ 1 }, no) }";
    assert_eq!(
        Vec::from_iter(names_after("crate::", source)),
        ["a", "b", "c", "d"]
    );
}

#[test]
fn no_module_imports_a_later_one() {
    let order = documented_order();
    let folders = ["kernels/src", "runtime/src"].map(|folder| Path::new(ROOT).join(folder));
    let (mut upward, mut seen) = (Vec::new(), BTreeSet::new());
    for path in folders.iter().flat_map(|folder| sources(folder)) {
        let relative = folders
            .iter()
            .find_map(|folder| path.strip_prefix(folder).ok());
        let relative = relative.unwrap().with_extension("");
        let module = relative.iter().next().unwrap().to_str().unwrap().to_owned();
        if ["lib", "tests"].contains(&&*module) {
            continue;
        }
        let rank = order.iter().position(|listed| *listed == module);
        let allowed = &order[..=rank.unwrap_or_else(|| panic!("`{module}` is not listed"))];
        let source = fs::read_to_string(&path).unwrap();
        let depth = relative.iter().filter(|part| *part != "mod").count();
        let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut names = names_after("crate::", &source);
        names.extend(names_after(&"super::".repeat(depth), product));
        // The last module may use the crate's root, which re-exports them all.
        names.retain(|name| !allowed.contains(name) && allowed.len() < order.len());
        upward.extend(
            names
                .iter()
                .map(|name| format!("{} imports `{name}`", relative.display())),
        );
        seen.insert(module);
    }
    assert!(upward.is_empty(), "{upward:#?}");
    assert_eq!(seen, BTreeSet::from_iter(order));
}
