//! Every optimizer on several ranks.

use stepscope::prelude::*;

use crate::{
    common::weights,
    net::{self, Net, ROWS, assert_equal_everywhere, assert_matches, distance, own_rows},
};

pub fn each_rule_matches_one_rank(world: &World) -> Result<()> {
    macro_rules! check {
        ($replicate:ident, |$net:ident| $opt:expr) => {{
            let make = |$net: &Net| $opt.clip_norm(0.05);
            let (alone, net) = (
                Net::new(0, &world.device())?,
                Net::new(world.rank(), &world.device())?,
            );
            let mut opt = make(&net);
            opt.$replicate(&net, world)?;
            // The first rank's numbers count.
            opt.set_lr(opt.lr() * (1 + world.rank()) as f32);
            alone.train(&mut make(&alone), 0..3, 0..ROWS)?;
            net.train(&mut opt, 0..3, own_rows(world))?;
            assert_matches(world, &net, &alone)?;
        }};
    }
    let rms_prop = |net: &Net| RmsProp::new(net, 0.01).eps(1e-3).centered().momentum(0.5);
    check!(replicate, |net| Adam::new(net, 0.01)
        .eps(1e-3)
        .weight_decay(0.1));
    check!(replicate_sharded, |net| Adam::new(net, 0.01).eps(1e-3));
    check!(replicate, |net| rms_prop(net));
    check!(replicate_sharded, |net| rms_prop(net));
    check!(replicate, |net| Adafactor::new(net, 0.01));
    Ok(())
}

#[train_step(call)]
fn update(net: &Net, opts: &mut (Muon, AdamW), batch: &net::Batch, index: i64) -> Result<()> {
    let grads = net.loss(step, batch).backward();
    opts.1.step(grads.clone())?;
    opts.0.step(grads)?;
    let _kept = step
        .ones([3])
        .index_select(0, step.arange(1) + index)
        .detach();
    step.flush()
}

pub fn muon_shares_a_model_with_a_sparse_table(world: &World) -> Result<()> {
    let make = |seed| -> Result<_> {
        let mut net = Net::new(seed, &world.device())?;
        net.embedding = net.embedding.sparse();
        let (hidden, rest) =
            net.split_params(|name, _| ["hidden.weight", "deeper.weight"].contains(&name));
        // Further steps magnify the rounding of bf16.
        let muon = Muon::new(&hidden, 0.02).ns_steps(1);
        Ok((net, (muon, AdamW::new(&rest, 0.01).eps(1e-3))))
    };
    let ((alone, mut expected), (net, mut opts)) = (make(0)?, make(world.rank())?);
    let refusals = [
        opts.0.replicate_sharded(&net, world),
        opts.1.replicate_sharded(&net, world),
    ];
    for (refusal, cause) in refusals.into_iter().zip(["Muon", "`embedding.weight`"]) {
        let message = refusal.unwrap_err().to_string();
        assert!(
            message.contains(cause) && message.contains("Use `replicate`"),
            "{message}"
        );
    }
    opts.0.replicate(&net, world)?;
    opts.1.replicate(&net, world)?;
    let start = weights(&alone);
    for number in 0..3 {
        update(&alone, &mut expected, &net::batch(number, 0..ROWS), 0)?;
        update(&net, &mut opts, &net::batch(number, own_rows(world)), 0)?;
    }
    let apart = distance(&weights(&net), &weights(&alone));
    assert!(
        apart < 0.01 * distance(&start, &weights(&alone)),
        "{apart:e}"
    );
    // One rank's fault, found after Muon's products, cancels its update on all.
    let (before, index) = (
        weights(&net.hidden.weight),
        if world.rank() == 1 { 3 } else { 0 },
    );
    let error = update(&net, &mut opts, &net::batch(3, own_rows(world)), index).unwrap_err();
    assert_eq!(
        (error.kind(), weights(&net.hidden.weight)),
        (ErrorKind::BadIndex, before)
    );
    assert_equal_everywhere(world, &net)
}
