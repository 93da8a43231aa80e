//! A table of statistics, and where it can go.

use std::fmt;

use super::measure::{measure, pieces, statistics};
use crate::{error::Result, io::TensorBoard, ops::Ops, step::Var, tensor::Tensor};

/// Of one value or gradient. All but the last are of its finite elements, and zero if it has none.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// The mean.
    pub mean: f64,
    /// The standard deviation, with no correction.
    pub std: f64,
    /// The largest magnitude.
    pub largest: f64,
    /// The share of the elements that are NaN or infinite, from 0 to 1.
    pub non_finite: f64,
}

/// [`Statistics`] by name, from [`Step::taps`](crate::Step::taps) or
/// [`Grads::summary`](crate::Grads::summary). It prints as a table.
///
/// Like a detached tensor it is computed when its step ends, so read it after that to keep the step
/// in one piece. It can be read even if the step has failed for gradients that are not finite.
///
/// ```
/// use stepscope::{Summary, prelude::*};
///
/// #[eval_step]
/// fn look(x: &Tensor) -> Summary {
///     step.input(x).tap("input").relu().tap("output");
///     step.taps()
/// }
///
/// let taps = look(&Tensor::from_vec(vec![-4.0_f32, 2.0], [2]));
/// assert_eq!(taps.get("output")?.unwrap().mean, 1.0);
/// println!("{taps}");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Summary {
    /// Each name with its number of elements, or the reason why it has no statistics.
    names: Vec<(String, Result<usize, &'static str>)>,
    measures: Option<Tensor>,
}

impl Summary {
    #[track_caller]
    pub(super) fn new(entries: Vec<(String, Result<Var, &'static str>)>) -> Self {
        let measures = measure(&Vec::from_iter(entries.iter().flat_map(|(_, value)| value)));
        let names = entries
            .into_iter()
            .map(|(name, value)| (name, value.map(|value| value.numel())));
        Summary {
            names: names.collect(),
            measures,
        }
    }

    /// Each name in order, with its statistics unless it is a parameter with no gradient. This waits
    /// for the device.
    pub fn rows(&self) -> Result<Vec<(&str, Option<Statistics>)>> {
        let numbers = self
            .measures
            .as_ref()
            .map_or(Ok(Vec::new()), Tensor::to_vec)?;
        let mut rest = numbers.as_chunks().0;
        let rows = self.names.iter().map(|(name, count)| {
            let row = count
                .ok()
                .and_then(|count| Some(statistics(count, rest.split_off(..pieces(count))?)));
            (name.as_str(), row)
        });
        Ok(rows.collect())
    }

    /// The statistics under this name, if there are any.
    pub fn get(&self, name: &str) -> Result<Option<Statistics>> {
        Ok(self
            .rows()?
            .into_iter()
            .find_map(|(own, row)| row.filter(|_| own == name)))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Printing a failure does not count as handling it, so its step still reports it.
        let failure = self
            .measures
            .as_ref()
            .and_then(|measures| measures.promise.force().err());
        let rows = match failure.map_or_else(|| self.rows(), Err) {
            Ok(rows) => rows,
            Err(error) => return write!(f, "<statistics that failed: {error}>"),
        };
        let width = rows
            .iter()
            .map(|(name, _)| name.chars().count())
            .fold(4, usize::max);
        write!(
            f,
            "{:width$}  {:>10}  {:>10}  {:>10}  {:>10}",
            "name", "mean", "std", "largest", "non-finite"
        )?;
        for ((name, row), (_, reason)) in rows.iter().zip(&self.names) {
            match row {
                Some(Statistics {
                    mean,
                    std,
                    largest,
                    non_finite,
                }) => {
                    // One bad element among millions must not print as none.
                    let percent = (non_finite * 1e4).ceil() / 100.0;
                    write!(
                        f,
                        "\n{name:width$}  {mean:>10.3e}  {std:>10.3e}  {largest:>10.3e}  {percent:>9.2}%"
                    )?
                }
                None => write!(f, "\n{name:width$}  {}", reason.err().unwrap_or_default())?,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl TensorBoard {
    /// Adds a point to four curves for each name: `TAG/NAME/mean`, `std`, `largest` and `non_finite`.
    pub fn summary(&mut self, tag: &str, summary: &Summary, step: usize) -> Result<()> {
        for (name, row) in summary.rows()? {
            let Some(row) = row else { continue };
            let curves = [
                ("mean", row.mean),
                ("std", row.std),
                ("largest", row.largest),
                ("non_finite", row.non_finite),
            ];
            for (curve, value) in curves {
                self.scalar(&format!("{tag}/{name}/{curve}"), value, step)?;
            }
        }
        Ok(())
    }
}
