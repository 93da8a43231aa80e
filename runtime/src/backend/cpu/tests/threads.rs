use super::*;

#[test]
fn a_rank_takes_its_share_unless_told_how_many_to_take() {
    for (variables, expected) in [
        ("", 16),
        ("OMP_NUM_THREADS=2,4", 2),
        ("OMP_NUM_THREADS=1 RAYON_NUM_THREADS=3", 3),
    ] {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let find = |name: &str| Some(pairs.clone().find(|pair| pair.0 == name)?.1.to_owned());
        assert_eq!(
            crate::backend::cpu::threads(16, find),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn copies_round_trip_at_any_length() {
    let mut cpu = Cpu::with_threads(3);
    for len in [0, 1, 4097, 1_000_003] {
        let bytes: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
        let [mut first, mut second] = [0, 1].map(|_| Value::poisoned(DType::U8, &[len]));
        let mut back = vec![0; len];
        // SAFETY: both values have `len` bytes.
        unsafe {
            cpu.upload(first.arg().address, &bytes).unwrap();
            cpu.copy(second.arg().address, first.arg().address, len)
                .unwrap();
            cpu.download(second.arg().address, &mut back).unwrap();
        }
        assert!(back == bytes);
        second.assert_guard_intact();
    }
}
