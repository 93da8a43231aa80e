//! Giving ranks the random state that only rank 0 has.

use super::{RankGroup, Request};
use crate::{
    error::Result,
    random::{self, Origin, Position, Ranks},
};

/// Whether a rank has no seed, or rank 0 has restored a checkpoint without it.
fn follows(rank: &Request, first: &Request) -> bool {
    let has = |request: &Request, origin: Origin| request.origin == origin as u32;
    has(rank, Origin::System) || has(first, Origin::Restored) && !has(rank, Origin::Restored)
}

pub(super) fn any_follows(requests: &[Request]) -> bool {
    requests[1..].iter().any(|one| follows(one, &requests[0]))
}

impl RankGroup {
    /// All must be in the agreement that `requests` are from.
    pub fn share_random_state(&self, requests: &[Request]) -> Result<()> {
        let (rank, ranks) = self.place();
        if any_follows(requests) {
            // Each rank's position, and then whether they draw alike.
            let mut words = vec![0; 2 * ranks + 1];
            if rank == 0 {
                let (first, Ranks { alike, later }) = random::state();
                let all = [first]
                    .into_iter()
                    .chain(later)
                    .chain(std::iter::repeat(first));
                let positions = Vec::from_iter(all.take(ranks));
                words = [bytemuck::cast_slice(&positions), &[u64::from(alike)][..]].concat();
            }
            self.sum(&mut words)?;
            let given: &[Position] = bytemuck::cast_slice(&words[..2 * ranks]);
            let position = |(one, given): (&Request, &Position)| match follows(one, &requests[0]) {
                true => *given,
                false => one.position,
            };
            let all = Vec::from_iter(requests.iter().zip(given).map(position));
            let alike = match follows(&requests[rank], &requests[0]) {
                true => words[2 * ranks] == 1,
                false => random::state().1.alike,
            };
            let later = all[1..].to_vec();
            random::restore(all[0], &Ranks { alike, later });
        }
        random::settle();
        Ok(())
    }
}
