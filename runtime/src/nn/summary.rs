//! A model as a table.

use std::fmt::Write;

use super::visitor::Member;
use crate::{device::Device, memory::Bytes, tensor::Param};

fn grouped(count: usize) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

pub(super) fn table(members: &[Member]) -> String {
    let mut rows = vec![["name", "type", "shape", "count", "device", ""].map(String::from)];
    let (mut params, mut trained, mut bytes) = (0, 0, 0);
    for Member {
        name,
        aliases,
        store,
        is_param,
        ..
    } in members
    {
        let (count, frozen) = (store.shape.numel(), Param(store.clone()).is_frozen());
        params += count * usize::from(*is_param);
        trained += count * usize::from(*is_param && !frozen);
        bytes += store.form().stored(store.shape).bytes();
        let mut notes = Vec::from_iter(aliases.iter().map(|alias| format!("tied to {alias}")));
        notes.extend(frozen.then(|| "frozen".into()));
        notes.extend(
            store
                .form()
                .quantization
                .map(|format| format!("{format:?}")),
        );
        notes.extend((!is_param).then(|| "buffer".into()));
        rows.push([
            name.clone(),
            store.dtype().to_string(),
            format!("{:?}", store.shape),
            grouped(count),
            Device::at(store.place()).to_string(),
            notes.join(", "),
        ]);
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [a, b, c, d, e] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut text = String::new();
    for [name, dtype, shape, count, device, notes] in &rows {
        let line = format!("{name:a$}  {dtype:b$}  {shape:c$}  {count:>d$}  {device:e$}  {notes}");
        let _ = writeln!(text, "{}", line.trim_end());
    }
    text + &format!(
        "{} parameters, {} of them trained; {}",
        grouped(params),
        grouped(trained),
        Bytes(bytes)
    )
}
