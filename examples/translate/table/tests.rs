use clap::Parser;

use super::*;
use crate::Arguments;

const PAIRS: [[&str; 2]; 3] = [
    ["The tea, please.", "Le thé, s'il vous plaît."],
    ["It is summer.", "C'est l'été."],
    ["Run!", "Cours !"],
];

fn parse(bytes: impl AsRef<[u8]>, flags: &str) -> Result<Vec<[String; 2]>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let arguments =
        Arguments::parse_from(format!("translate --data file {flags}").split_whitespace());
    let pairs = read(file.path(), &arguments.columns).map_err(|error| error.to_string())?;
    Ok(Vec::from_iter(
        pairs.into_iter().map(|pair| [pair.source, pair.target]),
    ))
}

/// `PAIRS` below `top`, each in the place of `S` and `T`, with its number for `N`.
fn table(top: &str, row: &str) -> String {
    let rows = PAIRS.iter().zip(0..).map(|([source, target], id)| {
        let fill = |mark| match mark {
            'N' => id.to_string(),
            'S' => source.to_string(),
            'T' => target.to_string(),
            _ => mark.to_string(),
        };
        String::from_iter(row.chars().map(fill)) + "\n"
    });
    top.to_owned() + &String::from_iter(rows)
}

#[test]
fn the_right_columns_are_read() {
    for (top, row, flags) in [
        ("", "S\tT\tby user N", ""),
        ("", "S\tT\tCC-BY 2.0 #N (someone)", ""),
        ("0\t1\t2\n", "N\tT\tS", "--columns name:2,at:2"),
        ("", "N\tS\tT\tby user N", ""),
        ("", "S;T", ""),
        ("My phrases\n\n", "S\tT", ""),
        ("English\tFrench\n", "S\tT", ""),
        ("\u{feff}Phrases,\r\nen,fr\r\n", "\"S\",\"T\"\r", ""),
        ("target_text\tsource_text\n", "T\tS", ""),
        ("0\t1\n", "S\tT", ""),
        ("\t0\t1\n", "N\tS\tT", ""),
        ("\ten\tfr\n", "N\tS\tT", ""),
        ("ID\tAuthor\tSentence\tTranslation\n", "N\tuser N\tS\tT", ""),
        ("", "12N\tS\t56N\tT", ""),
        ("", "key_N\teng\tS\tfra\tT", ""),
        ("", "T\tS", "--columns 2,1"),
        ("mine\tyours\n", "T\tS", "--columns Yours,mine"),
        ("English\tOccitan\n", "S\tT", "--header-line 1"),
    ] {
        let text = table(top, row);
        assert_eq!(
            parse(&text, flags),
            Ok(PAIRS.map(|pair| pair.map(String::from)).into()),
            "{text}"
        );
    }
}

#[test]
fn a_doubt_names_the_flag_that_settles_it() {
    for (top, row, expected) in [
        ("", "N\tS", "--columns"),
        ("", "N\teng\tS", "--columns"),
        ("", "Gen 1:N\tS\tT", "--columns"),
        ("", "small talk\tS\tT", "--columns"),
        ("", "S\tT N\tby user N today", "--columns"),
        ("", "one source\tT\tby user N today", "--columns"),
        ("", "topic N of three\tS\tT", "--columns"),
        (
            "source\ttext\ttranslation\n",
            "the N news\tS\tT",
            "--columns",
        ),
        (
            "verset\tanglais\tallemand\n",
            "Gen 1:N\tS\tT",
            "--header-line 1",
        ),
        ("en\tfr\tcredit\n", "\tT\tby user N", "--columns"),
        ("en\tfr\tde\n", "S\tT\tT", "--columns"),
        ("English\tOccitan\n", "S\tT", "--header-line 1"),
        ("Saved\ttoday\nen\tfr\n", "S\tT", "--header-line 2"),
        ("en,fr\n", "S,T", "line 2: it has 4 columns"),
    ] {
        let error = parse(table(top, row), "").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let partly = "Yes.\tOui.\tan answer\nNo.\t\tits opposite\nGo.\t\ta verb\nTea.\t\ta drink\n";
    assert!(parse(partly, "").unwrap_err().contains("--columns"));
    let words = parse("English\tanglais\ntea\tthé\n", "--header-line 0");
    assert_eq!(words.unwrap()[0], ["English", "anglais"]);
}

#[test]
fn an_accent_is_one_letter_however_it_is_typed() {
    assert_eq!(
        parse("tea\tthe\u{301}\n", "").unwrap(),
        [["tea", "th\u{e9}"]]
    );
}

#[test]
fn a_compressed_table_reads_as_the_plain_one() {
    let gzip = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\xab\x4c\x2d\xe6\xcc\x2f\xcd\xe4\x02\x00\x90\x5f\x80\xea\x08\x00\x00\x00";
    assert_eq!(parse(gzip, "").unwrap(), [["yes", "oui"]]);
}
