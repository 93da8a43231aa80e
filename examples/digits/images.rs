//! Labelled square images.

use stepscope::prelude::*;

use crate::common::Outcome;

pub const CLASSES: usize = 10;

#[derive(Debug, Default, PartialEq)]
pub struct Images {
    pub side: usize,
    /// Row by row, one image after another.
    pub pixels: Vec<f32>,
    pub digits: Vec<u8>,
}

impl Images {
    pub fn len(&self) -> usize {
        self.digits.len()
    }

    pub fn brightest(&self) -> f32 {
        self.pixels
            .iter()
            .fold(f32::MIN_POSITIVE, |most, pixel| pixel.abs().max(most))
    }

    fn select(&self, rows: &[usize]) -> Images {
        let area = self.side * self.side;
        let image = |row: &usize| &self.pixels[row * area..][..area];
        Images {
            side: self.side,
            pixels: rows.iter().flat_map(image).copied().collect(),
            digits: rows.iter().map(|row| self.digits[*row]).collect(),
        }
    }

    /// `[rows, 1, side, side]` and the digits.
    pub fn batch(&self, rows: &[usize]) -> (Tensor, Tensor) {
        let Images {
            side,
            pixels,
            digits,
        } = self.select(rows);
        (
            Tensor::from_vec(pixels, [rows.len(), 1, side, side]),
            Tensor::from_vec(digits, [rows.len()]),
        )
    }

    /// Nine tenths to train on and one to test on. They are drawn at random, since a file may be sorted.
    pub fn split(&self) -> Outcome<(Images, Images)> {
        if self.len() < 2 {
            return Err("one image is too few to hold some out. Give more, or --test".into());
        }
        let order = Tensor::rand([self.len()])
            .argsort(0, false)
            .to_vec::<i64>()?;
        let order = Vec::from_iter(order.into_iter().map(|row| row as usize));
        let (test, train) = order.split_at(self.len().div_ceil(10));
        Ok((self.select(train), self.select(test)))
    }
}
