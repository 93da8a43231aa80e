//! Each program in `refused/` gets exactly its recorded error, and `docs/errors.md` tells the truth.
//! One that gets only a warning denies it.
//!
//! After changing a message, record it with `TRYBUILD=overwrite cargo test -p stepscope-ui-tests`.

use std::fs;
use std::path::Path;

fn read(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn refused_programs() -> Vec<String> {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("refused")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let programs = names.filter_map(|name| Some(name.strip_suffix(".rs")?.to_owned()));
    programs.collect()
}

#[test]
#[rustversion::attr(not(stable(1.95)), ignore = "the errors were recorded with Rust 1.95")]
fn refused_programs_get_their_recorded_errors() {
    trybuild::TestCases::new().compile_fail("refused/*.rs");
}

/// The programs for which the compiler adds an error of its own after ours.
const WITH_SECOND_ERROR: [&str; 2] = ["missing_attribute", "predictions_joined"];

#[test]
fn each_refused_program_has_one_error_and_a_twin() {
    let (programs, twins) = (refused_programs(), read("fixed/mod.rs"));
    assert!(programs.len() >= 40);
    for name in programs {
        assert!(
            twins.contains(&format!("pub mod {name};")),
            "{name} has no twin"
        );
        let output = read(&format!("refused/{name}.stderr"));
        let errors = output.lines().filter(|line| line.starts_with("error"));
        let expected = 1 + usize::from(WITH_SECOND_ERROR.contains(&&*name));
        assert_eq!(errors.count(), expected, "{name}");
        let place = output.lines().nth(1).unwrap();
        assert!(
            place.ends_with(char::is_numeric) && place.contains(&name),
            "{name}: {place}"
        );
        let mut words = output.split("__").skip(1);
        assert!(
            !words.any(|it| it.starts_with(char::is_alphabetic)),
            "{name} shows a hidden name"
        );
        assert!(!output.contains("warning"), "{name}");
    }
}

/// Without white space, so that the manual may wrap and indent as it likes.
fn squeezed(text: &str) -> String {
    text.split_whitespace().collect()
}

/// The content of the first code block in `text` that is marked as `language`.
fn code_block<'a>(text: &'a str, language: &str) -> &'a str {
    let (_, rest) = text.split_once(&format!("```{language}")).expect(language);
    rest.split_once("```").expect("the block's end").0
}

/// One side of a diff: the lines with `sign`, and those with none.
fn side(diff: &str, sign: char) -> String {
    let lines = diff
        .lines()
        .filter_map(|line| line.strip_prefix([sign, ' ']));
    squeezed(&lines.collect::<String>())
}

#[test]
fn the_manual_quotes_real_programs_errors_and_fixes() {
    let manual = read("../docs/errors.md");
    let entries: Vec<_> = manual.split("<!-- ui-tests: ").skip(1).collect();
    assert_eq!(entries.len(), manual.matches("```diff").count());
    assert!(!entries.is_empty());
    for entry in entries {
        let (name, text) = entry.split_once(" -->").unwrap();
        let diff = code_block(text, "diff");
        for (file, quoted) in [
            (format!("refused/{name}.rs"), side(diff, '-')),
            (format!("fixed/{name}.rs"), side(diff, '+')),
            (
                format!("refused/{name}.stderr"),
                squeezed(code_block(text, "text")),
            ),
        ] {
            assert!(!quoted.is_empty(), "{name} quotes nothing");
            assert!(
                squeezed(&read(&file)).contains(&quoted),
                "{file} lacks {quoted}"
            );
        }
    }
}
