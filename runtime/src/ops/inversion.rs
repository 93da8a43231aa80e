//! Noticing an attention mask of the wrong sense, if it is at hand on the host.

use std::panic::Location;

use crate::{
    autodiff::Expr,
    dtype::DType,
    explain::{Cause, notice},
};

#[derive(Clone, Copy)]
pub(super) enum Inversion {
    Padding,
    Future,
}

fn looks(mask: Expr, like: impl FnOnce(&[u8]) -> bool) -> bool {
    let graph = mask.recorder.graph.borrow();
    let storage = graph.values[mask.node.value].data.storage();
    let bytes = storage.and_then(|storage| storage.host_bytes()?.get(..mask.numel()));
    mask.dtype() == DType::Bool && bytes.is_some_and(|bytes| !bytes.is_empty() && like(bytes))
}

impl Inversion {
    /// It hides a whole sequence, and nothing says that this is only an empty one among others.
    pub fn of_padding(mask: Expr) -> Option<Self> {
        let &[_, keys] = &*mask.shape() else {
            return None;
        };
        let is_inverted = looks(mask, |bytes| {
            let rows = || bytes.chunks_exact(keys);
            // A mask of kept keys begins each row with a true, unless it is padded on the left.
            rows().all(|row| row[0] != 0) && rows().any(|row| !row.contains(&0))
        });
        is_inverted.then_some(Inversion::Padding)
    }

    /// The first query sees the last key but not itself, and the last query sees nothing.
    pub fn of_square(mask: Expr, true_hides: bool) -> Option<Self> {
        let &[.., queries, keys] = &*mask.shape() else {
            return None;
        };
        let is_hidden = |byte: &u8| (*byte != 0) == true_hides;
        let is_inverted = queries == keys
            && looks(mask, |bytes| {
                let last_row = &bytes[(keys - 1) * keys..][..keys];
                is_hidden(&bytes[0])
                    && !is_hidden(&bytes[keys - 1])
                    && last_row.iter().all(is_hidden)
            });
        is_inverted.then_some(Inversion::Future)
    }

    #[track_caller]
    pub fn notice(self) {
        let site = Location::caller();
        let sentence = match self {
            Inversion::Padding => format!(
                "The padding mask of the attention at {site} hides every key of a sequence, since true means \
                 hidden there. If true means a key to keep, as in the `attention_mask` of `transformers`, write \
                 `Mask::keeping(&mask)` or `with_keeping(&mask)`."
            ),
            Inversion::Future => format!(
                "The mask of the attention at {site} lets queries see only the future. Swap `allowing` and \
                 `hiding`, or write `Mask::causal()`."
            ),
        };
        notice(Cause::InvertedMask, Some(site), sentence, || true);
    }
}
