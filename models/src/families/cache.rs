//! The keys and values of the tokens so far, so that each new token costs one position's work.

use std::cell::RefCell;

use stepscope::prelude::*;

type Layers = Vec<[Buffer; 2]>;

/// Its buffers are `[rows, heads, capacity, head size]`, and are written in place. Until they grow, every
/// token runs the same program, which a GPU replays as one graph.
#[derive(Default)]
pub struct Cache {
    layers: Layers,
    /// What the step that reads the prompts leaves.
    fresh: RefCell<Vec<[Tensor; 2]>>,
    /// Those of an encoder's states.
    pub memory: Layers,
    pub filled: usize,
}

fn remake(layers: &mut Layers, change: impl Fn(Tensor) -> Tensor) {
    layers
        .iter_mut()
        .flatten()
        .for_each(|own| *own = Buffer::new(change(own.snapshot())));
}

#[eval_step(call)]
fn permute(layers: &Layers, rows: &Tensor) -> Result<()> {
    for buffer in layers.iter().flatten() {
        step.assign(buffer, step.buffer(buffer).index_select(0, rows));
    }
    Ok(())
}

impl Cache {
    pub fn capacity(&self) -> usize {
        self.layers.first().map_or(0, |[keys, _]| keys.shape()[2])
    }

    /// Keeps a layer's new keys and values, and gives all that its queries are to see.
    pub fn extend<'s>(&self, layer: usize, new: [Var<'s>; 2]) -> [Var<'s>; 2] {
        let (step, Some(kept)) = (new[0].step(), self.layers.get(layer)) else {
            self.fresh
                .borrow_mut()
                .push(new.each_ref().map(Var::detach));
            return new;
        };
        let places = step.arange(new[0].size(2)) + self.filled;
        [0, 1].map(|side| {
            let all = step.buffer(&kept[side]).index_copy(2, &places, &new[side]);
            step.assign(&kept[side], &all);
            all
        })
    }

    /// After the step that has read `count` tokens.
    pub fn advance(&mut self, count: usize) {
        self.layers.extend(
            self.fresh
                .take()
                .into_iter()
                .map(|pair| pair.map(Buffer::new)),
        );
        self.filled += count;
    }

    /// Makes room for a token, and for more up to `most` in all.
    pub fn reserve(&mut self, most: usize) {
        const MIN_ROOM: usize = 256;
        if self.filled > 0 && self.filled == self.capacity() {
            let room = (self.filled / 2).max(MIN_ROOM).min(most - self.filled);
            remake(&mut self.layers, |own| own.pad([0, 0, 0, room], 0));
        }
    }

    /// Goes on with these rows. `keeps_sources` says that each stays with its prompt.
    pub fn select(&mut self, rows: &Tensor, keeps_sources: bool) -> Result<()> {
        if keeps_sources {
            return permute(&self.layers, rows);
        }
        let rows = rows.to(&self.layers[0][0].device())?;
        for layers in [&mut self.layers, &mut self.memory] {
            remake(layers, |own| own.index_select(0, &rows));
        }
        Ok(())
    }
}
