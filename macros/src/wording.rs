//! What the compiler says when a probe finds a mistake.

/// The parts of an error, as `#[diagnostic::on_unimplemented]` takes them.
#[derive(PartialEq)]
pub struct Wording {
    pub message: String,
    pub label: String,
    pub notes: Vec<String>,
}

const DETACH: &str = "keep `.detach()` (the tensor) or `.item()?` (the number) instead";

/// What the user may have meant to be the step, with the attribute to put on it.
pub enum Wider<'a> {
    Loop(&'a str, &'a str),
    Call(&'a str),
}

/// A value of the step is stored in `place`.
pub fn stored(place: &str, wider: Option<Wider>, is_sum: bool) -> Wording {
    let mut notes = match wider {
        None => vec![DETACH.to_owned()],
        Some(wider) => {
            let widen = match wider {
                Wider::Loop(attribute, header) => format!(
                    "put `#[{attribute}]` on the loop `{header}`, so that one pass of it is one step"
                ),
                Wider::Call(attribute) => {
                    format!("write `#[{attribute}(call)]`, so that the whole call is one step")
                }
            };
            vec![
                format!("to learn from what `{place}` holds, {widen}"),
                format!("otherwise {DETACH}; nothing learns through those"),
            ]
        }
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

pub fn inner_sum(place: &str) -> Wording {
    Wording {
        message: format!("adding a `Var` to `{place}` would drop its gradient"),
        label: format!("`{place}` is declared inside the step, but cannot hold history"),
        notes: vec![
            "to train on the sum, start it from a `Var`, such as its first term".to_owned(),
            "if the value is all you want, add `.item()?` or `.detach()`".to_owned(),
        ],
    }
}

pub fn fed_back(place: &str) -> Wording {
    Wording {
        message: format!("`{place}` is a detached sum, so nothing would learn through it here"),
        label: format!("`{place}` is declared outside the step, so `+=` dropped its history"),
        notes: vec![
            "to train on the sum, declare it inside the step and start it from a `Var`".to_owned(),
            "if it is meant as a constant, add `.item()?` or `.detach()` where it is summed"
                .to_owned(),
        ],
    }
}
