//! The page's two charts, as SVG. A shape's `data-tip` shows on hover.

use std::{cmp::Reverse, fmt::Write};

use super::text::{Sources, escaped};
use crate::{
    error::Site,
    memory::{Bytes, Footprint, MemoryKind, Peak, Sample, Timeline},
    sorting::Sorting,
};

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 76.0;
const RIGHT: f64 = 12.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 26.0;

/// Smaller values than these would be under a pixel.
const MAX_DRAWN: usize = 4000;

/// Bytes against a count.
struct Chart {
    svg: String,
    height: f64,
    count: usize,
    bytes: usize,
}

/// The smallest of 1, 2 or 5 times a power of ten that is at least `least`.
fn round_step(least: usize) -> usize {
    let steps = (0..).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_usize.pow(power)));
    steps
        .into_iter()
        .find(|step| *step >= least)
        .expect("the steps are endless")
}

impl Chart {
    fn new(id: &str, height: f64, count: usize, unit: &str, bytes: usize) -> Self {
        let mut chart = Chart {
            svg: format!(
                r#"<svg id="{id}" viewBox="0 0 {WIDTH} {height}" role="img" aria-label="memory by {unit}">"#
            ),
            height,
            count: count.max(1),
            bytes: (bytes + bytes / 20).max(1),
        };
        for tick in (0..=chart.bytes).step_by((chart.bytes / 6).next_power_of_two()) {
            let (y, label) = (chart.y(tick), Bytes(tick));
            let (end, before) = (WIDTH - RIGHT, LEFT - 6.0);
            let _ = write!(
                chart.svg,
                r#"<path class="grid" d="M{LEFT} {y:.1}H{end}"/><text class="y" x="{before}" y="{y:.1}">{label}</text>"#
            );
        }
        for tick in (0..=count).step_by(round_step(count / 8)) {
            let (x, y) = (chart.x(tick), height - 8.0);
            let label = if tick == 0 {
                unit.to_owned()
            } else {
                tick.to_string()
            };
            let _ = write!(
                chart.svg,
                r#"<text class="x" x="{x:.1}" y="{y}">{label}</text>"#
            );
        }
        chart
    }

    fn x(&self, count: usize) -> f64 {
        LEFT + (WIDTH - LEFT - RIGHT) * count.min(self.count) as f64 / self.count as f64
    }

    fn y(&self, bytes: usize) -> f64 {
        self.height - BOTTOM - (self.height - BOTTOM - TOP) * bytes as f64 / self.bytes as f64
    }

    fn rectangle(
        &mut self,
        paint: &str,
        [from, to]: [usize; 2],
        [low, high]: [usize; 2],
        tip: &str,
    ) {
        let (x, y) = (self.x(from), self.y(high));
        let (width, height, tip) = (self.x(to) - x, self.y(low) - y, escaped(tip.trim_end()));
        let _ = write!(
            self.svg,
            r#"<rect {paint} x="{x:.2}" y="{y:.2}" width="{width:.2}" height="{height:.2}" data-tip="{tip}"/>"#
        );
    }

    fn finish(self) -> String {
        self.svg + "</svg>"
    }
}

pub(super) fn over_steps(timeline: &Timeline, steps: usize) -> String {
    let (samples, each) = (&timeline.samples, timeline.steps_per_sample());
    let top = samples
        .iter()
        .map(|sample| sample.reserved.max(sample.peak))
        .max();
    let mut chart = Chart::new("steps", 200.0, steps, "step", top.unwrap_or(0));
    let heights = |sample: &Sample| [sample.reserved, sample.peak, sample.held];
    for (layer, class) in ["reserved", "peak", "held"].into_iter().enumerate() {
        let mut outline = format!("M{LEFT} {:.1}", chart.y(0));
        for (index, sample) in samples.iter().enumerate() {
            let _ = write!(
                outline,
                "V{:.1}H{:.1}",
                chart.y(heights(sample)[layer]),
                chart.x((index + 1) * each)
            );
        }
        let _ = write!(
            chart.svg,
            r#"<path class="{class}" d="{outline}V{:.1}Z"/>"#,
            chart.y(0)
        );
    }
    for (index, sample) in samples.iter().enumerate() {
        let (from, to) = (index * each, steps.min((index + 1) * each));
        let when = if to == from + 1 {
            format!("step {to}")
        } else {
            format!("steps {} to {to}", from + 1)
        };
        let [reserved, peak, held] = heights(sample).map(Bytes);
        let tip =
            format!("{when}\nreserved {reserved}\nlive at the peak {peak}\nlive at the end {held}");
        chart.rectangle(r#"class="column""#, [from, to], [0, chart.bytes], &tip);
    }
    chart.finish()
}

/// Lines in turn are a golden angle apart, so neighbours never look alike.
fn hue(seen: &mut Vec<Site>, site: Site) -> usize {
    let index = seen
        .iter()
        .position(|known| *known == site)
        .unwrap_or(seen.len());
    seen.extend((index == seen.len()).then_some(site));
    (210 + 137 * index) % 360
}

/// Each value at its place in the arena, above what the step does not own.
pub(super) fn over_kernels(peak: &Peak, program: &Footprint, sources: &mut Sources) -> String {
    let lasting = [
        MemoryKind::Weights,
        MemoryKind::Optimizer,
        MemoryKind::Tensors,
    ]
    .map(|kind| (kind, peak.by_kind[kind as usize]));
    let kernels = program
        .residents
        .iter()
        .map(|value| value.last + 1)
        .max()
        .unwrap_or(1);
    let top = lasting.iter().map(|(_, bytes)| bytes).sum::<usize>() + program.extent();
    let mut chart = Chart::new("values", 360.0, kernels, "kernel", top);
    let mut floor = 0;
    for (kind, bytes) in lasting {
        let label = format!("{kind}: {}", Bytes(bytes));
        chart.rectangle(
            &format!(r#"class="{kind}""#),
            [0, kernels],
            [floor, floor + bytes],
            &label,
        );
        if chart.y(floor) - chart.y(floor + bytes) >= 12.0 {
            let _ = write!(
                chart.svg,
                r#"<text class="band" x="{}" y="{:.1}">{label}</text>"#,
                LEFT + 8.0,
                chart.y(floor + bytes / 2)
            );
        }
        floor += bytes;
    }
    let (mut values, mut seen) = (Vec::from_iter(&program.residents), Vec::new());
    values.order_by(|value| Reverse(value.bytes));
    for value in values.into_iter().take(MAX_DRAWN) {
        let (paint, what) = match value.kind {
            MemoryKind::Workspace => (r#"class="workspace""#.to_owned(), "workspace of".to_owned()),
            _ => (
                format!(
                    r#"class="value" fill="hsl({} 55% 62%)""#,
                    hue(&mut seen, value.site)
                ),
                format!("{:?} from", value.meta),
            ),
        };
        let tip = format!(
            "{}, {what} {}\n{}\n{}",
            Bytes(value.bytes),
            value.op,
            value.site,
            sources.quote(value.site)
        );
        let low = floor + value.offset;
        chart.rectangle(
            &paint,
            [value.first, value.last + 1],
            [low, low + value.bytes],
            &tip,
        );
    }
    let x = (chart.x(program.peak_time) + chart.x(program.peak_time + 1)) / 2.0;
    let _ = write!(
        chart.svg,
        r#"<path class="moment" d="M{x:.1} {TOP}V{:.1}"/>"#,
        chart.y(0)
    );
    chart.finish()
}
