//! Text and tables, as people save them.

use std::{fs, io::Read};

use stepscope::{
    data::{Table, TextFile},
    prelude::*,
};

use crate::support::*;

fn text(bytes: &[u8]) -> Result<TextFile> {
    named("data.csv", bytes)
}

fn named(name: &str, bytes: &[u8]) -> Result<TextFile> {
    let folder = folder();
    fs::write(folder.path().join(name), bytes)?;
    TextFile::open(folder.path().join(name))
}

#[test]
fn a_reader_of_bytes_gets_them_as_they_are_but_for_marks_and_line_ends() -> Result<()> {
    let folder = folder();
    let path = folder.path().join("text");
    let gzip = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x4b\x4e\x4c\x7b\xc9\xcb\x05\x00\x09\x56\xf5\x76\x06\x00\x00\x00";
    for (saved, expected) in [
        (&b"caf\xe9\r\n"[..], &b"caf\xe9\n"[..]),
        (b"\xef\xbb\xbfcaf\xe9\r", b"caf\xe9\n"),
        (gzip, b"caf\xe9\n"),
        (b"\xff\xfe\xe9\0\r\0", "é\n".as_bytes()),
    ] {
        fs::write(&path, saved)?;
        let mut bytes = Vec::new();
        TextFile::open_as_bytes(&path)?.read_to_end(&mut bytes)?;
        assert_eq!(bytes, expected);
    }
    Ok(())
}

fn rows(file: &str) -> Result<Vec<Vec<String>>> {
    Table::new(text(file.as_bytes())?, Table::SEPARATORS)?
        .map(|row| Ok(row?.cells))
        .collect()
}

#[test]
fn encodings_and_line_ends_read_alike_across_pieces() -> Result<()> {
    let clean = "né\n日本\n".repeat(30_000);
    let wide = |order: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(order))
    };
    let others = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("x{}", &clean.replace('\n', "\r")[1..]).replacen('x', "n", 1),
    ];
    for bytes in others
        .map(String::into_bytes)
        .into_iter()
        .chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)])
    {
        assert!(text(&bytes)?.whole()? == clean);
    }
    // `a,b\n`, by gzip.
    assert_eq!(
        text(b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\xd4\x49\xe2\x02\0\xc5\x10\x97\x24\x04\0\0\0")?
            .whole()?,
        "a,b\n"
    );
    let latin = [clean.as_bytes(), b"caf\xe9\n"].concat();
    assert_says(
        text(&latin)?.whole(),
        ErrorKind::BadData,
        &["data.csv", "line 60001", "UTF-8"],
    );
    assert_says(text(b"a\0b\0")?.whole(), ErrorKind::BadData, &["UTF-8"]);
    Ok(())
}

#[test]
fn tables_read_as_people_save_them() -> Result<()> {
    for file in [
        "name,note\nAnn,\"a, \"\"b\"\"\nc\"\n",
        "sep=;\nname;note\n;\n\nAnn;\"a, \"\"b\"\"\nc\";;\n\x1a",
        "```csv\n\"name\", \"note\"\n Ann , \"a, \"\"b\"\"\nc\" \n```",
        "name\tnote\nAnn\t\"a, \"\"b\"\"\nc\"",
        "name|note\n  \nAnn|\"a, \"\"b\"\"\nc\"\n",
    ] {
        assert_eq!(
            rows(file)?,
            [["name", "note"], ["Ann", "a, \"b\"\nc"]],
            "{file}"
        );
    }
    assert_eq!(rows("x;y\n1,5;2\n")?, [["x", "y"], ["1,5", "2"]]);
    assert_eq!(
        rows("text\nthis; that\nother\n")?,
        [["text"], ["this; that"], ["other"]]
    );
    let spoken = [
        ["\"Hi,\" he said.", "a"],
        ["\"Open", "b"],
        ["shut\"", "c"],
        ["\"Yes\"", "d"],
    ];
    assert_eq!(rows(&spoken.map(|row| row.join("\t")).join("\n"))?, spoken);
    Ok(())
}

#[test]
fn a_row_that_would_be_misread_is_refused_with_its_line() {
    for (file, words) in [
        (
            "a,b\n1,2\n3,\"open\n4,5\n",
            "line 3: a quote is never closed",
        ),
        (
            "a,b\n1,2\n1,2\n3,\"open\n4,\"shut\"\n",
            "line 4: a quoted cell goes on",
        ),
        ("a,b\nx,2\nTotal,2\n", "line 3: \"Total\" starts a summary"),
    ] {
        assert_says(rows(file), ErrorKind::BadData, &["data.csv", words]);
    }
}

#[test]
fn cells_keep_their_spaces_unless_the_header_is_padded() -> Result<()> {
    assert_eq!(
        rows("a,b\nIt is ,    return 1\n")?[1],
        ["It is ", "    return 1"]
    );
    assert_eq!(rows("a\tb\n\"So\" it is\t Paris\n")?[1][1], " Paris");
    assert_eq!(rows("\"a, b\",c\nx, y\n")?[1], ["x", " y"]);
    assert_eq!(rows("Sales, 2020\na,b,c\nx, y,z\n")?[2], ["x", " y", "z"]);
    assert_eq!(rows("a, b\nx, y\n")?[1], ["x", "y"]);
    let mut table = Table::new(text(b" a ,b \n1,2\n")?, Table::SEPARATORS)?;
    let header = table.header(|names| names[0] == "a")?;
    assert_eq!(header.unwrap().cells, ["a", "b"]);
    Ok(())
}

#[test]
fn what_python_writes_reads_back() -> Result<()> {
    let code = format!("func f() {{\n{}}}", "\tx := 1\n".repeat(30));
    let markdown = format!("Here:\n{}", "| a | b |\n".repeat(250));
    let cells = [
        &code,
        &markdown,
        "a;\nb;\nc;",
        "Hello; world",
        "Hello, world",
        "def f():\n\treturn 1",
        "a\tb\nc\td",
        "```",
        " x",
    ];
    for (name, separator) in [("data.csv", ","), ("data.tsv", "\t")] {
        for (cell, columns, quotes_all) in cells
            .iter()
            .flat_map(|cell| [(cell, 1, false), (cell, 2, false), (cell, 2, true)])
        {
            let mut table = vec![["id", "text"][2 - columns..].to_vec()];
            table.extend(vec![["7", cell][2 - columns..].to_vec(); 12]);
            // As `QUOTE_NONNUMERIC` and `QUOTE_MINIMAL` have it.
            let written = |cell: &&str| match quotes_all && *cell != "7"
                || cell.contains(separator)
                || cell.contains('\n')
            {
                true => format!("\"{cell}\""),
                false => cell.to_string(),
            };
            let lines = table
                .iter()
                .map(|row| Vec::from_iter(row.iter().map(written)).join(separator));
            let file = Vec::from_iter(lines).join("\r\n");
            let read = Table::new(named(name, file.as_bytes())?, Table::SEPARATORS)?;
            let read = read.map(|row| Ok(row?.cells)).collect::<Result<Vec<_>>>()?;
            assert!(read == table, "{name}: {file:.80?} gives {:?}", &read[..2]);
        }
    }
    assert_eq!(
        rows("\"id\"\t\"text\"\t\"n\"\n1\t\"hello\"\t2\n")?[1],
        ["1", "hello", "2"]
    );
    Ok(())
}
