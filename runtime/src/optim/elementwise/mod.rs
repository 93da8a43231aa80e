//! Recording an elementwise rule as two kernels, however many parameters there are: one for their
//! coefficients and one for their elements. Both are kept from step to step.

mod batch;
mod code;
mod template;

use parking_lot::Mutex;

use self::{batch::Batch, template::Template};
use super::{
    numbers::vector,
    replica::Round,
    updater::{Target, Updater},
};
use crate::{autodiff::Expr, dtype::DType, engine::Written, kernel::Kernel, shape::Meta};

#[derive(Default)]
pub(super) struct Kernels(Mutex<Option<Traced>>);

// A panic leaves each part as it was, or absent.
impl std::panic::RefUnwindSafe for Kernels {}

struct Traced {
    form: u64,
    template: Template,
    coefficients: Option<(Kernel, Meta)>,
    /// Tables are apart from the rest, since how many rows they change may vary from step to step.
    batches: [Option<Batch>; 2],
}

impl Updater {
    /// Replaces each of `state` by its next version.
    pub fn record_together<'r>(
        &self,
        mut targets: Vec<Target<'r>>,
        square_sum: Expr<'r>,
        state: &mut [Written<'r>],
        round: Option<&Round>,
    ) {
        let (recorder, form) = (square_sum.recorder, self.hyper.form());
        let mut kept = self.kernels.0.lock();
        kept.take_if(|traced| traced.form != form);
        let Traced {
            template,
            coefficients,
            batches,
            ..
        } = kept.get_or_insert_with(|| Traced {
            form,
            template: Template::trace(self, targets[0].state.len() - 1),
            coefficients: None,
            batches: [None, None],
        });
        let dtypes = targets.iter().map(|target| target.gradient.dtype());
        let widest = dtypes.fold(DType::F32, DType::promote);
        coefficients.take_if(|(_, meta)| meta.dtype != widest);
        let (kernel, meta) = coefficients.get_or_insert_with(|| template.coefficients(widest));

        let keys = self.rounding_keys(&targets, state);
        let (counts, numbers) = (state[0].value, self.numbers(recorder, &targets));
        let numbers = round.map_or(numbers, |round| round.decide(numbers));
        let inputs = [
            counts,
            numbers,
            square_sum,
            vector(recorder, &template.constants),
        ];
        let results = recorder.launch(kernel.clone(), &inputs, &[counts.meta(), *meta]);
        state[0].value = results[0];

        let tables = Vec::from_iter(targets.extract_if(.., |target| target.rows.is_some()));
        for (batch, targets) in batches.iter_mut().zip([&targets, &tables]) {
            if !targets.is_empty() {
                batch.take_if(|batch| !batch.fits(targets, state, widest));
                batch
                    .get_or_insert_with(|| Batch::new(template, targets, state, widest))
                    .record(results[1], keys, targets, state);
            }
        }
    }
}
