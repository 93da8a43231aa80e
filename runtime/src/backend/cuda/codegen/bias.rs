//! Attention's bias as a CUDA type, which its kernels take as a parameter and ask for each score.

use std::{fmt::Write, sync::Arc};

use super::{c_type, text::rounded_value};
use crate::{
    backend::Arg,
    kernel::{Access, Map, Op},
    shape::Shape,
};

/// The name that the definition gives its type.
pub(in crate::backend::cuda) const BIAS: &str = "Bias";

pub(in crate::backend::cuda) struct BiasCode {
    /// No size is part of it, beyond which strides are zero or one.
    pub definition: Arc<str>,
    words: Vec<i64>,
    /// The words that an operand's address is added to, each with that operand.
    addresses: Vec<(usize, usize)>,
    /// For each dimension of the map: its variable, and the scores' dimension that it is part of.
    point: Vec<(String, usize)>,
}

const POINT: [&str; 4] = ["b", "h", "query", "key"];

impl BiasCode {
    pub fn new(map: &Map, scores: Shape) -> Self {
        let mut code = BiasCode {
            definition: Arc::default(),
            words: vec![0],
            addresses: Vec::new(),
            point: Vec::new(),
        };
        let mut body = code.coordinates(&map.domain.sizes, scores);
        for (r, step) in map.code.iter().enumerate() {
            let args = Vec::from_iter(step.args.iter().map(|arg| format!("r{arg}")));
            let (stored, index) = (c_type(step.dtype), args.last());
            let access = || step.access.as_deref().expect("it has one");
            let value = match step.op {
                Op::Scalar(scalar) => {
                    let types = step
                        .args
                        .iter()
                        .map(|arg| map.code[usize::from(*arg)].dtype);
                    rounded_value(scalar, step.dtype, &args, types)
                }
                Op::Checked { bound, tag } => {
                    let [bound, tag] = [bound as i64, tag.into()].map(|word| code.word(word));
                    format!(
                        "checked_softly({}, {bound}, {tag}, is_bad, signals)",
                        args[0]
                    )
                }
                Op::Load(operand) => {
                    code.addresses.push((code.words.len(), operand as usize));
                    let start = code.word((access().offset * step.dtype.size() as isize) as i64);
                    let (inside, offset) = (code.inside(access()), code.offset(access(), index));
                    format!(
                        "{inside} ? widen(reinterpret_cast<const {stored}*>({start})[{offset}]) : 0"
                    )
                }
                Op::Position => code.position(access(), index),
                Op::Uniform => format!(
                    "uniform_at({}, {})",
                    code.position(access(), index),
                    args[0]
                ),
                Op::Inside => code.inside(access()),
                Op::Reduce(_) | Op::Store(_) => unreachable!("a bias does neither"),
            };
            let _ = writeln!(body, "Wide<{stored}> r{r} = {value};");
        }
        let (words, last) = (code.words.len(), map.code.len() - 1);
        let head = "INLINE auto at(int b, int h, int query, int key, bool& is_bad, Signals* signals) const";
        code.definition = format!(
            "struct {BIAS} {{\ni64 words[{words}];\n{head} {{\n{body}return r{last};\n}}\n}};\n"
        )
        .into();
        code
    }

    /// The parameter's bytes.
    pub fn bytes(&self, operands: &[Arg]) -> Vec<u8> {
        let mut words = self.words.clone();
        for &(word, operand) in &self.addresses {
            words[word] = words[word].wrapping_add_unsigned(operands[operand].address);
        }
        bytemuck::cast_slice(&words).to_vec()
    }

    /// Names the map's dimensions, and gives the code that finds those that were split off.
    fn coordinates(&mut self, sizes: &[usize], scores: Shape) -> String {
        let (mut body, mut dim, mut inner) = (String::new(), 0, scores[0]);
        for &size in sizes {
            let mut name = POINT[dim].to_string();
            inner /= size;
            if size < scores[dim] {
                let [inner, size] = [inner, size].map(|number| self.word(number as i64));
                name = format!("c{}", self.point.len());
                let whole = POINT[dim];
                let _ = writeln!(
                    body,
                    "int {name} = u32({whole}) / u32({inner}) % u32({size});"
                );
            }
            self.point.push((name, dim));
            if inner == 1 && dim < 3 {
                dim += 1;
                inner = scores[dim];
            }
        }
        body
    }

    fn word(&mut self, value: i64) -> String {
        self.words.push(value);
        format!("words[{}]", self.words.len() - 1)
    }

    fn position(&mut self, access: &Access, index: Option<&String>) -> String {
        format!(
            "{} + {}",
            self.word(access.offset as i64),
            self.offset(access, index)
        )
    }

    fn offset(&mut self, access: &Access, index: Option<&String>) -> String {
        let mut terms = vec!["0ll".to_string()];
        // Lest a batch of one, or one head, compile another kernel.
        let is_spread = access.strides.iter().any(|stride| *stride != 0);
        for ((name, dim), stride) in self.point.clone().into_iter().zip(access.strides) {
            match stride {
                0 if dim >= 2 || !is_spread => {}
                1 if dim >= 2 => terms.push(name),
                _ if i32::try_from(stride).is_ok() => {
                    terms.push(format!("i64({name}) * int({})", self.word(stride as i64)))
                }
                _ => terms.push(format!("{name} * {}", self.word(stride as i64))),
            }
        }
        if let Some(index) = index.filter(|_| access.index_stride != 0) {
            terms.push(format!(
                "{index} * {}",
                self.word(access.index_stride as i64)
            ));
        }
        terms.join(" + ")
    }

    fn inside(&mut self, access: &Access) -> String {
        let mut terms = vec!["true".to_string()];
        for ((name, _), range) in self
            .point
            .clone()
            .into_iter()
            .zip(access.valid.iter().flatten())
        {
            let [start, len] = [range.start, range.len()].map(|number| self.word(number as i64));
            terms.push(format!("u32({name} - int({start})) < u32({len})"));
        }
        terms.join(" && ")
    }
}
