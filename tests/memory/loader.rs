//! The loader gives each record once, in an order that can be repeated, from bounded memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use stepscope::data::{Loader, pad};

use crate::common::{self, panic_message};

fn rows(records: usize, batch_size: usize) -> Loader<Vec<usize>> {
    Loader::new(records, batch_size, <[usize]>::to_vec)
}

fn length(row: usize) -> usize {
    1 + row * 37 % 101
}

fn sorted(batches: impl Iterator<Item = Vec<usize>>) -> Vec<usize> {
    let mut records = Vec::from_iter(batches.flatten());
    records.sort();
    records
}

#[test]
fn each_epoch_has_every_record_once_in_a_new_order() {
    for loader in [
        rows(103, 4).shuffle(5),
        rows(103, 4).shuffle(5).bucket_by(length).workers(3),
    ] {
        let [first, second] = [(); 2].map(|()| Vec::from_iter(&loader));
        assert_eq!((loader.len(), first.len()), (26, 26));
        assert_ne!(first, second);
        assert_eq!(sorted(second.into_iter()), Vec::from_iter(0..103));
    }
    assert_eq!(sorted(rows(7, 3).drop_last().iter()), Vec::from_iter(0..6));
    assert!(
        crate::common::panic_message(|| rows(0, 3).shuffle(1).cycle().next())
            .contains("no records")
    );
    let message = crate::common::panic_message(|| rows(2, 3).drop_last().cycle().next());
    assert!(
        message.contains("all 2 records") && message.contains("batch of 3"),
        "{message}"
    );
    assert_eq!(rows(2, usize::MAX).cycle().nth(1), Some(vec![0, 1]));
    assert_eq!(rows(2, 3).drop_last().iter().next(), None);
}

#[test]
fn the_order_depends_on_the_seed_alone_and_never_changes() {
    let order = |loader: Loader<Vec<usize>>| Vec::from_iter(loader.cycle().take(7).flatten());
    let plain = order(rows(6, 2).shuffle(1).prefetch(0));
    // Positions saved in checkpoints rely on this order.
    assert_eq!(plain, [3, 0, 2, 1, 5, 4, 5, 1, 0, 3, 2, 4, 2, 4]);
    assert_eq!(order(rows(6, 2).shuffle(1).workers(4)), plain);
    assert_ne!(order(rows(6, 2).shuffle(2)), plain);
}

#[test]
fn a_saved_position_resumes_exactly() {
    let make = || rows(23, 4).shuffle(9).bucket_by(length);
    let whole = Vec::from_iter(make().cycle().take(30));
    for taken in 0..14 {
        let (first, mut second) = (make(), make());
        assert_eq!(first.cycle().take(taken).count(), taken);
        second.seek(first.position());
        let resumed = Vec::from_iter(
            second
                .iter()
                .chain(std::iter::once_with(|| second.iter()).flatten()),
        );
        assert_eq!(resumed, whole[taken..(taken / 6 + 2) * 6]);
        assert_eq!(first.cycle().next().unwrap(), whole[taken]);
    }
}

#[test]
fn a_look_at_one_batch_costs_the_next_epoch_nothing() {
    let loader = rows(6, 2);
    assert_eq!(loader.iter().next(), Some(vec![0, 1]));
    assert_eq!(sorted(loader.iter()), Vec::from_iter(0..6));
}

#[test]
fn buckets_spare_most_padding() {
    let padded = |loader: Loader<Vec<usize>>| -> usize {
        loader
            .iter()
            .map(|rows| rows.len() * rows.into_iter().map(length).max().unwrap())
            .sum()
    };
    let tokens: usize = (0..2000).map(length).sum();
    assert!(padded(rows(2000, 16).shuffle(0)) > tokens * 3 / 2);
    assert!(padded(rows(2000, 16).shuffle(0).bucket_by(length)) < tokens * 21 / 20);
}

#[test]
fn no_more_batches_are_made_ahead_than_asked_for() {
    let made = Arc::new(AtomicUsize::new(0));
    let counter = made.clone();
    let loader = Loader::new(1000, 1, move |_| counter.fetch_add(1, Ordering::SeqCst))
        .workers(2)
        .prefetch(3);
    let mut epoch = loader.iter();
    for taken in 1..20 {
        epoch.next();
        while made.load(Ordering::SeqCst) < taken + 6 {
            std::thread::yield_now();
        }
        assert_eq!(made.load(Ordering::SeqCst), taken + 6);
    }
    drop(epoch);
    assert_eq!(made.load(Ordering::SeqCst), 25);
}

#[test]
fn a_panic_in_making_a_batch_reaches_the_loop() {
    let loader = Loader::new(9, 1, |rows| assert!(rows[0] != 4, "record 4 is bad")).workers(2);
    assert_eq!(panic_message(|| loader.iter().count()), "record 4 is bad");
    assert_eq!(loader.position(), 4);
}

#[test]
fn padding_fills_each_row_to_the_longest() {
    let _alone = common::alone();
    let padded = pad([&[1_i32, 2][..], &[], &[3]], -1);
    assert_eq!(padded.shape(), [3, 2]);
    assert_eq!(padded.to_vec::<i32>().unwrap(), [1, 2, -1, -1, 3, -1]);
}
