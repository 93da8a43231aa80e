//! What the compiler says when a probe finds a mistake.

/// The parts of an error, as `#[diagnostic::on_unimplemented]` takes them.
pub struct Wording {
    pub message: String,
    pub label: String,
    pub notes: Vec<String>,
}

const DETACH: &str = "keep `.detach()` (the tensor) or `.item()?` (the number) instead";

/// A value of the step is stored in `place`, which the loop `declared_in` or the function declares.
pub fn stored(place: &str, declared_in: Option<&str>, attribute: &str, is_sum: bool) -> Wording {
    let mut notes = vec![DETACH.to_owned()];
    if is_sum {
        notes.push(format!(
            "for a running sum write `{place} += ..`, which detaches what it adds"
        ));
    }
    if let Some(header) = declared_in {
        notes[0] = format!("otherwise {DETACH}; nothing learns through those");
        let mark = format!(
            "to learn from what `{place}` holds, put `#[{attribute}]` on the loop `{header}`, so \
             that one pass of it is one step"
        );
        notes.insert(0, mark);
    }
    Wording {
        message: format!("`{place}` would keep this step's graph alive after the step ends"),
        label: format!("`{place}` outlives the step, and this value has its history"),
        notes,
    }
}

/// A value of the step leaves it as `how`, such as "the returned value".
pub fn handed_out(how: &str) -> Wording {
    Wording {
        message: format!("{how} would keep this step's graph alive after the step ends"),
        label: "this value leaves the step with its history".to_owned(),
        notes: vec![
            DETACH.to_owned(),
            "a helper that works inside its caller's step takes a `Var` or a `&Step`, and has no \
             attribute"
                .to_owned(),
        ],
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
