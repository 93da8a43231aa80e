//! Reading images from a table with one in each row.

mod layout;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use layout::ColumnFlags;
use layout::{Layout, SMALLEST_AREA, digit};
use stepscope::data::{Row, Table, TextFile};

use crate::{
    common::{Numbers, Outcome, columns::describe, next_row, number},
    images::Images,
};

pub fn read(path: &Path, flags: &ColumnFlags) -> Outcome<Images> {
    let mut table = Table::new(TextFile::open(path)?, b"\t;|, ")?;
    let mut headings = Vec::new();
    let first = loop {
        let row = next_row(&mut table)?.ok_or_else(|| {
            format!("{path:?} has no row of numbers. Each line should be an image's pixels and then its digit")
        })?;
        if is_heading(&row.cells) {
            headings.push(row.cells);
        } else if !is_comment(&row.cells) {
            break row;
        }
    };
    let (start, width) = (first.line, first.cells.len());
    // Titles are narrower than the header, and units come below it.
    let header = headings
        .into_iter()
        .find(|names| names.len() == width)
        .unwrap_or_default();
    let layout = Layout::new(&header, width, flags).map_err(|cause| table.fault(start, cause))?;

    let (mut images, mut numbers) = (Images::default(), Numbers::default());
    images.side = layout.pixels.len().isqrt();
    let mut next = Some(first);
    while let Some(row) = next {
        // Files that were joined repeat their header.
        if row.cells != header && !is_comment(&row.cells) {
            add(&mut images, &row, &layout, &mut numbers)
                .map_err(|cause| table.fault(row.line, cause))?;
        }
        next = next_row(&mut table)?;
    }
    if let Some((line, cause)) = numbers.doubt() {
        return Err(table.fault(line, cause).into());
    }
    layout
        .confirm(&images)
        .map_err(|cause| format!("{path:?}: {cause}"))?;
    eprintln!(
        "reading the digits of {path:?} from {}",
        describe(&header, layout.label)
    );
    Ok(images)
}

/// Mostly words, or pixels that are named by counting them, as pandas does.
fn is_heading(cells: &[String]) -> bool {
    let mut numbers = Vec::from_iter(cells.iter().filter_map(|cell| number(cell)));
    numbers.sort_by(f32::total_cmp);
    let counts = numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
    numbers.len() * 2 <= cells.len() || counts && numbers.len() >= SMALLEST_AREA
}

/// Not a row that starts with an error such as `#N/A`.
fn is_comment(cells: &[String]) -> bool {
    let rest = cells[0].strip_prefix('#');
    rest.is_some_and(|rest| !rest.starts_with(char::is_uppercase) || is_heading(cells))
}

fn add(
    images: &mut Images,
    row: &Row,
    layout: &Layout,
    numbers: &mut Numbers,
) -> Result<(), String> {
    let (count, width) = (row.cells.len(), layout.width);
    if count != width {
        return Err(format!(
            "it has {count} values, where the lines before have {width}"
        ));
    }
    let unfit = |column: usize, wanted| {
        let start = String::from_iter(row.cells[column].chars().take(20));
        format!("{start:?} in column {} is not {wanted}", column + 1)
    };
    for &column in &layout.pixels {
        let pixel = numbers.read(row.line, &row.cells[column]);
        images
            .pixels
            .push(pixel.ok_or_else(|| unfit(column, "a number"))?);
    }
    let wanted = "a digit from 0 to 9. If another column holds the digits, give --label-column";
    let label = number(&row.cells[layout.label]).and_then(digit);
    images
        .digits
        .push(label.ok_or_else(|| unfit(layout.label, wanted))?);
    Ok(())
}
