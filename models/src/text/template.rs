//! A model's chat template, run as `transformers` runs it.

use std::{collections::BTreeMap, fmt::Write, io, ops::Range};

use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::Message;

/// Finding the replies renders a chat a few times for each.
const MAX_MESSAGES: usize = 2000;
const MAX_INSTRUCTIONS: u64 = 20_000_000;

/// Stands for a reply. It is in Unicode's private area.
const MARK: &str = "\u{f8f0}reply\u{f8f1}";

pub struct Template {
    environment: Environment<'static>,
    eos_token: String,
}

/// A template's own variables.
type Arguments = serde_json::Map<String, serde_json::Value>;

/// The separators of Python's `json.dumps`.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let written = match options
        .get::<Option<usize>>("indent")?
        .map(|width| " ".repeat(width.min(16)))
    {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(indent.as_bytes()),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("`ensure_ascii` is not implemented"));
    }
    options.assert_all_used()?;
    written
        .map_err(invalid)
        .and_then(|()| String::from_utf8(bytes).map_err(invalid))
}

fn now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(invalid)
        .map(|()| text)
}

/// `transformers` has tags around replies, which print nothing. Ours are found without them.
fn without_reply_tags(source: &str) -> String {
    let tags = source.split("{%").map(|rest| {
        let inner = rest.split("%}").next().unwrap_or_default();
        match inner.trim_matches(['-', '+', ' ']) {
            "generation" => rest.replacen("generation", "if true", 1),
            "endgeneration" => rest.replacen("endgeneration", "endif", 1),
            _ => rest.to_owned(),
        }
    });
    Vec::from_iter(tags).join("{%")
}

pub fn common_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b)
        .take_while(|(a, b)| a == b)
        .map(|(same, _)| same.len_utf8())
        .sum()
}

impl Template {
    /// `special` has `bos_token` and the like.
    pub fn new(source: &str, special: &BTreeMap<&'static str, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(invalid(message))
        });
        environment.add_function("strftime_now", now);
        environment.add_filter("tojson", to_json);
        // Jinja's `none` is not, and templates tell by this whether there are tools.
        environment.add_test("iterable", |value: &Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        special
            .iter()
            .for_each(|(name, token)| environment.add_global(*name, token.clone()));
        environment.add_template_owned("chat", without_reply_tags(source))?;
        Ok(Template {
            environment,
            eos_token: special.get("eos_token").cloned().unwrap_or_default(),
        })
    }

    /// With `invites_reply`, it ends where a reply would start.
    pub fn render(
        &self,
        messages: &[Message],
        tools: &serde_json::Value,
        arguments: &Arguments,
        invites_reply: bool,
    ) -> Result<String, String> {
        if messages.len() > MAX_MESSAGES {
            return Err(format!(
                "the chat has {} messages, and the most is {MAX_MESSAGES}",
                messages.len()
            ));
        }
        let mut context = Arguments::from_iter([("documents".to_owned(), serde_json::Value::Null)]);
        context.extend(arguments.clone());
        context.insert("messages".into(), serde_json::json!(messages));
        context.insert("add_generation_prompt".into(), invites_reply.into());
        if !tools.is_null() || !context.contains_key("tools") {
            context.insert("tools".into(), tools.clone());
        }
        let text = self
            .environment
            .get_template("chat")
            .and_then(|template| template.render(Serde(&context)));
        text.map_err(|cause| format!("the model's chat template refuses it: {cause}"))
    }

    /// A whole chat, and where its replies lie in that: from the end of what invites each to the end of
    /// what changes when it is replaced.
    pub fn render_marked(
        &self,
        messages: &[Message],
        tools: &serde_json::Value,
        arguments: &Arguments,
    ) -> Result<(String, Vec<Range<usize>>), String> {
        let render = |messages: &[Message]| self.render(messages, tools, arguments, false);
        let (text, mut replies) = (render(messages)?, Vec::<Range<usize>>::new());
        for (at, reply) in messages
            .iter()
            .enumerate()
            .filter(|(_, message)| message.is_learned())
        {
            let with =
                |other: &[Message]| render(&[&messages[..at], other, &messages[at + 1..]].concat());
            let left_out = |part| {
                format!(
                    "the model's chat template leaves out {part}message {}",
                    at + 1
                )
            };
            if reply.calls_tools() {
                let mut bare = reply.clone();
                bare.more.shift_remove("tool_calls");
                if with(&[bare]).is_ok_and(|other| other == text) {
                    return Err(left_out("the `tool_calls` of "));
                }
            }
            let mut span = match with(&[Message::assistant(MARK)]) {
                Ok(other) => marked_span(&text, &other).ok_or_else(|| left_out(""))?,
                // Mistral's wants the other turns to alternate, so no plain reply can stand for a call.
                Err(refusal) => (with(&[]).ok())
                    .and_then(|other| self.cut_span(&text, &other))
                    .ok_or(refusal)?,
            };
            if text[span.clone()].trim().is_empty() {
                return Err(format!(
                    "message {} is an empty reply in the model's chat template",
                    at + 1
                ));
            }
            // The model writes whatever the template adds after the invitation, such as Qwen3's `<think>`.
            let earliest = replies.last().map_or(0, |last| last.end);
            if at > 0
                && let Ok(invitation) = self.render(&messages[..at], tools, arguments, true)
                && text.starts_with(&invitation)
                && (earliest..span.end).contains(&invitation.len())
            {
                span.start = invitation.len();
            }
            replies.push(span);
        }
        Ok((text, replies))
    }

    /// The one piece of `text` that `other` lacks, but for the token that ends it.
    fn cut_span(&self, text: &str, other: &str) -> Option<Range<usize>> {
        let kept = common_bytes(other.chars().rev(), text.chars().rev());
        let before = &other[..other.len() - kept];
        let piece = text[..text.len() - kept].strip_prefix(before)?;
        let piece = piece.strip_suffix(&self.eos_token).unwrap_or(piece);
        Some(before.len()..before.len() + piece.len())
    }
}

/// What `text` has where `other` has the mark.
fn marked_span(text: &str, other: &str) -> Option<Range<usize>> {
    let (before, after) = other.split_once(MARK)?;
    let start = common_bytes(before.chars(), text.chars());
    Some(start..text.len() - common_bytes(after.chars().rev(), text[start..].chars().rev()))
}
