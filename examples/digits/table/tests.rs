use clap::Parser;

use super::*;
use crate::Arguments;

const ROWS: &str = "0,1,6,15,12,1,0,0,0,7,16,6,6,10,0,0,3\n0,0,0,2,0,0,9,9,0,0,1,0,0,0,0,5,8\n";

fn parse(text: &str, flags: &str) -> Result<Images, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let arguments = Arguments::parse_from(format!("digits {flags}").split_whitespace());
    read(file.path(), &arguments.columns).map_err(|error| error.to_string())
}

/// `ROWS`, each written again from its number, its pixels and its digit.
fn rows(write: fn(usize, &str, &str) -> String) -> String {
    let parts = ROWS.lines().map(|row| row.rsplit_once(',').unwrap());
    String::from_iter(
        parts
            .zip(0..)
            .map(|((pixels, digit), id)| write(id, pixels, digit) + "\n"),
    )
}

#[test]
fn files_read_as_people_save_them() {
    let clean = parse(ROWS, "").unwrap();
    assert_eq!(
        (clean.side, &clean.digits[..], clean.pixels[3]),
        (4, &[3, 8][..], 15.0)
    );
    let named = String::from_iter((0..16).map(|pixel| format!("p{pixel},")));
    let numbered = String::from_iter((0..16).map(|pixel| format!("{pixel},")));
    let digit_first = rows(|_, pixels, digit| format!("{digit},{pixels}"));
    let indexed = rows(|id, pixels, digit| format!("{id},{pixels},{digit}"));
    let with_files = rows(|id, pixels, digit| format!("{id}.png,{digit},{pixels}"));
    let reverse = |line: &str| Vec::from_iter(line.rsplit(',')).join(",") + "\n";
    let reversed = String::from_iter(format!("{named}label\n{ROWS}").lines().map(reverse));
    for (text, flags) in [
        (reversed, ""),
        (
            format!("label,{named}\n{}\n{digit_first}", "unit,".repeat(17)),
            "",
        ),
        (ROWS.replace(',', ",0;"), ""),
        (ROWS.replace(',', "\t"), ""),
        (format!("```csv\n{ROWS}#Checked\n```\n"), ""),
        (ROWS.replace(',', "  "), ""),
        (
            rows(|_, pixels, digit| format!("\"{pixels},{digit}\"").replace(',', "\", \"")),
            "",
        ),
        (ROWS.replace('\n', ",,\r\n,,,\r\n\r\n"), ""),
        (format!("Digits, 1998\n# a note\n{named}Class\n{ROWS}"), ""),
        (format!("{numbered}16\n{ROWS}"), ""),
        (format!("{numbered}label\n{ROWS}"), ""),
        (format!(",{numbered}16\n{indexed}"), ""),
        (format!("Unnamed: 0,{numbered}target\n{indexed}"), ""),
        (format!("Label,{named}\n{digit_first}"), ""),
        (format!("# label,{numbered}\n{digit_first}"), ""),
        (
            format!("Answer,{named}\n{digit_first}"),
            "--label-column answer",
        ),
        (format!("{numbered}16\n{ROWS}"), "--label-column name:16"),
        (
            format!("{numbered}16\n{digit_first}"),
            "--label-column at:1",
        ),
        (
            format!("class_id,{named}\n{digit_first}"),
            "--label-column class_id",
        ),
        (
            format!("image_id,{named}answer\n{indexed}"),
            "--ignore-columns image_id",
        ),
        (digit_first, "--label-column 1"),
        (indexed, "--ignore-columns 1"),
        (with_files, "--ignore-columns 1 --label-column 2"),
    ] {
        assert_eq!(parse(&text, flags).as_ref(), Ok(&clean), "{text}");
    }
}

#[test]
fn a_mistake_names_its_place_or_its_flag() {
    let named = String::from_iter((0..16).map(|pixel| format!("p{pixel},")));
    for (text, expected) in [
        (ROWS.replace(",15,", ",x,"), "line 1: \"x\" in column 4"),
        (
            ROWS.replace(",9,9,", ",NaN,9,"),
            "line 2: \"NaN\" in column 7",
        ),
        (ROWS.replace(",8\n", ",12\n"), "not a digit"),
        (ROWS.replace(",5,8\n", "\n"), "line 2: it has 15 values"),
        (ROWS.replace(",3\n", "\n"), "not a square image"),
        (ROWS.replace(",8\n", ",3\n").repeat(60), "hardly varies"),
        (format!("#N/A{}", &ROWS[1..]), "line 1: \"#N/A\""),
        ("just words".into(), "no row of numbers"),
        (
            ROWS.replace(",15,12,", ",\"1,500\",120,"),
            "decimals or thousands",
        ),
        (
            rows(|_, pixels, digit| format!("{digit},{pixels}")),
            "--label-column 1 ",
        ),
        (
            rows(|id, pixels, digit| format!("{id},{pixels},{digit}")),
            "--ignore-columns",
        ),
        (
            rows(|id, pixels, _| format!("{id},{pixels}")),
            "--label-column",
        ),
        (
            format!("{named}label,class\n{}", ROWS.replace('\n', ",1\n")),
            "could both be",
        ),
        (
            format!(
                "class.id,{named}fold\n{}",
                rows(|id, pixels, digit| format!("{digit},{pixels},{id}"))
            ),
            "an id or the digit",
        ),
    ] {
        let error = parse(&text, "").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let numbered = String::from_iter((0..16).map(|pixel| format!("{pixel},")));
    let error = parse(&format!("{numbered}16\n{ROWS}"), "--label-column 16").unwrap_err();
    assert!(
        error.contains("name:16") && error.contains("at:16"),
        "{error}"
    );
}
