//! Which plan a job runs: one that is known, the usual one, or one that is squeezed into its memory.

use super::{Job, Runner};
use crate::{
    compile::{Program, Source},
    error::Result,
    fit::{self, Compiled, Fitter, Grant},
    memory::Turn,
};

/// State on the host comes back once so many programs have had no use for its room.
const PATIENCE: usize = 64;

/// The largest arena that recent programs would have liked, and how many they are.
#[derive(Default)]
pub(super) struct Wants {
    bytes: usize,
    programs: usize,
}

/// A job's program with its past, which is asked for at most once.
type Recalled = Option<Option<Program>>;

fn recall<'r>(recalled: &'r mut Recalled, job: &mut Job) -> &'r mut Option<Program> {
    recalled.get_or_insert_with(|| {
        let mut program = (job.recall)(job.program, job.inputs)?;
        fit::locate(&mut program, job.inputs);
        Some(program)
    })
}

impl Runner {
    fn fitter<'a>(&'a mut self, job: &'a mut Job, program: Option<&'a mut Program>) -> Fitter<'a> {
        Fitter {
            program: program.unwrap_or(job.program),
            inputs: job.inputs,
            pool: job.pool,
            queue: &mut self.queue,
            staged_bytes: job.staged_bytes,
            is_step: job.may_recur,
            is_last: job.is_last,
        }
    }

    pub(super) fn fit(&mut self, job: &mut Job, turn: &mut Turn) -> Result<(Box<Compiled>, Grant)> {
        let remembered = job.pool.is_backed() && job.may_recur;
        let has_far_blocks =
            job.pool.has_far() && job.pool.allocator().far_statistics().allocated > 0;
        if has_far_blocks {
            if remembered && self.wants.programs >= PATIENCE {
                let wanted = std::mem::take(&mut self.wants).bytes;
                fit::bring_back(job.pool, &mut self.queue, wanted + wanted / 4);
            }
            fit::locate(job.program, job.inputs);
        }
        let mut recalled = None;
        if !job.program.is_plain() || job.refusal.is_some() {
            recall(&mut recalled, job)
                .take()
                .into_iter()
                .for_each(|program| *job.program = program);
        }
        if let Some(error) = job.refusal.take() {
            turn.be_alone();
            return Err(self.fitter(job, None).refusal(error));
        }
        let (compiled, grant) = self.find_plan(job, recalled, turn)?;
        if has_far_blocks && remembered {
            let bytes = compiled
                .squeeze
                .as_ref()
                .map_or(compiled.extent(), |squeeze| squeeze.ample);
            (self.wants.bytes, self.wants.programs) =
                (self.wants.bytes.max(bytes), self.wants.programs + 1);
        }
        Ok((compiled, grant))
    }

    fn find_plan(
        &mut self,
        job: &mut Job,
        mut recalled: Recalled,
        turn: &mut Turn,
    ) -> Result<(Box<Compiled>, Grant)> {
        let remembered = job.pool.is_backed() && job.may_recur;
        if job.may_recur {
            self.plans.turn_to(job.pool);
        }
        let mut has_recalled = false;
        let mut usual = None;
        if !job.pool.is_backed() {
            usual = (job.program.is_plain()).then(|| self.fitter(job, None).usual(turn));
            self.note_needs(job, usual.as_deref(), &mut recalled);
        }
        // At most twice: as it is, and with its past.
        loop {
            let known = (job.may_recur)
                .then(|| self.plans.take(job.program, !remembered))
                .flatten();
            let mut refused = None;
            if let Some(mut known) = known {
                match self.fitter(job, None).grant(&mut known, true, turn)? {
                    Some(grant) => return Ok((known, grant)),
                    None => refused = known.squeeze.is_none().then_some(known),
                }
                fit::locate(job.program, job.inputs);
            }
            let is_new = refused.is_none() && job.program.is_plain() && !has_recalled;
            if is_new {
                let mut usual = usual
                    .take()
                    .unwrap_or_else(|| self.fitter(job, None).usual(turn));
                match self.fitter(job, None).grant(&mut usual, false, turn)? {
                    Some(grant) => return Ok((usual, grant)),
                    None => refused = Some(usual),
                }
            }
            let need = refused
                .as_ref()
                .map(|usual| self.fitter(job, None).need_of(usual));
            let Some(program) = recall(&mut recalled, job).take() else {
                return self.fitter(job, None).squeeze(need, turn);
            };
            let own = std::mem::replace(job.program, program);
            has_recalled = true;
            if let Some(usual) = refused.filter(|_| remembered) {
                self.plans.put(own, usual);
            }
        }
    }

    /// Inside `plan`.
    fn note_needs(&mut self, job: &mut Job, usual: Option<&Compiled>, recalled: &mut Recalled) {
        let ample = usual.map_or(usize::MAX, |usual| self.fitter(job, None).need_of(usual));
        let inherits = job
            .program
            .slots
            .iter()
            .any(|slot| slot.source == Source::Arena);
        let so_far = job
            .pool
            .allocator()
            .needs
            .as_ref()
            .map_or(usize::MAX, |needs| needs.floor());
        let floor = match recall(recalled, job) {
            // The usual plan fits only if earlier programs have had theirs.
            program if inherits || program.is_some() => {
                self.fitter(job, program.as_mut()).floor_bytes()
            }
            _ if ample <= so_far => ample,
            _ => self.fitter(job, None).floor_bytes().min(ample),
        };
        let mut allocator = job.pool.allocator();
        let state = allocator.state_bytes();
        (allocator.needs.iter_mut()).for_each(|needs| needs.note_program(state, floor, ample));
    }
}
