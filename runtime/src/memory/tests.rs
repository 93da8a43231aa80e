//! Seeded random traces on a fake driver.

use std::{panic::Location, sync::Arc};

use parking_lot::Mutex;

use super::{
    Block, Footprint, Place, Pool, Ranges,
    fake::{Fake, Ledger, PAGE},
};
use crate::{error::ErrorKind, random::Position};

const CAPACITY: usize = 256 * PAGE;

fn pool() -> (Arc<Pool>, Arc<Mutex<Ledger>>) {
    let ledger = Arc::<Mutex<Ledger>>::default();
    let fake = Fake {
        capacity: CAPACITY,
        ledger: ledger.clone(),
    };
    (
        Pool::device(Place::Cuda(0), Box::new(fake), None).unwrap(),
        ledger,
    )
}

fn check(pool: &Arc<Pool>, ledger: &Ledger, blocks: &[Block]) {
    let mut taken = Ranges::default();
    for block in blocks {
        let start = block.span().address_in(pool, 0) as usize;
        let range = start..start + block.len().max(1).next_multiple_of(256);
        assert!(start.is_multiple_of(256));
        assert!(
            ledger.mapped.gaps(range.clone()).is_empty(),
            "a block is unmapped"
        );
        taken.insert(range);
    }
    let statistics = pool.allocator().statistics();
    assert_eq!(
        statistics.allocated,
        taken.iter().map(|run| run.len()).sum::<usize>()
    );
    assert_eq!(statistics.reserved, ledger.mapped_bytes());
    assert!(statistics.peak_allocated >= statistics.allocated);
    assert!(statistics.peak_reserved >= statistics.reserved);
}

#[test]
fn random_traces_overlap_nothing_lose_nothing_and_return_everything() {
    let mut refused = 0;
    for seed in 0..60_u64 {
        let mut draws = (seed << 32..).map(|seed| Position { seed, counter: 0 }.key() as usize);
        let mut below = |bound: usize| draws.next().unwrap() % bound;
        let ((pool, ledger), mut blocks) = (pool(), Vec::new());
        for _ in 0..500 {
            let scale = below(19);
            let bytes = below(1 << scale);
            let outcome = match below(12) {
                0..=4 => pool
                    .allocate(bytes, Location::caller())
                    .map(|block| blocks.push(block)),
                5..=8 if !blocks.is_empty() => {
                    blocks.swap_remove(below(blocks.len()));
                    Ok(())
                }
                9 => {
                    let offset = pool
                        .allocator()
                        .arena_occupied()
                        .last()
                        .map_or(0, |run| run.end);
                    pool.lease(offset + bytes.max(1).next_multiple_of(256), &[])
                        .map(|lease| {
                            blocks.push(lease.keep(offset, bytes, Location::caller()));
                            pool.allocator().note_peak(None);
                        })
                }
                10 => {
                    ledger.lock().refusals = below(3);
                    Ok(())
                }
                _ => {
                    pool.allocator().empty_cache();
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                refused += 1;
            }
            check(&pool, &ledger.lock(), &blocks);
        }
        drop(blocks);
        pool.allocator().empty_cache();
        assert_eq!(ledger.lock().mapped_bytes(), 0);
        drop(pool);
        assert_eq!(ledger.lock().reserved.iter().count(), 0);
    }
    assert!(refused > 100, "the traces must meet failures");
}

#[test]
fn freed_memory_is_reused_without_the_driver() {
    let (pool, _ledger) = pool();
    drop(pool.allocate(40 * PAGE, Location::caller()).unwrap());
    for pages in 1..=40 {
        drop(pool.allocate(pages * PAGE - 1, Location::caller()).unwrap());
    }
    assert_eq!(pool.allocator().statistics().driver_allocations, 1);
}

#[test]
fn growing_requests_strand_nothing() {
    let (pool, _ledger) = pool();
    for pages in 1..=CAPACITY / PAGE {
        drop(pool.lease(pages * PAGE, &[]).unwrap());
        assert_eq!(pool.allocator().statistics().reserved, pages * PAGE);
    }
}

#[test]
fn the_cache_is_freed_before_a_request_fails() {
    let (pool, _ledger) = pool();
    drop(pool.lease(CAPACITY, &[]).unwrap());
    let whole = pool.allocate(CAPACITY, Location::caller()).unwrap();
    assert!(pool.lease(1, &[]).is_err());
    drop(whole);
    pool.allocator().limit = Some(10 * PAGE);
    assert!(pool.lease(10 * PAGE, &[]).is_ok());
    assert!(pool.lease(10 * PAGE + 1, &[]).is_err());
}

#[test]
fn leases_stay_apart_and_mapped_and_add_up_in_the_peak() {
    let (pool, ledger) = pool();
    let program = |growth| {
        Arc::new(Footprint {
            growth,
            ..Footprint::default()
        })
    };
    let occupied = || {
        let runs = pool.allocator().arena_occupied();
        Vec::from_iter(runs.iter().map(|run| (run.start / PAGE, run.end / PAGE)))
    };
    let first = pool.lease(4 * PAGE, &[]).unwrap();
    let second = pool.lease(6 * PAGE, &[]).unwrap();
    first.counting(&program(4 * PAGE), || {
        second.counting(&program(2 * PAGE), || ());
    });
    assert_eq!(pool.allocator().statistics().peak_allocated, 6 * PAGE);
    let kept = first.keep(PAGE, PAGE, Location::caller());
    drop(first);
    assert_eq!(occupied(), [(1, 2), (4, 6)]);
    // An inherited place stays the program's when its block has been spent.
    let third = pool
        .lease(0, std::slice::from_ref(&(PAGE..2 * PAGE)))
        .unwrap();
    drop(kept);
    pool.allocator().empty_cache();
    assert_eq!(occupied(), [(1, 2), (4, 6)]);
    assert_eq!(ledger.lock().mapped_bytes(), 3 * PAGE);
    drop((second, third));
    assert_eq!(occupied(), []);
}
