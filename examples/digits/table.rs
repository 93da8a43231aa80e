//! Reading images from a table with one in each row.

use std::path::Path;

use crate::{
    common::{Outcome, read_text},
    images::{CLASSES, Images},
};

/// In a header, one of these moves the digit from the last column.
const DIGIT_COLUMNS: [&str; 4] = ["label", "class", "digit", "target"];
const SMALLEST_SIDE: usize = 4;

pub fn read(path: &Path) -> Outcome<Images> {
    parse(&read_text(path)?).map_err(|cause| format!("{path:?}: {cause}").into())
}

fn fields(line: &str) -> Vec<&str> {
    let mut fields: Vec<_> = match ['\t', ';', '|', ',']
        .into_iter()
        .find(|separator| line.trim().contains(*separator))
    {
        Some(separator) => line.split(separator).collect(),
        None => line.split_whitespace().collect(),
    };
    fields
        .iter_mut()
        .for_each(|field| *field = field.trim().trim_matches(['"', '\'']).trim());
    while fields.pop_if(|field| field.is_empty()).is_some() {}
    fields
}

/// A comma that is still in a field is a decimal one.
fn number(field: &str) -> Option<f32> {
    field
        .replace(',', ".")
        .parse()
        .ok()
        .filter(|x: &f32| x.is_finite())
}

/// Mostly words, or the column numbers that pandas writes.
fn is_heading(fields: &[&str]) -> bool {
    let numbers = fields.iter().filter_map(|field| number(field));
    numbers.clone().count() * 2 <= fields.len()
        || numbers.eq((0..fields.len()).map(|column| column as f32))
}

/// A comment or a Markdown fence, but not a row that starts with an error such as `#N/A`.
fn is_remark(fields: &[&str]) -> bool {
    let is_comment = |rest: &str| !rest.starts_with(char::is_uppercase) || is_heading(fields);
    fields[0].starts_with("```") || fields[0].strip_prefix('#').is_some_and(is_comment)
}

fn parse(text: &str) -> Result<Images, String> {
    let (mut images, mut digit_column) = (Images::default(), None);
    for (line, text) in (1..).zip(text.lines()) {
        let fields = fields(text.trim_end_matches('\x1a'));
        if fields.is_empty() || is_remark(&fields) {
            continue;
        }
        if images.digits.is_empty() && is_heading(&fields) {
            let names_digit = |name: &&str| DIGIT_COLUMNS.contains(&name.to_lowercase().as_str());
            digit_column = fields
                .iter()
                .position(names_digit)
                .filter(|_| fields.len() > SMALLEST_SIDE.pow(2));
            continue;
        }
        add(&mut images, &fields, digit_column).map_err(|cause| format!("line {line} {cause}"))?;
    }
    match &images.digits[..] {
        [] => Err(
            "it has no row of numbers. Each line should be an image's pixels and then its digit"
                .into(),
        ),
        [first, rest @ ..] if rest.len() >= 100 && rest.iter().all(|digit| digit == first) => {
            Err(format!(
                "every row's digit is {first}. If the digit is not the last column, name its column `label` in a header"
            ))
        }
        _ => Ok(images),
    }
}

fn add(images: &mut Images, fields: &[&str], digit_column: Option<usize>) -> Result<(), String> {
    let (count, area) = (fields.len(), fields.len() - 1);
    if images.digits.is_empty() {
        images.side = area.isqrt();
        if images.side < SMALLEST_SIDE || images.side.pow(2) != area {
            return Err(format!(
                "has {count} values, which is not a square image and its digit, such as 64 + 1"
            ));
        }
    } else if area != images.side.pow(2) {
        return Err(format!(
            "has {count} values, where the lines before have {}",
            images.side.pow(2) + 1
        ));
    }
    let digit_column = digit_column
        .filter(|column| *column < count)
        .unwrap_or(area);
    for (column, field) in fields.iter().enumerate() {
        let unfit = |wanted| {
            format!(
                "has {:?} in column {}, which is not {wanted}",
                String::from_iter(field.chars().take(20)),
                column + 1
            )
        };
        let value = number(field).ok_or_else(|| unfit("a number"))?;
        if column == digit_column {
            let digit = (0..CLASSES as u8).find(|digit| f32::from(*digit) == value);
            images
                .digits
                .push(digit.ok_or_else(|| unfit("a digit from 0 to 9"))?);
        } else {
            images.pixels.push(value);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: &str = "0,1,6,15,12,1,0,0,0,7,16,6,6,10,0,0,3\n4,0,0,2,0,0,9,9,0,0,1,0,0,0,0,5,8\n";

    #[test]
    fn files_read_as_people_save_them() {
        let clean = parse(ROWS).unwrap();
        assert_eq!(
            (clean.side, &clean.digits[..], clean.pixels[3]),
            (4, &[3, 8][..], 15.0)
        );
        let header = String::from_iter((0..16).map(|pixel| format!("p{pixel},")));
        let numbered = String::from_iter((0..17).map(|column| format!("{column},")));
        let digit_first = ROWS
            .lines()
            .map(|row| format!("{},{}\n", &row[row.len() - 1..], &row[..row.len() - 2]));
        for variant in [
            ROWS.replace(',', ",0;"),
            ROWS.replace(',', "\t"),
            format!("```csv\n{ROWS}#Checked\n```\n"),
            ROWS.replace(',', "  "),
            ROWS.replace(',', "\", \""),
            ROWS.replace('\n', ",,\n,,,\n\n"),
            format!("Digits, 1998\n# a note\n{header}Class\n{ROWS}"),
            format!("{numbered}\n{ROWS}"),
            format!("Label,{header}\n{}", String::from_iter(digit_first)),
        ] {
            assert_eq!(parse(&variant).as_ref(), Ok(&clean), "{variant}");
        }
    }

    #[test]
    fn a_mistake_names_its_place() {
        for (text, expected) in [
            (ROWS.replace(",15,", ",x,"), "line 1 has \"x\" in column 4"),
            (
                ROWS.replace(",9,9,", ",NaN,9,"),
                "line 2 has \"NaN\" in column 7",
            ),
            (ROWS.replace(",8\n", ",12\n"), "not a digit"),
            (ROWS.replace(",5,8\n", "\n"), "line 2 has 15 values"),
            (ROWS.replace(",3\n", "\n"), "not a square image"),
            (
                ROWS.replace(",8\n", ",3\n").repeat(60),
                "every row's digit is 3",
            ),
            (format!("#N/A{}", &ROWS[1..]), "line 1 has \"#N/A\""),
            ("just words".into(), "no row of numbers"),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
