//! The shards of a loader hold each record once, however often the number of ranks changes.

use stepscope::data::Loader;

type Rows = Loader<Vec<usize>>;

fn plain(records: usize, batch_size: usize) -> Rows {
    Loader::new(records, batch_size, <[usize]>::to_vec).workers(0)
}

/// Its short batch may come anywhere in the epoch.
fn bucketed(records: usize, batch_size: usize) -> Rows {
    let loader = plain(records, batch_size).shuffle(4);
    loader.bucket_by(|row| row * 37 % 11)
}

fn shards(make: impl Fn() -> Rows, ranks: usize, position: usize) -> Vec<Rows> {
    Vec::from_iter((0..ranks).map(|rank| {
        let mut loader = make().shard(rank, ranks);
        loader.seek(position);
        loader
    }))
}

/// The records of `batches`, by rank, in the order of the rounds.
fn in_turn(batches: &[Vec<Vec<usize>>]) -> Vec<usize> {
    let round = |round| batches.iter().filter_map(move |own| own.get(round));
    Vec::from_iter((0..batches[0].len()).flat_map(round).flatten().copied())
}

fn sizes() -> impl Iterator<Item = (usize, usize, usize)> {
    let of = |records| [1, 2, 3, 7].map(|size| [1, 2, 3, 5].map(|ranks| (records, size, ranks)));
    (1..48).flat_map(of).flatten()
}

#[test]
fn shards_hold_an_epoch_once_in_equally_many_batches() {
    for (make, (records, size, ranks)) in
        sizes().flat_map(|at| [(plain as fn(_, _) -> _, at), (bucketed, at)])
    {
        let (whole, shards) = (
            make(records, size),
            shards(|| make(records, size), ranks, 0),
        );
        for _epoch in 0..2 {
            let batches = Vec::from_iter(shards.iter().map(Vec::from_iter));
            assert_eq!(in_turn(&batches), Vec::from_iter(whole.iter().flatten()));
            for (own, loader) in batches.iter().zip(&shards) {
                assert_eq!(
                    (own.len(), loader.position()),
                    (loader.len(), shards[0].position())
                );
                assert!(own.iter().all(|rows| (1..=size).contains(&rows.len())));
                assert!(own.len() == batches[0].len() || size == 1 || records < ranks);
            }
        }
    }
}

#[test]
fn a_position_holds_on_any_number_of_ranks() {
    for (records, size, ranks) in sizes().filter(|(records, ..)| records % 3 != 0) {
        let make = || bucketed(records, size);
        let whole = Vec::from_iter(make().iter().flatten());
        let unbroken = Vec::from_iter(shards(make, ranks, 0).iter().map(Vec::from_iter));
        for rounds in 0..unbroken[0].len() {
            let first = shards(make, ranks, 0);
            let taken = first
                .iter()
                .map(|own| own.iter().take(rounds).flatten().count());
            let (taken, position) = (taken.sum::<usize>(), first[0].position());
            for others in [1, 4, ranks] {
                let rest =
                    Vec::from_iter(shards(make, others, position).iter().map(Vec::from_iter));
                assert_eq!(in_turn(&rest), whole[taken..]);
                if others == ranks {
                    assert!((rest.iter().zip(&unbroken)).all(|(rest, all)| *rest == all[rounds..]));
                }
            }
            let mut unsharded = make();
            unsharded.seek(position);
            assert_eq!(Vec::from_iter(unsharded.iter().flatten()), whole[taken..]);
            assert_eq!(unsharded.position(), unsharded.len());
        }
    }
}

#[test]
fn cycling_ranks_stay_at_one_position() {
    for (records, size, _) in sizes().filter(|(.., ranks)| *ranks == 1) {
        let make = || bucketed(records, size);
        let (mut seen, mut position) = (Vec::new(), 0);
        for (ranks, rounds) in [(3, 7), (5, 4), (2, 9), (1, 3), (4, 11)] {
            let shards = shards(make, ranks, position);
            let take = |own: &Rows| Vec::from_iter(own.cycle().take(rounds));
            seen.extend(in_turn(&Vec::from_iter(shards.iter().map(take))));
            position = shards[0].position();
            assert!(shards.iter().all(|own| own.position() == position));
        }
        assert_eq!(
            seen,
            Vec::from_iter(make().cycle().flatten().take(seen.len()))
        );
    }
}

#[test]
fn drop_last_leaves_out_a_partial_round() {
    let make = || plain(23, 2).drop_last();
    let first = shards(make, 2, 0);
    let batches = Vec::from_iter(first.iter().map(Vec::from_iter));
    assert_eq!(in_turn(&batches), Vec::from_iter(0..20));
    assert_eq!(first[0].cycle().take(4).last(), Some(vec![12, 13]));
    // Three batches are left, which is no round of four.
    let resumed = shards(make, 4, first[0].position());
    assert_eq!(resumed[3].iter().next(), None);
    assert_eq!(resumed[3].iter().next(), Some(vec![6, 7]));
    let message =
        crate::common::panic_message(|| plain(5, 2).drop_last().shard(0, 3).cycle().next());
    assert!(message.contains("each of 3 ranks"), "{message}");
}

#[test]
fn a_plain_number_counts_the_shards_own_batches() {
    // Ten batches make four rounds, so this is the second round of the second epoch.
    let batches = Vec::from_iter(shards(|| plain(50, 5), 3, 5).iter().map(Vec::from_iter));
    assert_eq!(in_turn(&batches), Vec::from_iter(15..50));
    let make = || plain(6, 1).shuffle(1);
    let batches = Vec::from_iter(shards(make, 2, 4).iter().map(Vec::from_iter));
    assert_eq!(in_turn(&batches), [0, 3, 2, 4]);
}
