use super::*;
use crate::{
    backend::testing::with_gaps,
    kernel::{Factor, Matmul},
};

fn check(
    random: &mut Random,
    [batch, m, n, k]: [usize; 4],
    [input, output]: [DType; 2],
    flags: usize,
) {
    let [a_transposed, b_transposed, bias, addend, in_place, gapped] =
        [1, 2, 4, 8, 16, 32].map(|bit| flags & bit != 0);
    let mut spec = Matmul {
        bias,
        addend,
        ..Matmul::dense([batch, m, n, k], [a_transposed, b_transposed])
    };
    if gapped {
        spec = with_gaps(spec, |bound| random.below(bound));
    }
    let [a, b] = spec
        .factors()
        .map(|(factor, sizes)| random.value(input, &[factor.reach(sizes)]));
    let (row, extra) = (
        random.value(output, &[n]),
        random.value(output, &[batch, m, n]),
    );
    let mut inputs = vec![&a, &b];
    inputs.extend(
        bias.then_some(&row)
            .into_iter()
            .chain(addend.then_some(&extra)),
    );
    let shape = [batch, m, n];
    let out = if addend && in_place {
        Out::Over(inputs.len() - 1)
    } else {
        Out::New(output, &shape)
    };
    let got = run(&Kernel::Matmul(spec.into()), &inputs, &[out]);

    let [a, b, row, extra] = [&a, &b, &row, &extra].map(Value::numbers);
    let element = |at: usize| {
        let (item, i, j) = (at / (m * n), at / n % m, at % n);
        let place = |factor: Factor, row: usize, column: usize| {
            let (line, along) = if factor.transposed {
                (column, row)
            } else {
                (row, column)
            };
            factor.offset + item * factor.batch_stride + line * factor.leading + along
        };
        let term = |p: usize| a[place(spec.a, i, p)] * b[place(spec.b, p, j)];
        (0..k).map(term).sum::<f64>()
            + if bias { row[j] } else { 0.0 }
            + if addend { extra[at] } else { 0.0 }
    };
    let expected: Vec<f64> = (0..batch * m * n).map(element).collect();
    let scale = if output == DType::Bf16 {
        0.05
    } else {
        1.0 + 2.0 * (k as f64).sqrt()
    };
    assert_close(&got[0], &expected, scale, spec);
}

const TYPES: [[DType; 2]; 4] = [
    [DType::F32; 2],
    [DType::F64; 2],
    [DType::Bf16; 2],
    [DType::Bf16, DType::F32],
];

#[test]
fn small_products_of_every_form() {
    let mut random = Random(1);
    for case in 0..1200 {
        let sizes = [
            random.below(4),
            random.below(20),
            random.below(80),
            random.below(24),
        ];
        let flags = random.below(64);
        check(&mut random, sizes, TYPES[case % 4], flags);
    }
}

#[test]
fn products_that_cross_blocks_threads_and_paths() {
    let mut random = Random(2);
    let sizes = [
        [1, 131, 150, 261],
        [1, 530, 37, 65],
        [2, 7, 1100, 40],
        [1, 19, 23, 3001],
        [2, 1, 2100, 301],
        [1, 3, 77, 2500],
        [2, 2100, 1, 67],
        [1, 1, 1, 70_001],
        [700, 3, 3, 3],
        [1, 300, 200, 1],
    ];
    for sizes in sizes {
        for case in 0..16 {
            let flags = case % 4 + 4 * random.below(16);
            check(&mut random, sizes, TYPES[case / 4], flags);
        }
    }
}
