//! Sentence pairs as text: read from a file, or made up.

use std::path::Path;

use stepscope::prelude::*;

use crate::common::{self, Outcome};

pub struct Sentences {
    pub line: usize,
    pub source: String,
    pub target: String,
}

/// One pair a line, with a tab between. Further columns, such as a credit, are ignored.
pub fn read(path: &Path) -> Outcome<Vec<Sentences>> {
    let mut pairs = Vec::new();
    for (text, line) in common::read_text(path)?.lines().zip(1..) {
        if text.trim().is_empty() {
            continue;
        }
        let mut columns = text.split('\t').map(str::trim);
        let fault = match (columns.next(), columns.next()) {
            (Some(""), Some(_)) => "the sentence before the tab is missing",
            (Some(_), Some("")) => "the translation after the tab is missing",
            (Some(source), Some(target)) => {
                let (source, target) = (source.to_owned(), target.to_owned());
                pairs.push(Sentences {
                    line,
                    source,
                    target,
                });
                continue;
            }
            _ => "expected a sentence, a tab and its translation, but there is no tab",
        };
        return Err(format!("{path:?}, line {line}: {fault}").into());
    }
    // Quotes are text, unless a spreadsheet has put them around every sentence.
    if pairs
        .iter()
        .all(|pair| unquoted(&pair.source).and(unquoted(&pair.target)).is_some())
    {
        for text in pairs
            .iter_mut()
            .flat_map(|pair| [&mut pair.source, &mut pair.target])
        {
            *text = unquoted(text).unwrap_or_default();
        }
    }
    Ok(pairs)
}

fn unquoted(text: &str) -> Option<String> {
    Some(
        text.strip_prefix('"')?
            .strip_suffix('"')?
            .replace("\"\"", "\""),
    )
}

type Words = [(&'static str, &'static str); 6];

const ADJECTIVES: Words = [
    ("red", "ruĝa"),
    ("small", "malgranda"),
    ("old", "maljuna"),
    ("happy", "feliĉa"),
    ("quick", "rapida"),
    ("wise", "saĝa"),
];
const NOUNS: Words = [
    ("cat", "kato"),
    ("dog", "hundo"),
    ("bird", "birdo"),
    ("horse", "ĉevalo"),
    ("child", "infano"),
    ("fish", "fiŝo"),
];
const VERBS: Words = [
    ("sees", "vidas"),
    ("hears", "aŭdas"),
    ("follows", "sekvas"),
    ("finds", "trovas"),
    ("loves", "amas"),
    ("helps", "helpas"),
];

/// English and Esperanto sentences of one to three clauses.
pub fn make_up() -> Result<Vec<Sentences>> {
    const COUNT: usize = 4000;
    const DRAWS: usize = 1 + 3 * 5;
    let dice = Tensor::randint(0..6, [COUNT * DRAWS]).to_vec::<i64>()?;
    let pair = |(dice, line): (&[i64], usize)| {
        let clause = |dice: &[i64]| {
            let [a, n, v, b, o] = [
                (ADJECTIVES, 0),
                (NOUNS, 1),
                (VERBS, 2),
                (ADJECTIVES, 3),
                (NOUNS, 4),
            ]
            .map(|(words, die)| words[dice[die] as usize]);
            (
                format!("the {} {} {} the {} {}", a.0, n.0, v.0, b.0, o.0),
                format!("la {} {} {} la {}n {}n", a.1, n.1, v.1, b.1, o.1),
            )
        };
        let clauses = dice[1..]
            .chunks(5)
            .take(1 + dice[0] as usize % 3)
            .map(clause);
        let (source, target): (Vec<_>, Vec<_>) = clauses.unzip();
        Sentences {
            line,
            source: source.join(" and ") + ".",
            target: target.join(" kaj ") + ".",
        }
    };
    Ok(dice.chunks(DRAWS).zip(1..).map(pair).collect())
}
