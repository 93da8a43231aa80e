//! Every exit ends its step, no failure is lost, and the attributes' options do what they say.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use stepscope::prelude::*;

/// Has the CPU device to itself, since its limit and its waiting failure are shared.
struct Bench {
    device: Device,
    /// Goes up by one for each step whose pending work has run.
    count: Param,
    /// Too large to compute with under [`Bench::limited`].
    large: Tensor,
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    fn new() -> Bench {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Bench {
            device: Device::cpu(),
            count: Param::new(Tensor::scalar(0.0)),
            large: Tensor::from_vec(vec![1.0_f32; 1 << 18], [1 << 9, 1 << 9]),
            _turn: turn,
        }
    }

    fn limited() -> Bench {
        let bench = Bench::new();
        let limit = bench.device.memory().allocated + (512 << 10);
        bench.device.set_memory_limit(Some(limit));
        bench
    }

    /// Records work that only the step's end runs. It fails if memory is limited.
    fn work(&self, step: &Step) -> Tensor {
        step.assign(&self.count, step.param(&self.count) + 1.0);
        step.input(&self.large).exp().detach()
    }

    fn count(&self) -> f32 {
        self.count.snapshot().item().unwrap()
    }

    /// The failure that waits for the device's next fallible call.
    #[eval_step]
    fn waiting(&self) -> Option<ErrorKind> {
        step.flush().err().map(|error| error.kind())
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.device.set_memory_limit(None);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    FallThrough,
    Continue,
    Break,
    LabelledContinue,
    BreakWithValue,
    Return,
    ContinueInMacro,
    BreakInMacro,
    Try,
    ReturnError,
    ErrorInMacro,
    Panic,
}

/// The exits that are no failure, and how many of two epochs of two batches each one runs.
const SUCCESSES: [(Exit, usize); 8] = [
    (Exit::FallThrough, 4),
    (Exit::Continue, 4),
    (Exit::Break, 2),
    (Exit::LabelledContinue, 2),
    (Exit::BreakWithValue, 1),
    (Exit::Return, 1),
    (Exit::ContinueInMacro, 4),
    (Exit::BreakInMacro, 2),
];
const FAILURES: [Exit; 3] = [Exit::Try, Exit::ReturnError, Exit::ErrorInMacro];

#[derive(Debug, PartialEq)]
enum Failure {
    Own,
    Step(ErrorKind),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Step(error.kind())
    }
}

const OUT_OF_MEMORY: Failure = Failure::Step(ErrorKind::OutOfMemory);

macro_rules! hidden {
    (next) => {
        continue
    };
    (stop) => {
        break
    };
    (fail) => {
        return Err(Failure::Own)
    };
}

#[derive(Default)]
struct Trace {
    kept: Vec<Tensor>,
    epochs_ended: usize,
}

#[train_step]
fn leave_by(exit: Exit, bench: &Bench, trace: &mut Trace) -> Result<u8, Failure> {
    let value = 'all: {
        'epochs: for _ in 0..2 {
            for _ in 0..2 {
                trace.kept.push(bench.work(step));
                match exit {
                    Exit::FallThrough => {}
                    Exit::Continue => continue,
                    Exit::Break => break,
                    Exit::LabelledContinue => continue 'epochs,
                    Exit::BreakWithValue => break 'all 1,
                    Exit::Return => return Ok(2),
                    Exit::ContinueInMacro => hidden!(next),
                    Exit::BreakInMacro => hidden!(stop),
                    Exit::Try => "".parse::<u8>().map(drop).map_err(|_| Failure::Own)?,
                    Exit::ReturnError => return Err(Failure::Own),
                    Exit::ErrorInMacro => hidden!(fail),
                    Exit::Panic => panic!("the body's own"),
                }
            }
            trace.epochs_ended += 1;
        }
        0
    };
    Ok(value)
}

fn panic_message<T>(run: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(run)).err().expect("a panic");
    match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast::<&str>().unwrap().to_string(),
    }
}

#[test]
fn every_exit_runs_the_pending_work_and_frees_the_rest() {
    let failures = FAILURES.map(|exit| (exit, 1));
    for (exit, steps) in SUCCESSES.into_iter().chain(failures) {
        let (bench, mut trace) = (Bench::new(), Trace::default());
        let before = bench.device.memory().allocated;
        let expected = match exit {
            Exit::BreakWithValue => Ok(1),
            Exit::Return => Ok(2),
            _ if FAILURES.contains(&exit) => Err(Failure::Own),
            _ => Ok(0),
        };
        assert_eq!(leave_by(exit, &bench, &mut trace), expected, "{exit:?}");
        assert_eq!(bench.count(), steps as f32, "{exit:?}");
        for kept in trace.kept {
            assert!((kept.to_vec::<f32>().unwrap()[0] - 1_f32.exp()).abs() < 1e-5);
        }
        assert_eq!(bench.device.memory().allocated, before, "{exit:?}");
    }
}

#[test]
fn a_panic_discards_the_pending_work() {
    let (bench, mut trace) = (Bench::new(), Trace::default());
    let message = panic_message(|| leave_by(Exit::Panic, &bench, &mut trace));
    assert_eq!(message, "the body's own");
    assert_eq!(bench.count(), 0.0);
    assert!(trace.kept[0].to_vec::<f32>().is_err());
    assert_eq!(bench.waiting(), None);
}

#[test]
fn a_step_in_a_destructor_runs_during_a_panic() {
    struct SavesOnDrop<'a>(&'a Bench);

    impl Drop for SavesOnDrop<'_> {
        fn drop(&mut self) {
            let _ = leave_by(Exit::Try, self.0, &mut Trace::default());
        }
    }

    let bench = Bench::new();
    panic_message(|| {
        let _guard = SavesOnDrop(&bench);
        panic!("elsewhere");
    });
    assert_eq!(bench.count(), 1.0);
}

#[test]
fn a_failure_is_returned_before_any_later_code_runs() {
    for (exit, _) in SUCCESSES {
        let (bench, mut trace) = (Bench::limited(), Trace::default());
        assert_eq!(leave_by(exit, &bench, &mut trace), Err(OUT_OF_MEMORY));
        assert_eq!((trace.kept.len(), trace.epochs_ended), (1, 0), "{exit:?}");
        assert_eq!(bench.count(), 0.0, "{exit:?}");
        assert_eq!(bench.waiting(), None, "{exit:?}");
    }
}

#[test]
fn the_bodys_error_wins_and_the_steps_waits() {
    for exit in FAILURES {
        let (bench, mut trace) = (Bench::limited(), Trace::default());
        assert_eq!(leave_by(exit, &bench, &mut trace), Err(Failure::Own));
        assert_eq!(bench.waiting(), Some(ErrorKind::OutOfMemory), "{exit:?}");
        assert_eq!(bench.waiting(), None, "{exit:?}");
    }
}

#[test]
fn a_whole_call_returns_its_own_error_or_else_the_steps() {
    #[train_step]
    fn call(bench: &Bench) -> Result<impl Sized, Failure> {
        Ok(bench.work(step))
    }

    #[train_step]
    fn block(bench: &Bench, kept: &mut Tensor, own: Result<(), Failure>) -> Result<(), Failure> {
        #[train_step]
        {
            *kept = bench.work(step);
            own
        }
    }

    let (bench, mut kept) = (Bench::limited(), Tensor::scalar(0.0));
    assert_eq!(call(&bench).err(), Some(OUT_OF_MEMORY));
    assert_eq!(block(&bench, &mut kept, Ok(())), Err(OUT_OF_MEMORY));
    assert_eq!(bench.waiting(), None);
    assert_eq!(
        block(&bench, &mut kept, Err(Failure::Own)),
        Err(Failure::Own)
    );
    assert_eq!(bench.waiting(), Some(ErrorKind::OutOfMemory));
}

#[test]
fn a_failure_that_cannot_be_returned_panics() {
    #[train_step]
    fn plain(bench: &Bench) -> Tensor {
        bench.work(step)
    }

    #[train_step]
    fn foreign(bench: &Bench) -> Result<Tensor, String> {
        Ok(bench.work(step))
    }

    #[train_step]
    fn optional(bench: &Bench, kept: &mut Vec<Tensor>) -> Option<u8> {
        kept.push(bench.work(step));
        Some("".parse::<u8>().ok()? + 1)
    }

    #[train_step]
    fn in_closure(bench: &Bench) -> Result<Tensor> {
        let run = || {
            #[train_step]
            {
                Ok(bench.work(step))
            }
        };
        std::iter::repeat_with(run).next().unwrap()
    }

    let bench = Bench::limited();
    for message in [
        panic_message(|| plain(&bench)),
        panic_message(|| foreign(&bench)),
        panic_message(|| optional(&bench, &mut Vec::new())),
        panic_message(|| in_closure(&bench)),
    ] {
        assert!(
            message.starts_with(concat!("the step at ", file!())),
            "{message}"
        );
        assert!(message.contains("memory"), "{message}");
    }
    assert_eq!(bench.waiting(), None);
}

#[test]
fn an_error_of_its_own_still_wins_where_the_steps_would_panic() {
    #[train_step]
    fn foreign(bench: &Bench, kept: &mut Vec<Tensor>) -> Result<(), String> {
        kept.push(bench.work(step));
        Err("own".to_owned())
    }

    #[eval_step]
    fn in_closure(inputs: &[Tensor]) -> Result<Vec<f32>> {
        let read = |x| {
            #[eval_step]
            {
                // A right factor is needed whole, so no tiling makes this fit.
                let square = step.input(x).matmul(x);
                square.matmul(&square).sum().item()
            }
        };
        inputs.iter().map(read).collect()
    }

    let bench = Bench::limited();
    assert_eq!(foreign(&bench, &mut Vec::new()), Err("own".to_owned()));
    assert_eq!(bench.waiting(), Some(ErrorKind::OutOfMemory));
    assert_eq!(
        in_closure(std::slice::from_ref(&bench.large))
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfMemory
    );
    assert_eq!(bench.waiting(), None);
}

#[test]
fn flush_catches_a_failure_and_the_loop_goes_on() -> Result<()> {
    #[train_step]
    fn skipping(bench: &Bench) -> Result<usize> {
        let mut skipped = 0;
        for is_large in [false, true, false] {
            let _kept = is_large.then_some(bench.work(step));
            skipped += usize::from(step.flush().is_err());
        }
        Ok(skipped)
    }

    let bench = Bench::limited();
    assert_eq!(skipping(&bench)?, 1);
    assert_eq!(bench.count(), 2.0);
    Ok(())
}

#[test]
fn a_failed_read_for_a_sum_is_returned_at_the_steps_end() {
    #[eval_step]
    fn total(logits: &Tensor, labels: &Tensor) -> Result<f32> {
        let mut total = 0.0;
        for _ in 0..2 {
            total += step.input(logits).cross_entropy(labels);
        }
        Ok(total)
    }

    let _bench = Bench::new();
    let failure = total(&Tensor::zeros([1, 2]), &Tensor::from_vec(vec![2_i64], [1]));
    assert_eq!(failure.unwrap_err().kind(), ErrorKind::BadIndex);
}

#[test]
#[allow(clippy::never_loop)]
fn a_jump_out_of_nested_steps_ends_them_all() -> Result<()> {
    #[train_step]
    fn nested(bench: &Bench, returns: bool) -> Result<()> {
        'outer: for _ in 0..2 {
            bench.work(step);
            #[train_step]
            loop {
                bench.work(step);
                if returns {
                    return Ok(());
                }
                continue 'outer;
            }
        }
        Ok(())
    }

    let bench = Bench::new();
    nested(&bench, true)?;
    assert_eq!(bench.count(), 2.0);
    nested(&bench, false)?;
    assert_eq!(bench.count(), 6.0);
    Ok(())
}

#[test]
fn a_nested_step_sees_the_updates_so_far_in_its_own_mode() -> Result<()> {
    #[eval_step]
    fn called(count: &Param) -> Result<(f32, bool)> {
        Ok((step.param(count).item()?, step.is_training()))
    }

    #[train_step]
    fn outer(bench: &Bench) -> Result<Vec<(f32, bool)>> {
        bench.work(step);
        let mut seen = vec![called(&bench.count)?];
        bench.work(step);
        #[eval_step]
        {
            seen.push((step.param(&bench.count).item()?, step.is_training()));
        }
        seen.push((step.param(&bench.count).item()?, step.is_training()));
        Ok(seen)
    }

    assert_eq!(
        outer(&Bench::new())?,
        [(1.0, false), (2.0, false), (2.0, true)]
    );
    Ok(())
}

#[test]
fn a_condition_is_evaluated_once_where_its_attribute_stands() {
    #[expect(deprecated, reason = "the first loop has no mark and no update")]
    #[train_step(as handle, if flag)]
    fn modes(mut flag: bool) -> Vec<bool> {
        let mut seen = Vec::new();
        for _ in 0..2 {
            flag = !flag;
            seen.push(handle.is_training());
        }
        for step in 0..2 {
            #[train_step(if flag && step == 1)]
            for _ in 0..2 {
                flag = !flag;
                seen.push(handle.is_training());
            }
        }
        seen
    }

    let _bench = Bench::new();
    assert_eq!(modes(true), [true, true, false, false, true, true]);
    assert_eq!(modes(false), [false; 6]);
}

#[test]
fn call_makes_one_step_of_a_whole_loop() -> Result<()> {
    #[train_step(call)]
    fn gradient(w: &Param, data: &[f32]) -> Result<f32> {
        let mut terms = Vec::new();
        for &x in data {
            terms.push(step.param(w) * x);
        }
        let total = terms.into_iter().reduce(|a, b| a + b).unwrap();
        total.backward().of(w).unwrap().item()
    }

    assert_eq!(gradient(&Bench::new().count, &[1.0, 2.0, 4.0])?, 7.0);
    Ok(())
}

#[test]
fn outer_sums_detach_and_inner_ones_keep_their_history() -> Result<()> {
    #[train_step]
    fn sums(w: &Param) -> Result<[f32; 6]> {
        let (mut single, mut double, mut smoothed) = (0.0_f32, 0.0_f64, vec![0.0_f32]);
        let (mut tensor, mut mean, mut slope) = (Tensor::scalar(0.0), Mean::default(), 0.0);
        for x in [1.0_f32, 3.0] {
            let mut loss = step.param(w) * x;
            loss += step.param(w);
            single += &loss;
            double -= &loss;
            tensor -= &loss;
            mean += &loss;
            smoothed[0] += (&loss - smoothed[0]) * 0.5;
            slope += loss.backward().of(w).unwrap();
        }
        let (tensor, mean) = (tensor.item()?, mean.value()?);
        Ok([
            single,
            double as f32,
            tensor,
            mean,
            smoothed.remove(0),
            slope,
        ])
    }

    let _bench = Bench::new();
    let sums = sums(&Param::new(Tensor::scalar(2.0)))?;
    assert_eq!(sums, [12.0, -12.0, -12.0, 6.0, 5.0, 6.0]);
    Ok(())
}

#[test]
fn integer_counts_are_exact() {
    #[train_step]
    fn counts(terms: &[i64]) -> (i64, u64, i128, u128, usize, i8) {
        let (mut signed, mut unsigned, mut wide, mut top) = (0, 1 << 63, 0, u128::MAX);
        let (mut by_key, mut small) = (std::collections::HashMap::new(), -100);
        for term in terms {
            let term = step.input(Tensor::from_vec(vec![*term], [1]));
            signed += &term;
            unsigned += &term;
            wide -= &term;
            top -= &term;
            let mut local = [0_usize];
            local[0] += term.gt(0);
            *by_key.entry(0).or_default() += term.gt(0).sum() * local[0];
            small += term.gt(1 << 30).sum() * 200;
        }
        (signed, unsigned, wide, top, by_key[&0], small)
    }

    let _bench = Bench::new();
    let total = (1 << 53) + (1 << 24) + 3_u64;
    let (wide, top) = (-i128::from(total), u128::MAX - u128::from(total));
    assert_eq!(
        counts(&[(1 << 53) + 1, (1 << 24) + 1, 1]),
        (total as i64, (1 << 63) + total, wide, top, 3, 100)
    );
}

#[test]
fn a_count_refuses_what_it_cannot_hold() {
    #[eval_step]
    fn add(count: &mut u8, term: &Tensor) {
        *count += step.input(term);
    }

    let _bench = Bench::new();
    for (term, words) in [
        (Tensor::scalar(1.0), "would drop its fraction"),
        (Tensor::from_vec(vec![250_i64], [1]), "`u8` cannot hold"),
        (Tensor::from_vec(vec![-8_i32], [1]), "`u8` cannot hold"),
    ] {
        let mut count = 7;
        let panic = catch_unwind(AssertUnwindSafe(|| add(&mut count, &term))).unwrap_err();
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(
            message.contains(words) && message.contains(file!()),
            "{message}"
        );
        assert_eq!(count, 7);
    }
}

#[test]
fn an_eval_step_sums_into_its_own_numbers_and_tensors() -> Result<()> {
    #[eval_step]
    fn sums(w: &Param) -> Result<(f32, f64, f32)> {
        let (w, mut number, mut tensor) = (step.param(w), 0.0, Tensor::scalar(0.0));
        let mut by_key = std::collections::BTreeMap::new();
        for x in [1.0, 3.0] {
            number += &w * x;
            tensor += &w * number;
            *by_key.entry("w").or_insert(0.0) -= &w;
        }
        Ok((number, by_key["w"], tensor.item()?))
    }

    let _bench = Bench::new();
    assert_eq!(sums(&Param::new(Tensor::scalar(2.0)))?, (8.0, -4.0, 20.0));
    Ok(())
}

#[test]
fn a_failed_assertion_quotes_the_users_words() {
    #[eval_step]
    fn check(x: &Tensor) {
        let y = step.input(x);
        assert!(y.size(0) > 1);
    }

    let _bench = Bench::new();
    let panic = catch_unwind(|| check(&Tensor::ones([1]))).unwrap_err();
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    assert_eq!(text, Some("assertion failed: y.size(0) > 1"));
}
