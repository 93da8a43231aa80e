use super::*;

#[test]
fn squares_are_summed_across_values() {
    let mut random = Random(9);
    let values = [
        (DType::F32, 70_001),
        (DType::F64, 3),
        (DType::F32, 0),
        (DType::F64, 40_000),
    ]
    .map(|(dtype, len)| random.value(dtype, &[len]));
    for count in 0..=values.len() {
        let inputs: Vec<&Value> = values[..count].iter().collect();
        let expected: f64 = inputs
            .iter()
            .flat_map(|value| value.numbers())
            .map(|x| x * x)
            .sum();
        let got = run(&Kernel::SquareSum, &inputs, &[Out::New(DType::F64, &[])]);
        assert!(close(got[0].numbers()[0], expected, expected * 1e-12));
    }
}
