//! Writing a map's kernel.
//!
//! Each register is an array with an element for each point of a pack, or just one if they all agree.

use std::fmt::Write;

use super::{KERNEL, MapCode, Reach, Step, Stride, c_type};
use crate::{
    dtype::DType,
    kernel::{Binary, Op, Reduction, Register, Scalar, Selection, Unary, When, selected},
};

/// A pass that stores nothing, and has no more instructions than this, is unrolled to have more
/// loads in flight.
const SHORT_PASS: u32 = 8;

/// Half the `UNITS` of `points.cuh`, so that two steps' loads at least are in flight.
const MAX_UNITS_A_STEP: usize = 4;

struct Writer<'a> {
    code: &'a MapCode,
    text: String,
}

macro_rules! line {
    ($writer:expr, $($format:tt)*) => { _ = writeln!($writer.text, $($format)*) };
}

impl MapCode {
    /// The kernel takes a `Member` or a `Table` of them, the signals, the tickets and a pass. A
    /// member whose items are split among blocks runs that pass only, and any other runs them all.
    pub fn definition(&self) -> String {
        let mut out = Writer {
            code: self,
            text: String::new(),
        };
        let (rank, [words, numbers], pack) = (self.rank, self.member_lengths(), self.pack());
        line!(
            out,
            "using Int = {};",
            if self.is_wide { "i64" } else { "i32" }
        );
        line!(out, "using Own = Member<Int, {rank}, {words}, {numbers}>;");
        line!(
            out,
            "static_assert(sizeof(Own) == {});",
            self.member_bytes()
        );
        line!(
            out,
            "template <int N> INLINE void run(const Own& m, u32 block, Signals* signals, u32* tickets, u32 pass) {{"
        );
        out.body();
        line!(out, "}}");
        let (table, member) = match self.capacity {
            1 => ("Own".into(), "table"),
            capacity => (
                format!("Table<Own, {capacity}>"),
                "table.entries[table.find(block)]",
            ),
        };
        line!(
            out,
            "__global__ void __launch_bounds__(THREADS) {KERNEL}(const __grid_constant__ {table} table, Signals* signals, u32* tickets, u32 pass) {{"
        );
        line!(out, "await_previous_kernel();");
        match self.when {
            When::Always => {}
            When::UnlessCancelled => line!(out, "if (signals->cancels()) return;"),
            When::IfCancelled => line!(out, "if (!signals->cancels()) return;"),
        }
        line!(out, "u32 block = blockIdx.x;\nconst Own& m = {member};");
        if pack > 1 {
            line!(
                out,
                "if (block < m.geometry.packed_blocks) return run<{pack}>(m, block, signals, tickets, pass);"
            );
        }
        line!(
            out,
            "run<1>(m, block - m.geometry.packed_blocks, signals, tickets, pass);\n}}"
        );
        out.text
    }
}

/// The type's least and greatest values.
fn extremes(dtype: DType) -> [&'static str; 2] {
    match dtype.is_float() {
        true => ["-infinity()", "infinity()"],
        false => ["-0x7fffffffffffffff - 1", "0x7fffffffffffffff"],
    }
}

/// A reduction's first value, and the name of its operation.
fn reduction(step: &Step) -> (String, &'static str) {
    let (start, name) = match step.op {
        Op::Reduce(Reduction::Max) => (extremes(step.dtype)[0], "Max"),
        Op::Reduce(Reduction::Min) => (extremes(step.dtype)[1], "Min"),
        _ => ("0", "Add"),
    };
    (format!("Wide<{}>({start})", c_type(step.dtype)), name)
}

fn lanes(step: &Step) -> &'static str {
    if step.is_spread { "N" } else { "1" }
}

fn each(lanes: &str) -> String {
    format!("UNROLL for (int j = 0; j < {lanes}; j++)")
}

impl Writer<'_> {
    fn body(&mut self) {
        let MapCode {
            rank,
            reduced,
            stages,
            between,
            ..
        } = self.code;
        let (first, end, may_tile) = (reduced.start, reduced.end, self.code.may_tile());
        line!(
            self,
            "Walker<Int, {rank}, {first}, {end}, N, {may_tile}> at(m.geometry, block);"
        );
        if !self.code.reduces() {
            line!(self, "if (!at.exists) return;");
        }
        for (pass, code) in stages.passes.iter().enumerate() {
            self.steps(between[pass]);
            self.pass(pass, *code);
        }
        if let Some(last) = stages.passes.last() {
            // If the last pass reduces, only one block of a split item has come this far.
            let is_alone = self
                .code
                .reductions()
                .any(|position| last >> position & 1 == 1);
            line!(
                self,
                "if (!at.exists || at.lane > 0{}) return;",
                if is_alone { "" } else { " || at.split > 0" }
            );
        }
        self.steps(between[stages.passes.len()]);
    }

    fn steps(&mut self, code: Selection) {
        for position in selected(code) {
            if !matches!(self.code.steps[position].op, Op::Reduce(_)) {
                self.step(position);
            }
        }
    }

    fn pass(&mut self, pass: usize, code: Selection) {
        let MapCode { steps, stages, .. } = self.code;
        let count = self.code.reductions().count();
        let all = self.code.reductions().enumerate();
        let own = Vec::from_iter(all.filter(|(_, position)| code >> position & 1 == 1));
        let both = |name| format!("[](auto a, auto b) {{ return op::{name}(a, b); }}");
        for &(_, r) in &own {
            let (step, start) = (&steps[r], reduction(&steps[r]).0);
            line!(self, "Wide<{}> r{r}[{}];", c_type(step.dtype), lanes(step));
            line!(self, "{} r{r}[j] = {start};", each(lanes(step)));
        }
        line!(self, "if (!at.is_split() || pass == {pass}) {{");
        let stores = selected(code).any(|position| matches!(steps[position].op, Op::Store(_)));
        line!(self, "Int steps = at.steps();");
        if code.count_ones() <= SHORT_PASS && !stores {
            line!(
                self,
                "#pragma unroll 4\nfor (Int step = 0; step < steps; step++) {{\nat.go_to(step);"
            );
            self.steps(code);
        } else {
            let loaded = self.start_loop_with_ring(code);
            self.steps(code & !loaded);
        }
        for &(_, r) in &own {
            let (total, term) = (self.element(r as Register), self.element(steps[r].args[0]));
            line!(
                self,
                "{} {total} = op::{}({total}, {term});",
                each("N"),
                reduction(&steps[r]).1
            );
        }
        line!(self, "}}");
        if own.is_empty() {
            return line!(self, "}}");
        }
        for &(_, r) in &own {
            line!(self, "at.combine(r{r}, {});", both(reduction(&steps[r]).1));
        }
        line!(self, "if (at.is_split()) {{");
        for (which, r) in &own {
            line!(
                self,
                "at.template post<{count}>(r{r}, m.words[0], {which}, at.split);"
            );
        }
        line!(
            self,
            "if (!last_to_finish(tickets + m.geometry.first_ticket + at.tile, m.geometry.splits)) return;"
        );
        for &(which, r) in &own {
            let (start, name) = reduction(&steps[r]);
            line!(
                self,
                "at.template collect<{count}>(r{r}, m.words[0], {which}, {start}, {});",
                both(name)
            );
        }
        if pass + 1 < stages.passes.len() {
            line!(self, "return;");
        }
        line!(self, "}}\n}} else {{");
        for (which, r) in &own {
            line!(
                self,
                "at.template recall<{count}>(r{r}, m.words[0], {which});"
            );
        }
        line!(self, "}}");
    }

    /// The compiler cannot move loads ahead of stores that may overwrite them, so a `Ring` makes the
    /// plain ones some steps early. Gives those.
    fn start_loop_with_ring(&mut self, code: Selection) -> Selection {
        let is_plain =
            |reach: Reach| reach.inner == Stride::One && !reach.has_index && !reach.has_ranges;
        let (mut fetches, mut takes) = (String::new(), String::new());
        let (mut units, mut loaded) = (0, 0);
        for r in selected(code) {
            let step = &self.code.steps[r];
            let needed = (self.code.pack() * step.dtype.size()).div_ceil(16);
            if matches!(step.op, Op::Load(_))
                && step.reach.is_some_and(is_plain)
                && units + needed <= MAX_UNITS_A_STEP
            {
                let ([word, strides], stored) = (self.code.firsts(r), c_type(step.dtype));
                let from = format!(
                    "step, {units}, global<{stored}>(m.words[{word}]) + at.offset(m.numbers + {strides})"
                );
                fetches += &format!("Loads::fetch({from});\n");
                takes += &format!("Wide<{stored}> r{r}[N];\nLoads::take(r{r}, {from});\n");
                (units, loaded) = (units + needed, loaded | 1 << r);
            }
        }
        line!(self, "using Loads = Ring<{units}, N>;");
        line!(
            self,
            "auto fetch = [&](Int step) {{\nif (Loads::IS_USED && step < steps) {{"
        );
        line!(
            self,
            "at.go_to(step);\n{fetches}}}\nLoads::end_step();\n}};"
        );
        line!(
            self,
            "#pragma unroll 1\nfor (Int step = 0; step < Loads::DEPTH; step++) fetch(step);"
        );
        line!(
            self,
            "#pragma unroll 1\nfor (Int step = 0; step < steps; step++) {{"
        );
        line!(self, "Loads::await_step();\nat.go_to(step);\n{takes}");
        line!(self, "fetch(step + Loads::DEPTH);\nat.go_to(step);");
        loaded
    }

    fn element(&self, register: Register) -> String {
        let is_spread = self.code.steps[usize::from(register)].is_spread;
        format!("r{register}[{}]", if is_spread { "j" } else { "0" })
    }

    fn step(&mut self, r: usize) {
        let MapCode { steps, rank, .. } = self.code;
        let (step, [word, strides]) = (&steps[r], self.code.firsts(r));
        let (stored, each) = (c_type(step.dtype), each(lanes(step)));
        let args = Vec::from_iter(step.args.iter().map(|arg| self.element(*arg)));
        line!(self, "Wide<{stored}> r{r}[{}];", lanes(step));
        let Some(reach) = step.reach else {
            let value = match step.op {
                Op::Scalar(scalar) => {
                    let types = step.args.iter().map(|arg| steps[usize::from(*arg)].dtype);
                    rounded_value(scalar, step.dtype, &args, types)
                }
                // A thread with no row has reduced nothing, so its index means nothing.
                _ => format!(
                    "!at.exists ? 0 : checked({}, m.words[{word}], signals, m.words[{}])",
                    args[0],
                    word + 1
                ),
            };
            return line!(self, "{each} r{r}[j] = {value};");
        };
        let inside = match reach.has_ranges {
            true => format!(
                "at.inside(m.numbers + {})",
                strides + usize::from(reach.has_strides) * rank
            ),
            false => "true".into(),
        };
        let mut place = match step.op {
            Op::Load(_) | Op::Store(_) => format!("global<{stored}>(m.words[{word}])"),
            _ => format!("i64(m.words[{word}])"),
        };
        if reach.has_strides {
            place += &format!(" + at.offset(m.numbers + {strides})");
        }
        if reach.has_strides && reach.inner == Stride::Any {
            place += &format!(" + j * m.numbers[{}]", strides + rank - 1);
        }
        if reach.has_index {
            place += &format!(" + {} * i64(m.words[{}])", args[args.len() - 1], word + 1);
        }
        let is_packed = reach.inner == Stride::One;
        match step.op {
            Op::Load(_) if is_packed => line!(self, "load(r{r}, {place}, {inside});"),
            Op::Load(_) => line!(
                self,
                "{each} r{r}[j] = {inside} ? widen(*({place})) : Wide<{stored}>(0);"
            ),
            Op::Store(_) if is_packed => {
                line!(self, "{each} r{r}[j] = {};\nstore({place}, r{r});", args[0])
            }
            Op::Store(_) => line!(self, "{each} *({place}) = narrow<{stored}>({});", args[0]),
            Op::Position => line!(
                self,
                "{each} r{r}[j] = {place}{};",
                if is_packed { " + j" } else { "" }
            ),
            Op::Uniform if is_packed => line!(self, "uniform(r{r}, {place}, {});", args[0]),
            Op::Uniform => line!(self, "{each} r{r}[j] = uniform_at({place}, {});", args[0]),
            Op::Inside => line!(self, "r{r}[0] = {inside};"),
            Op::Scalar(_) | Op::Reduce(_) | Op::Checked { .. } => unreachable!("it has no access"),
        }
    }
}

/// bf16 is computed in f32. What only picks among bf16 values, or changes a sign, is exact.
pub(super) fn rounded_value(
    scalar: Scalar,
    dtype: DType,
    args: &[String],
    mut types: impl Iterator<Item = DType>,
) -> String {
    let is_exact = match scalar {
        Scalar::Zero | Scalar::Cast => true,
        Scalar::Select
        | Scalar::Unary(Unary::Neg | Unary::Abs | Unary::Relu)
        | Scalar::Binary(Binary::Max | Binary::Min) => {
            types.all(|dtype| matches!(dtype, DType::Bf16 | DType::Bool))
        }
        Scalar::Unary(_) | Scalar::Binary(_) => false,
    };
    match scalar_value(scalar, dtype, args) {
        value if dtype == DType::Bf16 && !is_exact => format!("cast<bf16>({value})"),
        value => value,
    }
}

fn scalar_value(scalar: Scalar, dtype: DType, args: &[String]) -> String {
    match scalar {
        Scalar::Zero => "0".into(),
        Scalar::Cast => format!("cast<{}>({})", c_type(dtype), args[0]),
        Scalar::Unary(op) => format!("op::{op:?}({})", args[0]),
        Scalar::Binary(op) => format!("op::{op:?}({}, {})", args[0], args[1]),
        Scalar::Select => format!("{} ? {} : {}", args[0], args[1], args[2]),
    }
}
