//! Cancelling changes, by the same rules on both back ends.

use super::{
    Case,
    machine::{Machine, Mode},
    value::{Random, Value, arg},
};
use crate::{
    backend::{
        Cancelled, Start,
        testing::{bad_index, take_report},
    },
    dtype::DType::{F32, F64, I64},
    graph::Primitive,
    kernel::{Axis, Check, Kernel, Lookup, Requirement},
};

fn on_number(kernel: Kernel, number: f64) -> Case {
    Case::exact(
        kernel,
        vec![Value::new(F64, &[2], &[number, 3.0])],
        vec![arg(F64, &[2])],
    )
}

pub fn checks() -> Vec<Case> {
    let unmet = Check::Unmet(Requirement::Divisors);
    let kernels = [Check::Fail, Check::Skip, Check::Ranks, unmet].map(Kernel::Check);
    let numbers = [0.0, f64::MAX, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    let cases = |kernel: Kernel| numbers.map(|number| on_number(kernel.clone(), number));
    kernels
        .into_iter()
        .chain([Kernel::Cancellation])
        .flat_map(cases)
        .collect()
}

fn gather_past_the_end() -> Case {
    let axis = Axis {
        outer: 1,
        len: 9,
        inner: 1,
    };
    let lookup = Lookup {
        axis,
        picks: 1,
        per_element: false,
    };
    let inputs = [Random(1).value(F32, &[9]), Value::new(I64, &[1], &[1e12])];
    Case::of(
        Primitive::Gather(lookup),
        &inputs.each_ref(),
        arg(F32, &[1]),
    )
}

fn run(machine: &mut Machine, case: &Case, mode: Mode) -> Vec<Value> {
    machine.run_in_place(&case.call, &case.inputs, &case.placements()[0], mode)
}

/// Whether an assignment is made now.
fn makes_changes(machine: &mut Machine, mode: Mode) -> bool {
    let mut random = Random(2);
    let values = [(); 2].map(|()| random.value(F32, &[9]));
    let assign = Case::of(Primitive::Assign, &values.each_ref(), arg(F32, &[9]));
    run(machine, &assign, mode)[0] != values[0]
}

fn cancels_by_the_rules(machine: &mut Machine, mode: Mode) {
    let check = |check, number| on_number(Kernel::Check(check), number);
    let causes = [
        (check(Check::Fail, 1e300), Cancelled::No, 1.0),
        (
            check(Check::Skip, f64::NAN),
            Cancelled::Skipped,
            f64::INFINITY,
        ),
        (
            check(Check::Fail, f64::INFINITY),
            Cancelled::NonFinite,
            f64::NEG_INFINITY,
        ),
        (gather_past_the_end(), Cancelled::BadIndex, f64::NAN),
    ];
    for (cause, why, word) in causes {
        run(machine, &cause, mode);
        assert_eq!(
            makes_changes(machine, mode),
            why == Cancelled::No,
            "{why:?}"
        );
        let said = run(machine, &on_number(Kernel::Cancellation, 1.0), mode)[0].numbers()[0];
        assert!(said == word || said.is_nan() && word.is_nan(), "{why:?}");
        machine.backend.start_report(1, Start::After(0)).unwrap();
        assert_eq!(makes_changes(machine, mode), !why.is_fault(), "{why:?}");
        let own = take_report(&mut *machine.backend).unwrap_or_default();
        assert_eq!(own.cancelled, why);
        assert!(why != Cancelled::BadIndex || own == bad_index(1_000_000_000_000, 9));
        assert!(makes_changes(machine, mode));

        run(machine, &check(Check::Ranks, said), mode);
        let relayed = take_report(&mut *machine.backend).unwrap_or_default();
        assert_eq!(
            (relayed.cancelled, relayed.on_other_rank),
            (why, why != Cancelled::No)
        );
    }
    for requirement in Requirement::ALL {
        run(machine, &check(Check::Unmet(requirement), 0.0), mode);
        assert!(makes_changes(machine, mode));
        run(machine, &check(Check::Unmet(requirement), 2.0), mode);
        assert!(!makes_changes(machine, mode));
        let report = take_report(&mut *machine.backend).unwrap();
        assert_eq!(
            (report.cancelled, report.unmet),
            (Cancelled::BadIndex, Some(requirement))
        );
    }
    // The first fault stays, and replaces a skip.
    for cause in [
        check(Check::Skip, f64::NAN),
        gather_past_the_end(),
        check(Check::Fail, f64::NAN),
    ] {
        run(machine, &cause, mode);
    }
    assert_eq!(
        take_report(&mut *machine.backend),
        Some(bad_index(1_000_000_000_000, 9))
    );
}

#[test]
fn the_cpu_cancels_by_the_rules() {
    cancels_by_the_rules(&mut Machine::cpu(), Mode::Launch);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_cancels_by_the_rules() {
    for mode in [Mode::Launch, Mode::Replay] {
        cancels_by_the_rules(&mut Machine::gpu(), mode);
    }
}
