//! Text for the page: escaping it, and quoting the user's source.

use std::fmt::Display;

use rustc_hash::FxHashMap;

use crate::error::Site;

const MAX_SOURCE_BYTES: u64 = 4 << 20;
const MAX_QUOTED_CHARS: usize = 160;

/// Safe between tags and in a quoted attribute.
pub(super) fn escaped(text: impl Display) -> String {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
    ];
    entities.iter().fold(text.to_string(), |text, (c, entity)| {
        text.replace(*c, entity)
    })
}

/// The lines of each source file that has been asked for. One that cannot be read has none.
#[derive(Default)]
pub(super) struct Sources(FxHashMap<&'static str, Vec<String>>);

impl Sources {
    pub fn quote(&mut self, site: Site) -> String {
        let lines = self.0.entry(site.file()).or_insert_with(|| {
            let is_source = std::fs::metadata(site.file())
                .is_ok_and(|file| file.is_file() && file.len() <= MAX_SOURCE_BYTES);
            let text = is_source
                .then(|| std::fs::read_to_string(site.file()).ok())
                .flatten();
            text.unwrap_or_default()
                .lines()
                .map(str::to_owned)
                .collect()
        });
        let line = lines.get((site.line() as usize).wrapping_sub(1));
        line.map(|line| line.trim().chars().take(MAX_QUOTED_CHARS).collect())
            .unwrap_or_default()
    }
}
