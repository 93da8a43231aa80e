//! A card that is only asked what its kernels would need.

use std::{sync::Arc, time::Duration};

use super::{card::Card, queue::workspace};
use crate::{
    backend::{Backend, Call, Peers, Report, Start},
    cluster::Lines,
    error::{Error, ErrorKind, Result},
};

pub(crate) struct Simulated;

impl Simulated {
    /// The pages of its memory, and of far memory.
    pub const PAGES: [usize; 2] = [super::memory::PAGE, super::far::PAGE];

    pub fn refusal() -> Error {
        let message = "the simulated GPU exists only inside `plan`: make the model, move it and take its steps there";
        Error::new(ErrorKind::Usage, message)
    }
}

impl Backend for Simulated {
    fn workspace(&self, call: &Call) -> usize {
        workspace(&Card::H100, call)
    }

    unsafe fn launch(&mut self, _: &[Call], _: Option<&mut Vec<Duration>>) -> Result<()> {
        Err(Simulated::refusal())
    }

    fn has_fast_bf16(&self) -> bool {
        true
    }

    fn has_fp8(&self) -> bool {
        true
    }

    fn replays(&self) -> bool {
        true
    }

    unsafe fn upload(&mut self, _: u64, _: &[u8]) -> Result<()> {
        Err(Simulated::refusal())
    }

    unsafe fn download(&mut self, _: u64, _: &mut [u8]) -> Result<()> {
        Err(Simulated::refusal())
    }

    unsafe fn copy(&mut self, _: u64, _: u64, _: usize) -> Result<()> {
        Err(Simulated::refusal())
    }

    fn connect(&mut self, _: &Arc<Lines>) -> Result<Arc<dyn Peers>> {
        Err(Simulated::refusal())
    }

    fn end_step(&mut self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn queues(&self) -> bool {
        true
    }

    fn start_report(&mut self, _: usize, _: Start) -> Result<()> {
        Err(Simulated::refusal())
    }

    fn report(&self, _: usize) -> Report {
        Report::default()
    }
}
