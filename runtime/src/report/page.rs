//! The memory report as one HTML page.

use std::fmt::Display;

use super::{
    charts,
    text::{Sources, escaped},
};
use crate::{
    device::Device,
    memory::{Bytes, Peak, PlannedValue},
};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// The rows of a table.
const LISTED: usize = 15;

fn tagged(tag: &str, text: impl Display) -> String {
    format!("<{tag}>{}</{tag}>", escaped(text))
}

/// Sets the parts between backticks as code.
fn with_code(sentence: &str) -> String {
    let parts = sentence
        .split('`')
        .zip(["span", "code"].into_iter().cycle());
    parts.map(|(part, tag)| tagged(tag, part)).collect()
}

fn table<const N: usize>(
    id: &str,
    heads: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let heads = heads.map(|head| tagged("th", head)).concat();
    let rows = String::from_iter(
        rows.map(|row| format!("<tr>{}</tr>", row.map(|cell| tagged("td", cell)).concat())),
    );
    format!(r#"<table id="{id}"><tr>{heads}</tr>{rows}</table>"#)
}

fn summary(device: &Device) -> String {
    let memory = device.memory();
    let figures = [
        ("live at the peak", memory.peak_allocated),
        ("reserved at the peak", memory.peak_reserved),
        ("live now", memory.allocated),
        ("reserved now", memory.reserved),
    ];
    let figures = figures
        .map(|(name, bytes)| format!("<div><b>{}</b>{name}</div>", Bytes(bytes)))
        .concat();
    let mut findings = String::from_iter(
        device
            .diagnose()
            .iter()
            .map(|finding| format!("<li>{}</li>", with_code(&finding.to_string()))),
    );
    if findings.is_empty() {
        findings = r#"<li class="healthy">Nothing piles up, and little is idle.</li>"#.to_owned();
    }
    format!(
        r#"<header><h1>Memory on {device}</h1>{figures}</header><ul id="findings">{findings}</ul>"#
    )
}

fn largest_step(step: usize, peak: &Peak, sources: &mut Sources) -> Option<String> {
    let program = peak.program.as_ref()?;
    let chart = charts::over_kernels(peak, program, sources);
    let rows = PlannedValue::largest(program.at_peak(), LISTED)
        .into_iter()
        .map(|value| {
            let what = format!("{} {:?} from {}", value.dtype, value.shape, value.op);
            [
                Bytes(value.bytes).to_string(),
                what,
                value.location.to_string(),
                sources.quote(value.location),
            ]
        });
    Some(format!(
        "<h2>The largest step <small>step {step}, {}: each box is a value, coloured by its line, and the dashes mark the peak</small></h2>\
         {chart}<h2>The largest values at that peak</h2>{}",
        Bytes(peak.bytes()),
        table("largest", ["size", "value", "line", "source"], rows),
    ))
}

fn choices(device: &Device, sources: &mut Sources) -> Option<String> {
    let (step, outlay) = device
        .if_open()?
        .pool
        .allocator()
        .history
        .last_outlay
        .clone()?;
    let rows = outlay.choices.iter().take(LISTED).map(|choice| {
        [
            Bytes(choice.bytes).to_string(),
            choice.saving.to_string(),
            choice.location.to_string(),
            sources.quote(choice.location),
        ]
    });
    Some(format!(
        "<h2>What was done to fit <small>step {step}, in about {:.2} times the time</small></h2>{}",
        outlay.slowdown(),
        table("choices", ["size", "choice", "line", "source"], rows)
    ))
}

fn holders(device: &Device, sources: &mut Sources) -> String {
    let holders = device.holders();
    let rows = holders.iter().take(LISTED).map(|holder| {
        let what = holder.name.as_ref().map_or_else(
            || format!("{} ({})", holder.kind, holder.count),
            |name| format!("{name} ({})", holder.kind),
        );
        [
            Bytes(holder.bytes).to_string(),
            what,
            holder.location.to_string(),
            sources.quote(holder.location),
        ]
    });
    format!(
        "<h2>Holders now <small>the largest {} of {}</small></h2>{}",
        holders.len().min(LISTED),
        holders.len(),
        table("holders", ["size", "holder", "line", "source"], rows)
    )
}

pub(super) fn render(device: &Device) -> String {
    let history = device.if_open().map(|open| {
        let history = &open.pool.allocator().history;
        (
            history.steps,
            history.timeline.clone(),
            history.largest.clone(),
        )
    });
    let (steps, timeline, largest) = history.unwrap_or_default();
    let mut sources = Sources::default();
    let over_steps = match steps {
        0 => "<p>No step has run since the device was opened.</p>".to_owned(),
        _ => charts::over_steps(&timeline, steps),
    };
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Memory on {device}</title>
<style>{STYLE}</style>
{}
<h2>Over {steps} steps <small><i class="reserved"></i>reserved <i class="peak"></i>live at the step's peak <i class="held"></i>live at its end</small></h2>
{over_steps}
{}
{}
{}
<div id="tip" hidden></div>
<script>{SCRIPT}</script>
</html>
"#,
        summary(device),
        largest
            .and_then(|(step, peak)| largest_step(step, &peak, &mut sources))
            .unwrap_or_default(),
        choices(device, &mut sources).unwrap_or_default(),
        holders(device, &mut sources),
    )
}
