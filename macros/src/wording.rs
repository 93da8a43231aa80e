//! What the compiler says when a probe finds a mistake.

/// The parts of an error, as `#[diagnostic::on_unimplemented]` takes them.
#[derive(Clone, PartialEq)]
pub struct Wording {
    pub message: String,
    pub label: String,
    pub notes: Vec<String>,
}

impl Wording {
    /// For an error that the macro reports itself, which can have no notes.
    pub fn in_one_line(&self) -> String {
        format!("{}; {}", self.message, self.notes.join("; "))
    }
}

const DETACH: &str = "keep `.detach()` (the tensor) or `.item()?` (the number) instead";

/// A value of the step is stored in `place`, which the user may mean to learn from.
pub fn stored(place: &str, way_to_learn: Option<String>, is_sum: bool) -> Wording {
    let mut notes = match way_to_learn {
        None => vec![DETACH.to_owned()],
        Some(way) => vec![
            format!("to learn from what `{place}` holds, {way}"),
            format!("otherwise {DETACH}; nothing learns through those"),
        ],
    };
    if is_sum {
        notes.push(format!(
            "for a running sum write `{place} += ..`, which detaches what it adds"
        ));
    }
    Wording {
        message: format!("`{place}` would keep this step's graph alive after the step ends"),
        label: format!("`{place}` outlives the step, and this value has its history"),
        notes,
    }
}

/// How a value leaves its step without being stored.
#[derive(Clone, Copy)]
pub enum Way {
    Return,
    Break,
    Block,
}

pub fn handed_out(way: Way) -> Wording {
    let mut notes = vec![DETACH.to_owned()];
    let value = match way {
        Way::Return => {
            let helper = "a helper that works inside its caller's step takes a `Var` or a \
                          `&Step`, and has no attribute";
            notes.push(helper.to_owned());
            "the returned value"
        }
        Way::Break => "the value of this `break`",
        Way::Block => "the value of this block",
    };
    Wording {
        message: format!("{value} would keep this step's graph alive after the step ends"),
        label: "this value leaves the step with its history".to_owned(),
        notes,
    }
}

pub fn inner_sum(place: &str, handle: &str) -> Wording {
    Wording {
        message: format!("adding a `Var` to `{place}` would drop its gradient"),
        label: format!("`{place}` is declared inside the step, but cannot hold history"),
        notes: vec![
            format!("to train on the sum, start it from a `Var`, such as `{handle}.scalar(0.0)`"),
            "if the value is all you want, say so: add `(..).stop_grad()`".to_owned(),
        ],
    }
}

pub fn fed_back(place: &str, handle: &str) -> Wording {
    Wording {
        message: format!("`{place}` is a detached sum, so nothing would learn through it here"),
        label: format!("`{place}` is declared outside the step, so `+=` dropped its history"),
        notes: vec![
            format!(
                "to train on the sum, declare it inside this step, start it from \
                 `{handle}.scalar(0.0)` and add its terms there"
            ),
            "if it is meant as a constant, such as a reward's baseline, say so where it is summed: \
             add `(..).stop_grad()`, or `(..).item()?` to an `f32`, or `(..).detach()` to a `Tensor`"
                .to_owned(),
        ],
    }
}

/// A derivative is taken of a plain sum. If it is outside its step, `way_in` brings it inside.
pub fn derivative_of_sum(place: &str, handle: &str, way_in: Option<String>) -> String {
    let start = format!("start it from `{handle}.scalar(0.0)`");
    match way_in {
        Some(way) => format!(
            "`{place}` is a detached sum, so nothing would learn through it; {way}, and {start}"
        ),
        None => format!("adding a `Var` to `{place}` would drop its gradient; {start}"),
    }
}

pub fn detached_too_soon() -> Wording {
    Wording {
        message: "`.detach()` gives a `Tensor`, but a `Var` is needed here".to_owned(),
        label: "this has been taken out of the step".to_owned(),
        notes: vec![
            "write `.stop_grad()` in place of `.detach()`: it cuts the history and stays a `Var`"
                .to_owned(),
        ],
    }
}

pub fn not_brought_in(handle: &str) -> Wording {
    Wording {
        message: "this is a `Tensor`, but a `Var` is needed here".to_owned(),
        label: "this is not yet in the step".to_owned(),
        notes: vec![format!("bring it in with `&{handle}.input(..)`")],
    }
}

pub fn closure(name: &proc_macro2::Ident) -> Wording {
    Wording {
        message: format!("the closure `{name}` cannot say which step its `Var`s belong to"),
        label: "a `Var` passes through the closure here".to_owned(),
        notes: vec![format!(
            "make it a function, such as `fn {name}<'s>(x: &Var<'s>, ..) -> Var<'s>`, and pass in \
             what it captures"
        )],
    }
}
