use stepscope::prelude::*;

#[derive(Module)]
pub struct Net {
    pub w: Param,
    #[module(skip)]
    pub started: std::time::Instant,
}
