//! Which column holds the digit, and which the pixels.

use crate::{
    common::columns::{Column, name, names_ids, place_prefix, places},
    images::{CLASSES, Images},
};

const LABEL_NAMES: [&str; 6] = ["label", "labels", "class", "digit", "target", "y"];
pub const SMALLEST_AREA: usize = 16;

#[derive(clap::Args)]
pub struct ColumnFlags {
    /// The digit's column, by name or by number from 1 [default: one named `label`, or else the last]
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<Column>,
    /// Columns that are neither pixels nor the digit, such as ids
    #[arg(long, value_name = "COLUMN,..", value_delimiter = ',')]
    ignore_columns: Vec<Column>,
}

pub struct Layout {
    pub width: usize,
    pub label: usize,
    pub pixels: Vec<usize>,
    /// Neither a flag nor the header says where the digit is.
    is_assumed: bool,
    place_prefix: &'static str,
}

impl Layout {
    /// The header is empty, or has `width` names.
    pub fn new(header: &[String], width: usize, flags: &ColumnFlags) -> Result<Layout, String> {
        let ids = places(header, names_ids);
        let mut ignored = ids.clone();
        for column in &flags.ignore_columns {
            ignored.push(column.find(header, width)?);
        }
        let mut pixels = Vec::from_iter((0..width).filter(|column| !ignored.contains(column)));
        let mut labels = places(header, |name| LABEL_NAMES.contains(&name));
        labels.retain(|column| !ignored.contains(column));
        let named = match (&flags.label_column, &labels[..]) {
            (Some(column), _) => Some(column.find(header, width)?),
            (None, [one, other, ..]) => {
                let (one, other) = (&header[*one], &header[*other]);
                return Err(format!(
                    "{one:?} and {other:?} could both be the digit. Choose with --label-column"
                ));
            }
            (None, only) => only.first().copied(),
        };
        // `class_id` is named as `image_id` is.
        let is_of_something = |column: &&usize| {
            let name = name(&header[**column]);
            name.contains([' ', '_', '-', '.'])
                && !name.starts_with("unnamed: ")
                && !ignored[ids.len()..].contains(column)
        };
        if let Some(column) = ids.iter().find(is_of_something).filter(|_| named.is_none()) {
            return Err(format!(
                "{:?} could be an id or the digit. Say which column holds the digit with --label-column",
                header[*column]
            ));
        }
        let label = named.or(pixels.last().copied()).unwrap_or_default();
        pixels.retain(|column| *column != label && !labels.contains(column));
        sort_by_name(&mut pixels, header);
        let area = pixels.len();
        if area < SMALLEST_AREA || area.isqrt().pow(2) != area {
            return Err(format!(
                "it has {area} values beside the digit, which is not a square image such as 8 x 8. Leave out ids and other columns with --ignore-columns"
            ));
        }
        Ok(Layout {
            width,
            label,
            pixels,
            is_assumed: named.is_none(),
            place_prefix: place_prefix(header),
        })
    }

    /// Checks an assumed layout against what it read. Many files have the digit first, and the last
    /// column is then a corner of the image, which is mostly blank and so passes for a 0.
    pub fn confirm(&self, images: &Images) -> Result<(), String> {
        if !self.is_assumed {
            return Ok(());
        }
        let corners = images.pixels.iter().step_by(self.pixels.len());
        let firsts: Option<Vec<u8>> = corners.map(|value| digit(*value)).collect();
        let (first, last) = (self.pixels[0] + 1, self.label + 1);
        let (lasts, at) = (&images.digits[..], self.place_prefix);
        let is_rival =
            |firsts: &[u8]| !is_mostly_blank(firsts) && (varies(firsts) || !varies(lasts));
        if firsts.is_some_and(|firsts| is_rival(&firsts)) {
            Err(format!(
                "the digit could be in column {first} or in column {last}. Give --label-column {at}{first} or --label-column {at}{last}"
            ))
        } else if is_mostly_blank(lasts) || lasts.len() > 100 && !varies(lasts) {
            Err(format!(
                "column {last} hardly varies, so it may be a pixel. Say which holds the digit with --label-column"
            ))
        } else {
            Ok(())
        }
    }
}

/// Puts pixels with names such as `p2` and `p10`, or `pixel_0_7`, in the order of their numbers.
fn sort_by_name(pixels: &mut [usize], header: &[String]) {
    let numbers = |column: &usize| {
        // With an x and a y, the first number need not be the row.
        let name = header
            .get(*column)
            .filter(|name| !name.contains(['y', 'Y']))?;
        let runs = name.split(|c: char| !c.is_ascii_digit());
        let numbers = Vec::from_iter(runs.filter_map(|run| run.parse::<u32>().ok()));
        let stem = name.replace(|c: char| c.is_ascii_digit(), "");
        Some((stem.to_lowercase(), numbers))
    };
    let names = Vec::from_iter(pixels.iter().map_while(numbers));
    if names.len() == pixels.len() && names.iter().all(|(stem, _)| *stem == names[0].0) {
        pixels.sort_by_cached_key(numbers);
    }
}

pub fn digit(value: f32) -> Option<u8> {
    (0..CLASSES as u8).find(|digit| f32::from(*digit) == value)
}

fn is_mostly_blank(column: &[u8]) -> bool {
    column.iter().filter(|value| **value == 0).count() * 5 > column.len() * 4
}

fn varies(column: &[u8]) -> bool {
    column.iter().any(|value| *value != column[0])
}
