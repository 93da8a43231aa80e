//! Records and folders of images.

use image::{Rgb, RgbImage};
use serde_json::json;
use stepscope::prelude::*;
use stepscope_models::{Dataset, ImageFolder, Message, Record, Sample};

use crate::{
    common::{alone, assert_close, values},
    support::*,
};

fn pairs(name: &str, file: &str) -> Result<Vec<(String, f64)>> {
    let all = Dataset::open(Scratch::new().write(name, file))?;
    all.iter()
        .map(|record| record.and_then(|own| Ok((own.text("text")?, own.number("stars")?))))
        .collect()
}

#[test]
fn files_read_as_people_save_them() -> Result<()> {
    for (name, file) in [
        ("a.csv", "text,stars\n\"né, là\",5\nb,1\n"),
        (
            "a.CSV",
            "\u{feff}Reviews;;\r\n# From 2020\r\n;;\r\n;Text ;STARS\r\n0;né, là;5\r\n\r\n1;b;1e0;\r\n",
        ),
        ("a.txt", "stars\ttext\n5\tné, là\n1\tb"),
        (
            "a.jsonl",
            "{\"text\": \"né, là\", \"stars\": 5}\r\n \r\n\u{feff}{\"Text\": \"b\", \"stars\": \"1\"}",
        ),
        (
            "a",
            "[\n {\n  \"text\": \"né, là\",\n  \"stars\": 5\n },\n {\"text\": \"b\", \"stars\": 1}\n]\n",
        ),
    ] {
        assert_eq!(
            pairs(name, file)?,
            [("né, là".to_owned(), 5.0), ("b".to_owned(), 1.0)],
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn a_malformed_record_names_its_file_and_line() {
    let good = "{\"text\": \"a\", \"stars\": 1}\n\n";
    for (name, file, words) in [
        (
            "a.jsonl",
            format!("{good}{{\"text\": \"a\n{good}"),
            "a.jsonl\", line 3",
        ),
        (
            "a.jsonl",
            format!("{good}{{\"text\": \"a\"\n{good}"),
            "line 3: the record that starts here",
        ),
        (
            "a.jsonl",
            format!("{good}7\n"),
            "line 3: a record is a JSON object",
        ),
        (
            "a.jsonl",
            format!("{good}{{\"txt\": \"a\"}}"),
            "line 3: `text` is missing or empty. It has \"txt\"",
        ),
        (
            "a.jsonl",
            format!("{good}{{\"a\": {}", "[".repeat(100_000)),
            "line 3",
        ),
        (
            "a.json",
            format!("[{good}"),
            "line 1: this list is never closed",
        ),
        (
            "a.csv",
            "text,stars\n\"a\nb\",1\nc, d,2\n".into(),
            "line 4: it has 3 cells",
        ),
        (
            "a.csv",
            "text;stars\na;1,5\n".into(),
            "line 2: `stars` is \"1,5\"",
        ),
        ("a.csv", "text,Text\na,b\n".into(), "line 1: two columns"),
        ("a.csv", "text,stars\n".into(), "no records"),
        ("a.parquet", "PAR1 and no more".into(), "a.parquet"),
    ] {
        assert_has(pairs(name, &file).unwrap_err(), words);
    }
}

#[test]
fn more_records_than_are_held_come_back_in_any_order() -> Result<()> {
    let (scratch, filler) = (Scratch::new(), "x".repeat(100_000));
    let all = Dataset::open(scratch.write(
        "a.csv",
        String::from_iter((0..=200).map(|n| {
            if n == 0 {
                "n,text\n".into()
            } else {
                format!("{n},{filler}\n")
            }
        })),
    ))?;
    let (training, held_out) = all.shuffled(3).split(0.1);
    let mut numbers = training
        .iter()
        .chain(held_out.iter())
        .map(|record| record?.number("n"))
        .collect::<Result<Vec<_>>>()?;
    assert!(held_out.len() == 20 && !numbers.is_sorted());
    numbers.sort_by(f64::total_cmp);
    assert!(numbers.into_iter().eq((1..=200).map(f64::from)));
    Ok(())
}

#[test]
fn samples_and_labels_are_told_from_a_record() -> Result<()> {
    let scratch = Scratch::new();
    let record = |value: serde_json::Value| {
        Dataset::open(scratch.write("a.jsonl", value.to_string()))?.get(0)
    };
    let chat = Sample::Chat(
        vec![Message::user("q"), Message::assistant("a")],
        json!(null),
    );
    let shared = json!([{ "from": "human", "value": "q" }, { "from": "gpt", "value": [{ "type": "text", "text": "a" }] }]);
    for value in [
        json!({ "conversations": shared }),
        json!({ "messages": shared.to_string() }),
    ] {
        assert_eq!(Sample::of(&record(value)?)?, chat);
    }
    assert_eq!(
        Sample::of(&record(
            json!({ "instruction": "q", "input": "i", "output": "a" })
        )?)?,
        Sample::Instruction("q\n\ni".into(), "a".into())
    );
    for (role, words) in [("asistant", "\"asistant\""), ("user", "no reply")] {
        assert_has(
            Sample::of(&record(
                json!({ "messages": [{ "role": role, "content": "a" }] }),
            )?)
            .unwrap_err(),
            words,
        );
    }
    let labelled = [record(json!({ "y": "Spam" }))?, record(json!({ "y": 0 }))?];
    assert_eq!(
        values(&Record::labels(&labelled, "y", &["ham", "spam"])?),
        [1.0, 0.0]
    );
    assert_has(
        labelled[1].label("y", &["1", "2"]).unwrap_err(),
        "none of the 2 labels",
    );
    Ok(())
}

#[test]
fn a_folder_of_images_gives_labels_and_pixels() -> Result<()> {
    let (_alone, scratch) = (alone(), Scratch::new());
    for (name, colour) in [
        ("all/red/a.png", [255, 0, 0]),
        ("all/red/more/b.BMP", [255, 0, 0]),
        ("all/blue/c.png", [0, 0, 255]),
    ] {
        RgbImage::from_pixel(20, 9, Rgb(colour))
            .save(scratch.write(name, ""))
            .unwrap();
    }
    std::fs::rename(
        scratch.path("all/blue/c.png"),
        scratch.path("all/blue/c.jpg"),
    )?;
    for litter in ["all/.git/x.png", "all/red/Thumbs.db", "all/red/._a.png"] {
        scratch.write(litter, "");
    }
    scratch.write("vit/config.json", json!({ "model_type": "vit", "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16 }).to_string());
    scratch.write("vit/preprocessor_config.json", r#"{"size": 16}"#);
    let (folder, processor) = (
        ImageFolder::open(scratch.path("all"))?,
        on_cpu(&scratch.path("vit"))
            .untrained()?
            .image_processor()?,
    );
    assert_eq!(folder.labels, ["blue", "red"]);
    let images = folder.images.iter().collect::<Result<Vec<_>>>()?;
    for batch in [
        processor.batch(&images)?,
        processor.augmented().batch(&images)?,
    ] {
        let pixels = batch.pixel_values.unwrap();
        assert_eq!(
            (pixels.shape(), values(&batch.labels.unwrap())),
            (&[3, 3, 16, 16][..], vec![0.0, 1.0, 1.0])
        );
        assert_close(
            &values(&pixels.mean_dim([2, 3], false)),
            &[-1.0, -1.0, 1.0, 1.0, -1.0, -1.0, 1.0, -1.0, -1.0],
            1e-5,
        );
    }
    assert_has(
        processor
            .read(scratch.write("all/red/a.png", "cut"))
            .unwrap_err(),
        "a.png",
    );
    Ok(())
}

#[test]
fn pythons_nan_reads_as_null() -> Result<()> {
    let file = r#"{"a": [NaN, -Infinity, Infinity], "text": "\" NaN \\", "b": NaN, "stars": -1}"#;
    assert_eq!(pairs("a.jsonl", file)?, [("\" NaN \\".to_owned(), -1.0)]);
    for (stars, words) in [("NaN", "`stars` is missing"), ("None", "not valid JSON")] {
        let file = format!(r#"{{"text": "a", "stars": {stars}}}"#);
        assert_has(pairs("a.jsonl", &file).unwrap_err(), words);
    }
    Ok(())
}

#[test]
fn a_number_that_has_lost_digits_is_no_text() -> Result<()> {
    let kept = pairs(
        "a.jsonl",
        r#"{"text": 18446744073709551615, "stars": 1e30}"#,
    )?;
    assert_eq!(kept, [("18446744073709551615".to_owned(), 1e30)]);
    let lost = pairs("a.jsonl", r#"{"text": 18446744073709551617, "stars": 1}"#);
    assert_has(lost.unwrap_err(), "Put it in quotes");
    Ok(())
}
