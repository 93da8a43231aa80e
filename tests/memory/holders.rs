//! Who holds what, and how little a kept value costs.

use stepscope::{MemoryKind, prelude::*};

use crate::models::{Style, Trainer, batch, start_afresh};

on_both_devices!(
    a_kept_row_costs_its_own_bytes,
    holders_add_up_and_have_names,
    a_kept_tensor_is_listed_where_it_was_kept
);

fn a_kept_row_costs_its_own_bytes(device: &Device) -> Result<()> {
    #[train_step]
    fn first_row(model: &nn::Linear, opt: &mut Sgd, reads: bool) -> Result<Tensor> {
        let activation = model.forward(&step.randn([2048, 1]));
        let loss = activation.mean();
        if reads {
            loss.item()?;
        }
        opt.step(loss.backward())?;
        Ok(activation.narrow(0, 0, 1).detach())
    }
    start_afresh(device)?;
    let model = nn::Linear::new(1, 128);
    model.to(device)?;
    let mut opt = Sgd::new(&model, 0.1);
    first_row(&model, &mut opt, false)?;
    let before = device.memory().allocated;
    let mut rows = vec![
        first_row(&model, &mut opt, false)?,
        first_row(&model, &mut opt, true)?,
    ];
    rows.push(Tensor::zeros([2048, 128]).to(device)?.select(0, 0));
    assert!(rows.iter().all(|row| row.numel() == 128));
    assert_eq!(device.memory().allocated - before, 3 * 512);
    Ok(())
}

fn holders_add_up_and_have_names(device: &Device) -> Result<()> {
    start_afresh(device)?;
    let mut trainer = Trainer::new(device, 2)?;
    trainer.train(&batch(2, 4, 0), Style::KeepsLogits)?;
    let holders = device.holders();
    assert_eq!(
        holders.iter().map(|holder| holder.bytes).sum::<usize>(),
        device.memory().allocated
    );
    assert!(holders.is_sorted_by(|a, b| a.bytes >= b.bytes));
    for holder in &holders {
        assert!(holder.location.file().ends_with("models.rs"), "{holder}");
    }
    let bytes = |kind| -> usize {
        let named = holders.iter().filter(|holder| {
            holder
                .name
                .as_ref()
                .is_some_and(|name| name.contains("layers.1.linear1.weight"))
        });
        named
            .filter(|holder| holder.kind == kind)
            .map(|holder| holder.bytes)
            .sum()
    };
    assert_eq!(
        [MemoryKind::Weights, MemoryKind::Optimizer].map(bytes),
        [4096, 8192],
        "{holders}"
    );
    assert_eq!(format!("{holders:.3}").lines().count(), 4);
    Ok(())
}

fn a_kept_tensor_is_listed_where_it_was_kept(device: &Device) -> Result<()> {
    #[train_step]
    fn scale(weight: &Param, opt: &mut Sgd) -> Result<(Tensor, [u32; 2])> {
        let (made_at, y) = (line!(), step.ones([4, 256]) * weight);
        opt.step(y.sum().backward())?;
        Ok((y.detach(), [line!(), made_at]))
    }
    start_afresh(device)?;
    let weight = Param::new(Tensor::ones([256]).to(device)?);
    let (taken_at, _old) = (line!(), weight.snapshot());
    let (_y, [kept_at, made_at]) = scale(&weight, &mut Sgd::new(&weight, 0.1))?;
    let holders = device.holders();
    let tensors = holders
        .iter()
        .filter(|holder| holder.kind == MemoryKind::Tensors);
    assert_eq!(
        Vec::from_iter(tensors.map(|holder| (holder.bytes, holder.location.line()))),
        [(4096, kept_at), (1024, taken_at)]
    );
    assert_eq!(holders[0].origin.unwrap().line(), made_at);
    Ok(())
}
