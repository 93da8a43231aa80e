//! How tensors and models print.

use stepscope::prelude::*;

use crate::common::alone;

#[test]
fn tensors_print_aligned_and_abridged() {
    let _alone = alone();
    let odd = Tensor::from_vec(vec![1.5_f32, -20.0, f32::NAN, f32::INFINITY], [2, 1, 2]);
    let large = "\
[[   0,    1,    2, ...,   97,   98,   99],
 [ 100,  101,  102, ...,  197,  198,  199],
 [ 200,  201,  202, ...,  297,  298,  299],
 ...,
 [1700, 1701, 1702, ..., 1797, 1798, 1799],
 [1800, 1801, 1802, ..., 1897, 1898, 1899],
 [1900, 1901, 1902, ..., 1997, 1998, 1999]] i64 [20, 100] on cpu";
    for (text, expected) in [
        (
            format!("{odd:.1}"),
            "[[[  1.5, -20.0]],\n\n [[  NaN,   inf]]] f32 [2, 1, 2] on cpu",
        ),
        (Tensor::arange(2000).reshape([20, 100]).to_string(), large),
        (
            (Tensor::arange(2) * 1e-7).to_string(),
            "[ 0.0000e0, 1.0000e-7] f32 [2] on cpu",
        ),
        (
            Tensor::arange(2).gt(0).to_string(),
            "[false,  true] bool [2] on cpu",
        ),
        (Tensor::zeros([3, 0]).to_string(), "[] f32 [3, 0] on cpu"),
        (format!("{:7.3}", Tensor::scalar(0.1)), "  0.100"),
    ] {
        assert_eq!(text, expected);
    }
    assert!(
        Tensor::randn([500])
            .to_string()
            .lines()
            .all(|line| line.len() < 120)
    );
}

#[test]
fn printing_a_failure_does_not_hide_it_from_the_step() {
    #[eval_step]
    fn show(texts: &mut Vec<String>) -> Result<()> {
        let x = step.arange(3);
        texts.push(x.to_string());
        texts.push(x.index_select(0, &x + 1).to_string());
        Ok(())
    }
    let (_alone, mut texts) = (alone(), Vec::new());
    assert_eq!(show(&mut texts).unwrap_err().kind(), ErrorKind::BadIndex);
    assert_eq!(texts[0], "[0, 1, 2] i64 [3] on cpu");
    assert!(
        texts[1].starts_with("<i64 [3] that failed: index 3"),
        "{}",
        texts[1]
    );
}

#[test]
fn a_model_prints_as_a_table() {
    let _alone = alone();
    let table = nn::Embedding::new(300, 4);
    let head = nn::Linear::from_params(table.weight.share(), None);
    let model = nn::Sequential::new()
        .with(table)
        .with_fn(|x| x.relu())
        .with(nn::BatchNorm::new(4))
        .with(head);
    model.freeze(|name| name == "2.bias");
    assert_eq!(
        format!("{model:?}"),
        "Sequential(Embedding, Function, BatchNorm, Linear)"
    );
    let expected = "\
name                   type  shape     count  device
0.weight               f32   [300, 4]  1,200  cpu     tied to 3.weight
2.weight               f32   [4]           4  cpu
2.bias                 f32   [4]           4  cpu     frozen
2.running_mean         f32   [4]           4  cpu     buffer
2.running_var          f32   [4]           4  cpu     buffer
2.num_batches_tracked  i64   []            1  cpu     buffer
1,208 parameters, 1,204 of them trained; 4.8 KiB";
    assert_eq!(model.summary(), expected);
}
